"""Octavo's precisions, calibration and mixes, against comfy-kitchen's quantizers and GGUF."""

import ctypes
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import gguf
import numpy as np
import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor
from models import Model, Table
from torch import Tensor

from comfyui_octavo.calibration import Settings
from comfyui_octavo.quant.formats import PRECISIONS, Int8, format_for
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.runtime.accuracy import sampled_powers
from comfyui_octavo.units import decibels

STOCK = "stock int8 ConvRot"
GGUF_TYPES = ("Q4_0", "Q5_0", "Q8_0")
GGML_TYPES = ("Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K")  # which the gguf package cannot write
MIX_BITS = (5.5, 7.25)
SERIES = {  # which rows of the table, and how they are drawn
    "Octavo, calibrated": (r"calibrated$", "o-"),
    "Octavo, a size_gb mix": (r"mix$", "*"),
    "comfy-kitchen's quantizer": (r"^comfy-kitchen", "s--"),
    "GGUF, float activations": (r"^GGUF", "^"),
}


def kitchen(bits: int, weight: Tensor) -> Tensor:
    """For comfy-kitchen's own Linear, by its own quantizer, with Octavo's rotation groups."""
    group = Int8.rotated(weight.shape[1]).group
    if bits < 8:
        return QuantizedTensor.from_float(weight, "AsymW4A8Int8Layout", bits=bits, convrot_groupsize=group)
    settings = {"per_channel": True, "convrot": bool(group), "convrot_groupsize": group}
    return QuantizedTensor.from_float(weight, "TensorWiseINT8Layout", **settings)


def through_gguf(type_name: str, ggml: ctypes.CDLL | None, weight: Tensor) -> Tensor:
    """Cut into rows of 256, as ComfyUI-GGUF does for odd widths. No importance matrix, as models are published."""
    kind, rows = gguf.GGMLQuantizationType[type_name], weight.float().cpu().reshape(-1, 256).numpy()
    if ggml:
        packed = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
        source, target = (ctypes.c_void_p(array.ctypes.data) for array in (rows, packed))
        ggml.ggml_quantize_chunk(int(kind), source, target, *map(ctypes.c_int64, (0, *rows.shape)), None)
    else:
        packed = gguf.quantize(rows, kind)
    return torch.from_numpy(gguf.dequantize(packed, kind)).to(weight).view(weight.shape)


def _ours(model: Model, options: Options) -> float:
    return model.score(model.outputs(model.quantized(options)))


def _theirs(model: Model, quantize: Callable[..., Tensor], *options: Any) -> float:
    return model.score(model.outputs(model.with_weights(partial(quantize, *options))))


def eight_bit_rows(model: Model) -> Iterator[tuple[str, float]]:
    yield STOCK, _theirs(model, kitchen, 8)
    for precision in (name for name in PRECISIONS if not format_for(name, 0).is_packed):
        yield f"`{precision}`", _ours(model, Options(precision))
    yield "`int8`, weight-only", _ours(model, Options(activations="float"))
    yield "Q8_0, weight-only", _theirs(model, through_gguf, "Q8_0", None)
    yield from zip(("calibrated", "calibrated, saved for stock"), model.calibrated(Settings(), "int8"), strict=True)
    yield "calibrated, `smooth` off", next(model.calibrated(Settings(smooth=False), "int8"))


def with_gain_on_stock(table: Table) -> Table:
    gains = {label: fmean(cells.values()) - fmean(table[STOCK].values()) for label, cells in table.items()}
    return {label: cells | {"mean gain on stock": f"{gains[label]:+.1f}"} for label, cells in table.items()}


def narrow_rows(model: Model, ggml: ctypes.CDLL | None) -> Iterator[tuple[str, float]]:
    """A label's second column is the bits a weight, without the rows' scales. Nothing is promoted to float."""
    settings = Settings(budget=0)
    for bits in (4, 6):
        precision, size = f"w{bits}a8", bits + 0.5
        yield f"comfy-kitchen's `{precision}` | {size}", _theirs(model, kitchen, bits)
        yield f"`{precision}` | {size}", _ours(model, Options(precision))
        made, saved = model.calibrated(settings, precision)
        yield f"`{precision}`, calibrated | {size}", made
        yield f"`{precision}`, calibrated, saved for stock | {size}", saved
    yield "`int8`, calibrated | 8.0", next(model.calibrated(settings, "int8"))
    for name in GGUF_TYPES + (GGML_TYPES if ggml else ()):
        values, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
        yield f"GGUF {name}, weight-only | {round(8 * nbytes / values, 2)}", _theirs(model, through_gguf, name, ggml)
    for size in MIX_BITS:
        yield f"a `size_gb` mix | {size}", next(model.calibrated(settings, "w6a8", size))


def by_size_with_mean(table: Table) -> Table:
    labels = sorted(table, key=lambda label: float(label.split(" | ")[1]))
    return {label: table[label] | {"mean": fmean(table[label].values())} for label in labels}


def plot(path: Path, table: Table, keys: list[str]) -> None:
    """The means of `by_size_with_mean`, against size."""
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
    rows = [(*label.split(" | "), cells["mean"]) for label, cells in table.items()]
    for name, (pattern, style) in SERIES.items():
        points = sorted((float(size), snr, label) for label, size, snr in rows if re.search(pattern, label))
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


def sampling_misses(model: Model) -> list[float]:
    """For each int8 layer, the dB between its sampled error and the full computation, on its first call."""
    quantized, misses = model.quantized(Options()), {}

    def forward(name: str, x: Tensor) -> Tensor:
        y, weight, bias = quantized(name, x), model.weights[name], model.subject.bias(name)
        if name not in misses and weight.any():  # the demo has layers of zeros, with no error to sample
            full = (y - F.linear(x, weight, bias)).square().sum()
            misses[name] = abs(decibels(float(sampled_powers(x, weight, bias, y)[0] / full)))
        return y

    model.outputs(forward, 1)
    return list(misses.values())
