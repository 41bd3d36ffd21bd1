"""Quantizing a model or a text encoder that is already loaded."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import comfy.model_management
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ..errors import OctavoError, collect_warnings, quoted, warn_once
from ..quant.formats import Format, same_format
from ..quant.plan import Options, plan_layers
from .adapters import merge
from .copying import unload
from .linear import Layer, OctavoLinear, stored_layer
from .progress import tracked
from .state import DIFFUSION_MODEL, ModelState, state_of
from .swap import swap_layers

_WORKING_BYTES = 16  # for each value of the layer being quantized: a few float32 copies


def short_name(name: str) -> str:
    """A layer's name as files, plans and `keep_float` have it."""
    return name.removeprefix(DIFFUSION_MODEL)


def linears(patcher: Any) -> dict[str, Any]:
    """ComfyUI's own Linears and ours. A subclass from a model or another extension has a `forward` to keep."""

    def wanted(module: nn.Module) -> bool:
        return isinstance(module, OctavoLinear) or (type(module).__module__, type(module).__name__) == stock

    stock = ("comfy.ops", "Linear")
    prefix = "diffusion_model" if hasattr(patcher.model, "diffusion_model") else ""
    modules = patcher.model.get_submodule(prefix).named_modules(prefix=prefix)
    return {name: module for name, module in modules if wanted(module) and getattr(module, "weight", None) is not None}


def _unpatched(patcher: Any, name: str) -> Any:
    """A layer's weight as it was before the host or we put patches on it: a tensor, or our Layer."""
    module = patcher.model.get_submodule(name)
    if isinstance(module, OctavoLinear):
        return patcher.model.octavo_adapters.original(name)
    backup = patcher.backup.get(name + ".weight")
    return module.weight if backup is None else backup.weight


def _true_float(patcher: Any, name: str, device: torch.device) -> Tensor | None:
    """The weight with the patcher's LoRAs merged, unless it would have to come from quantized values."""
    weight, state = _unpatched(patcher, name), state_of(patcher)
    if isinstance(weight, Layer | QuantizedTensor):
        weight = state.source(name) if state else None
    return None if weight is None else merge(name, weight.to(device), patcher.patches.get(name + ".weight", ()))


def _best_float(patcher: Any, name: str, device: torch.device) -> Tensor:
    weight = _true_float(patcher, name, device)
    if weight is not None:
        return weight
    warn_once("the model was already quantized, so its layers are rounded twice. Start from the float file if you can.")
    held = _unpatched(patcher, name)
    weight = held.weight.to(device).dequantize() if isinstance(held, Layer) else held.to(device).dequantize()
    return merge(name, weight, patcher.patches.get(name + ".weight", ()))


def float_weight(patcher: Any, name: str, device: torch.device) -> Tensor:
    """A layer's float32 weight with the patcher's LoRAs merged. Do not write to it."""
    return _best_float(patcher, name, device).float()


def parent_source(patcher: Any) -> Callable[[str], Tensor | None]:
    """Reads float weights from a patcher for as long as something else keeps it in memory."""
    reference = weakref.ref(patcher)

    def source(name: str) -> Tensor | None:
        parent = reference()
        return None if parent is None else _true_float(parent, name, parent.load_device)

    return source


def make_room(shapes: Iterable[tuple[int, int]], device: torch.device) -> None:
    """Have ComfyUI free what quantizing the largest of these layers takes."""
    largest = max((rows * columns for rows, columns in shapes), default=0)
    comfy.model_management.free_memory(largest * _WORKING_BYTES, device)


def _quantized(patcher: Any, name: str, format: Format, weight_only: bool) -> Layer:
    values = _best_float(patcher, name, patcher.load_device)
    values = values if values.element_size() > 1 else values.to(torch.bfloat16)  # which holds any float8
    if not all(bound.isfinite() for bound in torch.aminmax(values)):
        raise OctavoError(f"Layer {quoted(name)} holds NaN or infinity. The model file or a LoRA on it is damaged.")
    return Layer(format.quantize(values).to(patcher.offload_device), weight_only)


@collect_warnings()
def quantize_model(parent: Any, options: Options) -> Any:
    """A new model. LoRAs that are on the parent are merged into the float weights, which are then rounded once."""
    unload(parent)
    modules, before = linears(parent), state_of(parent) or ModelState()
    shapes = {short_name(name): (module.out_features, module.in_features) for name, module in modules.items()}
    plan = plan_layers(shapes, options)
    make_room(shapes.values(), parent.load_device)
    layers, reasons, merged = {}, {}, set()
    for name in tracked(modules):
        choice, held = plan[short_name(name)], stored_layer(modules[name])
        if choice.format is None:
            reasons[name] = choice.reason
            if held is not None and choice.reason == "keep_float":
                warn_once("keep_float names layers that are already quantized, and they stay so. Use it in a loader.")
        elif held is None and isinstance(modules[name].weight, QuantizedTensor):
            reasons[name] = "already in a format that ComfyUI runs itself"
        elif held is not None and same_format(held.weight.format, choice.format):
            layers[name] = Layer(held.weight, choice.weight_only)  # its LoRAs become a branch
        else:
            layers[name] = _quantized(parent, name, choice.format, choice.weight_only)
            merged.add(name)
    from_parent, from_before = parent_source(parent), before.source
    state = ModelState(lambda name: (from_parent if name in merged else from_before)(name), before.metadata, reasons)
    return swap_layers(parent, layers, state, merged)


def quantize_clip(clip: Any, options: Options) -> Any:
    quantized = clip.clone()
    quantized.patcher = quantize_model(clip.patcher, options)
    quantized.cond_stage_model = quantized.patcher.model
    return quantized
