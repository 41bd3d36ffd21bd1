"""The entry point of the int8 convolution."""

import triton
from torch import Tensor

from .. import hardware
from ..launch import launch
from . import layout, portable
from .operands import ROTATION, Int8Filter, Int8Pixels
from .tiles import Tile


def _step(channels: int, most: int) -> tuple[int, int]:
    """The deepest step that divides the channels, as the sum of a power of two and of a smaller one or 0."""
    step = next(step for step in range(most, 0, -ROTATION) if channels % step == 0)
    depth = 1 << (step.bit_length() - 1)
    return depth, step - depth


def conv_int8(x: Int8Pixels, weight: Int8Filter, bias: Tensor | None, out: Tensor, tile: Tile) -> None:
    """Store `conv(x, weight) + bias` in `out`, with stride 1 and no padding.

    `out` is dense and channels last. A Hopper tile needs it in 16 bits.
    """
    batch, outputs, frames, out_height, _ = out.shape
    *_, height, pitch = x.shape
    kernel_frames, kernel_height, kernel_width, _, channels = weight.codes.shape
    codes, scale = (part.movedim(1, -1).contiguous() for part in x)
    matrices = codes.view(-1, channels), weight.codes.view(-1, channels)
    bias, bias_b = layout.per_channel(bias, outputs)
    if bias is not None and bias_b % layout.ALIGNMENT:
        bias, bias_b = bias.contiguous(), outputs
    sizes = (outputs, channels, kernel_frames * kernel_height * kernel_width, frames, height, pitch)
    args = (scale, weight.scale, bias, out, *sizes, bias_b)
    tiles = batch * frames * triton.cdiv(out_height * pitch, tile.m) * triton.cdiv(outputs, tile.n)
    if tile.kernel == "hopper":
        from . import hopper  # imported late, so that a change in Gluon costs only this kernel

        grid = (min(tiles, hardware.gpu_of(out.device).sms), 1)
        spec = hopper.Spec(tile, kernel_height, kernel_width, (channels - 1) % 128 + 1)
        first = (*hopper.descriptors(*matrices, tile), tiles)
        launch(hopper.octavo_conv_hopper, out.device, grid, *first, *args, spec=spec, num_warps=tile.warps)
    else:
        steps = portable.Spec(tile, kernel_height, kernel_width, *_step(channels, tile.k))
        options = {"num_warps": tile.warps, "num_stages": tile.stages}
        launch(portable.octavo_conv, out.device, (tiles, 1), *matrices, *args, spec=steps, **options)
