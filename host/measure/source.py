"""The model that Calibrate starts from: float, or with layers in fp8 or int8, which then run as their float values."""

import functools
from collections.abc import Collection
from contextlib import AbstractContextManager

import torch.nn.functional as F
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...calibration import Run, Subject
from ...checkpoint.layer import Layer
from ...errors import OctavoError, quoted
from ..lora.merging import merge
from ..model.copying import unload
from ..model.linear import is_quantized, stored_layer
from ..model.outline import linears
from ..model.quantize import QUANTIZE_NODE, has_float_source, held_weight
from ..model.state import ModelState, state_of
from ..protocols import Patcher
from ..targets import short_name
from .monitor import ACCELERATE_KEY


def remedy_for(model: Patcher, name: str) -> str:
    """How to give Calibrate a better source than this quantized layer."""
    notes = (state_of(model) or ModelState()).notes
    if QUANTIZE_NODE in notes or "calibration" in notes:
        return "Connect the model from before the node that quantized it: Calibrate quantizes by itself."
    if has_float_source(model, name):
        if model.get_wrappers(WrappersMP.APPLY_MODEL, ACCELERATE_KEY):
            return "Connect the model from before Accelerate. In an Octavo loader, set its precision to as_saved."
        return "Octavo's loader quantized it: set its precision to as_saved, with no recipe."
    return "Load a bf16 or fp16 file of the model if you can. In an Octavo loader, set its precision to as_saved."


def quantized_layers(model: Patcher) -> set[str]:
    """The Linears that are already quantized. Those that are no fit source are refused."""
    modules = linears(model)
    names = {name for name, module in modules.items() if is_quantized(module)}
    for name in sorted(names):
        layer = stored_layer(modules[name])
        if layer is None or layer.weight.format.bits < 8:
            format = layer.weight.format.precision if layer else "in a format that only ComfyUI runs"
            raise OctavoError(
                f"Calibration needs a float, fp8 or int8 model, and layer {quoted(short_name(name))} is {format}. "
                + remedy_for(model, name)
            )
    return names


def subject_of(runner: Patcher) -> Subject:
    """The model's Linears with its LoRAs merged, however ComfyUI has loaded them."""
    modules, device = linears(runner), runner.load_device

    @functools.cache
    def bias(name: str) -> Tensor | None:
        key = name + ".bias"
        values = runner.backup[key].weight if key in runner.backup else modules[name].bias
        return None if values is None else merge(name, values.to(device), runner.patches.get(key, ()))

    return Subject(runner.model, modules, lambda name: held_weight(runner, name, device).float(), bias)


def running_in_float(subject: Subject, names: Collection[str]) -> AbstractContextManager[None]:
    """Run these quantized layers with float activations, whose rounding would hide the errors being measured."""

    def in_float(name: str, x: Tensor, _: Run) -> Tensor:
        bias = subject.bias(name)
        return F.linear(x, subject.weight(name).to(x), None if bias is None else bias.to(x))

    return subject.standing_in(names, in_float)


def kept_exactly(model: Patcher, names: Collection[str]) -> dict[str, Layer]:
    """These quantized layers as calibration ran them: the same weights, with float activations."""
    if names:
        unload(model)  # which takes ComfyUI's merged LoRAs off again
    held = {name: stored_layer(model.model.get_submodule(name)) for name in names}
    return {name: layer._replace(weight_only=True) for name, layer in held.items() if layer}
