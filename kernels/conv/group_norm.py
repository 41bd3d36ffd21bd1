"""A group norm's statistics, folded with its weights into one gain and one offset for each channel of each sample.

The first kernel finds each channel's mean and squared deviations over ranges of pixels, and the second joins the
ranges and the channels of a group. There are no atomics, so the result is the same at each run. No square is taken of a
value that is far from its range's first one, so a large mean costs no precision.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import hardware
from ..launch import launch
from . import layout
from .operands import PixelOps

_WIDTH, _ROWS = 64, 64  # of the first kernel's tile
_PROGRAMS_PER_SM = 4
_JOINED = 2048  # values that the second kernel takes at a time


@dataclass(frozen=True)
class RangeSpec:
    rows: int
    width: int
    align: int


@dataclass(frozen=True)
class JoinSpec:
    rows: int
    width: int


@triton.jit
def _at(picture: tl.tuple, pixel: tl.tensor, channel: tl.tensor, S: tl.constexpr) -> tl.tensor:
    start, sample_stride, pixel_stride = picture
    offset = tl.program_id(1) * sample_stride + pixel.to(tl.int64) * pixel_stride
    return start + (offset // S.align * S.align)[:, None] + channel[None, :]


_SIZES = ["channels", "pixels", "length", "bias_b", "x_b", "x_p", "residual_b", "residual_p"]


@triton.jit(do_not_specialize=_SIZES)
def octavo_group_ranges(
    x: tl.tensor,
    residual: tl.tensor,
    bias: tl.tensor,
    moments: tl.tensor,
    channels: tl.int32,
    pixels: tl.int32,
    length: tl.int32,
    bias_b: tl.int32,
    x_b: tl.int64,
    x_p: tl.int32,
    residual_b: tl.int64,
    residual_p: tl.int32,
    S: tl.constexpr,
) -> None:
    """A program takes `length` pixels of some channels. `moments` is [B, ranges, 2, C]."""
    channels = channels // S.align * S.align
    across = tl.cdiv(channels, S.width)
    channel = tl.program_id(0) % across * S.width + tl.arange(0, S.width)
    is_channel = (channel < channels)[None, :]
    first = tl.program_id(0) // across * length
    end = tl.minimum(first + length, pixels)

    biases = 0.0
    if bias is not None:
        biases = tl.load(bias + tl.program_id(1) * bias_b + channel[None, :], is_channel, 0.0).to(tl.float32)
    firsts = tl.full((1,), first, tl.int32)
    pivot = tl.load(_at((x, x_b, x_p), firsts, channel, S), is_channel, 0.0).to(tl.float32) + biases
    if residual is not None:
        pivot += tl.load(_at((residual, residual_b, residual_p), firsts, channel, S), is_channel, 0.0).to(tl.float32)

    sums, squares = tl.zeros((S.rows, S.width), tl.float32), tl.zeros((S.rows, S.width), tl.float32)
    for start in range(first, end, S.rows):
        pixel = start + tl.arange(0, S.rows)
        inside = (pixel < end)[:, None] & is_channel
        y = tl.load(_at((x, x_b, x_p), pixel, channel, S), inside).to(tl.float32) + biases
        if residual is not None:
            y += tl.load(_at((residual, residual_b, residual_p), pixel, channel, S), inside).to(tl.float32)
        y = tl.where(inside, y - pivot, 0.0)
        sums += y
        squares += y * y

    added = tl.sum(sums, 0)[None, :]
    mean = added / (end - first)
    place = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) // across
    target = moments + place * 2 * channels + channel[None, :]
    tl.store(target, pivot + mean, is_channel)
    tl.store(target + channels, tl.maximum(tl.sum(squares, 0)[None, :] - added * mean, 0.0), is_channel)


@triton.jit
def _ranges(means: tl.tensor, start: tl.tensor, sizes: tl.tuple, is_channel: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The next ranges' means, squared deviations, and numbers of pixels."""
    channels, pixels, length = sizes
    index = start + tl.arange(0, S.rows)[:, None]
    inside = (index < tl.cdiv(pixels, length)) & is_channel[None, :]
    source = means[None, :] + index * 2 * channels
    count = tl.where(inside, tl.minimum(length, pixels - index * length), 0).to(tl.float32)
    return tl.load(source, inside, 0.0), tl.load(source + channels, inside, 0.0), count


@triton.jit(do_not_specialize=["channels", "pixels", "length", "gain_b", "offset_b"])
def octavo_group_join(
    moments: tl.tensor,
    gain: tl.tensor,
    offset: tl.tensor,
    folded: tl.tensor,
    channels: tl.int32,
    pixels: tl.int32,
    length: tl.int32,
    gain_b: tl.int32,
    offset_b: tl.int32,
    eps: tl.float32,
    factor: tl.float32,
    S: tl.constexpr,
) -> None:
    """A program takes one group of one sample. `folded` is [B, 2, C]: the gains, then the offsets."""
    size, sample, ranges = channels // tl.num_programs(0), tl.program_id(1), tl.cdiv(pixels, length)
    channel = tl.program_id(0) * size + tl.arange(0, S.width)
    is_channel = tl.arange(0, S.width) < size
    means = moments + sample * ranges * 2 * channels + channel
    values = pixels.to(tl.float32) * size

    sums = tl.zeros((S.rows, S.width), tl.float32)
    for start in range(0, ranges, S.rows):
        centre, _, count = _ranges(means, start, (channels, pixels, length), is_channel, S)
        sums += centre * count
    mean = tl.sum(sums) / values
    squares = tl.zeros((S.rows, S.width), tl.float32)
    for start in range(0, ranges, S.rows):
        centre, within, count = _ranges(means, start, (channels, pixels, length), is_channel, S)
        squares += within + count * (centre - mean) * (centre - mean)

    gains = tl.full((S.width,), factor, tl.float32) / tl.sqrt(tl.sum(squares) / values + eps)
    if gain is not None:
        gains *= tl.load(gain + sample * gain_b + channel, is_channel).to(tl.float32)
    offsets = -mean * gains
    if offset is not None:
        offsets += tl.load(offset + sample * offset_b + channel, is_channel).to(tl.float32)
    tl.store(folded + sample * 2 * channels + channel, gains, is_channel)
    tl.store(folded + (sample * 2 + 1) * channels + channel, offsets, is_channel)


def group_norm_affine(x: Tensor, ops: PixelOps) -> tuple[Tensor, Tensor]:
    """Float32 gains and offsets [B, C] that take `x + bias + residual` where a group norm with `ops`' weights would."""
    x = layout.with_even_pixels(x, across_frames=True)
    residual = None if ops.residual is None else layout.with_even_pixels(ops.residual, across_frames=True)
    batch, channels, frames, height, width = x.shape
    pixels, across = frames * height * width, triton.cdiv(channels, _WIDTH)
    wanted = triton.cdiv(hardware.gpu_of(x.device).sms * _PROGRAMS_PER_SM, batch * across)
    length = triton.cdiv(pixels, wanted * _ROWS) * _ROWS
    ranges = triton.cdiv(pixels, length)
    moments = x.new_empty((batch, ranges, 2, channels), dtype=torch.float32)
    bias, bias_b = layout.per_channel(ops.bias, channels)
    strides = [stride for picture in (x, residual) for stride in layout.strides(picture)[::2]]
    args = (x, residual, bias, moments, channels, pixels, length, bias_b, *strides)
    spec = RangeSpec(_ROWS, _WIDTH, layout.alignment(channels, *strides))
    launch(octavo_group_ranges, x.device, (ranges * across, batch), *args, spec=spec, num_warps=4)

    folded = x.new_empty((batch, 2, channels), dtype=torch.float32)
    (gain, gain_b), (offset, offset_b) = (layout.per_channel(vector, channels) for vector in (ops.gain, ops.offset))
    size = max(16, triton.next_power_of_2(channels // ops.groups))
    rest = (channels, pixels, length, gain_b, offset_b, float(ops.eps), float(ops.factor))
    join = JoinSpec(max(1, _JOINED // size), size)
    launch(octavo_group_join, x.device, (ops.groups, batch), moments, gain, offset, folded, *rest, spec=join)
    return folded[:, 0], folded[:, 1]
