"""The entry point of the int8 and fp8 GEMMs: it picks the kernel and its tile."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .epilogue import epilogue_operands, output_for
from .gemm_pointer import gemm_pointer
from .gemm_tma import fits_tma, gemm_tma
from .launch import aligned
from .operands import NO_EPILOGUE, Epilogue
from .tiles import Tile, choose_tile


@functools.cache
def _launch_of(kernel: str) -> Callable[..., None]:
    if kernel == "hopper":  # imported late, so that a change in Gluon costs only this kernel
        from .gemm_hopper import gemm_hopper

        return gemm_hopper
    return gemm_tma if kernel == "tma" else gemm_pointer


def gemm(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    dtype: torch.dtype,
    epilogue: Epilogue = NO_EPILOGUE,
    kernel: str = "tma",
    tile: Tile | None = None,
) -> Tensor:
    """`epilogue(a @ b.T)` for int8 or e4m3 codes a [M, K] and b [N, K].

    `b_scale` is one float32, one a row, or the swizzled bytes of folded MXFP8. `kernel` is the best one to use, of
    "hopper", "tma" and "pointer": a card or a shape that it cannot take gets the next. `tile` overrides the choice.
    """
    a, b = aligned(a), aligned(b)
    (m, k), (n, b_width) = a.shape, b.shape
    if k != b_width or a.dtype != b.dtype:
        raise ValueError(f"Cannot multiply {a.dtype} {tuple(a.shape)} by the transpose of {b.dtype} {tuple(b.shape)}.")
    out = output_for(a, n, dtype, epilogue)
    operands, variant = epilogue_operands(a_scale, b_scale, epilogue)
    if tile is None:
        tile = choose_tile(a.device, kernel if fits_tma(a, b, out) else "pointer", m, n, k, out.element_size())
    _launch_of(tile.kernel)(a, b, out, operands, variant, tile)
    return out
