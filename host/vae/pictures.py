"""Bringing decoded pictures to RAM while the next ones decode.

ComfyUI copies them to new, pageable memory with the GPU idle, and then converts and scales them on the processor. Here
the GPU does that arithmetic and copies to a few pinned buffers, which threads empty into pages that they touched early.
"""

import ctypes
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...system.ram import prefer_huge_pages

STAGE_BYTES = 8 << 20
_STAGES = 8  # so at most 64 MiB are pinned
_THREADS = 4

_threads = ThreadPoolExecutor(_THREADS, "octavo-pictures")  # they start at their first job


class Unforeseen(Exception):
    """The model gave another shape than was expected, or did more with its output than write to it."""


def _pieces(target: Tensor, source: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Both cut alike, until each piece of the target is one run of memory that fits a stage."""
    if target.is_contiguous() and target.nbytes <= STAGE_BYTES:
        yield target, source
    elif len(target) == 1:
        yield from _pieces(target[0], source[0])
    else:
        count = max(1, STAGE_BYTES // target[0].nbytes) if target.is_contiguous() else 1
        for pair in zip(target.split(count), source.split(count), strict=True):
            yield from _pieces(*pair)


class Transfer:
    """Fills a tensor in RAM, as a context manager. Outside it, no thread touches that tensor."""

    def __init__(self, pictures: Tensor, finish: Callable[[Tensor], object]) -> None:
        """`pictures` is contiguous. `finish` changes each value in place, after its conversion to their dtype."""
        self._pictures, self._finish = pictures, finish
        self._free: queue.SimpleQueue[Tensor] = queue.SimpleQueue()
        self._stages = 0
        self._touches: list[Future[Any]] = []
        self._copies: list[tuple[range, Future[None]]] = []  # each with the addresses that it writes

    def __enter__(self) -> "Region":
        prefer_huge_pages(self._pictures)
        for part in self._pictures.view(-1).chunk(_THREADS):  # page faults would take longer than the copies
            self._touches.append(_threads.submit(ctypes.memset, part.data_ptr(), 0, part.nbytes))
        return Region(self._pictures, self)

    def __exit__(self, *error: object) -> None:
        wait([*self._touches, *(copy for _, copy in self._copies)])
        for _, copy in self._copies:
            copy.result()

    def _stage(self, is_pinned: bool) -> Tensor:
        """It waits for one if all are in use."""
        if self._free.empty() and self._stages < _STAGES:
            self._stages += 1
            try:
                return torch.empty(STAGE_BYTES, dtype=torch.uint8, pin_memory=is_pinned)
            except RuntimeError:  # the system will pin no more, which ComfyUI would take for a lack of VRAM
                return torch.empty(STAGE_BYTES, dtype=torch.uint8)
        return self._free.get()

    def _empty(self, stage: Tensor, place: range, arrived: Any, earlier: list[Future[Any]]) -> None:
        try:
            wait(earlier)
            if arrived is not None:
                arrived.synchronize()
            ctypes.memmove(place.start, stage.data_ptr(), len(place))  # torch's copy would start threads of its own
        finally:
            self._free.put(stage)

    def write(self, target: Tensor, source: Tensor) -> None:
        """The source is read in the order of its stream, so the model may change or free it at once."""
        for piece, values in _pieces(target, source) if target.numel() else ():
            values = values.to(piece.dtype, memory_format=torch.contiguous_format, copy=True)
            self._finish(values)
            stage, arrived = self._stage(values.is_cuda), None
            stage[: piece.nbytes].copy_(values.view(-1).view(torch.uint8), non_blocking=True)
            if values.is_cuda:
                arrived = torch.cuda.Event(blocking=True)
                arrived.record(torch.cuda.current_stream(values.device))
            place = range(piece.data_ptr(), piece.data_ptr() + piece.nbytes)
            self._copies = [(other, copy) for other, copy in self._copies if not copy.done() or copy.exception()]
            under = [copy for other, copy in self._copies if other.start < place.stop and place.start < other.stop]
            self._copies.append((place, _threads.submit(self._empty, stage, place, arrived, self._touches + under)))


class Region:
    """What a model gets as its `output_buffer`. It can be sliced and written. Any other use raises `Unforeseen`."""

    def __init__(self, target: Tensor, transfer: Transfer) -> None:
        self._target, self._transfer = target, transfer
        self.shape, self.dtype, self.device = target.shape, target.dtype, target.device

    def __getitem__(self, index: Any) -> "Region":
        if not all(part is ... or isinstance(part, slice) for part in (index if type(index) is tuple else (index,))):
            raise Unforeseen
        return Region(self._target[index], self._transfer)

    def __setitem__(self, index: Any, source: Tensor) -> None:
        self[index].copy_(source)

    def copy_(self, source: Tensor, non_blocking: bool = False) -> "Region":
        if not isinstance(source, Tensor) or source.shape != self.shape:
            raise Unforeseen
        self._transfer.write(self._target, source)
        return self

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unforeseen

    __getattr__ = __add__ = __iadd__ = __mul__ = __imul__ = __sub__ = __isub__ = __truediv__ = __itruediv__ = _refuse

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unforeseen
