"""Putting a patcher's LoRAs and other weight patches on our layers, and taking them off again exactly."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import comfy.utils
import torch
from torch import Tensor

from ...errors import quoted, warn_once
from ...quant.formats import Int8, Weight, quantize_smoothed
from ...quant.formats.rerounded import Rerounded
from ...runtime.lora import Lora
from ...units import counted
from .. import compat
from ..lora.factors import Factors, split_patches
from ..lora.merging import check_finite, merge
from ..lora.pinning import Pins
from ..protocols import WeightPatch
from .linear import Layer, OctavoLinear
from .state import ModelState

Patches = Mapping[str, Sequence[WeightPatch]]
"""ComfyUI's patch lists, by layer name."""


def _merged_like(name: str, patches: Sequence[WeightPatch], bare: Weight, weight: Tensor) -> Tensor:
    return merge(name, weight, patches, bare).to(weight.dtype)


def _float_source(name: str, weight: Weight, state: ModelState, device: torch.device) -> Tensor | None:
    """The values to round a layer from, so that it is rounded only once. None if they cannot be had."""
    source = state.source(name)
    if source is None and isinstance(weight.format, Rerounded):  # which is rounded to int8 at each use in any case
        return weight.to(device).dequantize()
    return None if source is None else compat.read_weight(source, device)


def rounded_again(
    name: str,
    layer: Layer,
    patches: Sequence[WeightPatch],
    state: ModelState,
    device: torch.device,
    stock: bool = False,
    to_int8: bool = False,
) -> Layer:
    """Merge patches, such as DoRA, into a layer's float weight and quantize that.

    Without a float weight, the layer is dequantized and then rounded stochastically, so that small patches survive.
    """
    weight, source = layer.weight, _float_source(name, layer.weight, state, device)
    format, smooth = weight.format, None if stock else weight.smooth
    if to_int8 or (stock and not format.stock):
        format = Int8.rotated(weight.shape[1])
    if source is None:
        warn_once(
            "the float weights cannot be read, so changed layers are rounded a second time, which costs 3 to 5 dB. "
            "To avoid it, start from the float file."
        )
    elif patches and state.is_calibrated:
        warn_once(
            "a patch is merged into calibrated layers, which loses their calibrated rounding. "
            "To keep it, put the patch before Calibrate Model (Octavo)."
        )
    values = weight.to(device).dequantize() if source is None else source
    seed = comfy.utils.string_to_seed(name) if source is None and patches else None
    merged = quantize_smoothed(format, merge(name, values, patches), smooth, seed)
    return layer._replace(weight=merged.to(weight.codes.device))


def _outweighs(factors: Factors, weight: Weight) -> bool:
    """Whether the factors, in 16 bits, take more memory and more time to multiply than the weight does in 8."""
    return 2 * (factors.up.numel() + factors.down.numel()) > weight.shape[0] * weight.shape[1]


class ReadyPatches(NamedTuple):
    """Patches that are ready to go on, by layer."""

    loras: dict[str, Lora]
    at_each_call: Mapping[str, Callable[[Tensor], Tensor]]
    """For packed layers, where rounding a second time would lose too much: functions of the dequantized weight."""


class Adapters:
    """The patches that are on one model's layers now. Clones of a patcher share the model, and so share this."""

    def __init__(self, layers: dict[str, OctavoLinear], on_trial: Collection[str] = ()) -> None:
        self.layers = layers
        self.on_trial = {name: module for name, module in layers.items() if name in on_trial}
        self.weight_pins = Pins()
        self.applied: object = None  # the patches' id
        self._originals: dict[str, Layer] = {}
        self._in_float: dict[str, Callable[[Tensor], Tensor]] = {}  # by layer: a hook's weight function
        self._unhooked: dict[str, Lora | None] = {}
        self._rounded: tuple[object, dict[str, Layer]] = (None, {})  # outlives an unload, so that we round once
        self._at_each_call: Mapping[str, Callable[[Tensor], Tensor]] = {}  # weight functions of packed layers
        self._pins = Pins()

    def original(self, name: str) -> Layer:
        """What a layer holds when no patch is on it."""
        return self._originals.get(name) or self.layers[name].layer()

    def _lora(self, name: str, factors: Factors) -> Lora:
        check_finite(name, *factors)
        weight, weight_only = self.layers[name].layer()
        return Lora.beside(weight, *factors, weight_only and name not in self.on_trial)

    @property
    def replaces_weights(self) -> bool:
        return bool(self._originals)

    def prepare(
        self, key: object, patches: Patches, state: ModelState, device: torch.device, budget: int
    ) -> ReadyPatches:
        """Work out the LoRA factors and merged weights. Nothing changes yet, so an error leaves all as it was.

        Up to `budget` bytes of factors stay on `device`, and the rest go to where their weights are.
        """
        known = self._rounded[1] if self._rounded[0] == key else {}
        self._rounded, rounded, loras, at_each_call = (None, {}), {}, {}, {}
        too_large: list[str] = []

        def rounds_as_well(name: str) -> bool:
            """Whether rounding the layer's float weight afresh loses nothing."""
            is_rerounded = isinstance(self.original(name).weight.format, Rerounded)
            return not state.is_calibrated and (is_rerounded or state.source(name) is not None)

        for name in filter(patches.__contains__, self.layers):  # in the order in which `place` spends its budget
            original, layer_patches = self.original(name), patches[name]
            merged, factors = split_patches(name, layer_patches, original.weight.shape, device)
            is_large = factors is not None and _outweighs(factors, original.weight)
            if is_large and ((name in known and not merged) or rounds_as_well(name)):
                too_large.append(name)
                merged, factors = list(layer_patches), None
            if merged and original.weight.format.is_packed and name not in known and not rounds_as_well(name):
                warn_once(
                    "a patch that is no plain LoRA is applied to packed layers in float, at every step, which is slow. "
                    "For speed, use an int8 or float file, and put the patch before any Calibrate Model (Octavo)."
                )
                at_each_call[name] = functools.partial(_merged_like, name, layer_patches, original.weight)
                continue
            if merged:
                rounded[name] = known.get(name) or rounded_again(name, original, merged, state, device)
            if factors is not None:
                lora = self._lora(name, factors)
                budget -= lora.nbytes
                loras[name] = lora if budget >= 0 else lora.to(original.weight.codes.device)
        if too_large:
            warn_once(
                f"the LoRAs of {counted(len(too_large), 'layer')}, such as {quoted(too_large[0])}, are larger "
                "than their layer, so they are merged into the float weights, which are rounded once."
            )
        self._rounded = (key, rounded)
        return ReadyPatches(loras, at_each_call)

    @property
    def will_replace_weights(self) -> bool:
        return bool(self._rounded[1])

    def put_on(self, prepared: ReadyPatches) -> None:
        """Apply what `prepare` worked out."""
        self.take_off()
        self.applied, rounded = self._rounded
        for name, layer in rounded.items():
            self._originals[name] = self.layers[name].layer()
            self.layers[name].hold(layer)
        for name, lora in prepared.loras.items():
            self.layers[name].slot.lora = lora
        self._at_each_call = prepared.at_each_call

    def _remove_function(self, name: str, function: Callable[[Tensor], Tensor]) -> None:
        module = self.layers[name]
        module.weight_function = [other for other in module.weight_function if other is not function]

    def take_off(self) -> None:
        self.unhook()
        for name, layer in self._originals.items():
            self.layers[name].hold(layer)
        for module in self.layers.values():
            module.slot.lora = None
        self._pins.hold(())
        for name, function in self._at_each_call.items():
            self._remove_function(name, function)
        self.applied, self._originals, self._unhooked, self._at_each_call = None, {}, {}, {}

    def restore_functions(self) -> None:
        """Put back our weight functions, which ComfyUI clears when it loads or unloads a layer."""
        for name, function in self._at_each_call.items():
            self._remove_function(name, function)
            self.layers[name].weight_function.insert(0, function)

    def place_with_weights(self) -> None:
        """Move each layer's LoRA factors to where its weight is."""
        for module in self.layers.values():
            module.slot.lora = module.slot.on(module.weight.device)

    def place(self, device: torch.device, budget: int) -> None:
        """Keep up to `budget` bytes of LoRA factors on a device. The rest wait in pinned RAM, for each call's copy."""
        for module in self.layers.values():
            if module.slot.lora is not None:
                budget -= module.slot.lora.nbytes
                module.slot.lora = module.slot.on(device if budget >= 0 else torch.device("cpu"))
        loras = filter(None, (module.slot.lora for module in self.layers.values()))
        self._pins.hold(part for lora in loras for part in lora.tensors if part.device != device)

    def bytes_on(self, device: torch.device) -> int:
        loras = (module.slot.lora for module in self.layers.values())
        return sum(lora.nbytes for lora in loras if lora is not None and lora.up.device == device)

    def hook(self, patches: Patches, device: torch.device) -> None:
        """Apply a hook's patches until `unhook`: LoRAs unmerged, and others to the dequantized weight."""
        for name, layer_patches in patches.items():
            module = self.layers[name]
            merged, factors = split_patches(name, layer_patches, module.layer().weight.shape, device)
            if merged or name in self._at_each_call:  # a hook comes after the model's own patches
                self._in_float[name] = functools.partial(_merged_like, name, layer_patches, self.original(name).weight)
                module.weight_function = [*module.weight_function, self._in_float[name]]
            elif factors is not None:
                self._unhooked[name] = module.slot.lora
                if own := module.slot.on(device):
                    up, down = own.plain(module.layer().weight)
                    factors = Factors(torch.cat((up, factors.up), 1), torch.cat((down, factors.down)))
                module.slot.lora = self._lora(name, factors)

    def unhook(self) -> None:
        while self._in_float:
            self._remove_function(*self._in_float.popitem())
        while self._unhooked:
            name, lora = self._unhooked.popitem()
            self.layers[name].slot.lora = lora
