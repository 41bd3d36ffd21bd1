"""The Triton kernels, under the same names as their twins in `torch_ops`."""

from .gemm import gemm
from .mxfp8 import dequantize_mx, quantize_mx
from .norm_rope import norm_rope
from .project_down import project_down
from .quantize_rows import quantize_rows, transform_rows
from .quantize_tensor import quantize_tensor
from .weight_only import weight_only_gemm

__all__ = [
    "dequantize_mx",
    "gemm",
    "norm_rope",
    "project_down",
    "quantize_mx",
    "quantize_rows",
    "quantize_tensor",
    "transform_rows",
    "weight_only_gemm",
]
