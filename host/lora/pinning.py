"""Page-locking the weights and LoRA factors that wait in RAM, so that their copies to the GPU do not stall it."""

import math
import weakref
from collections.abc import Collection, Iterable

import comfy.model_management
from torch import Tensor


def _release(pinned: dict[int, Tensor], addresses: Iterable[int] | None = None) -> None:
    for address in list(pinned if addresses is None else addresses):
        comfy.model_management.unpin_memory(pinned.pop(address))


class Pins:
    """Tensors that are pinned within ComfyUI's budget. It holds them, because pinned memory must not be freed."""

    def __init__(self) -> None:
        self._pinned: dict[int, Tensor] = {}  # by address
        weakref.finalize(self, _release, self._pinned).atexit = False

    def _unpin(self, addresses: Collection[int]) -> None:
        if addresses:
            comfy.model_management.synchronize()  # a copy may still be reading them
            _release(self._pinned, addresses)

    def hold(self, tensors: Iterable[Tensor]) -> None:
        """Pin these, as far as ComfyUI allows, and unpin all others."""
        wanted = {tensor.data_ptr(): tensor for tensor in tensors}
        self._unpin(self._pinned.keys() - wanted.keys())
        for address, tensor in wanted.items():
            if address in self._pinned:
                continue
            fits = comfy.model_management.ensure_pin_registerable(tensor.nbytes, evict_active=False)
            if fits and comfy.model_management.pin_memory(tensor):
                self._pinned[address] = tensor

    def release(self, size: float = math.inf) -> int:
        """Unpin `size` bytes or a little more, and return how many."""
        addresses, freed = [], 0
        for address, tensor in self._pinned.items():
            if freed < size:
                addresses.append(address)
                freed += tensor.nbytes
        self._unpin(addresses)
        return freed
