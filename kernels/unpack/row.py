"""What the kernels that unpack a whole row share. A program holds its row in registers, as a tuple of chunks."""

import triton
import triton.language as tl

from ..convert import largest, to_int8
from ..operands import SMALLEST_AMAX

WIDEST = 1 << 15
"""Wider rows do not fit in registers."""

_SMALLEST_AMAX = tl.constexpr(SMALLEST_AMAX)


def warps_for(width: int) -> int:
    return 2 if width <= 4096 else 4 if width <= 8192 else 8 if width <= 16384 else 16


@triton.jit
def store_chunk(row: tl.tensor, values: tl.tensor, START: tl.constexpr, S: tl.constexpr) -> None:
    columns = START + tl.arange(0, S.chunk)
    tl.store(row + columns, values, columns < S.width)


@triton.jit
def store_as_int8(row: tl.tensor, chunks: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Round a row's chunks to int8 and store them. Returns their scale."""
    sizes = tl.abs(chunks[0])
    for i in tl.static_range(1, len(chunks)):
        sizes = tl.maximum(sizes, tl.abs(chunks[i]), tl.PropagateNan.ALL)
    amax = tl.maximum(largest(sizes, 0), _SMALLEST_AMAX, tl.PropagateNan.ALL)
    top = tl.full((), 127.0, tl.float32)
    inverse = tl.div_rn(top, amax)
    for i in tl.static_range(len(chunks)):
        store_chunk(row, to_int8(chunks[i] * inverse), i * S.chunk, S)
    return tl.div_rn(amax, top)
