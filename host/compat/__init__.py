"""What differs between ComfyUI's releases, and each private attribute of ComfyUI's that Octavo touches.

Features are probed, never inferred from a version. Each entry names the first release that has it: "0.30" is the
oldest that Octavo supports, and "after 0.33" is known only from reading later source. Nothing of ComfyUI's is imported
until it is asked for, so that this module loads with any release.
"""

import copy
import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from ...errors import OctavoError
from ..protocols import Patcher
from . import planner  # noqa: F401  (it tells the kernels of ComfyUI's planner)
from .decoders import allows_cuda_graphs as allows_cuda_graphs
from .dynamic_vram import Residency as Residency
from .dynamic_vram import drop_outgrown_vram as drop_outgrown_vram
from .dynamic_vram import dynamic_vram_bytes as dynamic_vram_bytes
from .dynamic_vram import dynamic_vram_map as dynamic_vram_map
from .dynamic_vram import is_in_its_own_vram as is_in_its_own_vram
from .dynamic_vram import is_read_only as is_read_only
from .dynamic_vram import is_streamed as is_streamed
from .dynamic_vram import kept_in_vram as kept_in_vram
from .dynamic_vram import read_weight as read_weight
from .dynamic_vram import repeated_patches as repeated_patches
from .dynamic_vram import restore_buffers as restore_buffers
from .dynamic_vram import staying_in_vram as staying_in_vram
from .dynamic_vram import stream_in_place as stream_in_place

# What every supported release has

_REQUIRED = (
    "comfy_api.latest:ComfyExtension",
    "comfy_kitchen.tensor:TensorWiseINT8Layout",
    "comfy.ops:mixed_precision_ops",
    "comfy.model_management:unload_model_and_clones",
    "comfy.model_patcher:ModelPatcher.get_clone_model_override",
    "comfy.model_patcher:ModelPatcher.model_state_dict_for_saving",
    "comfy.weight_adapter:BypassInjectionManager",
)


def check_comfyui() -> None:
    """Refuse a ComfyUI that lacks something we build on."""
    for name in _REQUIRED:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise OctavoError(
                f"Octavo needs ComfyUI 0.30 or later, and this one has no {name.replace(':', '.')}. "
                "Update ComfyUI, then install its requirements.txt again."
            ) from error


# Load state: what ComfyUI hangs on a model's modules while it has loaded them, and leaves there afterwards

_LOAD_STATE_PREFIXES = (
    # 0.30, the static loader
    "comfy_patched_",
    "prev_comfy_",
    "current_weight_patches_uuid",
    "lowvram_patch_counter",
    "model_loaded_weight_memory",
    "model_lowvram",
    "model_offload_buffer_memory",
    # 0.30, dynamic VRAM
    "_v_",
    "_pin",
    "_prefetch",
    "dynamic_vbars",
    "dynamic_pins",
    "dynamic_patchers",
    "weight_lowvram_function",
    "bias_lowvram_function",
    # 0.33, CUDA graphs
    "_comfy_graph",
    # after 0.33, Linears joined into one product
    "_combined_linear",
)
_FUNCTION_LISTS = ("weight_function", "bias_function")  # 0.30; a layer's class has empty ones


FORWARDS = ("forward", "forward_comfy_cast_weights", "_forward")
"""The methods that a call of one of ComfyUI's layers goes through (0.30)."""


def is_load_state(module: nn.Module, name: str) -> bool:
    """Whether a module's attribute belongs to one loading of it, so that a copy of the module must not have it.

    It would hold the original's streamed weights, patches or captured graphs, and the copy would run those.
    tests/host/test_compat.py reads ComfyUI's source for names that are missing here.
    """
    if name in _FUNCTION_LISTS:
        return bool(vars(module)[name]) and hasattr(type(module), name)
    return name == "_v" or name.startswith(_LOAD_STATE_PREFIXES)


def drop_cuda_graphs(model: nn.Module, allow_more: bool) -> None:
    """Drop the graphs of a model's blocks, which ComfyUI captures when some text encoders generate (0.33).

    It captures only a module that has `_v_block`, its range of dynamic VRAM, which each load sets again.
    """
    drop = getattr(importlib.import_module("comfy.model_prefetch"), "_drop_graph", None)
    for module in model.modules():
        if drop is not None and "_comfy_graph" in vars(module):
            drop(module)
        if not allow_more or (drop is None and "_comfy_graph" in vars(module)):
            vars(module).pop("_v_block", None)


def unjoined_groups(modules: Iterable[nn.Module], rebind: Callable[[Any], Any]) -> dict[int, object]:
    """Copies of the groups in which ComfyUI joins Linears into one product (after 0.33), by the originals' ids.

    A group would run the parent's weights, or ours with one LoRA for all. ComfyUI never joins a group that its members
    do not point back to, so a model with these copies calls each Linear. `rebind` gives the members' copies.
    """
    copies = {}
    for module in modules:
        if (group := vars(module).get("_combined_linear")) is not None:
            duplicate = copies[id(group)] = copy.copy(group)
            duplicate.linears = rebind(group.linears)
            duplicate._v_weight = None
    return copies


# Linears

CAST_WEIGHTS = {"comfy_cast_weights": True}
"""Attributes with which one of ComfyUI's layers casts its weight and bias, and runs their patches (0.30)."""

FORCE_FORWARD = {"comfy_force_forward": True}
"""Attributes without which ComfyUI may take a Linear's weight and go around its `forward` (after 0.33)."""


def is_managed(module: nn.Module) -> bool:
    """Whether it is one of ComfyUI's layers, whose weight and bias ComfyUI streams and patches (0.30)."""
    return hasattr(type(module), "comfy_cast_weights")


def is_mixed_precision(module: nn.Module) -> bool:
    """Whether it is of the class that ComfyUI uses for each Linear of a quantized file, float or not (0.30)."""
    return hasattr(module, "set_weight")


def scales_its_input(module: nn.Module) -> bool:
    """Whether a stock quantized Linear has an AWQ-style factor for each input channel (0.30)."""
    return hasattr(module, "pre_quant_scale")


def is_weight_only(module: nn.Module) -> bool:
    """Whether a stock quantized Linear's file asks for float activations (0.30)."""
    return getattr(module, "_full_precision_mm_config", False)


def has_its_own_gemv(module: nn.Module) -> bool:
    """Whether ComfyUI repacks a stock Linear in VRAM for a kernel that generates text (after 0.33).

    Some models ask for that with `comfy_gemv_optimized`, and only integer formats have such a kernel.
    """
    is_marked = getattr(module, "comfy_gemv_optimized", False) and not is_weight_only(module)
    return is_marked and "int8" in (getattr(module, "quant_format", None) or "")


def codes_of(weight: Any) -> torch.Tensor:
    """The stored values of one of comfy-kitchen's quantized tensors (0.30)."""
    return weight._qdata


def quantization_of(weight: Any) -> dict[str, Any]:
    """Its scales and settings, which have the names that a file's metadata has (0.30)."""
    return vars(weight._params)


def declared_dtype(module: nn.Module, parameter: str) -> torch.dtype | None:
    """The dtype that a parameter was built with. Under dynamic VRAM the parameter itself has the file's (0.30)."""
    return getattr(module, f"{parameter}_comfy_model_dtype", None)


def declare_dtype(module: nn.Module, parameter: str, dtype: torch.dtype) -> None:
    """Set what `declared_dtype` gives."""
    setattr(module, f"{parameter}_comfy_model_dtype", dtype)


def cast_at_each_call(module: nn.Module) -> None:
    """Have one of ComfyUI's layers cast its weight and bias to its input's dtype (0.30)."""
    vars(module).update(CAST_WEIGHTS)


# Patchers and LoRAs


def keys_of_entry(entry: tuple[Any, ...]) -> list[str]:
    """The full names of the parameters in one entry of ComfyUI's list of layers to load (0.30)."""
    *_, layer_name, _layer, names = entry
    return [f"{layer_name}.{name}" for name in names]


def loaded_keys(patcher: Any) -> set[str]:
    """The names of the parameters that ComfyUI loads and patches (0.30)."""
    return {key for entry in patcher._load_list() for key in keys_of_entry(entry)}


def source_path(patcher: Patcher) -> str | None:
    """The file that one of ComfyUI's own loaders made this model from, and would read again for a deep clone (0.30)."""
    arguments = patcher.cached_patcher_init[1] if patcher.cached_patcher_init else ()
    return arguments[0] if arguments and isinstance(arguments[0], str) else None


def is_model_as_lora(patch: tuple[Any, ...]) -> bool:
    """Whether a weight patch is another model's weight, from Create Hook Model as LoRA (0.30)."""
    return isinstance(patch[1], tuple) and isinstance(patch[1][0], str) and patch[1][0] == "model_as_lora"


def picks_its_rows(adapter: object) -> bool:
    """Whether ComfyUI can merge a part of this LoRA, made for q, k and v together, into one of them (after 0.33)."""
    return hasattr(adapter, "row_offset")


# VAEs

WRITES_TO_A_BUFFER = {"comfy_has_chunked_io": True}
"""Attributes with which a VAE's model is asked for `decode_output_shape`, and is given an `output_buffer` (0.30)."""


def writes_to_a_buffer(model: nn.Module) -> bool:
    return getattr(model, "comfy_has_chunked_io", False)


def has_int8_attention_when_quantized(decoder: nn.Module) -> bool:
    """Whether ComfyUI gives a transformer decoder from an int8 file 8-bit attention too (after 0.33).

    It goes by the class of a weight, which a recording of the block cannot see.
    """
    source = importlib.import_module(type(decoder).__module__)
    return getattr(source, "COMFY_KITCHEN_INT8_ATTENTION_IS_AVAILABLE", False)


# Attention

INSIDE_WRAPPER = "_inside_attn_wrapper"
"""The keyword argument that makes ComfyUI's attention wrapper pass over overrides (0.30)."""

PREFERRED_ATTENTION = "preferred_attention"
"""The keyword argument with a module's own choice of attention (after 0.33)."""


def _attention() -> Any:
    return importlib.import_module("comfy.ldm.modules.attention")


@functools.cache
def attention_container() -> Any:
    """The class in which a model hands over q, k and v, so that they can be freed early (0.33); else ()."""
    return getattr(_attention(), "AttentionTensorContainer", ())


@functools.cache
def _wrapper_code() -> CodeType:
    return _attention().wrap_attn(lambda: None).__code__


@functools.cache
def _wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return _attention().wrap_attn(function)


def attention_call(frame: FrameType) -> tuple[Callable[..., Any], tuple, dict[str, Any]] | None:
    """For a frame of the wrapper that each attention function starts with: that function and its arguments (0.30).

    The dict is the frame's own, so a change to it reaches the wrapper. From 0.33 on the wrapper refers to itself.
    """
    if frame.f_code is not _wrapper_code():
        return None
    variables = frame.f_locals
    function = variables.get("wrapper") or _wrapped(variables["func"])
    return function, variables["args"], variables["kwargs"]


def is_setting(module: nn.Module) -> bool:
    """Whether it only holds a setting that a file or a LoRA can give, such as a choice of attention (after 0.33)."""
    return hasattr(module, "with_config")


def can_choose_attention(module: nn.Module) -> bool:
    """Whether a model file or a LoRA can choose this module's attention (after 0.33)."""
    return hasattr(module, "comfy_attention")


def has_chosen_attention(module: nn.Module) -> bool:
    """Whether one has."""
    return bool(getattr(module.comfy_attention, "function", None))
