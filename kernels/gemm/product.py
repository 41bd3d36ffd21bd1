"""The entry point of the int8 and fp8 GEMMs: it picks the kernel and its tile."""

import torch
from torch import Tensor

from ..operands import E4M3, NO_EPILOGUE, Epilogue, WeightScale
from .epilogue import prepare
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
    """`epilogue(a @ b.T)` for int8 or e4m3 codes a [M, K] and b [N, K].

    MXFP8 must be folded, since only each row's first scale is read. `kernel` is the best one to use, of
    "hopper", "tma" and "pointer": a GPU or a shape that it cannot take gets the next. `tile` overrides the choice.
    """
    if a.dtype != b.dtype:
        raise ValueError(f"Both operands must be int8, or both e4m3; they are {a.dtype} and {b.dtype}.")
    if a.dtype == E4M3:
        a, b = a.view(torch.float8_e4m3fn), b.view(torch.float8_e4m3fn)
    job = prepare(a, a_scale, b, b_scale, dtype, epilogue)
    (m, n, k), kernel = job.sizes, kernel if fits_tma(job) else "pointer"
    for span in (Span(tile, 0, m),) if tile else choose_tiles(a.device, kernel, m, n, k, job.out.element_size()):
        if span.tile.kernel == "hopper":
            from .hopper import gemm_hopper  # imported late, so that a change in Gluon costs only this kernel

            gemm_hopper(job, span)
        else:
            (gemm_tma if span.tile.kernel == "tma" else gemm_pointer)(job, span.tile)
    return job.out
