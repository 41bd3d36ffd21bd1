"""A LoRA's down projection, computed from quantized activations. The GEMM's epilogue does the up projection."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import hardware
from ..convert import decode, dot16, largest, to_int8
from ..launch import aligned, launch
from ..operands import INT8_RANK_STEP, RANK_STEP, SMALLEST_AMAX

_SMALLEST_AMAX = tl.constexpr(SMALLEST_AMAX)


@dataclass(frozen=True)
class Tile:
    rows: int
    ranks: int
    depth: int
    warps: int = 4
    stages: int = 3


@dataclass(frozen=True)
class Spec:
    k: int
    stride: int
    native_e4m3: bool
    rows: int
    ranks: int
    depth: int


@triton.jit(do_not_specialize=["m"], do_not_specialize_on_alignment=["a_scale"])
def octavo_project_down(
    a: tl.tensor,
    a_scale: tl.tensor,
    down: tl.tensor,
    low: tl.tensor,
    low_scale: tl.tensor,
    m: tl.int32,
    rank: tl.int32,
    S: tl.constexpr,
) -> None:
    """Neighbouring programs take the same rows, so that the activations are read from memory once."""
    IS_INT8: tl.constexpr = a.dtype.element_ty == tl.int8 and down.dtype.element_ty == tl.int8
    steps = rank // S.ranks
    step = tl.program_id(0) % steps
    rows = (tl.program_id(0) // steps).to(tl.int64) * S.rows + tl.arange(0, S.rows)
    ranks = step * S.ranks + tl.arange(0, S.ranks)
    starts = a + tl.minimum(rows, m - 1)[:, None] * S.stride  # past the edge, read the last row again
    total = tl.zeros((S.rows, S.ranks), tl.int32 if IS_INT8 else tl.float32)
    for start in range(0, S.k, S.depth):
        depth = start + tl.arange(0, S.depth)[None, :]
        if S.k % S.depth == 0:
            codes, factors = tl.load(starts + depth), tl.load(down + ranks[:, None] * S.k + depth)
        else:
            codes = tl.load(starts + depth, depth < S.k, 0)
            factors = tl.load(down + ranks[:, None] * S.k + depth, depth < S.k, 0)
        if IS_INT8:
            total = tl.dot(codes, factors.T, total, out_dtype=tl.int32)
        else:
            total = dot16(decode(codes, S.native_e4m3).to(tl.float16), decode(factors, False).T, total)
    y, by_row = total.to(tl.float32), tl.load(a_scale + rows, rows < m, 0.0)
    if low_scale is None:
        y *= by_row[:, None]
    else:
        amax = tl.maximum(largest(tl.abs(y), 1), _SMALLEST_AMAX, tl.PropagateNan.ALL)
        tl.store(low_scale + rows * steps + step, amax / 127.0 * by_row, rows < m)
        y = to_int8(y * (127.0 / amax)[:, None])
    tl.store(low + rows[:, None] * rank + ranks[None, :], y, rows[:, None] < m)


def _tile(gpu: hardware.Gpu, a: Tensor, down: Tensor) -> Tile:
    if down.dtype != torch.int8:
        return Tile(32, RANK_STEP, 256)
    if a.dtype != torch.int8 or gpu.arch.startswith("gfx"):  # a few rows, or registers that more would overflow
        return Tile(16, INT8_RANK_STEP, 64)
    return Tile(64, INT8_RANK_STEP, 128, stages=4)


def project_down(a: Tensor, a_scale: Tensor, down: Tensor) -> tuple[Tensor, Tensor | None]:
    """A LoRA's down projection, `(a * a_scale[:, None]) @ down.T`, as `Epilogue.low` and `low_scale`.

    a: activation codes [M, K]: int8, e4m3 as uint8, or a 16-bit float.
    a_scale: float32 [M].
    down: [rank, K]. Either int8, with rank a multiple of `INT8_RANK_STEP`, or floats that fit float16, with rank a
        multiple of `RANK_STEP`.

    Returns int8 [M, rank] with its scales for an int8 `down`, and otherwise bfloat16 [M, rank].
    """
    a, gpu, is_int8 = aligned(a), hardware.gpu_of(a.device), down.dtype == torch.int8
    (m, k), rank, tile = a.shape, len(down), _tile(gpu, a, down)
    if down.shape[1] != k or rank % tile.ranks:
        raise ValueError(f"`down` must be a multiple of {tile.ranks} rows by {k}; it is {tuple(down.shape)}.")
    low = a.new_empty((m, rank), dtype=torch.int8 if is_int8 else torch.bfloat16)
    low_scale = a.new_empty((m, rank // tile.ranks), dtype=torch.float32) if is_int8 else None
    spec = Spec(k, a.stride(0), gpu.has_e4m3, tile.rows, tile.ranks, tile.depth)
    grid = (triton.cdiv(m, tile.rows) * (rank // tile.ranks), 1)
    args = (a, a_scale.contiguous(), (down if is_int8 else down.half()).contiguous(), low, low_scale, m, rank)
    launch(octavo_project_down, a.device, grid, *args, spec=spec, num_warps=tile.warps, num_stages=tile.stages)
    return low, low_scale
