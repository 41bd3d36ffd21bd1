"""What the GEMM kernels share: the order of their tiles, and everything between the accumulator and the output."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .convert import dot16, from_e8m0, swizzled
from .launch import vector
from .operands import RANK_STEP, Epilogue

_RANK_STEP = tl.constexpr(RANK_STEP)


@triton.jit
def place_tile(tile: tl.tensor, m: tl.tensor, n: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first row and column. Tiles go down a band of rows, then across, so that both operands stay in L2."""
    band = TILE.band * tl.cdiv(n, TILE.n)
    first = tile // band * TILE.band
    height = tl.minimum(tl.cdiv(m, TILE.m) - first, TILE.band)
    return (first + tile % band % height) * TILE.m, tile % band // height * TILE.n


@triton.jit
def finish(
    total: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    operands: tl.tuple,
    S: tl.constexpr,
) -> tl.tensor:
    """Scales, bias, low-rank branch and gate, in float32. `operands` is what `epilogue_operands` gave."""
    a_scale, b_scale, bias, low, up, rank, gate = operands
    y = total.to(tl.float32) * tl.load(a_scale + rows, rows < m, 0.0)[:, None]
    if S.scales == "tensor":
        y *= tl.load(b_scale)
    elif S.scales == "row":
        y *= tl.load(b_scale + columns, columns < n, 0.0)[None, :]
    elif S.scales == "folded":
        y *= from_e8m0(tl.load(b_scale + swizzled(columns, 0, S.k), columns < n, 0))[None, :]
    if bias is not None:
        y += tl.load(bias + columns, columns < n, 0.0).to(tl.float32)[None, :]
    if low is not None:
        for start in tl.range(0, rank, _RANK_STEP, num_stages=1):  # a run-time rank: another LoRA compiles nothing
            ranks = start + tl.arange(0, _RANK_STEP)
            left = tl.load(low + rows.to(tl.int64)[:, None] * rank + ranks[None, :], rows[:, None] < m, 0.0)
            right = tl.load(up + columns[:, None] * rank + ranks[None, :], columns[:, None] < n, 0.0)
            y = dot16(left, right.T, y)
    if gate is not None:
        y *= tl.load(gate + columns, columns < n, 0.0).to(tl.float32)[None, :]
    return y


@triton.jit
def store(y: tl.tensor, out: tl.tensor, rows: tl.tensor, columns: tl.tensor, m: tl.tensor, S: tl.constexpr) -> None:
    places = out + rows.to(tl.int64)[:, None] * S.out_stride + columns[None, :]
    inside = (rows[:, None] < m) & (columns[None, :] < S.n)
    if S.accumulate:
        y += tl.load(places, inside, 0.0).to(tl.float32)
    tl.store(places, y, inside)


def epilogue_operands(a_scale: Tensor, b_scale: Tensor, epilogue: Epilogue) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The kernel arguments that `finish` reads, and what of them a compiled variant depends on."""
    bias, low, up, gate, _, accumulate = epilogue
    if low is not None and up is not None:
        low, up = vector(low.to(torch.bfloat16)), vector(up.to(torch.bfloat16))
    rank = 0 if low is None else low.shape[1]
    if rank % RANK_STEP:
        raise ValueError(f"A low-rank branch must be padded to a multiple of {RANK_STEP}; this one has rank {rank}.")
    scales = "folded" if b_scale.dtype == torch.uint8 else "tensor" if b_scale.numel() == 1 else "row"
    variant = (scales, accumulate, low is not None, bias is None or bias.dtype, gate is None or gate.dtype)
    return (vector(a_scale), vector(b_scale), vector(bias), low, up, rank, vector(gate)), variant


def output_for(a: Tensor, n: int, dtype: torch.dtype, epilogue: Epilogue) -> Tensor:
    """Where a kernel writes: a new matrix, or the epilogue's."""
    out = epilogue.out
    if out is None:
        return a.new_empty((a.shape[0], n), dtype=dtype)
    if out.shape != (a.shape[0], n) or out.stride(1) != 1 or out.data_ptr() & 15:
        raise ValueError(f"`out` must be {a.shape[0]} x {n}, 16-byte aligned, with dense rows; it is {out.shape}.")
    return out
