"""The int8 and fp8 GEMM for Hopper and later: persistent, with loads and stores by the tensor memory accelerator."""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from . import hardware
from .epilogue import finish, place_tile
from .launch import Launcher
from .tiles import Tile


@dataclass(frozen=True)
class Spec:
    k: int
    tile: Tile
    scales: str
    accumulate: bool
    flatten: bool


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """`fits_tma` has made Triton's checks, which cost more than a launch."""


@triton.jit
def _write(
    out: tl.tensor, row: tl.tensor, column: tl.tensor, y: tl.tensor, PARTS: tl.constexpr, S: tl.constexpr
) -> None:
    """Storing in parts needs less shared memory, which leaves room for another pipeline stage."""
    if PARTS > 1:
        HALF: tl.constexpr = y.shape[1] // 2
        left, right = tl.split(tl.permute(tl.reshape(y, (S.tile.m, 2, HALF)), (0, 2, 1)))
        _write(out, row, column, left, PARTS // 2, S)
        _write(out, row, column + HALF, right, PARTS // 2, S)
    elif S.accumulate:
        out.atomic_add([row, column], y.to(out.dtype))  # each value is added once, so the result repeats
    else:
        out.store([row, column], y.to(out.dtype))


@triton.jit(do_not_specialize=["m"])
def octavo_gemm_tma(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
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
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=S.flatten):
        row, column = place_tile(tile, m, n, S.tile)
        total = tl.zeros((S.tile.m, S.tile.n), SUM)
        for step in range((S.k + S.tile.k - 1) // S.tile.k):
            left, right = a.load([row, step * S.tile.k]), b.load([column, step * S.tile.k])
            total = tl.dot(left, right.T, total, out_dtype=SUM)
        rows, columns = row + tl.arange(0, S.tile.m), column + tl.arange(0, S.tile.n)
        y = finish(total, rows, columns, m, n, (a_scale, b_scale, bias, low, up, rank, gate), S)
        _write(out, row, column, y, S.tile.parts, S)


def fits_tma(a: Tensor, b: Tensor, out: Tensor) -> bool:
    return not (a.stride(0) | b.stride(0) | out.stride(0) | b.shape[0]) & 15


@functools.cache
def _launcher(device: torch.device, k: int, tile: Tile, variant: tuple, *dtypes: torch.dtype) -> tuple[Launcher, int]:
    scales, accumulate, low_rank = variant[:3]
    spec = Spec(k, tile, scales, accumulate, flatten=tile.flatten)
    programs = hardware.card_of(device).processors * tile.resident or 1 << 30
    return Launcher(octavo_gemm_tma, device, spec, num_warps=tile.warps, num_stages=tile.stages), programs


def gemm_tma(a: Tensor, b: Tensor, out: Tensor, operands: tuple, variant: tuple, tile: Tile) -> None:
    (m, k), n = a.shape, b.shape[0]
    launch, programs = _launcher(a.device, k, tile, variant, a.dtype, out.dtype)
    if a.dtype == torch.uint8:
        a, b = a.view(torch.float8_e4m3fn), b.view(torch.float8_e4m3fn)
    launch(
        min(programs, -(-m // tile.m) * -(-n // tile.n)),
        1,
        _Descriptor(a, [m, k], [a.stride(0), 1], [tile.m, tile.k]),
        _Descriptor(b, [n, k], [b.stride(0), 1], [tile.n, tile.k]),
        _Descriptor(out, [m, n], [out.stride(0), 1], [tile.m, tile.n // tile.parts]),
        m,
        n,
        *operands,
    )
