"""Large tensors in RAM that are quick to fill, and whose memory goes back to the system when they are freed.

glibc keeps a freed block of up to 32 MB for the thread that made it, so each load of a model would leave RAM behind.
On Linux such a tensor therefore gets an anonymous map of its own.
"""

import contextlib
import ctypes
import math
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.encoding import round_up

STAGING_BYTES = 16 << 20
"""The size of the pinned buffer through which a large tensor goes to or from a GPU."""

_SMALLEST_MAP = 1 << 20
_ALIGNMENT = 1024  # of the tensors that ComfyUI streams together


def empty_in_ram(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """As `torch.empty` on the CPU."""
    size = math.prod(shape) * dtype.itemsize
    if sys.platform != "linux" or size < _SMALLEST_MAP:
        return torch.empty(shape, dtype=dtype)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # the kernel has no huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)  # with small ones, the page faults take longer than the copy
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def prefer_huge_pages(tensor: Tensor) -> None:
    """For a contiguous tensor that another party has allocated, and that nothing has touched yet."""
    start = round_up(tensor.data_ptr(), mmap.PAGESIZE)
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and size >= _SMALLEST_MAP:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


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


def copy_with_room(tensor: Tensor, others: Sequence[int]) -> Tensor:
    """A copy at the start of a buffer, which has room after it for tensors of these sizes in bytes.

    Its storage ends where it does, so that whatever saves or measures the tensor leaves the room out.
    """
    whole = empty_in_ram([sum(round_up(size, _ALIGNMENT) for size in (tensor.nbytes, *others))], torch.uint8)
    place = torch.frombuffer(whole.numpy(), dtype=tensor.dtype, count=tensor.numel())
    place.untyped_storage().octavo_buffer = whole  # type: ignore[attr-defined]
    return _fill(place.view(tensor.shape), tensor)


def whole_buffer(tensor: Tensor) -> Tensor | None:
    """For a result of `copy_with_room`, its bytes and the room. None for any other tensor."""
    return getattr(tensor.untyped_storage(), "octavo_buffer", None)
