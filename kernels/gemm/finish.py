"""The epilogue as a pass of its own, for a product that a library's GEMM has written."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..operands import Epilogue, WeightScale
from .epilogue import epilogue_arguments, finish

_M, _N = tl.constexpr(32), tl.constexpr(128)


@dataclass(frozen=True)
class Spec:
    scales: str


@triton.jit(do_not_specialize=["m"], do_not_specialize_on_alignment=["a_scale", "low_scale"])
def octavo_gemm_finish(
    product: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    m: tl.int32,
    n: tl.int32,
    out_stride: tl.int32,
    residual_stride: tl.int32,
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
    rows = tl.program_id(1) * _M + tl.arange(0, _M)
    columns = tl.program_id(0) * _N + tl.arange(0, _N)
    down, across = rows.to(tl.int64)[:, None], columns[None, :]
    inside = (down < m) & (across < n)
    y = tl.load(product + down * n + across, inside, 0)
    y = finish(y, rows, columns, m, n, (a_scale, b_scale, bias, low, up, low_scale, up_scale, rank, gate), S)
    if residual is not None:
        y += tl.load(residual + down * residual_stride + across, inside, 0.0).to(tl.float32)
    tl.store(out + down * out_stride + across, y, inside)


def finish_product(
    product: Tensor, a_scale: Tensor | None, b_scale: WeightScale | None, dtype: torch.dtype, epilogue: Epilogue
) -> Tensor:
    """`epilogue(product * a_scale[:, None] * b_scale)`, in float32. No size is compiled in.

    product: contiguous [M, N]: int32 sums, or floats that are already scaled and so come with no scales.
    a_scale: float32 [M].
    b_scale: one scale for the tensor, or one for each of the N.

    Returns [M, N]: `epilogue.out` if that is given, otherwise a new tensor of `dtype`.
    """
    m, n = product.shape
    out = product.new_empty((m, n), dtype=dtype) if epilogue.out is None else epilogue.out
    residual = epilogue.residual
    strides = (out.stride(0), 0 if residual is None else residual.stride(0))
    args = (product, out, residual, m, n, *strides, *epilogue_arguments(a_scale, b_scale, epilogue))
    grid = (triton.cdiv(n, _N.value), triton.cdiv(m, _M.value))
    launch(octavo_gemm_finish, product.device, grid, *args, spec=Spec(b_scale.kind if b_scale else "none"))
    return out
