"""One thread's share of the GEMV, for each layout: a run of weights, decoded and multiplied by its activations.

Tensors are [rows of the weight, threads]. Floats of 8 and 16 bits are multiplied in float32. Every other layout is
decoded to words of four signed bytes, which go into an integer dot product without ever being converted.
"""

import triton
import triton.language as tl

from ..convert import from_e8m0, swizzled
from ..unpack.gguf_runs import run_codes, step_and_offset
from ..unpack.narrow import four_values, rounded_value
from ..unpack.words import byte_at, half_at, load_integer, load_words, look_up, permute, table_words

TABLE_BYTES = 256 * 16
"""Of `fill_table`."""

NATURAL, NVFP4_ORDER, SIX_BIT_ORDER = 0x76543210, 0x67452301, 0x76325410
"""Which of eight columns each of eight decoded bytes is, from the last digit on."""

# Twice each 4-bit float, plus 12: small whole numbers.
_E2M1_ZERO = tl.constexpr(12)
_E2M1_0, _E2M1_1, _E2M1_2, _E2M1_3 = table_words(
    tuple(12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))
)

_DOT_FOUR = tl.constexpr("{ .reg .b32 t; dp2a.lo.s32.s32 t, $1, $3, $4; dp2a.hi.s32.s32 $0, $2, $3, t; }")
_E4M3_TO_HALVES = tl.constexpr(
    "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
)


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


# Two words in SIX_BIT_ORDER, from eight nibbles ($2), their top bits in bytes 0 and 2 ($3), and their scale ($4).
_SIX_BITS = tl.constexpr(
    "{ .reg .b32 pair<4>, a, b, later, scale; cvt.rn.f16x2.f32 scale, $4, $4; shr.b32 later, $2, 8;"
    + "".join(map(_six_bit_pair, range(4)))
    + "prmt.b32 $0, pair0, pair1, 0x6240; prmt.b32 $1, pair2, pair3, 0x6240; }"
)


@triton.jit
def _e4m3(byte: tl.tensor) -> tl.tensor:
    """A sign-extended e4m3 byte as float32. Its fields are shifted into place; the exponent's bias is 120 larger."""
    return ((byte << 20) & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def _floats(word: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """A word's values in float32. Without the instruction for it, e4m3 comes out 256 times too small."""
    if S.codes == "bfloat16":
        return (word << 16).to(tl.float32, bitcast=True), (word & -0x10000).to(tl.float32, bitcast=True)
    elif S.codes == "float16":
        return half_at(word, 0), half_at(word, 16)
    elif S.codes == "e4m3" and S.native_e4m3:
        front, back = tl.inline_asm_elementwise(_E4M3_TO_HALVES, "=r,=r,r", [word], (tl.int32, tl.int32), True, 1)
        return half_at(front, 0), half_at(front, 16), half_at(back, 0), half_at(back, 16)
    else:  # e5m2 is float16's upper byte
        even, odd = (word << 8) & -0x00FF0100, word & -0x00FF0100
        if S.codes == "e4m3":
            even = ((even >> 1) & 0x3F803F80) | (even & -0x7FFF8000)
            odd = ((odd >> 1) & 0x3F803F80) | (odd & -0x7FFF8000)
        return half_at(even, 0), half_at(odd, 0), half_at(even, 16), half_at(odd, 16)


@triton.jit
def _float_product(weight: tl.tuple, column: tl.tensor, x: tl.tuple, S: tl.constexpr) -> tl.tensor:
    starts, _, rows, block_scales, _, _, _ = weight
    EACH: tl.constexpr = 2 if S.codes == "bfloat16" or S.codes == "float16" else 4
    WORDS: tl.constexpr = S.tile.run // EACH
    words = load_words(starts, column * (4 // EACH), WORDS, S.row_bytes | 4 * WORDS, S.has_ptx)
    total = tl.zeros(words[0].shape, tl.float32)
    for i in tl.static_range(WORDS):
        values = _floats(words[i], S)
        for j in tl.static_range(EACH):
            total = tl.fma(values[j], x[EACH * i + j], total)
    if S.codes == "e4m3" and not S.native_e4m3:
        total *= 256.0
    if S.layout == "mx":
        total *= from_e8m0(load_integer(block_scales + swizzled(rows, column // 32, S.width), tl.uint8, S.has_ptx))
    return total


@triton.jit
def _dot(words: tl.tuple, pairs: tl.tuple, total: tl.tensor, START: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Add to `total` the products of one block's signed bytes and their mantissas, from value START of the run on."""
    for i in tl.static_range(S.block // 4):
        front, back = pairs[START // 2 + 2 * i], pairs[START // 2 + 2 * i + 1]
        word = words[START // 4 + i]
        if S.has_ptx:
            total = tl.inline_asm_elementwise(_DOT_FOUR, "=r,r,r,r,r", [front, back, word, total], tl.int32, True, 1)
        else:
            total += byte_at(word, 0) * ((front << 16) >> 16) + byte_at(word, 1) * (front >> 16)
            total += byte_at(word, 2) * ((back << 16) >> 16) + byte_at(word, 3) * (back >> 16)
    return total


@triton.jit
def _block_scales(weight: tl.tuple, column: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """For each eight columns of a run, their block's float32 or sign-extended e4m3 byte. Equal loads are merged."""
    _, _, rows, block_scales, _, _, _ = weight
    GROUP: tl.constexpr = S.width // S.scales_in_row
    SHARED: tl.constexpr = (GROUP | S.tile.run) & -(GROUP | S.tile.run)  # columns that are sure to be in one block
    row = block_scales + rows.to(tl.int64) * S.scales_in_row
    scales: tl.tuple = ()
    for i in tl.static_range(0, S.tile.run, 8):
        if block_scales.dtype.element_ty == tl.float32:
            place = row + (column + i // SHARED * SHARED) // GROUP
            scale = load_integer(place, tl.int32, S.has_ptx).to(tl.float32, bitcast=True)
        elif S.tile.run == 2 * GROUP:
            scale = byte_at(load_integer(row + column // GROUP, tl.uint16, S.has_ptx), i // GROUP)
        else:
            scale = load_integer(row + (column + i // SHARED * SHARED) // GROUP, tl.int8, S.has_ptx)
        scales = scales + (scale,)
    return scales


@triton.jit
def fill_table(table: tl.tensor, codebook: tl.tensor) -> None:
    """Store w4a8's sixteen int8 values for each e4m3 scale, in the order of the scales as signed bytes."""
    entries = tl.arange(0, 256 * 16)
    tl.store(table + entries, rounded_value(tl.load(codebook + entries % 16), _e4m3(entries // 16 - 128)))


@triton.jit
def _narrow_words(weight: tl.tuple, column: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The int8 values of a run of w4a8 or w6a8."""
    starts, _, _, _, codebook, table, _ = weight
    WORDS: tl.constexpr = S.tile.run // 8
    scales = _block_scales(weight, column, S)
    nibbles = load_words(starts, column // 2, WORDS, S.row_bytes | 4 * WORDS, S.has_ptx)
    if S.layout == "w6a8":
        PLANE: tl.constexpr = S.width // 2
        top = load_words(starts, PLANE + column // 4, WORDS // 2, S.row_bytes | PLANE | 2 * WORDS, S.has_ptx)
    words: tl.tuple = ()
    for i in tl.static_range(WORDS):
        scale = scales[i] if scales[i].dtype == tl.float32 else _e4m3(scales[i])
        if table is not None:
            levels = load_words(table + 128 * 16, scales[i] * 16, 4, 16, S.has_ptx)
            words = words + look_up(nibbles[i], levels, False, S.has_ptx)
        elif S.quick_six_bits:
            spread = permute(top[i // 2], 0, 0x4140 + i % 2 * 0x0202)
            arguments = [nibbles[i], spread, scale]
            front, back = tl.inline_asm_elementwise(_SIX_BITS, "=r,=r,r,r,f", arguments, (tl.int32, tl.int32), True, 1)
            words = words + (front, back)
        else:
            top_bits = top[i // 2] >> (i % 2 * 16) if S.layout == "w6a8" else nibbles[i]
            for first in tl.static_range(0, 8, 4):
                words = words + (four_values(nibbles[i], top_bits, scale, codebook, first).to(tl.int32),)
    return words


@triton.jit
def _gguf_product(weight: tl.tuple, column: tl.tensor, x: tl.tuple, S: tl.constexpr) -> tl.tensor:
    starts, skew, _, _, _, _, zero = weight
    pairs, sums, _ = x
    block, first = skew + column // S.kind.values * S.kind.nbytes, column % S.kind.values
    words = run_codes((starts, block, first), zero, S.tile.run, S.kind, S.has_ptx)
    total = tl.zeros(words[0].shape, tl.float32)
    for i in tl.static_range(S.tile.run // S.block):
        step, offset = step_and_offset((starts, block, first + i * S.block), S.kind, S.has_ptx)
        total += _dot(words, pairs, sums[i] * -S.kind.codes.zero, i * S.block, S).to(tl.float32) * step
        if S.kind.minimum_offset is not None:
            total += sums[i].to(tl.float32) * offset
    return total


@triton.jit
def _nvfp4_product(weight: tl.tuple, column: tl.tensor, x: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Twice the product."""
    starts, _, _, _, _, _, zero = weight
    pairs, sums, _ = x
    scales = _block_scales(weight, column, S)
    WORDS: tl.constexpr = S.tile.run // 8
    nibbles = load_words(starts, column // 2, WORDS, S.row_bytes | 4 * WORDS, S.has_ptx)
    words: tl.tuple = ()
    for i in tl.static_range(WORDS):
        words = words + look_up(nibbles[i], (zero + _E2M1_0, _E2M1_1, zero + _E2M1_2, _E2M1_3), True, S.has_ptx)
    total = tl.zeros(words[0].shape, tl.float32)
    for i in tl.static_range(S.tile.run // S.block):
        scale = _e4m3(scales[i * S.block // 8])
        total += _dot(words, pairs, sums[i] * -_E2M1_ZERO, i * S.block, S).to(tl.float32) * scale
    return total


@triton.jit
def run_product(weight: tl.tuple, column: tl.tensor, x: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """The product of the runs that start at `column`, without the scale of the tensor or the row.

    weight: the rows' addresses, as aligned pointers and offsets of 0 or 2 bytes; their numbers; the blocks' scales;
        for w4a8, the codebook and perhaps a table from `fill_table`; and a zero that the compiler does not know.
    x: the run in float32 if `S.is_float`, and otherwise from `to_block_float`.
    """
    if S.is_float:
        return _float_product(weight, column, x, S)
    elif S.kind is not None:
        return _gguf_product(weight, column, x, S) * x[2]
    elif S.layout == "nvfp4":
        return _nvfp4_product(weight, column, x, S) * (x[2] * 0.5)
    else:
        if S.layout == "plain":
            words = load_words(weight[0], column, S.tile.run // 4, S.row_bytes | S.tile.run, S.has_ptx)
        else:
            words = _narrow_words(weight, column, S)
        return _dot(words, x[0], tl.zeros_like(column), 0, S).to(tl.float32) * x[2]
