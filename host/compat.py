"""What differs between ComfyUI's releases, and each private attribute of ComfyUI's that Octavo touches.

Features are probed, never inferred from a version. Each entry names the first release that has it: "0.30" is the
oldest that Octavo supports, and "after 0.33" is known only from reading later source. Nothing of ComfyUI's is imported
until it is asked for, so that this module loads with any release.
"""

import ast
import contextlib
import copy
import ctypes
import functools
import importlib
import operator
import pkgutil
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from ..errors import OctavoError
from ..kernels.ram import whole_buffer
from .protocols import Patcher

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
_TORCH_STATE = frozenset(vars(nn.Module()))
_PLAIN_TYPES = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)


def _is_plain(value: object) -> bool:
    """Whether a value is only settings: no tensor, handle or other object, however deep in containers."""
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_plain, value))
    return isinstance(value, _PLAIN_TYPES)


@functools.cache
def _assigned_from_outside(pattern: str) -> frozenset[str]:
    """The attributes that these files of the `comfy` package set on other objects, and never on `self`."""
    folder = Path(importlib.import_module("comfy.model_patcher").__file__ or "").parent
    nodes = (node for path in folder.glob(pattern) for node in ast.walk(ast.parse(path.read_bytes())))
    stores = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    on_self = {node.attr for node in stores if getattr(node.value, "id", None) == "self"}
    return frozenset(node.attr for node in stores) - on_self


@functools.cache
def _named_in_constructors(kind: type) -> frozenset[str]:
    codes = (getattr(vars(base).get("__init__"), "__code__", None) for base in kind.__mro__)
    return frozenset(name for code in codes if code for name in code.co_names)


def is_load_state(module: nn.Module, name: str) -> bool:
    """Whether a module's attribute belongs to one loading of it, so that a copy of the module must not have it.

    A release may add such state under any name. It would hold the original's streamed weights or captured graphs, and
    the copy would run those. So it is also true of an attribute that model_patcher.py assigns on other objects, and of
    a private one that any of comfy/*.py does, unless it is a plain value or the module's constructors name it.
    """
    if name == "_v" or name.startswith(_LOAD_STATE_PREFIXES):
        return True
    kind: type = type(module)
    if name in _TORCH_STATE or name in _named_in_constructors(kind) or _is_plain(vars(module)[name]):
        return False
    return name in _assigned_from_outside("*.py" if name.startswith("_") else "model_patcher.py")


def is_streamed(module: nn.Module) -> bool:
    """Whether dynamic VRAM supplies the module's weights, wherever its parameters are (0.30)."""
    return "_v" in module.__dict__


def is_in_its_own_vram(module: nn.Module) -> bool:
    """Whether dynamic VRAM last fetched its weights into their own memory, and not into a shared buffer (0.30)."""
    return is_streamed(module) and module.__dict__.get("_v_signature") is not None


def is_read_only(tensor: torch.Tensor) -> bool:
    """Whether a plain tensor is over dynamic VRAM's map of a file, where a write ends the process (0.30)."""
    return hasattr(tensor.untyped_storage(), "_comfy_tensor_mmap_refs")


def read_weight(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """As `tensor.to(device)`. A mapped one is read from its file, so that its pages never count as our RAM (0.30)."""
    if device.type != "cuda" or not is_read_only(tensor):
        return tensor.to(device)
    memory = importlib.import_module("comfy.memory_management")
    buffer = torch.empty(memory.vram_aligned_size(tensor), dtype=torch.uint8, device=device)
    stream = torch.cuda.current_stream(device)
    stream.query()  # gives a new thread the CUDA context, which the file reader takes for granted
    importlib.import_module("comfy.model_management").cast_to_gathered([tensor], buffer, stream=stream)
    return memory.interpret_gathered_like([tensor], buffer)[0]


_PIN_SUBSETS = ("weights", "weights-fast")  # the second is from after 0.33


def _parts(weight: Any) -> list[torch.Tensor]:
    """The codes and then the scales in one of comfy-kitchen's tensors."""
    return [getattr(weight, part) for part in weight.__tensor_flatten__()[0]]


def stream_in_place(module: Any) -> torch.Tensor | None:
    """Have dynamic VRAM stream a layer that Octavo rounded from the RAM that it is in. Returns that buffer (0.30).

    Dynamic VRAM first gathers a layer's tensors into a pinned copy, which would hold the weights twice. If the codes
    already lie where it would put them, with room for the rest, their buffer takes that copy's place.
    """
    pins = module.__dict__.setdefault("_pins", {})
    tensors, whole = [module.weight, module.bias], whole_buffer(module.weight._qdata)
    if filled_from := pins.get(_PIN_SUBSETS[0], {}).get("octavo_tensors"):
        if all(map(operator.is_, filled_from, tensors)):
            return whole
        for subset in _PIN_SUBSETS:
            del pins[subset]
    if whole is None or not is_streamed(module) or any("pin" in pin for pin in pins.values()):
        return None
    memory = importlib.import_module("comfy.memory_management")
    if (size := memory.vram_aligned_size(tensors)) > len(whole):
        return None
    weight, bias = memory.interpret_gathered_like(tensors, whole)
    (place, *places), (codes, *scales) = _parts(weight), _parts(module.weight)
    if place.data_ptr() != codes.data_ptr():
        return None
    with torch.inference_mode():
        for target, part in zip([*places, bias], [*scales, module.bias], strict=True):
            if target is not None:
                target.copy_(part)
    for subset in _PIN_SUBSETS:
        pins[subset] = {"pin": whole[:size], "registered": True, "octavo_tensors": tensors}
    return whole


def drop_outgrown_vram(module: Any) -> None:
    """Dynamic VRAM sets a layer's place aside once. One whose weight has been replaced may need a larger one (0.30)."""
    memory = importlib.import_module("comfy.memory_management")
    if is_streamed(module) and memory.vram_aligned_size([module.weight, module.bias]) > module._v[2]:
        for name in [name for name in vars(module) if name == "_v" or name.startswith("_v_")]:
            delattr(module, name)


@contextlib.contextmanager
def staying_in_vram(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Around a load with other patches, after which dynamic VRAM would fetch every weight again (0.30).

    These modules keep theirs, unless it had merged a patch into them.
    """
    states = (vars(module) for module in modules if is_in_its_own_vram(module))
    kept = [(state, state["_v"], state["_v_signature"]) for state in states if not state.get("bias_lowvram_function")]
    yield
    for state, memory, signature in kept:
        if state.get("_v") is memory:
            state["_v_signature"] = signature


def dynamic_vram_bytes(device: torch.device) -> int:
    """What dynamic VRAM holds outside torch's allocator: resident weights, and buffers for streamed ones (0.30)."""
    host = importlib.import_module("comfy.model_management")
    loaded = (patcher for patcher in host.loaded_models() if patcher and patcher.load_device == device)
    weights = {each.model: each.loaded_size() - each.model.model_loaded_weight_memory for each in loaded}
    buffers = getattr(host, "STREAM_AIMDO_CAST_BUFFERS", {}).values()
    return sum(weights.values()) + sum(buffer.size() for buffer in buffers if buffer.device == device.index)


def restore_buffers(patcher: Any) -> None:
    """Put back the buffers that dynamic VRAM copied to the GPU, while the objects that own them are in place (0.30).

    ComfyUI does so by name, after it has changed the object patches. That writes the sigmas of a ModelSampling node
    into the loader's model, or the reverse, and later pictures have the wrong schedule.
    """
    backups = getattr(patcher, "backup_buffers", {})
    for name in list(backups):
        importlib.import_module("comfy.utils").set_attr_buffer(patcher.model, name, backups.pop(name))


def repeated_patches(module: nn.Module) -> list[str]:
    """The attributes with the patches that dynamic VRAM applies again, in place, at each fetch of the weights (0.30).

    It does so for a module that it has prefetched into a temporary buffer.
    """
    state = vars(module)
    if "_prefetch" not in state or state["_prefetch"].get("signature") is not None:
        return []
    return [name for name in ("weight_lowvram_function", "bias_lowvram_function") if name in state]


def dynamic_vram_map(path: Path) -> Callable[[int, int], torch.Tensor]:
    """Map a file. The result gives the int8 tensor at a start and size, which dynamic VRAM reads from disk (0.30)."""
    pages = importlib.import_module("comfy_aimdo.model_mmap").ModelMMAP(str(path))
    file_slice, lock = importlib.import_module("comfy.memory_management").TensorFileSlice, threading.Lock()

    def read(start: int, size: int) -> torch.Tensor:
        tensor = torch.frombuffer((ctypes.c_int8 * size).from_address(pages.get() + start), dtype=torch.int8)
        storage: Any = tensor.untyped_storage()
        storage._comfy_tensor_file_slice = file_slice(pages.get_file_handle(), lock, start, size)
        storage._comfy_tensor_mmap_refs = (pages,)  # the map lasts as long as any of its tensors
        return tensor

    return read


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


def declared_dtype(module: nn.Module, parameter: str) -> torch.dtype | None:
    """The dtype that a parameter was built with. Under dynamic VRAM the parameter itself has the file's (0.30)."""
    return getattr(module, f"{parameter}_comfy_model_dtype", None)


def declare_dtype(module: nn.Module, parameter: str, dtype: torch.dtype) -> None:
    """Set what `declared_dtype` gives."""
    setattr(module, f"{parameter}_comfy_model_dtype", dtype)


def cast_at_each_call(module: nn.Module) -> None:
    """Have one of ComfyUI's layers cast its weight and bias to its input's dtype (0.30)."""
    vars(module)["comfy_cast_weights"] = True


# Patchers and LoRAs


def loaded_keys(patcher: Any) -> set[str]:
    """The names of the parameters that ComfyUI loads and patches (0.30)."""
    return {f"{name}.{part}" for *_, name, _module, parts in patcher._load_list() for part in parts}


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


def can_choose_attention(module: nn.Module) -> bool:
    """Whether a model file or a LoRA can choose this module's attention (after 0.33)."""
    return hasattr(module, "comfy_attention")


def has_chosen_attention(module: nn.Module) -> bool:
    """Whether one has."""
    return bool(getattr(module.comfy_attention, "function", None))
