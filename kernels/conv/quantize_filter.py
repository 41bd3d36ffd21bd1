"""Rotating and rounding a convolution's weight in one launch, since each decode and each sampling run does it anew."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..convert import dot16, largest, to_int8
from ..launch import launch
from ..operands import SMALLEST_AMAX
from .operands import ROTATION, Int8Filter, rotation_signs

_SMALLEST_AMAX, _ROTATION = tl.constexpr(SMALLEST_AMAX), tl.constexpr(ROTATION)


@dataclass(frozen=True)
class Spec:
    rows: int = 64  # each is one tap of the channels that are rotated together


@triton.jit
def _rotated(weight: tl.tensor, matrix: tl.tensor, row: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    rows, taps, channel_stride, tap_stride = sizes
    channel = row // taps * _ROTATION + tl.arange(0, _ROTATION)[None, :]
    return dot16(tl.load(weight + channel * channel_stride + row % taps * tap_stride, row < rows, 0.0), matrix, None)


@triton.jit(
    do_not_specialize=["groups", "taps", "weight_n", "weight_c", "weight_tap"],
    do_not_specialize_on_alignment=["weight"],
)
def octavo_quantize_filter(
    weight: tl.tensor,
    signs: tl.tensor,
    codes: tl.tensor,
    scale: tl.tensor,
    groups: tl.int32,
    taps: tl.int32,
    weight_n: tl.int32,
    weight_c: tl.int32,
    weight_tap: tl.int32,
    S: tl.constexpr,
) -> None:
    """A program takes one output channel, and reads it twice: for its largest value, and to round it."""
    output, index, rows = tl.program_id(0), tl.arange(0, _ROTATION), groups * taps
    weight += output.to(tl.int64) * weight_n
    matrix = tl.load(signs + index[:, None] * _ROTATION + index[None, :])
    sizes = tl.zeros((S.rows, _ROTATION), tl.float32)
    for start in range(0, rows, S.rows):
        row = start + tl.arange(0, S.rows)[:, None]
        rotated = _rotated(weight, matrix, row, (rows, taps, weight_c, weight_tap))
        sizes = tl.maximum(sizes, tl.abs(rotated), tl.PropagateNan.ALL)
    amax = tl.maximum(largest(largest(sizes, 1), 0), _SMALLEST_AMAX, tl.PropagateNan.ALL)
    tl.store(scale + output, amax * (_ROTATION**-0.5 / 127))
    for start in range(0, rows, S.rows):
        row = start + tl.arange(0, S.rows)[:, None]
        rotated = _rotated(weight, matrix, row, (rows, taps, weight_c, weight_tap))
        place = ((row % taps * tl.num_programs(0) + output) * groups + row // taps) * _ROTATION
        tl.store(codes + place + index[None, :], to_int8(rotated * (127.0 / amax)), row < rows)


def quantize_filter(weight: Tensor) -> Int8Filter:
    """Round a 16-bit weight [N, C, kT, kH, kW]."""
    outputs, channels, *taps = weight.shape
    codes = weight.new_empty((*taps, outputs, channels), dtype=torch.int8)
    scale = weight.new_empty(outputs, dtype=torch.float32)
    weight = weight.flatten(2)
    args = (weight, rotation_signs(weight.device, weight.dtype), codes, scale, channels // ROTATION, weight.shape[2])
    launch(octavo_quantize_filter, weight.device, (outputs, 1), *args, *weight.stride(), spec=Spec(), num_warps=4)
    return Int8Filter(codes, scale)
