"""Taking over the layers of a model that another loader opened. All the nodes that do so share the one result."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ...errors import collect_warnings, warn_once
from ...quant.formats import AS_SAVED
from ...units import counted
from .. import compat
from ..protocols import Patcher
from . import gguf_extension
from .copying import foreign_weights, unload
from .int8_layers import int8_layers, runs_natively, stock_weight
from .linear import Layer, OctavoLinear, is_quantized, stored_layer
from .outline import linears
from .parent_guard import hooks_on
from .state import ModelState, state_of
from .swap import Base, base_if_any, derive, unchanged

_ATOMS = (type(None), bool, int, float, str)
_SAMPLED_ROWS = 16


class _Shared(NamedTuple):
    fingerprint: list[Hashable]  # of the parent's model
    base: Base | None  # None if there was nothing to take over
    warnings: list[str]  # from making it, which each node that shares it gives again


_shared: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, _Shared]] = weakref.WeakKeyDictionary()
"""By the parent's model. They last as long as it does, since ComfyUI drops a node's result before it makes the next."""


def _some_values(tensor: Tensor) -> Hashable:
    """Of a float matrix that may be written to in place, since its int8 copy would not follow."""
    is_float = type(tensor) is nn.Parameter and tensor.is_floating_point() and tensor.itemsize > 1
    if not is_float or tensor.dim() != 2 or tensor.is_meta or compat.is_read_only(tensor):
        return None
    return tuple(tensor[:: max(1, len(tensor) // _SAMPLED_ROWS), :2].flatten().tolist())


def _identity(value: Any) -> Hashable:
    if isinstance(value, _ATOMS):
        return value
    if isinstance(value, Tensor):
        return (compat.codes_of(value) if isinstance(value, QuantizedTensor) else value).data_ptr(), _some_values(value)
    if isinstance(value, dict):
        return tuple((key, _identity(item)) for key, item in value.items())
    return tuple(map(_identity, value)) if isinstance(value, list | tuple) else id(value)


def _fingerprint(model: nn.Module) -> list[Hashable]:
    """Changes when a node alters the model itself and not its patcher, or when its weights move to other memory."""
    return [
        (type(module), name, _identity(value))
        for module in model.modules()
        for name, value in vars(module).items()
        if value is not None and not (isinstance(value, dict | set) and not value)
        if not compat.is_load_state(module, name)
    ]


def may_be_stored(module: Any) -> bool:
    quantized = isinstance(module.weight, QuantizedTensor) or module.weight.element_size() == 1
    return quantized and not isinstance(module, OctavoLinear)


def _say_what_is_left(parent: Patcher, modules: list[Any]) -> None:
    left = (module for module in modules if is_quantized(module) and not runs_natively(module, parent.load_device))
    kinds = Counter((getattr(module, "quant_format", "another format"), bool(stock_weight(module))) for module in left)
    for (format, int8_takes_it), count in kinds.items():
        layers = f"ComfyUI's own kernels run {counted(count, 'layer')} of {format}"
        if int8_takes_it:
            warn_once(f"{layers}. For Octavo's, set Accelerate's precision to int8.")
        else:
            warn_once(f"{layers}, which Octavo's cannot take.")


def _as_saved(parent: Patcher) -> tuple[dict[str, Layer], ModelState]:
    layers, reasons = {}, {}
    for name, module in linears(parent).items():
        if (layer := stored_layer(module)) is not None:
            layers[name] = layer
        elif may_be_stored(module):
            reasons[name] = "already in a format that ComfyUI runs itself"
        else:
            reasons[name] = "float in the file"
    _say_what_is_left(parent, [module for name, module in linears(parent).items() if name not in layers])
    return layers, ModelState(reasons=reasons)


def in_int8(parent: Patcher) -> tuple[dict[str, Layer], ModelState]:
    """No layers if the model is Octavo's, and in int8 already."""
    modules, before = linears(parent, with_gguf=True), state_of(parent) or ModelState()
    layers, on_trial, reasons = int8_layers(parent, modules)
    _say_what_is_left(parent, [module for name, module in modules.items() if name not in layers])
    ours = {name: module.layer().weight.format for name, module in modules.items() if isinstance(module, OctavoLinear)}
    if on_trial == before.on_trial and ours == {name: layer.weight.format for name, layer in layers.items()}:
        return {}, before
    were_float = (name for name in layers if name not in ours and not may_be_stored(modules[name]))
    floats, earlier = {name: modules[name].weight for name in were_float}, before.source

    def source(name: str) -> Tensor | None:
        return gguf_extension.readable(floats[name], torch.float32) if name in floats else earlier(name)

    return layers, ModelState(source=source, reasons=reasons, on_trial=frozenset(on_trial))


def _new_base(parent: Patcher, precision: str) -> Base | None:
    layers, state = _as_saved(parent) if precision == AS_SAVED else in_int8(parent)
    return base_if_any(parent, layers, state)


def on_shared_base(parent: Patcher, way: Hashable, make: Callable[[], Base | None]) -> Patcher:
    """The parent's patches on the base that `make` gives, which is made once for each `way` of taking it over."""
    if why := foreign_weights(parent, gguf_extension.is_readable):
        return unchanged(parent, why)
    unload(parent)  # which takes ComfyUI's merged LoRAs off again
    known, key = _shared.setdefault(parent.model, {}), (way, parent.load_device, parent.offload_device)
    fingerprint = _fingerprint(parent.model)
    # The copy of a hook has its node's settings as they were, and no fingerprint would show that those have changed.
    if key not in known or known[key].fingerprint != fingerprint or hooks_on(parent.model):
        known.pop(key, None)  # first, so that its memory is free for the new one
        with collect_warnings() as warnings:
            known[key] = _Shared(fingerprint, make(), warnings)
    _, base, warnings = known[key]
    for warning in warnings:
        warn_once(warning)
    return parent if base is None else derive(parent, base)


def take_over(parent: Patcher, precision: str = AS_SAVED) -> Patcher:
    """A model whose layers run our kernels; the parent itself if that would change nothing.

    `as_saved` takes the quantized layers as they are, and "int8" puts every block Linear on the int8 kernels. The
    parent's LoRAs run unmerged, beside the weights.
    """
    if precision == AS_SAVED:
        if state_of(parent) is not None or not any(map(may_be_stored, linears(parent).values())):
            return parent
    elif not linears(parent, with_gguf=True):
        return unchanged(parent, "it has no Linear layers of ComfyUI's own")
    return on_shared_base(parent, precision, lambda: _new_base(parent, precision))
