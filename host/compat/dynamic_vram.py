"""The private parts of dynamic VRAM, ComfyUI's way to stream weights from their file or from pinned RAM."""

import contextlib
import ctypes
import functools
import importlib
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...system.ram import whole_buffer

_start = operator.itemgetter(1)  # of a module's `_v`


@functools.cache
def _vbars() -> Any:
    return importlib.import_module("comfy_aimdo.model_vbar")


def is_streamed(module: nn.Module) -> bool:
    """Whether dynamic VRAM supplies the module's weights, wherever its parameters are (0.30)."""
    return "_v" in module.__dict__


def is_in_its_own_vram(module: nn.Module) -> bool:
    """Whether dynamic VRAM last fetched its weights into their own memory, and not into a shared buffer (0.30)."""
    return is_streamed(module) and module.__dict__.get("_v_signature") is not None


class Residency:
    """The VRAM of some modules' weights, which dynamic VRAM may take back whenever it is not pinned (0.30)."""

    _ALIGNMENT = 512

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._spans: list[Any] = []  # neighbours are joined, so that a model has only a few
        for vbar, start, size in sorted((vars(each)["_v"] for each in filter(is_streamed, modules)), key=_start):
            last_vbar, last_start, last_size = self._spans[-1] if self._spans else (None, 0, 0)
            if vbar is last_vbar and start - last_start - last_size < self._ALIGNMENT:
                self._spans[-1] = (vbar, last_start, start + size - last_start)
            else:
                self._spans.append((vbar, start, size))

    @contextlib.contextmanager
    def pinned(self) -> Iterator[bytes | None]:
        """Yields a signature of its pages, which changes once any has been evicted, or None if some cannot be had."""
        signatures = []
        try:
            for span in self._spans:
                if (signature := _vbars().vbar_fault(span)) is None:
                    break
                signatures.append(bytes(signature))
            yield b"".join(signatures) if len(signatures) == len(self._spans) else None
        finally:
            for span in self._spans[: len(signatures)]:
                _vbars().vbar_unpin(span)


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


@contextlib.contextmanager
def kept_in_vram(modules: Sequence[Any], check_each: bool) -> Iterator[bytes | None]:
    """Keep dynamic VRAM from evicting these streamed modules' weights (0.30).

    It yields what `Residency.pinned` does. Only with `check_each` does that show that no module would have to fetch
    its weights again.
    """

    def is_current(module: Any) -> bool:
        signature = _vbars().vbar_fault(module._v)
        if signature is not None:
            _vbars().vbar_unpin(module._v)
        return _vbars().vbar_signature_compare(signature, module._v_signature)

    if not all(map(is_in_its_own_vram, modules)) or (check_each and not all(map(is_current, modules))):
        yield None
        return
    with Residency(modules).pinned() as pages:
        yield pages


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
