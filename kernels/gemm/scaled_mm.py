"""A wrapper for torch's fp8 matmul: `F.scaled_mm` where torch has it, `torch._scaled_mm` before that.

comfy-kitchen's shim is not used: it has no row-wise recipe on older torch, and no fast accumulation.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ..encoding import MX_BLOCK, swizzle, unswizzle
from ..hardware import gpu_of
from ..reference.torch_ops import dequantize_mx

Scaling = Literal["tensor", "row", "block"]

_SCALING_TYPES = {"tensor": "TensorWise", "row": "RowWise", "block": "BlockWise1x32"}


def _has_public_scaled_mm(device: torch.device) -> bool:
    """Whether to call `F.scaled_mm`, which only GPUs use. Otherwise it is the older `torch._scaled_mm`."""
    return hasattr(F, "scaled_mm") and device.type == "cuda"


def _block_scales(scale: Tensor, codes: Tensor, swizzled: bool) -> Tensor:
    """E8M0 scales in the layout that this platform's library wants: swizzled for cuBLAS, plain for hipBLASLt."""
    scale = scale.view(torch.uint8)
    if torch.version.hip and swizzled:
        scale = unswizzle(scale)[: codes.shape[0], : codes.shape[1] // MX_BLOCK].contiguous()
    elif not torch.version.hip and not swizzled:
        scale = swizzle(scale)
    return scale.view(torch.float8_e8m0fnu)


def _block_values(codes: Tensor, scale: Tensor, swizzled: bool) -> Tensor:
    """MXFP8 codes dequantized to float32, to emulate block scaling."""
    scale = scale.view(torch.uint8)
    return dequantize_mx(codes.view(torch.uint8), scale if swizzled else swizzle(scale), torch.float32)


def _finish(y: Tensor, outer_scales: tuple[Tensor, Tensor] | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Apply the outer scales and the bias that the library did not, and cast to `dtype`."""
    if outer_scales is not None:
        y = y * (outer_scales[0] * outer_scales[1]).reshape(())
    return (y if bias is None else y + bias).to(dtype)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    scaling: Scaling,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    *,
    swizzled: bool = True,
    outer_scales: tuple[Tensor, Tensor] | None = None,
    fast_accumulation: bool = False,
) -> Tensor:
    """fp8 matmul through torch: `(a * a_scale) @ (b * b_scale).T + bias`. Returns [M, N] in `dtype`.

    a [M, K] and b [N, K] are e4m3, as float8 or uint8, with K and N multiples of 16. `bias` is [N].
    `scaling` says what the scales are:

    - "tensor": one float32 for each operand.
    - "row": float32 [M] and [N].
    - "block": an E8M0 byte for each 32 values, in cuBLAS's order if `swizzled`, otherwise [rows, K / 32].
      Before Blackwell this is emulated in float32.

    `outer_scales` is one more float32 for each operand, applied before the bias.
    `fast_accumulation` is torch's `use_fast_accum`.
    """
    if scaling not in _SCALING_TYPES:
        raise ValueError(f"Unknown recipe {scaling!r}. Choose one of: {', '.join(_SCALING_TYPES)}.")
    if scaling == "block" and not (torch.version.hip or gpu_of(a.device).has_block_scales):
        y = _block_values(a, a_scale, swizzled) @ _block_values(b, b_scale, swizzled).T
        return _finish(y, outer_scales, bias, dtype)
    if scaling == "block":
        a_scale = _block_scales(a_scale, a, swizzled)
        b_scale = _block_scales(b_scale, b, swizzled)
    elif scaling == "row":
        a_scale, b_scale = a_scale.reshape(-1, 1), b_scale.reshape(1, -1)
    a, b = a.view(torch.float8_e4m3fn), b.view(torch.float8_e4m3fn).T
    row_wise_on_gpu = scaling == "row" and a.is_cuda  # those kernels write only bfloat16
    may_overflow = bool(outer_scales) and dtype == torch.float16  # until the outer scales are applied
    mm_dtype = torch.bfloat16 if row_wise_on_gpu or may_overflow else dtype
    fused_bias = None
    if bias is not None and outer_scales is None and mm_dtype != torch.float32:
        fused_bias = bias.to(mm_dtype)
    if _has_public_scaled_mm(a.device):
        scaling_type = getattr(F.ScalingType, _SCALING_TYPES[scaling])
        order = F.SwizzleType.SWIZZLE_32_4_4 if scaling == "block" and not torch.version.hip else None
        y = F.scaled_mm(
            a,
            b,
            a_scale,
            scaling_type,
            b_scale,
            scaling_type,
            order,
            order,
            fused_bias,
            mm_dtype,
            use_fast_accum=fast_accumulation,
        )
    else:
        y = torch._scaled_mm(
            a, b, a_scale, b_scale, bias=fused_bias, out_dtype=mm_dtype, use_fast_accum=fast_accumulation
        )
    return _finish(y, outer_scales, bias if fused_bias is None else None, dtype)
