"""Several kernel launches as one CUDA graph, which costs the processor about as much as one of them.

A graph holds launches and nothing else. It allocates no memory, and it is valid for the addresses in its launches.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..kernels.allocation import lasting_allocations
from ..system.device import DeviceState, device_state

NativeCall = tuple[Callable[..., None], tuple]
"""A compiled kernel's launch function, and its arguments."""
CallsOn = Callable[[int], Sequence[NativeCall]]
"""Gives some launches for the stream with this handle."""

_PLAYS_BEFORE_GRAPH = 3  # addresses that have not recurred so often may never repay a capture
_MOST_GRAPHS = 1024  # they are in the driver's memory, which ComfyUI can neither see nor free

_one_at_a_time = threading.Lock()  # torch's asynchronous allocator permits one capture in a process


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def capturing(stream: torch.cuda.Stream, pool: Any = None) -> Iterator[torch.cuda.CUDAGraph]:
    """As `torch.cuda.graph`, but without waiting for the GPU and emptying the allocator's cache."""
    with _one_at_a_time, lasting_allocations(), torch.cuda.stream(stream):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="relaxed")
        try:
            yield graph
        finally:
            graph.capture_end()


def _graph_of(device: int, calls_on: CallsOn) -> torch.cuda.CUDAGraph:
    stream = _capture_stream(device)
    calls = calls_on(stream.cuda_stream)
    with capturing(stream) as graph:
        for native, args in calls:
            native(*args)
    return graph


def _capture(device: int, calls_on: CallsOn) -> torch.cuda.CUDAGraph | None:
    """A graph of the launches, if one can be made. Nothing runs."""
    state = device_state(torch.device("cuda", device))
    if torch.version.hip or len(state.graphs) >= _MOST_GRAPHS:
        return None
    return state.failures.attempt(
        "CUDA graphs",
        lambda: _graph_of(device, calls_on),
        lambda: None,
        "kernels are launched one by one, because CUDA graphs could not be made",
        is_fatal=lambda _: False,  # not even a lack of memory, since the launches need none
    )


class BoundLaunches:
    """Some launches, for one stream and one set of addresses."""

    def __init__(self, calls: Sequence[NativeCall]) -> None:
        self._calls = calls
        self._plays = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._was_replayed = False

    def run(self) -> None:
        for native, args in self._calls:
            native(*args)

    def run_as_graph(self, device: int, calls_on: CallsOn) -> None:
        """As `run`, but through a graph once these launches have proved to recur."""
        if torch.cuda.is_current_stream_capturing():
            return self.run()
        if self._plays == _PLAYS_BEFORE_GRAPH:
            self._graph = _capture(device, calls_on)
            state = device_state(torch.device("cuda", device))
            (state.refused_graphs if self._graph is None else state.graphs).add(self)
        self._plays += 1
        if self._graph is None:
            return self.run()
        self._was_replayed = True
        return self._graph.replay()

    def release_if_idle(self, state: DeviceState) -> None:
        if not self._was_replayed:
            self._graph, self._plays = None, 0
            state.graphs.discard(self)
        self._was_replayed = False


def release_idle_graphs() -> None:
    """Free the graphs that have not run since the last call: those of an earlier prompt length, LoRA or model."""
    for state in (device_state(torch.device("cuda", index)) for index in range(torch.cuda.device_count())):
        for launches in [*state.graphs, *state.refused_graphs]:
            launches.release_if_idle(state)
        state.refused_graphs.clear()
