"""The pixel pass: all that lies between two convolutions, in one read and one write."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ...kernels.conv.operands import NO_BORDER, Border, Int8Pixels, PixelOps, passed_shape
from ...kernels.reference import conv_torch, torch_ops
from ...system.availability import quantizer_ops, triton_ops
from ...system.device import device_state
from ..compile_queue import is_precompiling
from .check import PASS, PassCall, check_pass, check_statistics

T = TypeVar("T")
Pixels = TypeVar("Pixels", Tensor, Int8Pixels)


def with_frames(picture: Pixels) -> Pixels:
    """[B, C, H, W] as a video of one frame."""
    return picture.unsqueeze(2) if len(picture.shape) == 4 else picture


def optional_frames(picture: Tensor | None) -> Tensor | None:
    return None if picture is None else with_frames(picture)


def _run(device: torch.device, on_triton: Callable[[], T], in_torch: Callable[[], T]) -> T:
    """A kernel that fails does so in its check, before it has written to the caller's tensors."""
    if quantizer_ops(device) is torch_ops:
        return in_torch()
    if is_precompiling():
        return on_triton()
    warning = "the norms around convolutions run in torch, because their kernel failed"
    return device_state(device).failures.attempt(PASS, on_triton, in_torch, warning)


def pixel_pass(
    x: Tensor,
    ops: PixelOps,
    out: Pixels,
    border: Border = NO_BORDER,
    total: Tensor | None = None,
    tail: Tensor | None = None,
) -> Pixels:
    """Store `ops(x)` with a border in `out`, whose shape is `passed_shape`, and return `out`.

    `total` also gets `x + bias + residual`, for a later residual. `tail` also gets the result's last frames, as many as
    it has, in floats and without the border: a causal convolution's cache.

    Any tensor may be a slice, in any dimension, and have any strides. Only channels last is quick. A float `out` or
    `total` may be `x` or the residual, if there is no border and no upsampling.
    """
    if tuple(out.shape) != (shape := passed_shape(x.shape, ops, border)):
        raise ValueError(f"the pass gives {shape}, and its output is {tuple(out.shape)}")
    if not x.numel():
        return out
    x, ops = with_frames(x), ops._replace(residual=optional_frames(ops.residual))
    call = PassCall(x, ops, with_frames(out), border, optional_frames(total), optional_frames(tail))

    def on_triton() -> None:
        check_pass(call)
        triton_ops().pixel_pass(*call)

    _run(x.device, on_triton, lambda: conv_torch.pixel_pass(*call))
    return out


def group_norm_affine(
    x: Tensor, bias: Tensor | None, groups: int, gain: Tensor | None, offset: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Float32 gains and offsets [B, C] that take `x + bias` where `F.group_norm` with these weights would."""
    x, ops = with_frames(x), PixelOps(bias, norm="group", eps=eps, groups=groups, gain=gain, offset=offset)

    def on_triton() -> tuple[Tensor, Tensor]:
        check_statistics(x, ops)
        return triton_ops().group_norm_affine(x, ops)

    return _run(x.device, on_triton, lambda: conv_torch.group_norm_affine(x, ops))
