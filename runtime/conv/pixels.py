"""The pixel pass: all that lies between two convolutions, in one read and one write."""

from typing import TypeVar

from torch import Tensor

from ...kernels.conv.operands import NO_BORDER, Border, Int8Pixels, PixelOps, passed_shape
from ...kernels.reference import conv_torch

Pixels = TypeVar("Pixels", Tensor, Int8Pixels)


def with_frames(picture: Pixels) -> Pixels:
    """[B, C, H, W] as a video of one frame."""
    return picture.unsqueeze(2) if len(picture.shape) == 4 else picture


def optional_frames(picture: Tensor | None) -> Tensor | None:
    return None if picture is None else with_frames(picture)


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
    if x.numel():
        ops = ops._replace(residual=optional_frames(ops.residual))
        conv_torch.pixel_pass(with_frames(x), ops, with_frames(out), border, *map(optional_frames, (total, tail)))
    return out
