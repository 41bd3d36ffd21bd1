"""Running one of the convolution kernels, or what stands in for it."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from ...kernels.reference import torch_ops
from ...system.availability import quantizer_ops
from ...system.device import device_state
from ..compile_queue import is_precompiling
from ..replay import Tensors, replayed

T = TypeVar("T")

_WARNINGS = {
    "pixel pass": "the norms around convolutions run in torch, because their kernel failed",
    "filter": "convolutions' weights are rounded in torch, because their kernel failed",
    "hopper convolution": "int8 convolutions run a slower kernel, because Hopper's failed",
    "portable convolution": "int8 convolutions run in torch, because their kernel failed. Precision as_saved is faster",
}


def run_kernel(device: torch.device, name: str, on_triton: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """`on_triton` starts with its first-use check, so a kernel that fails has not written to the caller's tensors."""
    if quantizer_ops(device) is torch_ops:
        return otherwise()
    if is_precompiling():
        return on_triton()
    return device_state(device).failures.attempt(name, on_triton, otherwise, _WARNINGS[name])


def run_replayed(name: Hashable, tensors: Tensors, run: Callable[[], T]) -> T:
    """A decode makes thousands of short launches, and Python would take longer over each than the GPU does."""
    x: Any = tensors[0]
    return replayed(x.device, name, tensors, run) if x.is_cuda and not is_precompiling() else run()
