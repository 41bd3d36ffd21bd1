"""Launching a kernel whose last parameter is a compile-time spec."""

import functools
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from .convert import INTERPRETED
from .recording import recording


def aligned(tensor: Tensor) -> Tensor:
    """A matrix as the kernels read it: on a multiple of 16 bytes, with dense rows at any stride."""
    if tensor.data_ptr() & 15 or tensor.stride(1) != 1:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def vector(tensor: Tensor | None) -> Tensor | None:
    """An optional operand as the kernels read it."""
    return None if tensor is None else tensor.contiguous()


class _Constants(str):
    """A spec as device code reads it: each field a constexpr.

    It is also the spec's text, by which Triton's disk cache knows it, and which compile hooks write out as JSON.
    """

    def __new__(cls, spec: Any) -> "_Constants":
        self = super().__new__(cls, repr(spec))
        for name, value in (spec._asdict() if hasattr(spec, "_asdict") else vars(spec)).items():
            setattr(self, name, tl.constexpr(_Constants(value) if isinstance(value, tuple) else value))
        return self

    def __repr__(self) -> str:
        return str.__str__(self)


_constants = functools.cache(_Constants)


def _start(kernel: Any, device: torch.device, grid: tuple[int, int], args: tuple, options: dict[str, Any]) -> Any:
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        return kernel[grid](*args, **options)


def launch(kernel: Any, device: torch.device, grid: tuple[int, int], *args: Any, spec: Any, **options: Any) -> None:
    """On the device's current stream, through Triton's public interface."""
    args = (*args, spec if INTERPRETED else _constants(spec))
    compiled = _start(kernel, device, grid, args, options)
    if recording.launches is not None:
        recording.launches.append((compiled, grid, args))
