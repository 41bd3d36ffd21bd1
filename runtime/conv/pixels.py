"""The pixel pass: all that lies between two convolutions, in one read and one write."""

from typing import TypeVar

import torch
from torch import Tensor

from ...kernels.conv.operands import NO_BORDER, Border, Int8Pixels, PixelOps, passed_shape, rotation_signs
from ...kernels.reference import conv_torch
from ...system.availability import triton_ops
from ..replay import Tensors
from .check import PassCall, check_pass
from .kernel import run_kernel, run_replayed

Pixels = TypeVar("Pixels", Tensor, Int8Pixels)


def with_frames(picture: Pixels) -> Pixels:
    """[B, C, H, W] as a video of one frame."""
    return picture.unsqueeze(2) if len(picture.shape) == 4 else picture


def _run(x: Tensor, ops: PixelOps, out: Pixels, border: Border) -> None:
    if out.shape != (shape := passed_shape(x.shape, ops, border)):
        raise ValueError(f"the pass gives {shape}, and its output is {tuple(out.shape)}")
    if not x.numel():
        return
    if ops.residual is not None:
        ops = ops._replace(residual=with_frames(ops.residual))
    call = PassCall(with_frames(x), ops, with_frames(out), border)

    def on_triton() -> None:
        check_pass(call)
        triton_ops().pixel_pass(*call)

    run_kernel(x.device, "pixel pass", on_triton, lambda: conv_torch.pixel_pass(*call))


def pixel_pass(x: Tensor, ops: PixelOps, out: Pixels, border: Border = NO_BORDER) -> Pixels:
    """Store `ops(x)` with a border in `out`, whose shape is `passed_shape`, and return `out`.

    Any tensor may be a slice, in any dimension, and have any strides. Only channels last is quick. A float `out` may be
    `x` or the residual, if there is no border and no upsampling.
    """
    targets: Tensors = (*out, rotation_signs(x.device, torch.bfloat16)) if isinstance(out, Int8Pixels) else (out,)
    tensors = (x, ops.residual, ops.bias, ops.gain, ops.offset, ops.scale, ops.shift, *targets)
    name = ("pixel pass", ops.norm, ops.eps, ops.groups, ops.factor, ops.silu, ops.upsample, border)
    run_replayed(name, tensors, lambda: _run(x, ops, out, border))
    return out
