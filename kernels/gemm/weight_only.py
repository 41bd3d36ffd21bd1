"""16-bit activations times 8- or 4-bit weights that are decoded in the kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..convert import decode, dot16, from_e2m1, from_e8m0, nvfp4_blocks, swizzled
from ..launch import launch
from ..operands import NO_EPILOGUE, Epilogue, WeightScale
from .epilogue import finish, place_tile, prepare, store
from .tiles import choose_weight_only_tile


@triton.jit
def _load(starts: tl.tensor, step: tl.tensor, EVERY: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """K-step `step` of the rows that begin at the pointers `starts`, with zeros past K. An element is EVERY values."""
    depth = step * (S.tile.k // EVERY) + tl.arange(0, S.tile.k // EVERY)[None, :]
    if S.k % S.tile.k == 0:
        return tl.load(starts[:, None] + depth)
    else:
        return tl.load(starts[:, None] + depth, depth < S.k // EVERY, 0.0)


@triton.jit
def _by_blocks(values: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Multiply equal runs of each row by their scales."""
    blocks = tl.reshape(values, (scales.shape[0], scales.shape[1], values.shape[1] // scales.shape[1]))
    return tl.reshape(blocks * scales[:, :, None], values.shape)


@triton.jit
def _weights(b: tl.tensor, b_scale: tl.tensor, columns: tl.tensor, step: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """K-step `step` of the weights, decoded. The scales of blocks are applied here, and the others in `finish`."""
    starts = b + columns.to(tl.int64) * S.b_stride
    if S.scales == "nvfp4":
        pairs = _load(starts, step, 2, S).to(tl.int32)
        scale = decode(_load(nvfp4_blocks(b_scale) + columns * (S.k // 16), step, 16, S), False)
        return _by_blocks(tl.interleave(from_e2m1(pairs, 4), from_e2m1(pairs, 0)), scale)
    elif S.scales == "mx":
        BLOCKS: tl.constexpr = S.tile.k // 32
        blocks = step * BLOCKS + tl.arange(0, BLOCKS)[None, :]
        scale = from_e8m0(tl.load(b_scale + swizzled(columns[:, None], blocks, S.k), blocks * 32 < S.k, 0))
        return _by_blocks(decode(_load(starts, step, 1, S), S.native_e4m3).to(tl.float32), scale)
    else:
        return decode(_load(starts, step, 1, S), S.native_e4m3)


@triton.jit(do_not_specialize=["m"], do_not_specialize_on_alignment=["a_scale", "low_scale"])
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
    low_scale: tl.tensor,
    up_scale: tl.tensor,
    rank: tl.int32,
    gate: tl.tensor,
    S: tl.constexpr,
) -> None:
    row, column = place_tile(tl.program_id(0), m, S.n, S.tile)
    rows, columns = row + tl.arange(0, S.tile.m), column + tl.arange(0, S.tile.n)
    starts = a + tl.minimum(rows, m - 1).to(tl.int64) * S.a_stride
    b_rows = tl.minimum(columns, S.n - 1)
    STEPS: tl.constexpr = (S.k + S.tile.k - 1) // S.tile.k
    # The transposed product, because tensor cores take only their left operand from registers.
    transposed = tl.zeros((S.tile.n, S.tile.m), tl.float32)
    for step in range(STEPS):
        weights = _weights(b, b_scale, b_rows, step, S).to(a.dtype.element_ty)
        transposed = dot16(weights, _load(starts, step, 1, S).T, transposed)
    operands = (a_scale, b_scale, bias, low, up, low_scale, up_scale, rank, gate)
    y = finish(transposed.T, rows, columns, m, S.n, operands, S)
    store(y, out, residual, rows, columns, m, S)


def weight_only_gemm(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: WeightScale,
    dtype: torch.dtype,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Tensor:
    """Weight-only quantized matmul: `epilogue((a * a_scale[:, None]) @ (b * b_scale).T)`.

    a: activations [M, K], float16 or bfloat16, as `quantize_rows` scales them.
    a_scale: float32 [M].
    b, b_scale: a weight [N, K] in any layout of `WeightScale`. Unlike in `gemm`, the blocks of a row may have
        different scales. MXFP8 needs a in bfloat16, for its range.
    epilogue: an optional bias, LoRA, gate and residual, applied in float32.

    Returns [M, N]: `epilogue.out` if that is given, otherwise a new tensor of `dtype`.
    """
    if b_scale.kind == "mx" and a.dtype != torch.bfloat16:
        raise ValueError(f"MXFP8 weights need bfloat16 codes for the activations, not {a.dtype}.")
    job = prepare(a, a_scale, b, b_scale, dtype, epilogue)
    m, n, _ = job.sizes
    tile = choose_weight_only_tile(a.device, m, n, is_4bit=b_scale.kind == "nvfp4")
    spec = job.pointer_spec(tile)
    grid = (tile.count_in(m, n), 1)
    args = (job.a, job.b, job.out, job.residual, m, *job.operands)
    launch(octavo_weight_only, a.device, grid, *args, spec=spec, num_warps=tile.warps, num_stages=tile.stages)
    return job.out
