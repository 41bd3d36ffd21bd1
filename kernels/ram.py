"""Large tensors in RAM that are quick to fill, and whose memory goes back to the system when they are freed.

glibc keeps a freed block of up to 32 MB for the thread that made it, so each load of a model would leave RAM behind.
On Linux such a tensor therefore gets an anonymous map of its own.
"""

import contextlib
import itertools
import math
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from .encoding import round_up

STAGING_BYTES = 16 << 20
"""The size of the pinned buffer through which a large tensor goes to or from a GPU."""

_SMALLEST_MAP = 1 << 20
_ALIGNMENT = 1024  # of the tensors that ComfyUI streams together


def _gets_a_map(size: int) -> bool:
    return sys.platform == "linux" and size >= _SMALLEST_MAP


def empty_in_ram(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """As `torch.empty` on the CPU."""
    size = math.prod(shape) * dtype.itemsize
    if not _gets_a_map(size):
        return torch.empty(shape, dtype=dtype)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # the kernel has no huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)  # with small ones, the page faults take longer than the copy
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def _fill(result: Tensor, tensor: Tensor) -> Tensor:
    """From a GPU it goes through a pinned buffer, so that the GPU does not wait for page faults."""
    if not tensor.is_cuda or not tensor.is_contiguous() or tensor.nbytes < _SMALLEST_MAP:
        return result.copy_(tensor)
    staging = torch.empty(STAGING_BYTES, dtype=torch.uint8, pin_memory=True)
    targets = result.view(-1).view(torch.uint8).split(STAGING_BYTES)
    for part, target in zip(tensor.view(-1).view(torch.uint8).split(STAGING_BYTES), targets, strict=True):
        target.numpy()[:] = staging[: len(part)].copy_(part).numpy()  # torch's copy would start threads of its own
    return result


def copy_to_ram(tensor: Tensor) -> Tensor:
    """A contiguous copy."""
    return _fill(empty_in_ram(tensor.shape, tensor.dtype), tensor)


def copy_together(tensors: Sequence[Tensor], spare: int) -> list[Tensor]:
    """Copies that follow one another in one buffer, with room for `spare` bytes after them.

    Each has a storage of its own, because safetensors refuses tensors that share one.
    """
    starts = [0, *itertools.accumulate(round_up(tensor.nbytes, _ALIGNMENT) for tensor in tensors)]
    whole = empty_in_ram([starts[-1] + round_up(spare, _ALIGNMENT)], torch.uint8)
    copies = []
    for tensor, start in zip(tensors, starts, strict=False):
        place = torch.frombuffer(whole.numpy(), dtype=tensor.dtype, count=tensor.numel(), offset=start)
        copies.append(_fill(place.view(tensor.shape), tensor))
    copies[0].untyped_storage().octavo_buffer = whole  # type: ignore[attr-defined]
    return copies


def whole_buffer(tensor: Tensor) -> Tensor | None:
    """For the first result of `copy_together`, the bytes that hold them all. None for any other tensor."""
    return getattr(tensor.untyped_storage(), "octavo_buffer", None)
