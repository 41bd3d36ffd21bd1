"""The int8 and fp8 GEMM for Hopper and later: persistent, with loads and stores by the tensor memory accelerator."""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from .. import hardware
from ..launch import launch
from ..operands import NO_PROLOGUE
from ..quantize.rows import transform_rows
from .epilogue import Job, finish, place_tile
from .tiles import Tile


@dataclass(frozen=True)
class Spec:
    k: int
    tile: Tile
    scales: str
    in_place: bool  # the output is the residual
    residual_stride: int


@triton.jit
def _write(
    out: tl.tensor, residual: tl.tensor, at: tl.tuple, y: tl.tensor, PARTS: tl.constexpr, S: tl.constexpr
) -> None:
    """Storing in parts needs less shared memory, which leaves room for another pipeline stage."""
    row, column, m, n = at
    if PARTS > 1:
        HALF: tl.constexpr = y.shape[1] // 2
        left, right = tl.split(tl.permute(tl.reshape(y, (S.tile.m, 2, HALF)), (0, 2, 1)))
        _write(out, residual, at, left, PARTS // 2, S)
        _write(out, residual, (row, column + HALF, m, n), right, PARTS // 2, S)
    elif S.in_place:
        out.atomic_add([row, column], y.to(out.dtype))  # each value is added once, so the result repeats
    else:
        if residual is not None:
            rows, columns = row + tl.arange(0, S.tile.m)[:, None], column + tl.arange(0, y.shape[1])[None, :]
            places = residual + rows.to(tl.int64) * S.residual_stride + columns
            y += tl.load(places, (rows < m) & (columns < n), 0.0).to(tl.float32)
        out.store([row, column], y.to(out.dtype))


@triton.jit(do_not_specialize=["m"])
def octavo_gemm_tma(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    m: tl.int32,
    n: tl.int32,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    bias: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    rank: tl.int32,
    gate: tl.tensor,
    S: tl.constexpr,
) -> None:
    SUM: tl.constexpr = tl.int32 if a.dtype == tl.int8 else tl.float32
    tiles = tl.cdiv(m, S.tile.m) * tl.cdiv(n, S.tile.n)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = place_tile(tile, m, n, S.tile)
        total = tl.zeros((S.tile.m, S.tile.n), SUM)
        for step in range((S.k + S.tile.k - 1) // S.tile.k):
            left, right = a.load([row, step * S.tile.k]), b.load([column, step * S.tile.k])
            total = tl.dot(left, right.T, total, out_dtype=SUM)
        rows, columns = row + tl.arange(0, S.tile.m), column + tl.arange(0, S.tile.n)
        y = finish(total, rows, columns, m, n, (a_scale, b_scale, bias, low, up, rank, gate), S)
        _write(out, residual, (row, column, m, n), y, S.tile.parts, S)


def fits_tma(job: Job) -> bool:
    matrices = [matrix for matrix in (job.a, job.b, job.out, job.residual) if matrix is not None]
    return len(job.b) % 16 == 0 and not any((matrix.stride(0) | matrix.data_ptr()) & 15 for matrix in matrices)


def gemm_tma(job: Job, tile: Tile) -> None:
    (m, n, k), device = job.sizes, job.a.device
    blocks = (job.a, [tile.m, tile.k]), (job.b, [tile.n, tile.k]), (job.out, [tile.m, tile.n // tile.parts])
    in_place, size = job.residual is job.out, job.out.element_size()
    staged = tile.shared_bytes(size) + tile.m * tile.n // tile.parts * size  # a residual passes through shared memory
    if job.residual is not None and not in_place and staged * tile.resident > hardware.gpu_of(device).shared_bytes:
        transform_rows(job.residual, NO_PROLOGUE, job.out)
        in_place = True
    descriptors = [TensorDescriptor.from_tensor(*block) for block in blocks]
    args = (*descriptors, None if in_place else job.residual, m, n, *job.operands)
    grid = min(hardware.gpu_of(device).sms * tile.resident, tile.count_in(m, n)), 1
    spec = Spec(k, tile, job.scales, in_place, 0 if in_place else job.residual_stride)
    launch(octavo_gemm_tma, device, grid, *args, spec=spec, num_warps=tile.warps, num_stages=tile.stages)
