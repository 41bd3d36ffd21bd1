"""The entry point of the int8 and fp8 GEMMs: it picks the kernel and its tile."""

import torch
from torch import Tensor

from ..operands import E4M3, NO_EPILOGUE, Epilogue, WeightScale
from .epilogue import prepare
from .pad import pad_columns
from .pointer import gemm_pointer
from .tiles import Span, Tile, choose_tiles
from .tma import fits_tma, gemm_tma


def gemm(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: WeightScale,
    dtype: torch.dtype,
    epilogue: Epilogue = NO_EPILOGUE,
    kernel: str = "tma",
    tile: Tile | None = None,
) -> Tensor:
    """Quantized matmul with a fused epilogue: `epilogue((a * a_scale[:, None]) @ (b * b_scale).T)`.

    a: activation codes [M, K], int8 or e4m3 as uint8.
    a_scale: float32 [M].
    b: weight codes [N, K], in a's dtype.
    b_scale: one scale for the tensor, one a row, or MXFP8's. Only a row's first MXFP8 scale is read, so the weight
        must be folded: all the blocks of a row have the same scale.
    epilogue: an optional bias, LoRA, gate and residual, applied in float32.
    kernel: the first to try of "hopper", "tma" and "pointer", or of "mma" and "pointer". A GPU or a shape that it
        cannot take gets a later one.
    tile: use this tile, and its kernel, instead of choosing.

    Returns [M, N]: `epilogue.out` if that is given, otherwise a new tensor of `dtype`.
    """
    if a.dtype != b.dtype:
        raise ValueError(f"Both operands must be int8, or both e4m3; they are {a.dtype} and {b.dtype}.")
    if a.dtype == E4M3:
        a, b = a.view(torch.float8_e4m3fn), b.view(torch.float8_e4m3fn)
    job = prepare(a, a_scale, b, b_scale, dtype, epilogue)
    m, n, k = job.sizes
    if k % 16 and n % 8 == 0 and (tile.kernel if tile else kernel) != "pointer":  # the copies cost less than they gain
        job = job._replace(a=pad_columns(job.a), b=pad_columns(job.b))
    if not fits_tma(job):
        kernel = "pointer"
    spans = (Span(tile, 0, m),) if tile else choose_tiles(a.device, kernel, m, n, k, job.out.element_size())
    for span in spans:
        if span.tile.kernel == "hopper":
            from .hopper import gemm_hopper  # imported late, so that a change in Gluon costs only this kernel

            gemm_hopper(job, span)
        elif span.tile.kernel == "mma":
            from .mma import gemm_mma

            gemm_mma(job, span.tile)
        elif span.tile.kernel == "tma":
            gemm_tma(job, span.tile)
        else:
            gemm_pointer(job, span.tile)
    return job.out
