"""What it costs to run an fp8 file, or a LoRA's factors, in int8."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean, stdev

import comfy_kitchen
import numpy as np
import torch
import torch.nn.functional as F
from models import Forward, Model, snr
from torch import Tensor

from comfyui_octavo.kernels.operands import Epilogue
from comfyui_octavo.quant.formats import Fp8, Int8, Weight
from comfyui_octavo.quant.formats.rerounded import Rerounded
from comfyui_octavo.runtime.backends import BACKENDS
from comfyui_octavo.runtime.call import Call
from comfyui_octavo.runtime.linear import linear
from comfyui_octavo.runtime.lora import Lora
from comfyui_octavo.runtime.trial import Trial, activation_snr

BEFORE_FINE_TUNING = {"smollm2": "HuggingFaceTB/SmolLM2-135M"}
LORA_BATCHES = 2
RANKS, STRENGTH = (128, 384), 0.05  # of the weight's norm

Factors = tuple[Tensor, Tensor]  # up and down


def snrs(model: Model, forward: Forward, truths: list[Tensor]) -> list[float]:
    """One for each input of the batches."""
    return list(map(snr, torch.cat(model.outputs(forward, len(truths))), torch.cat(truths)))


def against(values: list[float], baseline: list[float]) -> str:
    """The mean, then the difference from the baseline with its standard error."""
    gains = [value - base for value, base in zip(values, baseline, strict=True)]
    return f"{fmean(values):.1f} ({fmean(gains):+.2f} ± {stdev(gains) / len(gains) ** 0.5:.2f})"


def in_8_bits(model: Model, weights: dict[str, Weight], loras: dict[str, Lora], name: str, x: Tensor) -> Tensor:
    """The Triton kernels' arithmetic, int8 or fp8 as the weight is. On a CPU, `linear` would run fp8 weight-only."""
    call = Call(x.flatten(0, -2), weights[name], x.dtype, loras.get(name), epilogue=Epilogue(model.subject.bias(name)))
    return BACKENDS["torch_int8"].run(call).unflatten(0, x.shape[:-1])


def fp8_rows(model: Model) -> Iterator[tuple[str, str]]:
    saved = {name: Fp8().quantize(weight) for name, weight in model.weights.items()}
    rerounded = {name: Rerounded.of_weight(weight) or weight for name, weight in saved.items()}
    in_int8 = partial(in_8_bits, model, rerounded, {})
    judged: list[tuple[float, bool]] = []

    def weight_only(name: str, x: Tensor) -> Tensor:
        return linear(x, rerounded[name], model.subject.bias(name), weight_only=True)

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

    baseline = snrs(model, weight_only, model.truths)
    yield "Weight-only", f"{fmean(baseline):.1f}"
    for label, forward in {
        "fp8 activations: stock, no `input_scale`": partial(stock, False),
        "fp8 activations: stock, ideal `input_scale`": partial(stock, True),
        "fp8 activations: `as_saved`": partial(in_8_bits, model, saved, {}),
        "`int8`": in_int8,
        "`int8`, every layer marked": on_trial,
    }.items():
        yield label, against(snrs(model, forward, model.truths), baseline)
    estimates, earned = zip(*judged, strict=True)
    yield "Marked layers that earn int8", f"{fmean(earned):.1%}"
    spread = np.percentile(estimates, (0, 5, 50, 100))
    yield "Their checks: least, 5th percentile, median, most", ", ".join(f"{value:.1f}" for value in spread)


def singular_factors(matrix: Tensor) -> Factors:
    """The strongest ranks come first."""
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    return left * values.sqrt(), values.sqrt()[:, None] * right


def lora_kinds(model: Model) -> Iterator[tuple[str, Callable[[str], Factors], bool]]:
    """Each kind's label, a layer's factors at full rank, and whether they are to be scaled to `STRENGTH`."""
    from transformers import AutoModel

    weights, shapes, rank = model.weights, model.shapes, max(RANKS)
    torch.manual_seed(0)
    yield "Random", lambda name: (torch.randn(shapes[name][0], rank), torch.randn(rank, shapes[name][1])), True
    yield "The weight's top singular vectors", lambda name: singular_factors(weights[name]), True
    if model.key in BEFORE_FINE_TUNING:
        before = AutoModel.from_pretrained(BEFORE_FINE_TUNING[model.key], dtype=torch.float32).get_submodule
        yield "A real fine-tune, undone", lambda name: singular_factors(before(name).weight - weights[name]), False


def end_to_end(model: Model, merged: Forward, float_factors: Forward, int8_factors: Forward) -> str:
    truths = model.outputs(merged, LORA_BATCHES)
    return against(snrs(model, int8_factors, truths), snrs(model, float_factors, truths))


def by_layer(model: Model, merged: Forward, float_factors: Forward, int8_factors: Forward) -> str:
    """The mean and the worst change in a layer's SNR. Both get the float model's input, so chance plays little part."""
    gains = []

    def forward(name: str, x: Tensor) -> Tensor:
        truth = merged(name, x)
        gains.append(snr(int8_factors(name, x), truth) - snr(float_factors(name, x), truth))
        return truth

    model.outputs(forward, 1)
    return f"{fmean(gains):+.3f}, {min(gains):+.3f}"


def three_ways(model: Model, weights: dict[str, Weight], factors: dict[str, Factors]) -> Iterator[Forward]:
    """Merged into the float model, then beside the int8 weights as float factors and as int8 ones."""
    merged = {name: torch.addmm(model.weights[name], *pair) for name, pair in factors.items()}
    yield lambda name, x: F.linear(x, merged[name], model.subject.bias(name))
    for in_float in (True, False):
        loras = {name: Lora.beside(weights[name], *pair, weight_only=in_float) for name, pair in factors.items()}
        yield partial(in_8_bits, model, weights, loras)


def lora_rows(measure: Callable[..., str], model: Model) -> Iterator[tuple[str, str]]:
    weights = {name: Int8.rotated(weight.shape[1]).quantize(weight) for name, weight in model.weights.items()}
    for label, factors_of, is_scaled in lora_kinds(model):
        whole = {name: factors_of(name) for name in weights}
        for rank in RANKS:
            factors = {}
            for name, (up, down) in whole.items():
                up, down = up[:, :rank], down[:rank]
                scale = STRENGTH * model.weights[name].norm() / (up @ down).norm() if is_scaled else 1
                factors[name] = up * scale, down
            yield f"{label}, rank {rank}", measure(model, *three_ways(model, weights, factors))
