"""Many replayed calls as one CUDA graph, for as long as their operands stay where they are."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ..kernels.allocation import lasting_allocations
from .cuda_graph import BoundLaunches, NativeCall
from .replay import Tensors, recording_of, replayed

_MOST_TRIES = 3  # each call is recorded when it runs for the second time, or never


class FixedCall(NamedTuple):
    """The arguments of `replayed`, for a call that only writes to its operands."""

    name: Hashable
    tensors: Tensors
    run: Callable[[], None]


class JoinedCalls:
    """They run one by one until each has been recorded. Whatever varies from run to run must be in their tensors."""

    def __init__(self, device: torch.device, calls: Sequence[FixedCall], use_graph: bool = True) -> None:
        self._device, self._calls, self._use_graph = device, calls, use_graph
        self._tries = 0
        self._recordings: list[Any] = []
        self._bound: dict[int, BoundLaunches] = {}  # by stream

    @property
    def is_joined(self) -> bool:
        return bool(self._recordings)

    def run(self) -> None:
        if not self.is_joined:
            for call in self._calls:
                replayed(self._device, *call)
            return self._join()
        stream = torch._C._cuda_getCurrentRawStream(self._device.index)
        if stream not in self._bound:
            self._bound[stream] = BoundLaunches(self._launches(stream))
        if self._use_graph:
            return self._bound[stream].run_as_graph(self._device.index, self._launches)
        return self._bound[stream].run()

    def _join(self) -> None:
        self._tries += 1
        if self._tries > _MOST_TRIES:
            return
        recordings: list[Any] = [recording_of(self._device, call.name, call.tensors) for call in self._calls]
        if all(each and each.fits(call.tensors) for each, call in zip(recordings, self._calls, strict=True)):
            with lasting_allocations():
                size = max(each.scratch_bytes for each in recordings)
                self._scratch = torch.empty(size, dtype=torch.uint8, device=self._device)
            self._recordings = recordings

    def _launches(self, stream: int) -> list[NativeCall]:
        pairs = zip(self._recordings, self._calls, strict=True)
        return [launch for each, call in pairs for launch in each.calls_at(stream, call.tensors, self._scratch)]
