"""ConvRot's Hadamard rotation as a device function, on the tensor cores.

The matrix for 256 values is H4 (x) H4 (x) H4 (x) H4: one factor for each base-4 digit of a value's index. Laid out as
a 16 x 16 tile X, with two digits down and two across, a group is rotated by `left @ X @ right`. Which index bits go
where is chosen so that a thread's 16-byte load already is its share of the tile, and the first product already is
the second's operand. A smaller group has the identity for its upper digits.
"""

import triton
import triton.language as tl

from ..convert import dot16


@triton.jit
def _factor(a: tl.tensor, b: tl.tensor, ROTATED: tl.constexpr) -> tl.tensor:
    """Entry (a, b) of the normalized 4 x 4 Hadamard matrix H4 if ROTATED, otherwise of the identity."""
    return tl.where(a + b == 3, -0.5, 0.5) if ROTATED else tl.where(a == b, 1.0, 0.0)


@triton.jit
def _matrix(OUTER: tl.constexpr, MIDDLE: tl.constexpr, TILES: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """TILES copies of the 16 x 16 matrix for two base-4 digits. OUTER and MIDDLE say whether each digit is rotated.

    The outer digit is bits 3 and 0 of an index, in opposite order for rows and columns. The middle one is bits 2 and 1.
    """
    row, column = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    outer = _factor((row >> 3) + 2 * (row & 1), (column & 1) + 2 * (column >> 3), OUTER)
    middle = _factor((row >> 1) & 3, (column >> 1) & 3, MIDDLE)
    return tl.broadcast_to((outer * middle).to(DTYPE)[None], (TILES, 16, 16))


@triton.jit
def _halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Split float32 into a high and a low bfloat16, whose sum keeps 16 bits of its precision."""
    high = (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), (x - high).to(tl.bfloat16)


@triton.jit
def _to_tiles(x: tl.tensor) -> tl.tensor:
    """Index bits (76)(54)3210 become rows 1(54)0 and columns 2(76)3."""
    TILES: tl.constexpr = x.shape[0] // 256
    return tl.reshape(tl.permute(tl.reshape(x, (TILES, 4, 4, 2, 2, 2, 2)), (0, 5, 2, 6, 4, 1, 3)), (TILES, 16, 16))


@triton.jit
def _from_tiles(tiles: tl.tensor) -> tl.tensor:
    """After both products, rows are 0(54)1 and columns 3(76)2."""
    TILES: tl.constexpr = tiles.shape[0]
    return tl.reshape(tl.permute(tl.reshape(tiles, (TILES, 2, 4, 2, 2, 4, 2)), (0, 5, 2, 4, 6, 3, 1)), (TILES * 256,))


@triton.jit
def rotate(x: tl.tensor, GROUP: tl.constexpr, HELD: tl.constexpr) -> tl.tensor:
    """Rotate each GROUP values of a float32 vector whose length is a multiple of 256.

    If HELD is a 16-bit dtype, the input is rounded to it first, which saves a dot.
    """
    TILES: tl.constexpr = x.shape[0] // 256
    tiles = _to_tiles(x)
    if tl.float32 == HELD:
        left = _matrix(True, GROUP >= 64, TILES, tl.bfloat16)
        high, low = _halves(tiles)
        tiles = dot16(left, high, dot16(left, low, None))
    else:
        tiles = dot16(_matrix(True, GROUP >= 64, TILES, HELD), tiles.to(HELD), None)
    right = _matrix(GROUP >= 16, GROUP >= 256, TILES, tl.bfloat16)
    high, low = _halves(tiles)
    return _from_tiles(dot16(high, right, dot16(low, right, None)))


@triton.jit
def rotate_narrow(x: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """As `rotate`, for 16-bit values of few significant bits. The first product is rounded to their dtype."""
    TILES: tl.constexpr = x.shape[0] // 256
    tiles = dot16(_matrix(True, GROUP >= 64, TILES, x.dtype), _to_tiles(x), None)
    return _from_tiles(dot16(tiles.to(x.dtype), _matrix(GROUP >= 16, GROUP >= 256, TILES, x.dtype), None))
