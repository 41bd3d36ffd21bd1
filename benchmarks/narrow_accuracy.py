"""End-to-end SNR against size below 8 bits: comfy-kitchen's quantizer, ours, calibration, mixes and GGUF.

Needs what accuracy.py needs, and comfy-kitchen 0.2.44 or later. Nothing is promoted to float, so sizes are as named.
"""

import argparse
from collections.abc import Iterator
from statistics import fmean

import gguf
import torch
import torch.nn.functional as F
from accuracy import TRANSFORMERS, Case, Forward, demo_model, outputs, plain, transformer
from torch import Tensor

from comfyui_octavo.calibration import Settings
from comfyui_octavo.calibration.error import relative_error
from comfyui_octavo.quant.formats import Int8
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.units import decibels

GGUF_BITS = {"Q4_0": 4.5, "Q5_0": 5.5}  # the gguf package cannot write the K types
MIX_BITS = (5.5, 7.25)


def kitchen(case: Case, bits: int) -> Forward:
    """comfy-kitchen's own quantizer and Linear, on the same layers and with the same rotation groups."""
    from comfy_kitchen.tensor import QuantizedTensor

    def quantize(weight: Tensor) -> Tensor:
        group = Int8.rotated(weight.shape[1]).group
        return QuantizedTensor.from_float(weight.detach(), "AsymW4A8Int8Layout", bits=bits, convrot_groupsize=group)

    weights = {name: quantize(case.subject.weight(name)) for name in case.names}
    return lambda name, x: F.linear(x, weights[name], case.subject.bias(name))


def through_gguf(case: Case, type_name: str) -> Forward:
    """With float activations."""
    kind = gguf.GGMLQuantizationType[type_name]

    def rounded(weight: Tensor) -> Tensor:
        return torch.from_numpy(gguf.dequantize(gguf.quantize(weight.detach().cpu().numpy(), kind), kind)).to(weight)

    weights = {name: rounded(case.subject.weight(name)) for name in case.names}
    return lambda name, x: F.linear(x, weights[name], case.subject.bias(name))


def methods(case: Case) -> Iterator[tuple[str, float, list[Tensor]]]:
    """Each method's name, its bits a weight without the rows' scales, and its outputs."""
    settings = Settings(budget=0)
    for bits in (4, 6):
        precision, size = f"w{bits}a8", bits + 0.5
        yield f"comfy-kitchen's `{precision}`", size, outputs(case, kitchen(case, bits), case.names)
        yield f"`{precision}`", size, outputs(case, plain(case, Options(precision)), case.names)
        made, saved = case.calibrated(settings, precision, 0)
        yield f"`{precision}`, calibrated", size, made
        yield f"`{precision}`, calibrated, saved for stock", size, saved
    yield "`int8`, calibrated", 8.0, next(case.calibrated(settings, "int8", 0))
    for type_name, size in GGUF_BITS.items():
        yield f"GGUF {type_name}, weight-only", size, outputs(case, through_gguf(case, type_name), case.names)
    for size in MIX_BITS:
        yield "a `size_gb` mix", size, next(case.calibrated(settings, "w6a8", size))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = ["demo", *TRANSFORMERS]
    parser.add_argument("--models", nargs="+", choices=known, default=known)
    keys = parser.parse_args().models
    table: dict[tuple[float, str], list[float]] = {}
    for key in keys:
        case = demo_model() if key == "demo" else transformer(key)
        truths = [test() for test in case.tests]
        for label, size, results in methods(case):
            snr = fmean(decibels(relative_error(*pair)) for pair in zip(results, truths, strict=True))
            table.setdefault((size, label), []).append(snr)
            print(f"{key}: {label}, {size} bits: {snr:.2f} dB", flush=True)
    print(f"\n| SNR, dB | bits a weight | {' | '.join(keys)} | mean |\n|---|{'---:|' * (len(keys) + 2)}")
    for (size, label), row in sorted(table.items(), key=lambda item: item[0][0]):
        print(f"| {label} | {size} | {' | '.join(f'{snr:.1f}' for snr in row)} | {fmean(row):.1f} |")


if __name__ == "__main__":
    main()
