"""16-bit activations times 8-bit weights that are decoded inside the kernel: a GEMM, and a GEMV for a few rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..convert import decode, dot16, from_e8m0, swizzled
from ..launch import launch
from ..operands import NO_EPILOGUE, Epilogue, WeightScale
from .epilogue import finish, place_tile, prepare, store
from .tiles import choose_weight_only_tile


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
    if S.scales == "mx":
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
    residual: tl.tensor,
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
    y = finish(total, rows, columns, m, S.n, (a_scale, b_scale, bias, low, up, rank, gate), S)
    store(y, out, residual, rows, columns, m, S)


def weight_only_gemm(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: WeightScale,
    dtype: torch.dtype,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Tensor:
    """As `gemm`, for 16-bit codes a. MXFP8 weights need not be folded, but need bfloat16's range in a."""
    if b_scale.kind == "mx" and a.dtype != torch.bfloat16:
        raise ValueError(f"MXFP8 weights need bfloat16 codes for the activations, not {a.dtype}.")
    job = prepare(a, a_scale, b, b_scale, dtype, epilogue)
    m, n, _ = job.sizes
    tile = choose_weight_only_tile(a.device, m, n, job.operands.rank > 0)
    args = (job.a, job.b, job.out, job.residual, m, *job.operands)
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    launch(octavo_weight_only, a.device, (tile.count_in(m, n), 1), *args, spec=job.pointer_spec(tile), **options)
    return job.out
