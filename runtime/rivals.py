"""Libraries' GEMMs behind our fused quantizer. They take the same codes as our GEMM, and race it for each shape."""

import torch
from torch import Tensor

from ..kernels.gemm.scaled_mm import scaled_mm
from ..kernels.operands import Epilogue
from ..system.availability import triton_ops
from .call import Activations, Call
from .products import gemm_arguments

_MOST_SUMS = 1 << 25  # in cuBLAS's int32 temporary
_FEWEST_ROWS = 16  # torch refuses so few, which a segment of a fused Linear may have


def _kitchen_product(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """comfy-kitchen has no public GEMM that takes codes. If this private one changes, it fails its check."""
    from comfy_kitchen.backends.cuda import _int4_linear_via_int8_values

    return _int4_linear_via_int8_values(a, b, a_scale, b_scale, bias, dtype)


# An operator, so that `replay` sees work that it cannot record. It would otherwise replay the call without its GEMM.
_library = torch.library.Library("octavo", "FRAGMENT")
if not hasattr(torch.ops.octavo, "kitchen_product"):  # the package may be loaded under two names
    _library.define("kitchen_product" + torch.library.infer_schema(_kitchen_product, mutates_args=()))
    _library.impl("kitchen_product", _kitchen_product, "CompositeExplicitAutograd")


def _finished(y: Tensor, epilogue: Epilogue, dtype: torch.dtype) -> Tensor:
    """The rest of the epilogue, if there is any, for a product that has its scales and its bias."""
    rest = epilogue._replace(bias=None)
    if y.dtype == dtype and all(part is None for part in rest):
        return y
    if rest.out is None and y.dtype == dtype:
        rest = rest._replace(out=y)
    return triton_ops().finish_product(y, None, None, dtype, rest)


def kitchen_gemm(activations: Activations, call: Call) -> Tensor:
    """int8, through comfy-kitchen's CUTLASS kernel."""
    a, a_scale, b, b_scale, dtype, epilogue = gemm_arguments(triton_ops(), activations, call)
    by_column = b_scale.values.flatten().expand(len(b))
    y = torch.ops.octavo.kitchen_product(a.contiguous(), b.contiguous(), a_scale, by_column, epilogue.bias, dtype)
    return _finished(y, epilogue, dtype)


def cublas_gemm(activations: Activations, call: Call) -> Tensor:
    """int8, through cuBLAS, which writes int32 sums."""
    a, a_scale, b, b_scale, dtype, epilogue = gemm_arguments(triton_ops(), activations, call)
    if len(a) <= _FEWEST_ROWS:
        return triton_ops().gemm(a, a_scale, b, b_scale, dtype, epilogue, "pointer")
    out = a.new_empty((len(a), len(b)), dtype=dtype) if epilogue.out is None else epilogue.out
    pieces = -(-out.numel() // _MOST_SUMS)
    for piece in range(pieces):
        rows = slice(len(a) * piece // pieces, len(a) * (piece + 1) // pieces)
        part = epilogue._replace(out=out).rows(rows)
        triton_ops().finish_product(torch._int_mm(a[rows], b.T), a_scale[rows], b_scale, dtype, part)
    return out


def scaled_mm_gemm(activations: Activations, call: Call) -> Tensor:
    """e4m3 with one scale a row, through torch."""
    a, a_scale, b, _, dtype, epilogue = gemm_arguments(triton_ops(), activations, call)
    by_column = call.weight.format.scales(call.weight).contiguous()
    a_scale = a_scale.clone()  # a segment's scales may start off the 16-byte boundary that torch needs
    y = scaled_mm(a, b, a_scale, by_column, "row", torch.bfloat16, epilogue.bias, fast_accumulation=True)
    return _finished(y, epilogue, dtype)
