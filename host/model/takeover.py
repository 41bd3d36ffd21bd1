"""Taking over the quantized layers of a model that ComfyUI's own loader opened."""

from collections import Counter
from typing import Any

from comfy_kitchen.tensor import QuantizedTensor

from ...errors import warn_once
from ...units import counted
from ..protocols import Patcher
from .copying import unload
from .linear import OctavoLinear, is_quantized, stored_layer
from .quantize import linears
from .state import ModelState, state_of
from .swap import swap_layers


def _may_be_stored(module: Any) -> bool:
    quantized = isinstance(module.weight, QuantizedTensor) or module.weight.element_size() == 1
    return quantized and not isinstance(module, OctavoLinear)


def _say_what_is_left(modules: list[Any]) -> None:
    formats = Counter(getattr(module, "quant_format", "another format") for module in modules if is_quantized(module))
    for format, count in formats.items():
        warn_once(f"ComfyUI's own kernels run {counted(count, 'layer')} of {format}, which Octavo's cannot take.")


def take_over(parent: Patcher) -> Patcher:
    """A model whose quantized layers run our kernels on the very same weights; the parent itself if it has none.

    The parent's LoRAs run unmerged, beside the weights, and other layers stay as they are.
    """
    if state_of(parent) is not None or not any(map(_may_be_stored, linears(parent).values())):
        return parent
    unload(parent)  # which takes ComfyUI's merged LoRAs off again
    layers, reasons = {}, {}
    for name, module in linears(parent).items():
        if (layer := stored_layer(module)) is not None:
            layers[name] = layer
        else:
            reasons[name] = (
                "already in a format that ComfyUI runs itself" if _may_be_stored(module) else "float in the file"
            )
    _say_what_is_left([module for name, module in linears(parent).items() if name not in layers])
    return swap_layers(parent, layers, ModelState(reasons=reasons)) if layers else parent
