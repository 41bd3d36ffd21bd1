"""Quantizing a model or a text encoder that is already loaded."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ...errors import collect_warnings, warn_once
from ...quant.formats import Format, can_stay
from ...quant.plan import KEEP_FLOAT, Choice, Options, count_reasons, leave_floats, plan_layers
from ...quant.recipe import is_calibrated_file
from ...units import counted
from .. import compat
from ..lora.merging import check_finite, merge
from ..protocols import Clip, Patcher
from ..targets import short_name, with_patcher
from .copying import foreign_weights, unload
from .jobs import run_jobs
from .linear import Layer, OctavoLinear, is_quantized, stored_layer
from .outline import linears, shape_of
from .state import ModelState, layers_of, source_metadata, state_of
from .swap import swap_layers, unchanged

QUANTIZE_NODE = "quantize_node"
"""A key of `ModelState.notes`: a Quantize node rounded this model's layers."""


def _unpatched(patcher: Patcher, name: str) -> Any:
    """A layer's weight as it was before the host or we put patches on it: a tensor, or our Layer."""
    module = patcher.model.get_submodule(name)
    if isinstance(module, OctavoLinear):
        return patcher.model.octavo_adapters.original(name)
    backup = patcher.backup.get(name + ".weight")
    return module.weight if backup is None else backup.weight


def _true_float(patcher: Patcher, name: str, device: torch.device) -> Tensor | None:
    """The weight with the patcher's LoRAs merged, unless it would have to come from quantized values."""
    weight, state = _unpatched(patcher, name), state_of(patcher)
    if isinstance(weight, Layer | QuantizedTensor):
        weight = state.source(name) if state else None
    if weight is None:
        return None
    return merge(name, compat.read_weight(weight, device), patcher.patches.get(name + ".weight", ()))


def _best_float(patcher: Patcher, name: str, device: torch.device) -> Tensor:
    weight = _true_float(patcher, name, device)
    if weight is not None:
        return weight
    warn_once("the model was already quantized, so its layers are rounded twice. Start from the float file if you can.")
    return held_weight(patcher, name, device)


def held_weight(patcher: Patcher, name: str, device: torch.device) -> Tensor:
    """The values that a layer holds, quantized or not, with the patcher's LoRAs merged. Do not write to them."""
    held = _unpatched(patcher, name)
    weight: Any = (held.weight if isinstance(held, Layer) else held).to(device)
    weight = weight.dequantize() if isinstance(held, Layer | QuantizedTensor) else weight
    return merge(name, weight, patcher.patches.get(name + ".weight", ()))


def source_after(patcher: Patcher, merged: Iterable[str]) -> Callable[[str], Tensor | None]:
    """The float weights of a model made from this one, whose LoRAs are in the `merged` layers and still on the rest.

    The merged ones are read from the patcher for as long as something else keeps it in memory.
    """
    reference, names, before = weakref.ref(patcher), set(merged), (state_of(patcher) or ModelState()).source

    def source(name: str) -> Tensor | None:
        if name not in names:
            return before(name)
        parent = reference()
        return None if parent is None else _true_float(parent, name, parent.load_device)

    return source


def _quantized(patcher: Patcher, name: str, format: Format, weight_only: bool) -> Layer:
    values = _best_float(patcher, name, patcher.load_device)
    values = values if values.element_size() > 1 else values.to(torch.bfloat16)  # which holds any float8
    check_finite(name, values)
    return Layer(format.quantize(values).to(patcher.offload_device), weight_only)


def plan_modules(patcher: Patcher, options: Options) -> dict[str, Choice]:
    """A choice for each Linear, by its full name. Those that are left as they are have no format."""
    modules = linears(patcher)
    quantized = {short_name(name) for name, module in modules.items() if is_quantized(module)}
    choices = plan_layers({short_name(name): shape_of(module) for name, module in modules.items()}, options)
    choices = leave_floats(choices, quantized, calibrated=is_calibrated_model(patcher))
    if any(choices[name].reason == KEEP_FLOAT for name in quantized):
        warn_once("keep_float names layers that are already quantized, and they stay so. Use it in a loader.")
    plan = {name: choices[short_name(name)] for name in modules}
    for name, module in modules.items():
        if plan[name].format and is_quantized(module) and stored_layer(module) is None:
            plan[name] = Choice(None, reason="already in a format that ComfyUI runs itself")
    return plan


def is_calibrated_model(patcher: Patcher) -> bool:
    """Whether it comes from Calibrate, or from a file or a smoothing recipe that did."""
    state = state_of(patcher) or ModelState()
    smoothed = any(module.layer().weight.smooth is not None for module in layers_of(patcher).values())
    return smoothed or state.is_calibrated or is_calibrated_file(source_metadata(patcher))


def has_float_source(patcher: Patcher, name: str) -> bool:
    """Whether the float weight that a quantized layer was made from can still be read."""
    state = state_of(patcher)
    return state is not None and state.source(name) is not None


def _stays(parent: Patcher, name: str, held: Format, wanted: Format) -> bool:
    """A packed layer is widened only from its float weight. From its own values it would just take more memory."""
    return held.precision == wanted.precision or (can_stay(held, wanted) and not has_float_source(parent, name))


def _say_what_became_of(held: Mapping[str, Layer], layers: Mapping[str, Layer], precision: str) -> None:
    """Warn of the layers that were quantized before, and were `held`, if they changed or could not."""
    changed, stayed = [], []
    for name, layer in held.items():
        before, after = layer.weight.format, layers[name].weight.format
        if before.precision != after.precision:
            changed.append(before.precision)
        elif before.is_packed and before.precision != precision:
            stayed.append(before.precision)

    def listed(precisions: list[str]) -> str:
        return f"{counted(len(precisions), 'layer')} of {' and '.join(sorted(set(precisions)))}"

    if changed:
        warn_once(
            f"the model was already quantized, and this node changes {listed(changed)} to {precision}. "
            "Choose the precision in one node only."
        )
    if stayed:
        warn_once(
            f"{listed(stayed)} will stay so: without the float weights, {precision} would be no more accurate, and "
            f"no smaller. For {precision}, open a float file of the model with an Octavo loader."
        )


@collect_warnings()
def quantize_model(parent: Patcher, options: Options) -> Patcher:
    """A new model. LoRAs that are on the parent are merged into the float weights, which are then rounded once."""
    if why := foreign_weights(parent):
        return unchanged(parent, f"{why}. To quantize it, open its file with Octavo's loader")
    modules, before = linears(parent), state_of(parent) or ModelState()
    if not modules:
        return unchanged(parent, "it has no Linear layers of ComfyUI's own")
    plan, is_calibrated = plan_modules(parent, options), is_calibrated_model(parent)
    wanted = {name: choice.format for name, choice in plan.items() if choice.format}
    if not wanted:
        warn_once(f"no layer was quantized ({count_reasons(choice.reason for choice in plan.values())}).")
    unload(parent)
    held = {name: layer for name in wanted if is_quantized(modules[name]) and (layer := stored_layer(modules[name]))}
    staying = {name: layer for name, layer in held.items() if _stays(parent, name, layer.weight.format, wanted[name])}
    if any(layer.weight_only for layer in staying.values()) and not options.weight_only and not is_calibrated:
        warn_once("layers that already had float activations keep them. Start from the float model to change.")
    merged = {name: shape_of(modules[name]) for name in wanted if name not in staying}  # the others' LoRAs stay beside
    layers = run_jobs(
        lambda name: _quantized(parent, name, wanted[name], options.weight_only), merged, parent.load_device
    )
    layers |= {name: Layer(weight, only or options.weight_only) for name, (weight, only) in staying.items()}
    _say_what_became_of(held, layers, options.precision)
    if merged and is_calibrated:
        warn_once(f"quantizing to {options.precision} discards the calibration. Calibrate in that precision instead.")
    ours = layers_of(parent)
    runs_as_before = not merged and all(
        name in ours and ours[name].layer().weight_only == layer.weight_only for name, layer in layers.items()
    )
    is_as_asked = all(layer.weight.format.precision == wanted[name].precision for name, layer in layers.items())
    if layers and runs_as_before and is_as_asked:
        warn_once(f"the model is already {options.precision}, so quantizing it again changes nothing. Remove the node.")
    state = ModelState(
        source=source_after(parent, merged),
        metadata=before.metadata,
        reasons={name: choice.reason for name, choice in plan.items() if name not in wanted},
        notes=dict(before.notes) if runs_as_before else {QUANTIZE_NODE: True},
        on_trial=frozenset() if options.weight_only else before.on_trial.difference(merged),
    )
    return swap_layers(parent, layers, state, merged)


def quantize_clip(clip: Clip, options: Options) -> Clip:
    """As `quantize_model`, for a text encoder."""
    return with_patcher(clip.clone(), quantize_model(clip.patcher, options))
