"""The model patcher of an Octavo model: ComfyUI's own, except that weight patches of our layers come to us.

Left to itself the host would dequantize, add and round again, at every step if the layer is offloaded.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import comfy.model_management
import comfy.utils
from comfy.patcher_extension import CallbacksMP, WrappersMP
from torch import Tensor, nn

from ...errors import OctavoError, log, quoted
from ...quant.formats import Fp8
from ...runtime.dispatch import warn_of_fallback
from .. import compat
from ..compat.reloading import without_repeated_work
from ..lora.merging import check_finite, merge
from ..protocols import Executor, Patcher
from .adapters import Adapters, rounded_again
from .folded import has_control_lora, is_patched, warn_if_folded
from .layouts import wrap
from .linear import Layer, is_quantized, is_stock_linear
from .precompile import precompile_loras, precompile_next_prompt
from .state import layers_of

if TYPE_CHECKING:
    from comfy.model_patcher import ModelPatcher as _Base
else:
    _Base = object

_SUFFIX = ".weight"
_LORA_SHARE = 1 / 8  # of available VRAM: dynamic VRAM cannot evict LoRA factors, and LTX's distilling LoRA is 7 GB


class _OctavoPatcher(_Base):
    """Mixed in ahead of the host's class, which depends on its memory mode."""

    patches: dict[str, Any]

    @property
    def _adapters(self) -> Adapters:
        return self.model.octavo_adapters

    def _owns(self, key: str) -> bool:
        return key.endswith(_SUFFIX) and key[: -len(_SUFFIX)] in self._adapters.layers

    def _ours(self, patches: Mapping[str, Any]) -> dict[str, Any]:
        return {key[: -len(_SUFFIX)]: value for key, value in patches.items() if self._owns(key)}

    def _theirs(self, patches: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in patches.items() if not self._owns(key)}

    @contextlib.contextmanager
    def _hiding_ours(self) -> Iterator[None]:
        whole, self.patches = self.patches, self._theirs(self.patches)
        try:
            yield
        finally:
            self.patches = whole

    def _drop_weight_copies(self) -> None:
        """Pinned and streamed copies of a weight must not outlive it."""
        self.unpin_all_weights()
        self._adapters.weight_pins.release()
        if self.is_dynamic():
            self.partially_unload(None, 1e32)

    def _lora_budget(self) -> int:
        """The bytes of LoRA factors that stay in VRAM whatever becomes of their weights."""
        if not self.is_dynamic():
            return 0
        return int((self.get_free_memory(self.load_device) + self._adapters.bytes_on(self.load_device)) * _LORA_SHARE)

    def _place_loras(self) -> None:
        self._adapters.unhook()
        self._adapters.restore_functions()
        if self.is_dynamic():
            self._adapters.place(self.load_device, self._lora_budget())
        else:
            self._adapters.place_with_weights()
        if self.current_hooks is not None:
            self._hook(self.current_hooks)
        if self.is_clip:
            # ComfyUI drops a graph when its weights move, but cannot know that the factors have moved or changed.
            loras = filter(None, (module.slot.lora for module in self._adapters.layers.values()))
            compat.drop_cuda_graphs(self.model, allow_more=all(lora.up.device == self.load_device for lora in loras))

    def load(self, device_to: Any = None, lowvram_model_memory: float = 0, *args: Any, **kwargs: Any) -> Any:
        adapters = self._adapters
        staying = [module for name, module in adapters.layers.items() if name + ".bias" not in self.patches]
        if adapters.applied != self.patches_uuid:
            patches = self._ours(self.patches)
            precompile_loras((adapters.layers[name] for name in patches), self.load_device)
            state, budget = self.model.octavo_state, self._lora_budget()
            prepared = adapters.prepare(self.patches_uuid, patches, state, self.load_device, budget)
            if adapters.replaces_weights or adapters.will_replace_weights:
                self._drop_weight_copies()
                staying = []
            adapters.put_on(prepared)
            for module in adapters.layers.values():
                compat.drop_outgrown_vram(module)
        if lowvram_model_memory > 0:  # 0 means no limit
            lowvram_model_memory = max(0.1, lowvram_model_memory - self._patch_bytes())
        with (
            self._hiding_ours(),
            compat.staying_in_vram(staying),  # a change of LoRA leaves their weights as they are
            without_repeated_work(self),
        ):
            result = super().load(device_to, lowvram_model_memory, *args, **kwargs)
        self._place_loras()
        if self.is_dynamic():
            buffers = (compat.stream_in_place(module) for module in adapters.layers.values())
            adapters.weight_pins.hold(buffer for buffer in buffers if buffer is not None)
        return result

    def patch_model(self, *args: Any, **kwargs: Any) -> Any:
        """The float layers of a quantized file have another class here, which lacks one of their methods."""
        patched = {key.removesuffix("._forward") for key in self.object_patches if key.endswith("._forward")}
        for name, module in self.model.named_modules() if patched else ():
            if name in patched and is_stock_linear(module) and not hasattr(type(module), "_forward"):
                raise OctavoError(
                    f"Another node replaces '_forward' of layer {quoted(name)}, which that layer never calls in "
                    "Octavo's model. Take out that node, or Octavo's."
                )
        return super().patch_model(*args, **kwargs)

    def partially_load(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_clip:
            _unhook_other_encoders(self.model)
        return super().partially_load(*args, **kwargs)

    def unregister_inactive_pins(self, size: float, *args: Any, **kwargs: Any) -> Any:
        """Dynamic VRAM's call for page-locked memory that another model needs."""
        freed = super().unregister_inactive_pins(size, *args, **kwargs)
        return freed + self._adapters.weight_pins.release(size - freed)

    def partially_unload(self, *args: Any, **kwargs: Any) -> Any:
        with self._hiding_ours():
            freed = super().partially_unload(*args, **kwargs)
        self._place_loras()
        return freed

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True) -> Any:
        if unpatch_weights:
            if self._adapters.replaces_weights:
                self._drop_weight_copies()
            self._adapters.take_off()
            self._adapters.weight_pins.release()
        return super().unpatch_model(device_to, unpatch_weights)

    def _patch_bytes(self) -> int:
        """The size of our layers' LoRA factors; before those are built, that of the LoRAs' tensors in 16 bits."""
        if self._adapters.applied == self.patches_uuid:
            return sum(module.slot.lora.nbytes for module in self._adapters.layers.values() if module.slot.lora)
        adapters = (patch[1] for patches in self._ours(self.patches).values() for patch in patches)
        parts = (part for adapter in adapters for part in getattr(adapter, "weights", ()))
        return sum(2 * part.numel() for part in parts if hasattr(part, "numel"))

    def model_size(self) -> int:
        return super().model_size() + self._patch_bytes()

    def loaded_size(self) -> int:
        return min(super().loaded_size() + self._adapters.bytes_on(self.load_device), self.model_size())

    def patch_weight_to_device(
        self, key: str, device_to: Any = None, inplace_update: bool = False, return_weight: bool = False, **kwargs: Any
    ) -> Any:
        name = key.removesuffix(_SUFFIX)
        if self._owns(key):
            return self._in_float(name) if return_weight else self._adapters.layers[name].weight
        weight = super().patch_weight_to_device(key, device_to, inplace_update, return_weight, **kwargs)
        if return_weight and key in self.patches:  # a stock node is about to save it
            check_finite(name, weight)
        return weight

    def _in_float(self, name: str) -> Tensor:
        """One of our layers' weights, dequantized, with the patches merged."""
        values = self._adapters.original(name).weight.to(self.load_device).dequantize()
        return merge(name, values, self.patches.get(name + _SUFFIX, ())).to(self._adapters.layers[name].weight.dtype)

    def _hook(self, hooks: Any) -> None:
        self._adapters.hook(self._ours(super().get_combined_hook_patches(hooks)), self.load_device)

    def get_combined_hook_patches(self, hooks: Any) -> dict[str, Any]:
        patches = self._theirs(super().get_combined_hook_patches(hooks))
        for name in (key.removesuffix(_SUFFIX) for key in patches if key.endswith(_SUFFIX)):
            module = self.model.get_submodule(name)
            if is_quantized(module) or compat.is_mixed_precision(module):
                raise OctavoError(
                    f"A hook patches layer {quoted(name)}, which ComfyUI holds in a form that it cannot put hooks on. "
                    "Load the LoRA with LoraLoader, or start from the float file."
                )
        return patches

    def patch_hooks(self, hooks: Any) -> None:
        super().patch_hooks(hooks)
        self._adapters.unhook()
        self._hook(hooks)

    def patch_hook_weight_to_device(
        self, hooks: Any, combined_patches: Any, key: str, *args: Any, **kwargs: Any
    ) -> None:
        """ComfyUI writes in place and leaves a text encoder so, but a float weight's memory may be the parent's too."""
        if self.is_clip and not self.is_dynamic() and key not in self.hook_backup:
            self.unpin_weight(key)
            comfy.utils.set_attr_param(self.model, key, comfy.utils.get_attr(self.model, key).clone())
        super().patch_hook_weight_to_device(hooks, combined_patches, key, *args, **kwargs)

    def unpatch_hooks(self, *args: Any, **kwargs: Any) -> None:
        self._adapters.unhook()
        super().unpatch_hooks(*args, **kwargs)

    def model_state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Drop keys that name no attribute, such as stock layers' scales, since merge nodes and hooks fail on them."""
        modules = dict(self.model.named_modules())

        def is_attribute(key: str) -> bool:
            owner, _, name = key.rpartition(".")
            return owner not in modules or hasattr(modules[owner], name)

        return {key: value for key, value in super().model_state_dict(*args, **kwargs).items() if is_attribute(key)}

    def add_patches(self, *args: Any, **kwargs: Any) -> list[Any]:
        if not self.patches:  # merge nodes call this for each key
            warn_if_folded(self)  # here too, since extracting a LoRA samples nothing
        return super().add_patches(*args, **kwargs)

    def get_key_patches(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        warn_if_folded(self)  # merge nodes read their second model through this
        found = super().get_key_patches(*args, **kwargs)
        for name, patches in self._ours(found).items():
            # ComfyUI gives the current weight, which may have these patches on. They must not be applied twice.
            weight, convert = patches[0]
            patches[0] = wrap(self._adapters.original(name).weight, weight.dtype), convert
        return found

    def model_state_dict_for_saving(self, model: Any = None, prefix: str = "") -> dict[str, Any]:
        """What stock save nodes write: LoRAs baked in, and readable without Octavo.

        A text encoder is written in float, because ComfyUI ignores the scales of most kinds when it loads them.
        """
        if self.patches:
            warn_if_folded(self)
        entries = super().model_state_dict_for_saving(model, prefix)
        for key, tensor in entries.items():
            if prefix + key in self.patches and type(tensor) in (Tensor, nn.Parameter):  # the others are patched later
                check_finite(prefix + key.removesuffix(_SUFFIX), tensor)
        if self.is_clip:
            log.info("Octavo: the text encoder is saved in float. Quantize it again after loading.")
        for name in self._adapters.layers:
            if name.startswith(prefix):
                tensors = {"weight": self._in_float(name)} if self.is_clip else baked_layer(self, name, True).tensors()
                entries.update({f"{name[len(prefix) :]}.{part}": tensor.cpu() for part, tensor in tensors.items()})
        return entries


def _unhook_other_encoders(model: nn.Module) -> None:
    """Their hooks may be in float weights that this model shares. ComfyUI puts them on again for each prompt."""
    for other in comfy.model_management.loaded_models():
        if getattr(other, "is_clip", False) and other.model is not model and other.hook_backup:
            other.unpatch_hooks()


@functools.cache
def _mixed(host_class: type) -> type:
    return type(host_class.__name__, (_OctavoPatcher, host_class), {"__module__": host_class.__module__})


def _adopt_clone(parent: Patcher, clone: Patcher) -> None:
    """Some clones change class, and each is told its parent's size, which counts the parent's adapters."""
    if not isinstance(clone, _OctavoPatcher):
        clone.__class__ = _mixed(clone.__class__)
    clone.size = parent.size


def _sample(executor: Executor, *args: Any, **kwargs: Any) -> Any:
    """Wraps a sampling run, to warn of what only a run shows."""
    patcher = executor.class_obj.model_patcher
    if is_patched(patcher) or has_control_lora(executor.class_obj.conds):
        warn_if_folded(patcher)
    result = executor(*args, **kwargs)
    layers = [module.layer() for module in patcher.model.octavo_adapters.layers.values()]
    for format, weight_only in {(layer.weight.format, layer.weight_only) for layer in layers}:
        warn_of_fallback(patcher.load_device, format, weight_only)
    precompile_next_prompt(patcher.model.octavo_adapters.layers.values(), patcher.load_device)
    return result


def adopt_model(patcher: Patcher) -> None:
    """Make a new model ours, and its first patcher."""
    model = patcher.model
    model.octavo_adapters = Adapters(layers_of(patcher), model.octavo_state.on_trial)
    adopt(patcher)


def adopt(patcher: Patcher) -> None:
    """Make a patcher of one of our models ours, and its clones after it."""
    _adopt_clone(patcher, patcher)
    patcher.remove_callbacks_with_key(CallbacksMP.ON_CLONE, "octavo")
    patcher.add_callback_with_key(CallbacksMP.ON_CLONE, "octavo", _adopt_clone)
    patcher.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, "octavo")
    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "octavo", _sample)


def baked_layer(patcher: Patcher, name: str, stock: bool) -> Layer:
    """A layer with the patcher's LoRAs merged in. With `stock`, in a form that stock ComfyUI reads."""
    layer, patches = patcher.model.octavo_adapters.original(name), patcher.patches.get(name + _SUFFIX, ())
    if not patches and (layer.weight.stock or not (stock or layer.weight.format.is_read_only)):
        return layer
    state = patcher.model.octavo_state
    calibration = state.notes.get("calibration")
    # These are the most sensitive layers, and rounding to fp8 again would cost them 10 dB more than int8 does.
    to_int8 = isinstance(layer.weight.format, Fp8) and calibration is not None and name in calibration.promoted
    return rounded_again(name, layer, patches, state, patcher.load_device, stock, to_int8)
