"""What a file for stock ComfyUI holds of a smoothed model, and what that keeps of its calibration."""

from typing import Any

import comfy.quant_ops

from ...calibration import Calibration, StockForm
from ...quant.formats import Weight, stock_support_notes
from ...units import counted
from ..model.folded import REMEDY, is_folded
from ..model.linear import Layer
from ..model.patcher import baked_layer
from ..model.state import layers_of, state_of


def _calibration_of(patcher: Any) -> Calibration | None:
    state = state_of(patcher)
    return state.notes.get("calibration") if state else None


def stock_form_of(patcher: Any) -> StockForm | None:
    """None unless the model comes straight from a calibration that smoothed it."""
    calibration = _calibration_of(patcher)
    return calibration.stock_form if calibration else None


def stock_layer(patcher: Any, name: str, form: StockForm) -> Layer:
    """A layer without smoothing, with its LoRAs baked in."""
    if name in form.unsmoothed and f"{name}.weight" not in patcher.patches:
        return patcher.model.octavo_adapters.original(name)._replace(weight=form.unsmoothed[name])
    return baked_layer(patcher, name, stock=True)


def _who_opens(weights: list[Weight], stock: bool) -> list[str]:
    saved_as_they_are = (weight for weight in weights if not weight.format.is_read_only)
    if not stock and not all(weight.stock for weight in saved_as_they_are):
        return ["Only Octavo's loaders open it."]
    newer = {weight.format for weight in weights if weight.format.stock_support}
    unknown = sorted({format.precision for format in newer if format.disk_name not in comfy.quant_ops.QUANT_ALGOS})
    if unknown:
        return ["In this ComfyUI, only Octavo's loaders open it.", *stock_support_notes(unknown)]
    return ["This ComfyUI opens it without Octavo." if newer else "ComfyUI opens it without Octavo."]


def _readers_and_gain(patcher: Any, stock: bool) -> list[str]:
    layers = layers_of(patcher)
    weights = [module.layer().weight for module in layers.values()]
    ours_alone, lines = not all(weight.stock for weight in weights), _who_opens(weights, stock)
    found = _calibration_of(patcher)
    if not (found and found.accepted):
        return lines
    gain, form = found.snr - found.plain_snr, found.stock_form
    if patched := {name for name in layers if f"{name}.weight" in patcher.patches}:
        were = counted(len(patched), "layer was", "layers were")
        # The promoted layers of an fp8 or int8 source keep even an earlier LoRA beside them.
        advice = "" if patched <= set(found.promoted) else " To keep all, put it before Calibrate."
        lines.append(f"{were} rounded again to bake in a LoRA.{advice}")
    elif not (stock and ours_alone):
        lines.append(f"It keeps all of calibration's gain, {gain:.1f} dB.")
    elif form:
        kept = form.snr - found.plain_snr
        lines.append(f"Calibration gains {kept:.1f} dB in the file, and {gain:.1f} dB in this workflow.")
    else:
        lines.append("Of the calibration it keeps only the choice of float layers.")
    return lines


def what_is_kept(patcher: Any, stock: bool) -> list[str]:
    """Sentences for the screen: who reads the saved file, how much of a calibration it has, and what it is not for."""
    lines = _readers_and_gain(patcher, stock)
    if is_folded(patcher):
        lines.append(f"Like the file that it came from, it has smoothing folded in, and is not for LoRAs. {REMEDY}")
    if is_folded(patcher) and patcher.patches:
        lines.append("The LoRA or merge that was baked in came out wrong: apply it to the original model instead.")
    return lines
