"""What quantizing did to each layer of a model, and that as text."""

import math
from collections import Counter
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

import torch

from ..calibration import Calibration
from ..errors import OctavoError, quoted
from ..host.measure.monitor import acceleration
from ..host.model.linear import OctavoLinear
from ..host.model.outline import linears
from ..host.model.state import ModelState, layers_of, source_bytes, state_of
from ..host.model.warnings import warnings_of
from ..host.protocols import Patcher
from ..host.targets import short_name
from ..host.ui.progress import tracked
from ..quant.formats import Narrow, Weight
from ..quant.plan import why_not_packed
from ..runtime.accuracy import relative_error
from ..units import byte_size, counted, decibels, in_words

ACTIVATIONS, WEIGHTS, ESTIMATE = "activations", "weights", "estimate"
BASES = {
    ACTIVATIONS: "measured on activations",
    WEIGHTS: "measured on weights alone",
    ESTIMATE: "estimated from the weights' format and step sizes (the float weights are not at hand)",
}
_WORST = 8
_GOOD_LAYER = {"int8": 38, "w6a8": 34, "w4a8": 23}  # dB, by precision
_GOOD_OTHERWISE = 30


class Row(NamedTuple):
    """One Linear."""

    name: str
    format: str
    path: str  # how it runs and why, or why it was left
    bytes: int
    weights: int
    basis: str | None = None  # a key of BASES; None for a layer that was left as it was
    snr: float = math.inf
    promoted: bool = False
    harm: float | None = None  # its share of the output's error before promotion, if calibration measured that
    fallback: str | None = None  # why it is wider than the model's precision


def _table(lines: list[tuple[str, ...]], alignment: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    cells = (zip(line, alignment, widths, strict=True) for line in lines)
    return ["  ".join(f"{cell:{side}{width}}" for cell, side, width in line).rstrip() for line in cells]


def _judged(snr: float) -> str:
    return f"{snr:.1f} dB ({in_words(snr)})"


def _judged_layers(rows: list[Row]) -> str:
    """Their median, against what their commonest precision usually gives."""
    snr, [(format, _)] = median(row.snr for row in rows), Counter(row.format for row in rows).most_common(1)
    is_good = round(snr) >= _GOOD_LAYER.get(format.split()[0], _GOOD_OTHERWISE)
    return f"{snr:.1f} dB ({'good' if is_good else 'low'} for {format})"


@dataclass(frozen=True)
class Report:
    model: str
    rows: list[Row]
    bytes: int  # of the whole model
    source_bytes: int  # of the model in the file that was loaded
    calibration: Calibration | None
    patched: int  # quantized layers with a LoRA or another patch on top
    acceleration: list[str]  # what OctavoAccelerate does, if it is on the model
    warnings: list[str]

    @property
    def quantized(self) -> list[Row]:
        return [row for row in self.rows if row.basis]

    @property
    def worst(self) -> list[Row]:
        return sorted(self.quantized, key=lambda row: row.snr)[:_WORST]

    def totals(self) -> list[str]:
        formats = Counter(row.format for row in self.quantized)
        counts = [f"{count} in {format}" for format, count in formats.items()]
        counts.append(f"{len(self.rows) - len(self.quantized)} left as they were")
        fallbacks = Counter(row.fallback for row in self.rows if row.fallback)
        lines = [
            f"Size: {byte_size(self.bytes)}, from {byte_size(self.source_bytes)} as loaded",
            f"Linears: {', '.join(counts)}",
            *(f"Wider than the rest: {counted(count, 'layer')}, because {why}" for why, count in fallbacks.items()),
            *(f"Path of {count}: {path}" for path, count in Counter(row.path for row in self.quantized).items()),
        ]
        if (found := self.calibration) and found.accepted:
            lines.append(f"Output SNR on fresh noise: {_judged(found.snr)}, from {found.plain_snr:.1f} dB uncalibrated")
        elif found:
            lines.append(f"Output SNR on fresh noise: {_judged(found.snr)}. Calibration did no better, and was dropped")
        if found and found.stock_form:
            lines.append(f"Output SNR of its file for stock ComfyUI: {_judged(found.stock_form.snr)}")
        if promoted := [row for row in self.rows if row.promoted]:
            share = sum(row.weights for row in promoted) / sum(r.weights for r in self.rows if r.basis or r.promoted)
            layers = counted(len(promoted), "layer")
            lines.append(f"Promoted to float or weight-only: {layers}, {share:.1%} of the weights")
        for basis, meaning in BASES.items():
            if rows := [row for row in self.rows if row.basis == basis]:
                lines.append(f"Median SNR of {counted(len(rows), 'layer')}: {_judged_layers(rows)}, {meaning}")
        if self.patched:
            carry = counted(self.patched, "quantized layer carries", "quantized layers carry")
            lines.append(f"{carry} a LoRA or patch, which these SNRs leave out")
        return lines

    def text(self) -> str:
        def cells(row: Row) -> tuple[str, ...]:
            snr, harm = f"{row.snr:.1f}" if row.basis else "-", "-" if row.harm is None else f"{row.harm:.1%}"
            return row.name, row.format, byte_size(row.bytes), snr, row.basis or "-", harm, row.path

        head = ("layer", "format", "size", "SNR dB", "basis", "harm", "path")
        lines = [f"Octavo report: {self.model}", *(f"Warning: {text}" for text in self.warnings), *self.totals()]
        if any(row.harm is not None for row in self.rows):
            lines.append("Harm is a layer's estimated share of the output's error, before any layer was promoted")
        if self.acceleration:
            lines += ["", "Accelerate", *self.acceleration]
        if self.worst:
            lines += ["", "Worst layers", *_table([line[:-1] for line in (head, *map(cells, self.worst))], "<<>><>")]
        return "\n".join([*lines, "", "All Linears", *_table([head, *map(cells, self.rows)], "<<>><><")])


def _measure(patcher: Patcher, state: ModelState, name: str, weight: Weight) -> tuple[str, float]:
    calibration = state.notes.get("calibration")
    if calibration and name in calibration.layer_snr:
        return ACTIVATIONS, calibration.layer_snr[name]
    source = state.source(name)
    if source is None:
        return ESTIMATE, decibels(weight.format.estimated_error(weight.to("cpu")))
    return WEIGHTS, decibels(
        relative_error(weight.to(patcher.load_device).dequantize(), source.to(patcher.load_device))
    )


def _row(patcher: Patcher, state: ModelState, name: str, module: Any, narrow: str | None) -> Row:
    """`narrow` is the model's precision, if that is w4a8 or w6a8."""
    calibration = state.notes.get("calibration")
    harm = calibration.harm.get(name) if calibration else None
    promoted = calibration is not None and name in calibration.promoted
    label, weights = short_name(name), module.in_features * module.out_features
    label = label if label.isprintable() else quoted(label)
    if not isinstance(module, OctavoLinear):
        format = getattr(module, "quant_format", None) or str(module.weight.dtype).removeprefix("torch.")
        stored = sum(tensor.nbytes for key, tensor in module.state_dict().items() if key.startswith("weight"))
        path = f"ComfyUI's own Linear ({state.reasons.get(name) or 'not quantized'})"
        return Row(label, format, path, stored, weights, promoted=promoted, harm=harm)
    weight, weight_only = patcher.model.octavo_adapters.original(name)
    traits = ["smoothed"] * (weight.smooth is not None) + ["weight-only"] * weight_only
    format, path = " ".join([weight.format.precision, *traits]), module.path(patcher.load_device)
    measured = state.notes.setdefault("errors", {})  # a report is made at every run, and measuring reads the file
    if name not in measured:
        measured[name] = _measure(patcher, state, name, weight)
    basis, snr = measured[name]
    fallback = why_not_packed(short_name(name), module.in_features, narrow) if narrow else None
    fallback = None if weight.format.is_packed else fallback
    return Row(label, format, path, weight.nbytes, weights, basis, snr, promoted, harm, fallback)


@torch.no_grad()
def report_of(patcher: Patcher) -> Report:
    accelerated, warnings = acceleration(patcher), warnings_of(patcher)
    if not (state_of(patcher) or accelerated or warnings):
        raise OctavoError(
            "This model did not come from Octavo, so there is nothing to report. "
            "Connect Accelerate (Octavo), or one of Octavo's loaders or quantizing nodes."
        )
    state = state_of(patcher) or ModelState()
    modules = linears(patcher)
    formats = (module.layer().weight.format for module in layers_of(patcher).values())
    narrow = next((format.precision for format in formats if isinstance(format, Narrow)), None)
    rows = [_row(patcher, state, name, modules[name], narrow) for name in tracked(modules)]
    patched = sum(isinstance(modules[name], OctavoLinear) and name + ".weight" in patcher.patches for name in modules)
    calibration = state.notes.get("calibration")
    kind = type(patcher.model).__name__
    sizes = patcher.model_size(), source_bytes(patcher)
    return Report(kind, rows, *sizes, calibration, patched, accelerated, warnings)
