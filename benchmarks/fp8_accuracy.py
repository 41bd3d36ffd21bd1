"""End-to-end SNR of an fp8 file run in int8, and of LoRAs with int8 factors, on three trained transformers.

It runs on a CPU, through the kernels' torch reference. Needs what accuracy.py needs, and downloads 1.8 GB of models.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean, stdev

import accuracy
import comfy_kitchen
import numpy as np
import torch
import torch.nn.functional as F
from accuracy import Case, Forward, outputs
from attention_accuracy import REPOSITORIES, case_of, snr
from torch import Tensor
from transformers import AutoModel

from comfyui_octavo.kernels.operands import Epilogue
from comfyui_octavo.quant.formats import Fp8, Int8, Weight
from comfyui_octavo.quant.formats.rerounded import Rerounded
from comfyui_octavo.runtime.backends import BACKENDS
from comfyui_octavo.runtime.call import Call
from comfyui_octavo.runtime.linear import linear
from comfyui_octavo.runtime.lora import Lora
from comfyui_octavo.runtime.trial import Trial, activation_snr

TITLES = {"t5": "T5-base", "vit": "ViT-B", "smollm2": "SmolLM2-135M"}
BEFORE_FINE_TUNING = {"smollm2": "HuggingFaceTB/SmolLM2-135M"}
BATCH, LORA_BATCHES = 7, 2
RANKS, STRENGTH = (128, 384), 0.05  # of the weight's norm

Factors = tuple[Tensor, Tensor]  # up and down
Rows = Iterator[tuple[str, str]]  # a row's label, and one model's cell in it


def load(key: str) -> Case:
    """With all of accuracy.py's inputs, since nothing is calibrated here. A test is one batch."""
    if key == "vit":
        case = case_of(key)
        items = accuracy.photos(f"{accuracy.FIT_PHOTOS} {accuracy.HELD_OUT_PHOTOS} {accuracy.TEST_PHOTOS}")
    else:
        case = accuracy.transformer(key)
        items = [item for part in accuracy.passages(REPOSITORIES[key]) for item in part]
    inputs = torch.cat([tensor for item in items for tensor in item.values()])
    return case._replace(tests=[partial(lambda x: case.subject.root(x)[0], x) for x in inputs.split(BATCH)])


def snrs(case: Case, forward: Forward, truths: list[Tensor]) -> list[float]:
    """One for each input."""
    return list(map(snr, torch.cat(outputs(case, forward, case.names)), torch.cat(truths)))


def against(values: list[float], baseline: list[float]) -> str:
    """The mean, then the difference from the baseline with its standard error."""
    gains = [value - base for value, base in zip(values, baseline, strict=True)]
    return f"{fmean(values):.1f} ({fmean(gains):+.2f} ± {stdev(gains) / len(gains) ** 0.5:.2f})"


def in_8_bits(case: Case, weights: dict[str, Weight], loras: dict[str, Lora], name: str, x: Tensor) -> Tensor:
    """The Triton kernels' arithmetic, int8 or fp8 as the weight is. On a CPU, `linear` would run fp8 weight-only."""
    call = Call(x.flatten(0, -2), weights[name], x.dtype, loras.get(name), epilogue=Epilogue(case.subject.bias(name)))
    return BACKENDS["torch_int8"].run(call).unflatten(0, x.shape[:-1])


def fp8_rows(case: Case, key: str) -> Rows:
    saved = {name: Fp8().quantize(case.subject.weight(name)) for name in case.names}
    rerounded = {name: Rerounded.of_weight(weight) or weight for name, weight in saved.items()}
    in_int8 = partial(in_8_bits, case, rerounded, {})
    judged: list[tuple[float, bool]] = []

    def weight_only(name: str, x: Tensor) -> Tensor:
        return linear(x, rerounded[name], case.subject.bias(name), weight_only=True)

    def stock(is_scaled: bool, name: str, x: Tensor) -> Tensor:
        """ComfyUI's scale is the file's `input_scale`, or 1. The input's own largest value stands in for the first."""
        scale = x.abs().max() / 448 if is_scaled else torch.ones(())
        return weight_only(name, comfy_kitchen.quantize_per_tensor_fp8(x, scale).float() * scale)

    def on_trial(name: str, x: Tensor) -> Tensor:
        """Each batch is a run of its own."""
        trial, calls = Trial(), [Call(x.flatten(0, -2), rerounded[name], x.dtype)]
        trial.judge(calls)
        judged.append((activation_snr(calls), not trial.weight_only))
        return weight_only(name, x) if trial.weight_only else in_int8(name, x)

    truths = [test() for test in case.tests]
    baseline = snrs(case, weight_only, truths)
    yield "Weight-only", f"{fmean(baseline):.1f}"
    for label, forward in {
        "fp8 activations: stock, no `input_scale`": partial(stock, False),
        "fp8 activations: stock, ideal `input_scale`": partial(stock, True),
        "fp8 activations: `as_saved`": partial(in_8_bits, case, saved, {}),
        "`int8`": in_int8,
        "`int8`, every layer marked": on_trial,
    }.items():
        yield label, against(snrs(case, forward, truths), baseline)
    estimates, earned = zip(*judged, strict=True)
    yield "Marked layers that earn int8", f"{fmean(earned):.1%}"
    spread = np.percentile(estimates, (0, 5, 50, 100))
    yield "Their checks: least, 5th percentile, median, most", ", ".join(f"{value:.1f}" for value in spread)


def singular_factors(matrix: Tensor) -> Factors:
    """The strongest ranks come first."""
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    return left * values.sqrt(), values.sqrt()[:, None] * right


def lora_kinds(case: Case, key: str) -> Iterator[tuple[str, Callable[[str], Factors], bool]]:
    """Each kind's label, a layer's factors at full rank, and whether they are to be scaled to `STRENGTH`."""
    weight, shapes, rank = case.subject.weight, accuracy.shapes(case.subject), max(RANKS)
    torch.manual_seed(0)
    yield "Random", lambda name: (torch.randn(shapes[name][0], rank), torch.randn(rank, shapes[name][1])), True
    yield "The weight's top singular vectors", lambda name: singular_factors(weight(name)), True
    if key in BEFORE_FINE_TUNING:
        before = AutoModel.from_pretrained(BEFORE_FINE_TUNING[key], dtype=torch.float32).get_submodule
        yield "A real fine-tune, undone", lambda name: singular_factors(before(name).weight - weight(name)), False


def end_to_end(case: Case, merged: Forward, float_factors: Forward, int8_factors: Forward) -> str:
    case = case._replace(tests=case.tests[:LORA_BATCHES])
    truths = outputs(case, merged, case.names)
    return against(snrs(case, int8_factors, truths), snrs(case, float_factors, truths))


def by_layer(case: Case, merged: Forward, float_factors: Forward, int8_factors: Forward) -> str:
    """The mean and the worst change in a layer's SNR. Both get the float model's input, so chance plays little part."""
    gains = []

    def forward(name: str, x: Tensor) -> Tensor:
        truth = merged(name, x)
        gains.append(snr(int8_factors(name, x), truth) - snr(float_factors(name, x), truth))
        return truth

    outputs(case._replace(tests=case.tests[:1]), forward, case.names)
    return f"{fmean(gains):+.3f}, {min(gains):+.3f}"


def three_ways(case: Case, weights: dict[str, Weight], factors: dict[str, Factors]) -> Iterator[Forward]:
    """Merged into the float model, then beside the int8 weights as float factors and as int8 ones."""
    merged = {name: torch.addmm(case.subject.weight(name), *pair) for name, pair in factors.items()}
    yield lambda name, x: F.linear(x, merged[name], case.subject.bias(name))
    for in_float in (True, False):
        loras = {name: Lora.beside(weights[name], *pair, weight_only=in_float) for name, pair in factors.items()}
        yield partial(in_8_bits, case, weights, loras)


def lora_rows(measure: Callable[..., str], case: Case, key: str) -> Rows:
    floats = {name: case.subject.weight(name) for name in case.names}
    weights = {name: Int8.rotated(weight.shape[1]).quantize(weight) for name, weight in floats.items()}
    for label, factors_of, is_scaled in lora_kinds(case, key):
        whole = {name: factors_of(name) for name in case.names}
        for rank in RANKS:
            factors = {}
            for name, (up, down) in whole.items():
                up, down = up[:, :rank], down[:rank]
                scale = STRENGTH * floats[name].norm() / (up @ down).norm() if is_scaled else 1
                factors[name] = up * scale, down
            yield f"{label}, rank {rank}", measure(case, *three_ways(case, weights, factors))


TABLES: dict[str, Callable[[Case, str], Rows]] = {
    "fp8": fp8_rows,
    "lora": partial(lora_rows, end_to_end),
    "lora-layers": partial(lora_rows, by_layer),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    args = parser.parse_args()
    for kind in args.tables:
        table: dict[str, dict[str, str]] = {}
        for key in args.models:
            for label, cell in TABLES[kind](load(key), key):
                table.setdefault(label, {})[key] = cell
                print(f"{key}: {label}: {cell}", flush=True)
        print(f"\n| SNR, dB | {' | '.join(TITLES[key] for key in args.models)} |\n|---|{'---:|' * len(args.models)}")
        for label, cells in table.items():
            print(f"| {label} | {' | '.join(cells.get(key, '') for key in args.models)} |")


if __name__ == "__main__":
    main()
