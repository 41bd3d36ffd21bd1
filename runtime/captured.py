"""A whole call of a model as one CUDA graph: torch's operators, libraries' kernels and allocations included.

Unlike the graphs of `cuda_graph.py`, such a graph keeps the call's temporaries in VRAM until it is freed. The caller
vouches that the call is a pure function of its tensors, and that its weights stay where they are.
"""

import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .cuda_graph import capturing

_AMPLE = 8 << 30  # free bytes, with which torch's cache can wait for ComfyUI to empty it. That takes as long as a step.

_local = threading.local()


def is_in_progress() -> bool:
    """Whether this thread is making a `CapturedCall`, and not some other party's graph."""
    return getattr(_local, "is_capturing", False)


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Of a priority that no other capture uses: freeing any graph of a stream may free cuBLAS's workspace for it."""
    return torch.cuda.Stream(device, priority=-1)


def _allocate_workspaces(stream: torch.cuda.Stream) -> None:
    """cuBLAS allocates them at a stream's first product, and keeps them. They must not become a graph's memory."""
    with torch.cuda.stream(stream):
        matrix = torch.zeros(16, 16, dtype=torch.float16, device=stream.device)
        torch.addmm(matrix[0], matrix @ matrix, matrix)
    torch.cuda.current_stream(stream.device).wait_stream(stream)


class CapturedCall:
    """Graphs that are made beside one another share their memory, so they must run in turn and be freed together."""

    _graph: torch.cuda.CUDAGraph

    def __init__(
        self,
        function: Callable[[Sequence[Tensor]], Tensor],
        inputs: Sequence[Tensor],
        result: Tensor,
        beside: "CapturedCall | None" = None,
    ) -> None:
        """Nothing runs. `result` has the layout of the function's, and may be a meta tensor.

        The function must have run before on such inputs, so that it compiles, checks and caches nothing now.
        """
        device = inputs[0].device
        self._inputs = [x.new_empty_strided(x.shape, x.stride()) for x in inputs]
        self._result = torch.empty_like(result, device=device)
        pool: Any = beside and beside._graph.pool()
        _allocate_workspaces(_stream(device))
        _local.is_capturing = True
        try:
            with capturing(_stream(device), pool) as self._graph:
                self._result.copy_(function(self._inputs))  # so that no tensor of the graph's outlives it
        finally:
            _local.is_capturing = False

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        for own, given in zip(self._inputs, inputs, strict=True):
            own.copy_(given)
        self._graph.replay()
        return self._result.clone()


def release_memory(device: torch.device) -> None:
    """Give back what freed graphs held. Each allocator would keep it, where no other tensor can use it."""
    if torch.cuda.get_allocator_backend() == "native":
        if torch.cuda.mem_get_info(device)[0] < _AMPLE:
            torch.cuda.empty_cache()
        return
    torch.cuda.synchronize(device)
    with contextlib.suppress(OSError, AttributeError), torch.cuda.device(device):  # torch has no call for it
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuDeviceGraphMemTrim(device.index)
