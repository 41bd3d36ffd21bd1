"""Quantize to int8 with one scale for the whole tensor, optionally transposing on the way."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..convert import largest, to_int8
from ..launch import aligned, launch
from ..operands import SMALLEST_AMAX

_TILE = 64


@dataclass(frozen=True)
class Spec:
    width: int
    stride: int
    transpose: bool
    tile: int = _TILE


@triton.jit
def _load_tile(x: tl.tensor, m: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, ...]:
    rows = tl.program_id(0).to(tl.int64) * S.tile + tl.arange(0, S.tile)[:, None]
    columns = tl.program_id(1).to(tl.int64) * S.tile + tl.arange(0, S.tile)[None, :]
    inside = (rows < m) & (columns < S.width)
    return tl.load(x + rows * S.stride + columns, inside, 0.0).to(tl.float32), rows, columns, inside


@triton.jit(do_not_specialize=["m"])
def octavo_tensor_amax(x: tl.tensor, amax_bits: tl.tensor, m: tl.int32, S: tl.constexpr) -> None:
    values, _, _, _ = _load_tile(x, m, S)
    tl.atomic_max(amax_bits, largest(largest(tl.abs(values), 1), 0).to(tl.int32, bitcast=True))


@triton.jit(do_not_specialize=["m"])
def octavo_quantize_tensor(
    x: tl.tensor, amax: tl.tensor, codes: tl.tensor, scale: tl.tensor, m: tl.int32, S: tl.constexpr
) -> None:
    values, rows, columns, inside = _load_tile(x, m, S)
    top = tl.full((), 127.0, tl.float32)
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(scale, tl.div_rn(tl.load(amax), top))
    place = columns * m + rows if S.transpose else rows * S.width + columns
    tl.store(codes + place, to_int8(values * tl.div_rn(top, tl.load(amax))), inside)


def quantize_tensor(x: Tensor, transpose: bool = False) -> tuple[Tensor, Tensor]:
    """Quantize floats x [M, K] to int8 with one scale for the whole tensor, `max(abs(x)) / 127`.

    Returns int8 codes [M, K], or contiguous [K, M] if `transpose`, and the scale as a float32 scalar tensor.
    """
    x = aligned(x)
    rows, width = x.shape
    spec = Spec(width, x.stride(0), transpose)
    grid = (triton.cdiv(rows, _TILE), triton.cdiv(width, _TILE))
    amax = x.new_full((), SMALLEST_AMAX, dtype=torch.float32)
    codes = x.new_empty((width, rows) if transpose else (rows, width), dtype=torch.int8)
    scale = torch.empty_like(amax)
    # Non-negative floats order as their bits do, so the first pass uses an integer atomic maximum.
    launch(octavo_tensor_amax, x.device, grid, x, amax.view(torch.int32), rows, spec=spec)
    launch(octavo_quantize_tensor, x.device, grid, x, amax, codes, scale, rows, spec=spec, enable_fp_fusion=False)
    return codes, scale
