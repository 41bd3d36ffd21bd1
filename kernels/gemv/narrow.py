"""w4a8 and w6a8 for the GEMV: the very int8 values that `unpack/narrow.py` gives, in fewer instructions.

Both quick ways are PTX, and need e4m3 scales. Anything else takes the unpacker's own arithmetic.
"""

import triton
import triton.language as tl

from ..convert import from_e4m3
from ..unpack.narrow import four_values, rounded_value
from ..unpack.words import four_words, permute

_TABLE = tl.constexpr("{ .shared .align 16 .b8 table[4096]; mov.u32 $0, table; }")
_STORE_HALVES = tl.constexpr("st.shared.b32 [$1], $2; st.shared.b32 [$1 + 8], $3;")
_TABLE_ROW = tl.constexpr("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];")


def _six_bit_pair(column: int) -> str:
    """PTX for the w6a8 values of columns `column` and `column + 4`, in the low bytes of two float16s.

    A code goes into the mantissa of 1024, an odd column's four bits higher. The product of its level and an e4m3 scale
    is exact. That is clamped to 127, and adding 1536 rounds it to a whole number.
    """
    pair, nibbles, bit = f"pair{column}", "$2" if column < 2 else "later", column % 2 * 4
    factor, offset = ("0x2C002C00", "0xD600D600") if bit else ("0x3C003C00", "0xE420E420")  # 1/16, -96; 1, -1056
    return f"""
        lop3.b32 {pair}, {nibbles}, {0x000F000F << bit}, 0x64006400, 0xEA;
        shl.b32 a, $3, {4 + bit - 2 * column}; lop3.b32 {pair}, a, {0x00300030 << bit}, {pair}, 0xEA;
        mov.b32 a, {factor}; mov.b32 b, {offset}; fma.rn.f16x2 {pair}, {pair}, a, b;
        mul.rn.f16x2 {pair}, {pair}, scale;
        mov.b32 a, 0x57F057F0; min.xorsign.abs.f16x2 {pair}, {pair}, a;
        mov.b32 a, 0x66006600; add.rn.f16x2 {pair}, {pair}, a;
    """


# Columns 0, 1, 4, 5 and 2, 3, 6, 7, from their nibbles ($2), their top bits in bytes 0 and 2 ($3), and the scale ($4).
_SIX_BITS = tl.constexpr(
    "{ .reg .b32 pair<4>, a, b, later, scale; cvt.rn.f16x2.f32 scale, $4, $4; shr.b32 later, $2, 8;"
    + "".join(map(_six_bit_pair, range(4)))
    + "prmt.b32 $0, pair0, pair1, 0x6240; prmt.b32 $1, pair2, pair3, 0x6240; }"
)


@triton.jit
def shared_table(codebook: tl.tensor) -> tl.tensor:
    """Put w4a8's sixteen values for each e4m3 scale in shared memory, where the signed byte indexes the result.

    They are stored so that the first of `picked_halves` minus the second is the value: the second half is negated, and
    each entry is 1 less if the one 8 away is negative.
    """
    table = tl.inline_asm_elementwise(_TABLE, "=r", [], tl.int32, False, 1)
    places = tl.arange(0, 512)
    scale, word = from_e4m3(places // 2 - 128), places % 2
    first_word, second_word = tl.zeros_like(places), tl.zeros_like(places)
    for i in tl.static_range(4):
        first = rounded_value(tl.load(codebook + 4 * word + i), scale).to(tl.int32)
        second = -rounded_value(tl.load(codebook + 8 + 4 * word + i), scale).to(tl.int32)
        first += (second + (first >> 31)) >> 31
        second += first >> 31
        first_word |= (first & 255) << (8 * i)
        second_word |= (second & 255) << (8 * i)
    arguments = [table + places // 2 * 16 + 4 * word, first_word, second_word]
    tl.inline_asm_elementwise(_STORE_HALVES, "=r,r,r,r", arguments, tl.int32, False, 1)
    tl.debug_barrier()
    return table + 128 * 16


@triton.jit
def table_row(table: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """From `shared_table`, for a sign-extended e4m3 byte."""
    return four_words(_TABLE_ROW, "=r,=r,=r,=r,r", table + scale * 16)


@triton.jit
def eight_values(
    nibbles: tl.tensor, top: tl.tensor, HALF: tl.constexpr, scale: tl.tensor, codebook: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Two words of int8 from a word of nibbles and, for w6a8, half HALF of a word of top bits. It needs no table.

    The scale is float32, or a sign-extended e4m3 byte.
    """
    factor = scale if scale.dtype == tl.float32 else from_e4m3(scale)
    if S.quick_narrow:
        arguments = [nibbles, permute(top, 0, 0x4140 + HALF * 0x0202), factor]
        front, back = tl.inline_asm_elementwise(_SIX_BITS, "=r,=r,r,r,f", arguments, (tl.int32, tl.int32), True, 1)
    else:
        top_bits = top >> (16 * HALF)
        front = four_values(nibbles, top_bits, factor, codebook, 0).to(tl.int32)
        back = four_values(nibbles, top_bits, factor, codebook, 4).to(tl.int32)
    return front, back
