"""What the GEMM kernels share: operand checks, tile order, and the epilogue from the accumulator to the output."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import hardware
from ..convert import dot16, from_e8m0, nvfp4_scale, swizzled
from ..launch import aligned, vector
from ..operands import INT8_RANK_STEP, RANK_STEP, Epilogue, WeightScale
from .tiles import Tile

_RANK_STEP, _INT8_RANK_STEP = tl.constexpr(RANK_STEP), tl.constexpr(INT8_RANK_STEP)


@triton.jit
def place_tile(tile: tl.tensor, m: tl.tensor, n: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first row and column of output tile number `tile`.

    Grouped ordering: tiles go down a band of `TILE.band` tile rows, then across, so that both operands stay in L2.
    """
    band = TILE.band * tl.cdiv(n, TILE.n)
    first = tile // band * TILE.band
    height = tl.minimum(tl.cdiv(m, TILE.m) - first, TILE.band)
    return (first + tile % band % height) * TILE.m, tile % band // height * TILE.n


@triton.jit
def _factors(matrix: tl.tensor, rows: tl.tensor, count: tl.tensor, rank: tl.tensor, ranks: tl.tensor) -> tl.tensor:
    return tl.load(matrix + rows.to(tl.int64)[:, None] * rank + ranks[None, :], rows[:, None] < count, 0.0)


@triton.jit
def _add_lora(y: tl.tensor, at: tl.tuple, lora: tl.tuple) -> tl.tensor:
    """`y + low @ up.T` for a tile. The rank is not constexpr, so that LoRAs share one kernel."""
    rows, columns, m, n = at
    low, up, low_scale, up_scale, rank = lora
    if up_scale is None:
        for start in tl.range(0, rank, _RANK_STEP, num_stages=1):
            ranks = start + tl.arange(0, _RANK_STEP)
            y = dot16(_factors(low, rows, m, rank, ranks), _factors(up, columns, n, rank, ranks).T, y)
    else:
        by_column = tl.load(up_scale + columns, columns < n, 1.0)
        y *= (1.0 / by_column)[None, :]  # so that the loop needs only the rows' scales
        for step in tl.range(0, rank // _INT8_RANK_STEP, num_stages=1):
            ranks = step * _INT8_RANK_STEP + tl.arange(0, _INT8_RANK_STEP)
            sums = tl.dot(_factors(low, rows, m, rank, ranks), _factors(up, columns, n, rank, ranks).T)
            by_row = tl.load(low_scale + rows * (rank // _INT8_RANK_STEP) + step, rows < m, 0.0)
            y += sums.to(tl.float32) * by_row[:, None]
        y *= by_column[None, :]
    return y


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
    """Apply the scales, bias, LoRA and gate to an accumulator tile, in float32. `operands` is `EpilogueArguments`."""
    a_scale, b_scale, bias, low, up, low_scale, up_scale, rank, gate = operands
    y = total.to(tl.float32)
    if a_scale is not None:
        y *= tl.load(a_scale + rows, rows < m, 0.0)[:, None]
    if S.scales == "tensor":
        y *= tl.load(b_scale)
    elif S.scales == "nvfp4":
        y *= nvfp4_scale(b_scale)
    elif S.scales == "row":
        y *= tl.load(b_scale + columns, columns < n, 0.0)[None, :]
    elif S.scales == "mx" and S.tile.kernel != "weight_only":  # one scale a row; weight-only has applied its own
        y *= from_e8m0(tl.load(b_scale + swizzled(columns, 0, S.k), columns < n, 0))[None, :]
    if bias is not None:
        y += tl.load(bias + columns, columns < n, 0.0).to(tl.float32)[None, :]
    if low is not None:
        y = _add_lora(y, (rows, columns, m, n), (low, up, low_scale, up_scale, rank))
    if gate is not None:
        y *= tl.load(gate + columns, columns < n, 0.0).to(tl.float32)[None, :]
    return y


@triton.jit
def store(
    y: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    m: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Add the residual, if there is one, and write the tile."""
    inside = (rows[:, None] < m) & (columns[None, :] < S.n)
    if residual is not None:
        places = rows.to(tl.int64)[:, None] * S.residual_stride + columns[None, :]
        y += tl.load(residual + places, inside, 0.0).to(tl.float32)
    tl.store(out + rows.to(tl.int64)[:, None] * S.out_stride + columns[None, :], y, inside)


class EpilogueArguments(NamedTuple):
    """The kernel arguments that `finish` reads."""

    a_scale: Tensor | None
    b_scale: Tensor | None
    bias: Tensor | None
    low: Tensor | None
    up: Tensor | None
    low_scale: Tensor | None
    up_scale: Tensor | None
    rank: int
    gate: Tensor | None


class Job(NamedTuple):
    """One GEMM's operands, checked and in the layout that the kernels read. `prepare` makes it."""

    a: Tensor  # [M, K]
    b: Tensor  # [N, K]
    out: Tensor  # [M, N]
    residual: Tensor | None  # [M, N]
    operands: EpilogueArguments
    scales: str  # of b: a `ScaleKind`

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        return self.a.shape[0], self.b.shape[0], self.a.shape[1]

    @property
    def residual_stride(self) -> int:
        return 0 if self.residual is None else self.residual.stride(0)

    def pointer_spec(self, tile: Tile) -> "PointerSpec":
        _, n, k = self.sizes
        return PointerSpec(
            n=n,
            k=k,
            a_stride=self.a.stride(0),
            b_stride=self.b.stride(0),
            out_stride=self.out.stride(0),
            residual_stride=self.residual_stride,
            tile=tile,
            scales=self.scales,
            native_e4m3=hardware.gpu_of(self.a.device).has_e4m3,
        )


@dataclass(frozen=True)
class PointerSpec:
    """Compile-time constants of the pointer and weight-only kernels. M is left out, so that it can vary freely."""

    n: int
    k: int
    a_stride: int
    b_stride: int
    out_stride: int
    residual_stride: int
    tile: Tile
    scales: str
    native_e4m3: bool


def lora_factor(factor: Tensor | None) -> Tensor | None:
    if factor is None:
        return None
    return aligned((factor.bfloat16() if factor.is_floating_point() else factor).contiguous())


def epilogue_arguments(a_scale: Tensor | None, b_scale: WeightScale | None, epilogue: Epilogue) -> EpilogueArguments:
    """The scales and the epilogue's vectors and factors, in the layout that `finish` reads."""
    rank = 0 if epilogue.low is None else epilogue.low.shape[1]
    step = RANK_STEP if epilogue.up_scale is None else INT8_RANK_STEP
    if rank % step:
        raise ValueError(f"A LoRA must be padded to a multiple of {step}; this one has rank {rank}.")
    return EpilogueArguments(
        a_scale=vector(a_scale),
        b_scale=None if b_scale is None else vector(b_scale.values),
        bias=vector(epilogue.bias),
        low=lora_factor(epilogue.low),
        up=lora_factor(epilogue.up),
        low_scale=vector(epilogue.low_scale),
        up_scale=vector(epilogue.up_scale),
        rank=rank,
        gate=vector(epilogue.gate),
    )


def output_for(a: Tensor, shape: tuple[int, int], dtype: torch.dtype, epilogue: Epilogue) -> Tensor:
    """The epilogue's `out`, checked with its residual, or a new tensor on a's device."""
    out = a.new_empty(shape, dtype=dtype) if epilogue.out is None else epilogue.out
    for matrix in (out, epilogue.residual):
        if matrix is not None and (matrix.shape != shape or matrix.stride(1) != 1 or matrix.dtype != out.dtype):
            found = f"{tuple(matrix.shape)} of {matrix.dtype}, strides {matrix.stride()}"
            raise ValueError(f"`out` and `residual` must be {shape} of one dtype, with dense rows; one is {found}.")
    return out


def prepare(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: WeightScale, dtype: torch.dtype, epilogue: Epilogue) -> Job:
    """Check `gemm`'s arguments, copy any whose layout the kernels cannot read, and allocate the output if needed."""
    if a.shape[1] != b_scale.width(b):
        raise ValueError(f"Cannot multiply {tuple(a.shape)} by the transpose of {tuple(b.shape)}.")
    out, residual = output_for(a, (len(a), len(b)), dtype, epilogue), epilogue.residual
    return Job(aligned(a), aligned(b), out, residual, epilogue_arguments(a_scale, b_scale, epilogue), b_scale.kind)
