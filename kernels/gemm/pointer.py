"""The int8 and fp8 GEMM on plain pointers: for Ampere, Ada and AMD, for shapes that TMA cannot take, and split-K."""

import torch
import triton
import triton.language as tl

from ..launch import launch
from .epilogue import Job, finish, place_tile, store
from .tiles import Tile

_SUM_M, _SUM_N = tl.constexpr(16), tl.constexpr(64)


@triton.jit(do_not_specialize=["m"], do_not_specialize_on_alignment=["a_scale", "low_scale"])
def octavo_gemm_pointer(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    m: tl.int32,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    bias: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    low_scale: tl.tensor,
    up_scale: tl.tensor,
    rank: tl.int32,
    gate: tl.tensor,
    S: tl.constexpr,
) -> None:
    """One output tile a program. With split-K, `out` [split, m, n] takes the partial sums, with no epilogue."""
    SUM: tl.constexpr = tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32
    STEPS: tl.constexpr = (S.k + S.tile.k * S.tile.split - 1) // (S.tile.k * S.tile.split)
    row, column = place_tile(tl.program_id(0), m, S.n, S.tile)
    rows, columns = row + tl.arange(0, S.tile.m), column + tl.arange(0, S.tile.n)
    depth = tl.program_id(1) * STEPS * S.tile.k + tl.arange(0, S.tile.k)
    # Past an edge, read the last row again and drop its results: the loop then needs no mask.
    lefts = a + tl.minimum(rows, m - 1).to(tl.int64)[:, None] * S.a_stride + depth[None, :]
    rights = b + tl.minimum(columns, S.n - 1).to(tl.int64)[:, None] * S.b_stride + depth[None, :]
    total = tl.zeros((S.tile.m, S.tile.n), SUM)
    for step in range(STEPS):
        if S.k % (S.tile.k * S.tile.split) == 0:
            left, right = tl.load(lefts), tl.load(rights)
        else:
            inside = depth[None, :] < S.k - step * S.tile.k
            left, right = tl.load(lefts, inside, 0.0), tl.load(rights, inside, 0.0)
        total = tl.dot(left, right.T, total, out_dtype=SUM)
        lefts += S.tile.k
        rights += S.tile.k
    if S.tile.split == 1:
        y = finish(total, rows, columns, m, S.n, (a_scale, b_scale, bias, low, up, low_scale, up_scale, rank, gate), S)
        store(y, out, residual, rows, columns, m, S)
    else:
        places = (tl.program_id(1).to(tl.int64) * m + rows)[:, None] * S.n + columns[None, :]
        tl.store(out + places, total, (rows[:, None] < m) & (columns[None, :] < S.n))


@triton.jit(do_not_specialize=["m"], do_not_specialize_on_alignment=["a_scale", "low_scale"])
def octavo_gemm_sum_splits(
    parts: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    m: tl.int32,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    bias: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    low_scale: tl.tensor,
    up_scale: tl.tensor,
    rank: tl.int32,
    gate: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Add split-K's partial sums and apply the epilogue. The order is fixed, so unlike atomics it is deterministic."""
    rows = tl.program_id(0) * _SUM_M + tl.arange(0, _SUM_M)
    columns = tl.program_id(1) * _SUM_N + tl.arange(0, _SUM_N)
    inside = (rows[:, None] < m) & (columns[None, :] < S.n)
    total = tl.zeros((_SUM_M, _SUM_N), parts.dtype.element_ty)
    for part in tl.static_range(S.tile.split):
        total += tl.load(parts + (part * m + rows).to(tl.int64)[:, None] * S.n + columns[None, :], inside, 0)
    y = finish(total, rows, columns, m, S.n, (a_scale, b_scale, bias, low, up, low_scale, up_scale, rank, gate), S)
    store(y, out, residual, rows, columns, m, S)


def gemm_pointer(job: Job, tile: Tile) -> None:
    """Compute `job.out` with plain loads and stores. `gemm` gives the formula, shapes and dtypes.

    With `tile.split` above 1, one launch writes int32 or float32 partial sums [split, M, N] and a second adds them.
    """
    m, n, _ = job.sizes
    device = job.a.device
    spec = job.pointer_spec(tile)
    sums = job.out
    if tile.split > 1:
        accumulator = torch.int32 if job.a.dtype == torch.int8 else torch.float32
        sums = job.a.new_empty((tile.split, m, n), dtype=accumulator)
    grid = (tile.count_in(m, n), tile.split)
    args = (job.a, job.b, sums, job.residual, m, *job.operands)
    launch(octavo_gemm_pointer, device, grid, *args, spec=spec, num_warps=tile.warps, num_stages=tile.stages)
    if tile.split > 1:
        grid = (triton.cdiv(m, _SUM_M.value), triton.cdiv(n, _SUM_N.value))
        launch(octavo_gemm_sum_splits, device, grid, sums, job.out, job.residual, m, *job.operands, spec=spec)
