"""Launch a kernel whose last parameter is a spec of compile-time constants, and put tensors in the layout it reads."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .convert import INTERPRETED
from .hardware import is_capturing
from .launch_log import launch_log, unfinished, wait_for


def aligned(tensor: Tensor) -> Tensor:
    """The matrix itself if it starts on a 16-byte boundary and has dense rows, otherwise a contiguous copy."""
    if tensor.data_ptr() & 15 or tensor.stride(1) != 1:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def vector(tensor: Tensor | None) -> Tensor | None:
    """Make an optional tensor contiguous."""
    return None if tensor is None else tensor.contiguous()


class _Constants(str):
    """A spec with each field wrapped in `tl.constexpr`, for device code to read.

    It is a string, the spec's repr, because Triton's disk cache uses that as a key and compile hooks write it as JSON.
    """

    def __new__(cls, spec: Any) -> "_Constants":
        self = super().__new__(cls, repr(spec))
        fields = spec._asdict() if hasattr(spec, "_asdict") else vars(spec)
        for name, value in fields.items():
            constant = _Constants(value) if isinstance(value, tuple) else value
            setattr(self, name, tl.constexpr(constant))
        return self

    def __repr__(self) -> str:
        return str.__str__(self)


_constants = functools.cache(_Constants)


@functools.cache
def _maps_graph_memory_late() -> bool:
    """Under cudaMallocAsync, what is allocated during a capture has no memory until the graph is launched."""
    return torch.cuda.get_allocator_backend() == "cudaMallocAsync"


def _start_at_addresses(kernel: Any, grid: tuple[int, int], args: tuple, options: dict[str, Any]) -> Any:
    """Triton refuses a tensor whose memory the driver does not know, but takes any address."""
    compiled = kernel.warmup(*args, grid=grid, **options)
    compiled[(*grid, 1, 1)[:3]](*(arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args))
    return compiled


def _start(kernel: Any, device: torch.device, grid: tuple[int, int], args: tuple, options: dict[str, Any]) -> Any:
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        if is_capturing(device) and _maps_graph_memory_late():
            return _start_at_addresses(kernel, grid, args, options)
        return kernel[grid](*args, **options)


def _compile(kernel: Any, device: torch.device, grid: tuple[int, int], args: tuple, options: dict[str, Any]) -> None:
    """Fill Triton's caches with the kernel and its launcher, which a C compiler builds. Nothing goes to the GPU."""
    with torch.cuda.device(device):
        compiled = kernel.warmup(*args, grid=grid, **options)
        triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


def _specialization(parameter: Any, value: Any) -> Hashable:
    """What Triton compiles in of one argument."""
    if isinstance(value, Tensor):
        return value.dtype, parameter.do_not_specialize_on_alignment or value.data_ptr() % 16 == 0
    if isinstance(value, float):
        return float
    if isinstance(value, int):
        return parameter.do_not_specialize or (value == 1, value % 16 == 0)
    return (value.base.dtype, *value.block_shape) if hasattr(value, "block_shape") else value


def _variant(kernel: Any, device: torch.device, args: tuple, options: dict[str, Any]) -> Hashable:
    return id(kernel), device, *map(_specialization, kernel.params, args), *options.items()


def launch(kernel: Any, device: torch.device, grid: tuple[int, int], *args: Any, spec: Any, **options: Any) -> None:
    """Run `kernel[grid](*args, spec, **options)` on the device's current stream, and record it if a replay asked to.

    `spec` is a frozen dataclass or a NamedTuple. `options` are Triton's, such as `num_warps`. While precompiling,
    the kernel is only queued for compiling.
    """
    args = (*args, spec if INTERPRETED else _constants(spec))
    if launch_log.compiles is not None:
        compile = functools.partial(_compile, kernel, device, grid, args, options)
        launch_log.compiles[_variant(kernel, device, args, options)] = compile
        return
    if unfinished:
        wait_for(_variant(kernel, device, args, options))
    compiled = _start(kernel, device, grid, args, options)
    if launch_log.launches is not None:
        launch_log.launches.append((compiled, grid, args))
