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
    """Add the residual and store the tile, in PARTS pieces: less shared memory leaves room for another stage."""
    row, column, m, n = at
    if PARTS > 1:
        HALF: tl.constexpr = y.shape[1] // 2
        left, right = tl.split(tl.permute(tl.reshape(y, (S.tile.m, 2, HALF)), (0, 2, 1)))
        _write(out, residual, at, left, PARTS // 2, S)
        _write(out, residual, (row, column + HALF, m, n), right, PARTS // 2, S)
    elif S.in_place:
        out.atomic_add([row, column], y.to(out.dtype))  # each value is added once, so this is deterministic
    else:
        if residual is not None:
            rows, columns = row + tl.arange(0, S.tile.m)[:, None], column + tl.arange(0, y.shape[1])[None, :]
            places = residual + rows.to(tl.int64) * S.residual_stride + columns
            y += tl.load(places, (rows < m) & (columns < n), 0.0).to(tl.float32)
        out.store([row, column], y.to(out.dtype))


@triton.jit(do_not_specialize=["m"], do_not_specialize_on_alignment=["a_scale", "low_scale"])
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
    low_scale: tl.tensor,
    up_scale: tl.tensor,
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
        y = finish(total, rows, columns, m, n, (a_scale, b_scale, bias, low, up, low_scale, up_scale, rank, gate), S)
        _write(out, residual, (row, column, m, n), y, S.tile.parts, S)


def fits_tma(job: Job) -> bool:
    """Whether N is a multiple of 8, and every row of every matrix starts on a 16-byte boundary."""
    codes_fit = all(codes.stride(0) % 16 == 0 for codes in (job.a, job.b))
    floats = [matrix for matrix in (job.out, job.residual) if matrix is not None]
    floats_fit = all(matrix.stride(0) % 8 == 0 and matrix.data_ptr() % 16 == 0 for matrix in floats)
    return len(job.b) % 8 == 0 and codes_fit and floats_fit


def gemm_tma(job: Job, tile: Tile) -> None:
    """Compute `job.out`, for a job that `fits_tma`, on sm_90 or later. `gemm` gives the formula, shapes and dtypes."""
    m, n, k = job.sizes
    device = job.a.device
    gpu = hardware.gpu_of(device)

    # A separate residual passes through shared memory. If there is no room, copy it to the output and add in place.
    in_place = job.residual is job.out
    out_bytes = job.out.element_size()
    residual_bytes = tile.m * tile.n // tile.parts * out_bytes
    has_room = (tile.shared_bytes(out_bytes) + residual_bytes) * tile.resident <= gpu.shared_bytes
    if job.residual is not None and not in_place and not has_room:
        transform_rows(job.residual, NO_PROLOGUE, job.out)
        in_place = True
    residual = None if in_place else job.residual
    residual_stride = 0 if in_place else job.residual_stride

    a = TensorDescriptor.from_tensor(job.a, [tile.m, tile.k])
    b = TensorDescriptor.from_tensor(job.b, [tile.n, tile.k])
    out = TensorDescriptor.from_tensor(job.out, [tile.m, tile.n // tile.parts])
    args = (a, b, out, residual, m, n, *job.operands)
    programs = min(gpu.sms * tile.resident, tile.count_in(m, n))
    spec = Spec(k, tile, job.scales, in_place, residual_stride)
    launch(octavo_gemm_tma, device, (programs, 1), *args, spec=spec, num_warps=tile.warps, num_stages=tile.stages)
