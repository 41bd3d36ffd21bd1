"""Launching a kernel at a small cost in Python.

Triton's own launch works out, on each call, which compiled variant the arguments need. Our launchers already
know: each holds one variant, and is looked up by everything that the variant depends on. That is its spec, the
dtype of each tensor and which ones are None. Tensors are 16-byte aligned (see `aligned`), and an integer is
either unspecialized or always a multiple of 16.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..errors import warn_once
from .convert import INTERPRETED


def aligned(tensor: Tensor) -> Tensor:
    """A matrix as the kernels read it: aligned, with dense rows at any stride. It is copied only if it must be."""
    if tensor.data_ptr() & 15 or tensor.stride(1) != 1:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def vector(tensor: Tensor | None) -> Tensor | None:
    """An optional operand as the kernels read it: dense and aligned."""
    if tensor is None or (tensor.is_contiguous() and not tensor.data_ptr() & 15):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class _Constants:
    """A spec as device code reads it: each field a constexpr. Triton's cache knows it by its repr."""

    def __init__(self, spec: Any) -> None:
        self._name = repr(spec)
        for name, value in (spec._asdict() if isinstance(spec, tuple) else vars(spec)).items():
            setattr(self, name, tl.constexpr(_Constants(value) if isinstance(value, tuple) else value))

    def __repr__(self) -> str:
        return self._name

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        return self._name == repr(other)


class Launcher:
    """One variant of a kernel whose last parameter is a compile-time spec."""

    def __init__(self, kernel: Any, device: torch.device, spec: Any, **options: Any) -> None:
        self.kernel, self.spec, self.options = kernel, spec, options
        self.constants = spec if INTERPRETED else _Constants(spec)
        self._index = device.index if device.type == "cuda" else -1
        self._compiled: Any = None
        self._direct = self._index >= 0

    def __call__(self, width: int, height: int, *args: Any) -> None:
        """Launch a grid of width x height programs on the current stream of the launcher's device."""
        compiled = self._compiled
        if compiled is not None and torch._C._cuda_getDevice() == self._index:
            try:
                stream = torch._C._cuda_getCurrentRawStream(self._index)
                handles = (stream, compiled.function, compiled.packed_metadata, None, None, None)
                compiled.run(width, height, 1, *handles, *args, self.constants)
                return
            except (AttributeError, TypeError):  # the calling convention is Triton's to change
                self._compiled, self._direct = None, False
                warn_once("this Triton cannot launch compiled kernels directly, so each Linear costs more in Python.")
        with torch.cuda.device(self._index):
            compiled = self.kernel[width, height](*args, self.constants, **self.options)
        if self._direct:
            self._compiled = compiled
