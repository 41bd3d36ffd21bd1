"""16-bit activations times 8-bit weights that are decoded inside the kernel: a GEMM, and a GEMV for a few rows."""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import hardware
from .convert import decode, dot16, from_e8m0, swizzled
from .epilogue import epilogue_operands, finish, output_for, place_tile, store
from .launch import Launcher, aligned
from .operands import NO_EPILOGUE, Epilogue
from .tiles import Tile, choose_weight_only_tile


@dataclass(frozen=True)
class Spec:
    n: int
    k: int
    a_stride: int
    b_stride: int
    out_stride: int
    tile: Tile
    scales: str
    accumulate: bool
    native_e4m3: bool


@triton.jit
def _load(starts: tl.tensor, step: tl.tensor, S: tl.constexpr) -> tl.tensor:
    depth = step * S.tile.k + tl.arange(0, S.tile.k)[None, :]
    if S.k % S.tile.k == 0:
        return tl.load(starts[:, None] + depth)
    else:
        return tl.load(starts[:, None] + depth, depth < S.k, 0)


@triton.jit
def _weights(b: tl.tensor, b_scale: tl.tensor, columns: tl.tensor, step: tl.tensor, S: tl.constexpr) -> tl.tensor:
    values = decode(_load(b + columns.to(tl.int64) * S.b_stride, step, S), S.native_e4m3)
    if S.scales == "blocks":
        BLOCKS: tl.constexpr = S.tile.k // 32
        blocks = step * BLOCKS + tl.arange(0, BLOCKS)[None, :]
        scale = from_e8m0(tl.load(b_scale + swizzled(columns[:, None], blocks, S.k), blocks * 32 < S.k, 0))
        scaled = tl.reshape(values.to(tl.float32), (S.tile.n, BLOCKS, 32)) * scale[:, :, None]
        return tl.reshape(scaled, (S.tile.n, S.tile.k))
    else:
        return values


@triton.jit(do_not_specialize=["m"])
def octavo_weight_only(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    m: tl.int32,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    bias: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    rank: tl.int32,
    gate: tl.tensor,
    S: tl.constexpr,
) -> None:
    row, column = place_tile(tl.program_id(0), m, S.n, S.tile)
    rows, columns = row + tl.arange(0, S.tile.m), column + tl.arange(0, S.tile.n)
    starts = a + tl.minimum(rows, m - 1).to(tl.int64) * S.a_stride
    inside = tl.minimum(columns, S.n - 1)
    STEPS: tl.constexpr = (S.k + S.tile.k - 1) // S.tile.k
    if S.tile.m == 1:
        products = tl.zeros((S.tile.n, S.tile.k), tl.float32)
        for step in range(STEPS):
            products += _weights(b, b_scale, inside, step, S).to(tl.float32) * _load(starts, step, S).to(tl.float32)
        total = tl.sum(products, 1)[None, :]
    else:
        # The transposed product, because tensor cores take only their left operand from registers.
        turned = tl.zeros((S.tile.n, S.tile.m), tl.float32)
        for step in range(STEPS):
            weights = _weights(b, b_scale, inside, step, S).to(a.dtype.element_ty)
            turned = dot16(weights, _load(starts, step, S).T, turned)
        total = turned.T
    store(
        finish(total, rows, columns, m, S.n, (a_scale, b_scale, bias, low, up, rank, gate), S), out, rows, columns, m, S
    )


@functools.cache
def _launcher(
    device: torch.device, sizes: tuple[int, int, int, int, int], tile: Tile, variant: tuple, *dtypes: torch.dtype
) -> Launcher:
    scales = "blocks" if variant[0] == "folded" else variant[0]
    spec = Spec(*sizes, tile, scales, variant[1], hardware.card_of(device).has_e4m3)
    return Launcher(octavo_weight_only, device, spec, num_warps=tile.warps, num_stages=tile.stages)


def weight_only_gemm(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    dtype: torch.dtype,
    epilogue: Epilogue = NO_EPILOGUE,
    tile: Tile | None = None,
) -> Tensor:
    """As `gemm`, for 16-bit codes a. MXFP8 weights need not be folded, but need bfloat16's range in a."""
    a, b = aligned(a), aligned(b)
    (m, k), (n, b_width) = a.shape, b.shape
    if k != b_width or (b_scale.dtype == torch.uint8 and a.dtype != torch.bfloat16):
        raise ValueError(f"Cannot multiply {a.dtype} {tuple(a.shape)} by the transpose of {b.dtype} {tuple(b.shape)}.")
    out = output_for(a, n, dtype, epilogue)
    operands, variant = epilogue_operands(a_scale, b_scale, epilogue)
    if tile is None:
        tile = choose_weight_only_tile(a.device, m, n, variant[2])
    sizes = (n, k, a.stride(0), b.stride(0), out.stride(0))
    launch = _launcher(a.device, sizes, tile, variant, a.dtype, b.dtype, out.dtype)
    launch(-(-m // tile.m) * -(-n // tile.n), 1, a, b, out, m, *operands)
    return out
