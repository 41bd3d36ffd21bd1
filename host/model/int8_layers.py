"""Putting a model's block Linears on the int8 kernels, whatever they hold.

A weight of 8 bits or fewer stays as it is, and is rounded to int8 at each use. A float one is rounded once, now.
"""

import math
import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import comfy.model_management
import torch

from ...kernels.operands import NVFP4_BLOCK
from ...quant.formats import Int8, Narrow, Weight
from ...quant.formats.rerounded import Rerounded, Source
from ...quant.plan import KEEP_FLOAT, LEFT_IN_FLOAT, Options, plan_layers
from .. import compat
from ..lora.merging import check_finite
from ..protocols import Patcher
from ..targets import short_name
from . import gguf_extension
from .jobs import run_jobs
from .linear import Layer, OctavoLinear, is_quantized, stored_layer
from .outline import shape_of
from .quantize import is_calibrated_model
from .state import ModelState, state_of

_SOURCES: dict[Any, Source] = {
    **dict.fromkeys((torch.float8_e4m3fn, "float8_e4m3fn"), "fp8"),
    **dict.fromkeys((torch.float8_e5m2, "float8_e5m2"), "fp8_e5m2"),
    "mxfp8": "mxfp8",
    "nvfp4": "nvfp4",
}

_on_the_device = threading.Lock()  # ComfyUI reads one weight at a time, and threads would each compile the kernel


class Int8Layers(NamedTuple):
    layers: dict[str, Layer]
    on_trial: set[str]
    """The layers that the file keeps in full precision. They are weight-only unless they earn int8 activations."""
    reasons: dict[str, str]
    """Why the others were left."""


def runs_natively(module: Any, device: torch.device) -> bool:
    """Whether it is NVFP4 that this GPU multiplies as it is, at twice the rate of int8."""
    is_nvfp4 = getattr(module, "quant_format", None) == "nvfp4" and not compat.is_weight_only(module)
    return is_nvfp4 and comfy.model_management.supports_nvfp4_compute(device)


def becomes_int8(module: Any) -> bool:
    """Whether one of ComfyUI's quantized Linears is in a float format that can be rounded to int8 at each use."""
    return getattr(module, "quant_format", None) in _SOURCES and not compat.scales_its_input(module)


def stock_weight(module: Any) -> Weight | None:
    """The fp8, MXFP8 or NVFP4 weight of one of ComfyUI's Linears. None for any other, and for one with padding."""
    tensor = module.weight
    if not is_quantized(module):
        source = _SOURCES.get(tensor.dtype)
        return source and Rerounded.of(source, tensor.detach(), torch.ones((), device=tensor.device))
    if not becomes_int8(module):
        return None
    source = _SOURCES[module.quant_format]
    codes, scale, *blocks = tensor.layout_cls.get_plain_tensors(tensor)
    if source == "nvfp4" and not tensor.shape[1] % NVFP4_BLOCK:
        weight = Rerounded.of_nvfp4(codes, blocks[0], scale)
    elif source == "mxfp8":
        weight = Rerounded.of(source, codes, scale.view(torch.uint8))
    elif source != "nvfp4" and scale.numel() == 1:
        weight = Rerounded.of(source, codes, scale.float().reshape(()))
    else:
        return None
    return weight if weight.shape == tuple(tensor.shape) else None


def as_stored(module: Any) -> Layer | None:
    """A layer that needs no rounding now: one that is int8 already, or becomes int8 at each use."""
    if isinstance(module, OctavoLinear):
        weight, weight_only = module.layer()
        return Layer(Rerounded.of_weight(weight) or weight, weight_only)
    if gguf_extension.is_gguf_tensor(module.weight):
        blocks = gguf_extension.block_weight(module.weight)
        return blocks and Layer(blocks)
    if rerounded := stock_weight(module):
        return Layer(rerounded, compat.is_weight_only(module))
    return stored_layer(module)


def _is_float(module: Any) -> bool:
    return gguf_extension.is_gguf_tensor(module.weight) or not (is_quantized(module) or module.weight.itemsize == 1)


def _round_floats(parent: Patcher, modules: Mapping[str, Any]) -> dict[str, Weight]:
    def rounded(name: str) -> Weight:
        weight = gguf_extension.readable(modules[name].weight, torch.float32)
        with _on_the_device:
            on_device = Int8.rotated(weight.shape[1]).quantize(compat.read_weight(weight, parent.load_device))
        result = on_device.to(parent.offload_device)
        check_finite(name, result.scale)  # which a NaN anywhere in its row reaches
        return result

    shapes = {name: shape_of(module) for name, module in modules.items()}
    return run_jobs(rounded, shapes, parent.load_device, lambda name: 2 * math.prod(shapes[name]))


def why_left(modules: Mapping[str, Any], state: ModelState) -> dict[str, str]:
    """The Linears that are outside the blocks, in an earlier node's `keep_float` or the like, each with its reason."""
    plan = plan_layers({short_name(name): shape_of(module) for name, module in modules.items()}, Options())
    reasons = {name: reason for name in modules if (reason := plan[short_name(name)].reason)}
    return reasons | {name: reason for name, reason in state.reasons.items() if reason == KEEP_FLOAT}


def has_int8(layers: Iterable[Layer]) -> bool:
    """Whoever made a model in int8 and left some of its block Linears in float has found that int8 harms those."""
    return any(isinstance(layer.weight.format, Int8 | Narrow) for layer in layers)


def int8_layers(parent: Patcher, modules: dict[str, Any]) -> Int8Layers:
    """For the Linears of a model that is not loaded. Its LoRAs are not merged."""
    before, layers, reasons, floats = state_of(parent) or ModelState(), {}, {}, {}
    left, is_calibrated = why_left(modules, before), is_calibrated_model(parent)
    for name, module in modules.items():
        if runs_natively(module, parent.load_device):
            reasons[name] = "NVFP4 is quicker than int8 on this GPU"
        elif name in left and (held := stored_layer(module)) and held.weight_only:
            layers[name] = held  # outside the blocks, float activations cost little
        elif layer := as_stored(module):
            layers[name] = layer
        elif not _is_float(module):
            reasons[name] = "already in a format that ComfyUI runs itself"
        elif name in left:
            reasons[name] = left[name]
        else:
            floats[name] = module

    planned = [name for name in modules if name not in left]
    if is_calibrated or has_int8(layers[name] for name in planned if name in layers):
        reasons |= {name: before.reasons.get(name, LEFT_IN_FLOAT) for name in floats}
    elif floats:
        were_left = len(floats) < len(planned)  # by a publisher who quantized the rest
        layers |= {name: Layer(weight, were_left) for name, weight in _round_floats(parent, floats).items()}
    if is_calibrated:  # it has judged each layer by the model's output, which a trial cannot do
        return Int8Layers(layers, set(), reasons)
    marked = (name for name in planned if name in layers and layers[name].weight_only)
    return Int8Layers(layers, {name for name in marked if layers[name].weight.format.code_dtype == torch.int8}, reasons)
