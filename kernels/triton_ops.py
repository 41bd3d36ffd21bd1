"""The Triton kernels, under the same names as their references in `torch_ops`."""

from .attention.decode import attend_token
from .attention.norm_rope import norm_rope
from .attention.portable import attend_portable
from .attention.quantize import quantize_keys, quantize_queries, sample_statistics
from .conv.pixel_pass import pixel_pass
from .conv.product import conv_int8
from .conv.quantize_filter import quantize_filter
from .gemm.dequantize import dequantize_rows
from .gemm.finish import finish_product
from .gemm.product import gemm
from .gemm.project_down import project_down
from .gemm.weight_only import weight_only_gemm
from .gemv.product import gemv
from .quantize.mxfp8 import dequantize_mx, quantize_mx
from .quantize.rows import quantize_rows, transform_rows
from .quantize.tensor import quantize_tensor
from .unpack.floats import decode_floats, unpack_floats
from .unpack.gguf import decode_gguf, unpack_gguf
from .unpack.narrow import unpack_narrow

__all__ = [
    "attend_portable",
    "attend_token",
    "conv_int8",
    "decode_floats",
    "decode_gguf",
    "dequantize_mx",
    "dequantize_rows",
    "finish_product",
    "gemm",
    "gemv",
    "norm_rope",
    "pixel_pass",
    "project_down",
    "quantize_filter",
    "quantize_keys",
    "quantize_mx",
    "quantize_queries",
    "quantize_rows",
    "quantize_tensor",
    "sample_statistics",
    "transform_rows",
    "unpack_floats",
    "unpack_gguf",
    "unpack_narrow",
    "weight_only_gemm",
]
