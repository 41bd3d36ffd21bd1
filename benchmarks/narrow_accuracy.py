"""End-to-end SNR against size below 8 bits: comfy-kitchen's quantizer, ours, calibration, mixes and GGUF.

Needs what accuracy.py needs, and comfy-kitchen 0.2.44 or later. Nothing is promoted to float, so sizes are as named.
"""

import argparse
import ctypes
import re
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import gguf
import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F
from accuracy import TRANSFORMERS, Case, Forward, demo_model, outputs, plain, transformer
from torch import Tensor

from comfyui_octavo.calibration import Settings
from comfyui_octavo.quant.formats import Int8
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.runtime.accuracy import relative_error
from comfyui_octavo.units import decibels

GGUF_TYPES = ("Q4_0", "Q5_0", "Q8_0")
GGML_TYPES = ("Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K")  # which the gguf package cannot write
MIX_BITS = (5.5, 7.25)
SERIES = {  # which rows of the table, and how they are drawn
    "Octavo, calibrated": (r"calibrated$", "o-"),
    "Octavo, a size_gb mix": (r"mix$", "*"),
    "comfy-kitchen's quantizer": (r"^comfy-kitchen", "s--"),
    "GGUF, float activations": (r"^GGUF", "^"),
}


def kitchen(case: Case, bits: int) -> Forward:
    """comfy-kitchen's own quantizer and Linear, on the same layers and with the same rotation groups."""
    from comfy_kitchen.tensor import QuantizedTensor

    def quantize(weight: Tensor) -> Tensor:
        group = Int8.rotated(weight.shape[1]).group
        return QuantizedTensor.from_float(weight.detach(), "AsymW4A8Int8Layout", bits=bits, convrot_groupsize=group)

    weights = {name: quantize(case.subject.weight(name)) for name in case.names}
    return lambda name, x: F.linear(x, weights[name], case.subject.bias(name))


def ggml_quantize(ggml: ctypes.CDLL, rows: np.ndarray, kind: gguf.GGMLQuantizationType) -> np.ndarray:
    """llama.cpp's own quantizer, without an importance matrix, as diffusion models are published."""
    packed = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
    source, target = (ctypes.c_void_p(array.ctypes.data) for array in (rows, packed))
    ggml.ggml_quantize_chunk(int(kind), source, target, *map(ctypes.c_int64, (0, *rows.shape)), None)
    return packed


def through_gguf(case: Case, type_name: str, ggml: ctypes.CDLL | None) -> Forward:
    """With float activations. Each weight is cut into rows of 256, as ComfyUI-GGUF does for odd widths."""
    kind = gguf.GGMLQuantizationType[type_name]

    def rounded(weight: Tensor) -> Tensor:
        rows = weight.detach().float().cpu().reshape(-1, 256).numpy()
        packed = ggml_quantize(ggml, rows, kind) if ggml else gguf.quantize(rows, kind)
        return torch.from_numpy(gguf.dequantize(packed, kind)).to(weight).view(weight.shape)

    weights = {name: rounded(case.subject.weight(name)) for name in case.names}
    return lambda name, x: F.linear(x, weights[name], case.subject.bias(name))


def methods(case: Case, ggml: ctypes.CDLL | None) -> Iterator[tuple[str, float, list[Tensor]]]:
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
    for type_name in GGUF_TYPES + (GGML_TYPES if ggml else ()):
        values, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
        results = outputs(case, through_gguf(case, type_name, ggml), case.names)
        yield f"GGUF {type_name}, weight-only", round(8 * nbytes / values, 2), results
    for size in MIX_BITS:
        yield "a `size_gb` mix", size, next(case.calibrated(settings, "w6a8", size))


def plot(path: Path, table: dict[tuple[float, str], list[float]], keys: list[str]) -> None:
    figure, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
    for name, (pattern, style) in SERIES.items():
        points = sorted((size, fmean(row), label) for (size, label), row in table.items() if re.search(pattern, label))
        axes.plot([point[0] for point in points], [point[1] for point in points], style, label=name)
        for size, snr, label in points:
            if label.startswith("GGUF"):
                type_name = label.split()[1].rstrip(",")
                offset, side = (-6, "right") if type_name == "IQ4_XS" else (6, "left")  # Q4_K is just right of it
                axes.annotate(type_name, (size, snr), (offset, -3), textcoords="offset points", size=8, ha=side)
    axes.set(xlabel="bits a weight", ylabel=f"SNR, dB (mean of {', '.join(keys)})")
    axes.margins(x=0.1)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = ["demo", *TRANSFORMERS]
    parser.add_argument("--models", nargs="+", choices=known, default=known)
    parser.add_argument("--ggml", type=ctypes.CDLL, help="llama.cpp's libggml-base, for GGUF's K and IQ types")
    parser.add_argument("--plot", type=Path, help="a PNG file for the means against size")
    args = parser.parse_args()
    keys = args.models
    table: dict[tuple[float, str], list[float]] = {}
    for key in keys:
        case = demo_model() if key == "demo" else transformer(key)
        truths = [test() for test in case.tests]
        for label, size, results in methods(case, args.ggml):
            snr = fmean(decibels(relative_error(*pair)) for pair in zip(results, truths, strict=True))
            table.setdefault((size, label), []).append(snr)
            print(f"{key}: {label}, {size} bits: {snr:.2f} dB", flush=True)
    print(f"\n| SNR, dB | bits a weight | {' | '.join(keys)} | mean |\n|---|{'---:|' * (len(keys) + 2)}")
    for (size, label), row in sorted(table.items(), key=lambda item: item[0][0]):
        print(f"| {label} | {size} | {' | '.join(f'{snr:.1f}' for snr in row)} | {fmean(row):.1f} |")
    if args.plot:
        plot(args.plot, table, keys)


if __name__ == "__main__":
    main()
