"""A call made small, on which its kernels are compiled ahead and its result is checked."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...runtime import conv
from ...runtime.accuracy import relative_error
from ...runtime.compile_queue import precompiling
from ...system.availability import runs_triton
from ..graph import Failed
from .deferred import Work
from .mode import run_deferred

_NUDGE = 2**-7  # one step of bfloat16
_NOISE_ALLOWED = 3


class _Precompiling(Work):
    """Its kernels are only queued, so all its values are meaningless."""

    def launch(self, kernel: Callable[..., Any], *args: Any) -> Any:
        with precompiling():
            return kernel(*args)


def _any_filter(weight: Tensor) -> conv.Int8Filter | None:
    return conv.quantize_filter(weight) if conv.fits_int8(weight.shape) and max(weight.shape[2:]) > 1 else None


class Sample:
    """Its picture is small, and is noise, so that a verdict depends neither on the user's picture nor on free VRAM."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        most: Sequence[int],
        device: torch.device,
    ) -> None:
        """`args[0]` is the real picture, and `most` the most frames, rows and columns."""
        self._function, self._args, self._kwargs, self._device = function, args, kwargs, device
        x, generator = args[0], torch.Generator().manual_seed(0)
        self._noise = torch.randn(*x.shape[:2], *map(min, x.shape[2:], most[5 - x.ndim :]), generator=generator)
        self._nudged = self._noise * (1 + _NUDGE * torch.randn(self._noise.shape, generator=generator).sign())

    def _outputs(self, values: Tensor, work: Work | None = None) -> Tensor:
        function, kwargs = self._function, self._kwargs
        args = (values.to(self._args[0], copy=True), *self._args[1:])
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):  # a decoder may add noise
            result = function(*args, **kwargs) if work is None else run_deferred(work, function, args, kwargs)
        return torch.cat([each.flatten().float().cpu() for each in tree_leaves(result) if isinstance(each, Tensor)])

    def precompile(self, in_int8: bool) -> None:
        """Queue the kernels, which then compile in parallel. The real call will meet any error too."""
        if runs_triton(self._device):
            work = _Precompiling(self._device)
            if in_int8:
                work.int8_filter = _any_filter
            with contextlib.suppress(Exception):
                self._outputs(self._noise, work)

    def check(self) -> Work:
        """Raise unless the error is about the change in the network's output when its input moves by one bf16 step."""
        truth = self._outputs(self._noise)
        noise = relative_error(self._outputs(self._nudged), truth)
        if not math.isfinite(noise):
            raise Failed("ComfyUI's own result is not finite, so the fused one cannot be checked")
        work = Work(self._device)
        fused, rounding = self._outputs(self._noise, work), torch.finfo(self._args[0].dtype).eps ** 2
        if fused.shape != truth.shape or relative_error(fused, truth) > _NOISE_ALLOWED * noise + rounding:
            raise ArithmeticError("its fused result differs from ComfyUI's")
        return work
