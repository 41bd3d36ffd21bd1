"""The accuracy of 8-bit attention on the demo model and three trained transformers.

    python benchmarks/attention_accuracy.py models --save calls.safetensors    # on a CPU
    python benchmarks/attention_accuracy.py calls calls.safetensors            # on a GPU

`models` gives each model's end-to-end SNR in int8 with exact and with 8-bit attention, by the kernels' torch
reference, and saves some of its attention calls. `calls` runs those on each of the GPU's back ends. The first needs
`pip install transformers scikit-image`, and downloads 0.7 GB of models from Hugging Face.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any
from unittest import mock

import accuracy
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from comfyui_octavo.calibration import Subject
from comfyui_octavo.host.locate import start_comfyui
from comfyui_octavo.kernels.hardware import gpu_of
from comfyui_octavo.kernels.reference import attention_torch
from comfyui_octavo.quant.plan import Options, plan_layers
from comfyui_octavo.runtime.accuracy import relative_error
from comfyui_octavo.runtime.attention import backends
from comfyui_octavo.runtime.attention.check import accuracy_of
from comfyui_octavo.units import decibels

REPOSITORIES = accuracy.TRANSFORMERS | {"vit": "google/vit-base-patch16-224"}
MODELS = ("demo", "vit", "dinov2", "smollm2")
PHOTOS = "chelsea.png coffee.png astronaut.png rocket.jpg"
SIDES = {"vit": 512, "dinov2": 448}  # 1,025 tokens each
TOKENS = 1024
FEWEST_KEYS = 128  # leaves out the attention among the demo's two prompt tokens
SAVED_CALLS, SAVED_QUERIES = 8, 128

_exact = F.scaled_dot_product_attention


def snr(result: Tensor, truth: Tensor) -> float:
    return decibels(relative_error(result, truth))


def case_of(key: str) -> accuracy.Case:
    if key == "demo":
        return accuracy.demo_model()
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(REPOSITORIES[key], dtype=torch.float32).eval()
    inputs: list[dict[str, Any]]
    if key in SIDES:
        resized = {"interpolate_pos_encoding": True} if key == "vit" else {}
        inputs = [photo | resized for photo in accuracy.photos(PHOTOS, SIDES[key])]
    else:
        tokenizer = AutoTokenizer.from_pretrained(REPOSITORIES[key])
        texts = [" ".join(text.split()) for _, text in sorted(topics.items()) if len(text) > 8000][:4]
        inputs = [{"input_ids": torch.tensor([tokenizer(text).input_ids[:TOKENS]])} for text in texts]
    subject = Subject.of(model)
    names = [name for name, choice in plan_layers(accuracy.shapes(subject), Options()).items() if choice.format]
    tests = [partial(lambda item: model(**item)[0], item) for item in inputs]
    return accuracy.Case(subject, names, tests, calibrated=lambda *_: iter(()))


def with_attention(attention: Callable[..., Tensor], run: Callable[[], Any]) -> Any:
    with mock.patch.object(F, "scaled_dot_product_attention", attention):
        return run()


def eight_bit(checked: bool, kept: list[bool], q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> Tensor:
    """torch's attention function in 8 bits, unless it is `checked` and too far off. `kept` is told which it was."""
    truth, bias = _exact(q, k, v, *args, **options), None
    if k.shape[2] < FEWEST_KEYS:
        return truth
    if options.get("is_causal"):
        bias = torch.full((q.shape[2], k.shape[2]), -torch.inf).triu(1)
    result = attention_torch.attention(q, k, v, options.get("scale") or q.shape[3] ** -0.5, bias)
    kept.append(not checked or accuracy_of(result, truth).is_enough)
    return result if kept[-1] else truth


def some_calls(key: str, run: Callable[[], Tensor]) -> dict[str, Tensor]:
    """One head each of calls spread over the run. Of a causal call: its last queries, and the keys before them."""
    calls: list[list[Tensor]] = []

    def record(q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> Tensor:
        head = len(calls) % q.shape[1]
        key_head = head * k.shape[1] // q.shape[1]
        if options.get("is_causal"):
            queries, keys = slice(-SAVED_QUERIES, None), slice(-SAVED_QUERIES)
        else:
            queries, keys = slice(None, None, max(1, q.shape[2] // SAVED_QUERIES)), slice(None)
        parts = q[0, head, queries], k[0, key_head, keys], v[0, key_head, keys]
        if k.shape[2] >= FEWEST_KEYS:
            calls.append([part.bfloat16().contiguous()[None, None] for part in parts])
        return _exact(q, k, v, *args, **options)

    with_attention(record, run)
    chosen = torch.linspace(0, len(calls) - 1, SAVED_CALLS).round().int().tolist()
    return {f"{key}.{index}.{name}": x for index in chosen for name, x in zip("qkv", calls[index], strict=True)}


def measure_models(keys: list[str], save: Path | None) -> None:
    start_comfyui_with_torch_attention()
    saved: dict[str, Tensor] = {}
    for key in keys:
        case = case_of(key)
        truths = [test() for test in case.tests]
        in_int8 = partial(accuracy.outputs, case, accuracy.plain(case, Options()), case.names)
        print(f"{key}: exact: {fmean(map(snr, in_int8(), truths)):.1f} dB", flush=True)
        for label, checked in (("8-bit, unchecked", False), ("8-bit", True)):
            kept: list[bool] = []
            results = with_attention(partial(eight_bit, checked, kept), in_int8)
            print(
                f"{key}: {label}: {fmean(map(snr, results, truths)):.1f} dB in {fmean(kept):.0%} of calls", flush=True
            )
        saved |= some_calls(key, case.tests[0])
    if save:
        save_file(saved, save)


def start_comfyui_with_torch_attention() -> None:
    """On a CPU, ComfyUI would otherwise use an attention of its own."""
    start_comfyui()
    from comfy.cli_args import args

    args.use_pytorch_cross_attention = True


def measure_calls(path: Path) -> None:
    tensors, snrs = load_file(path, "cuda"), defaultdict(list)
    for call in sorted({name.rpartition(".")[0] for name in tensors}):
        qkv = [tensors[f"{call}.{name}"] for name in "qkv"]
        scale = qkv[0].shape[3] ** -0.5
        truth = backends.exact([x.double() for x in qkv], scale, None)
        for backend in backends.supported(gpu_of(truth.device)):
            snrs[call.partition(".")[0], backend.name].append(snr(backend.attend(list(qkv), scale, None), truth))
    for (key, name), values in snrs.items():
        print(f"{key}: {name}: mean {fmean(values):.1f} dB, worst {min(values):.1f}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    models = commands.add_parser("models")
    models.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    models.add_argument("--save", type=Path, help="a file for the calls")
    commands.add_parser("calls").add_argument("file", type=Path)
    args = parser.parse_args()
    if args.command == "models":
        measure_models(args.only, args.save)
    else:
        measure_calls(args.file)


if __name__ == "__main__":
    main()
