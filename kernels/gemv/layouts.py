"""One thread's share of the GEMV, for each layout: a run of weights, loaded, decoded and multiplied.

Tensors are [rows of the weight, threads]. Floats of 8 and 16 bits are multiplied in float32. Every other layout is
decoded to words of four signed bytes, which go into an integer dot product without ever being converted.
"""

import triton
import triton.language as tl

from ..convert import from_e4m3, from_e8m0, swizzled
from ..gguf_types import IQ4_LEVELS
from ..unpack import gguf_runs
from ..unpack.words import byte_at, half_at, load_integer, load_words, look_up, picked_halves, realigned, table_words
from .narrow import eight_values, table_row

# Twice each 4-bit float, plus 12: small whole numbers.
_E2M1_ZERO = tl.constexpr(12)
_E2M1_0, _E2M1_1, _E2M1_2, _E2M1_3 = table_words(
    tuple(12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))
)
# For `_dot_by_table`, as `narrow.shared_table` explains. Every entry is negative.
_IQ4_0, _IQ4_1, _IQ4_2, _IQ4_3 = table_words(tuple(-abs(level) - 1 for level in IQ4_LEVELS))

_DOT_FOUR = tl.constexpr("{ .reg .b32 t; dp2a.lo.s32.s32 t, $1, $3, $4; dp2a.hi.s32.s32 $0, $2, $3, t; }")
_E4M3_TO_HALVES = tl.constexpr(
    "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
)


@triton.jit
def _rows(codes: tl.tensor, first: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Where the rows from `first` on start: pointers that are aligned to 4 bytes, and offsets of 0 or 2."""
    start, among = first.to(tl.int64) * S.row_bytes, tl.arange(0, S.tile.rows)[:, None] * S.row_bytes
    if S.row_bytes % 4:
        return codes + ((start + among) & -4), ((start + among) & 2).to(tl.int32)
    else:
        return codes + start + among, 0


@triton.jit
def _gguf_parts(codes: tl.tensor, first: tl.tensor, column: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Where each `S.block` values of a run are, as `gguf_runs` takes it."""
    starts, skew = _rows(codes, first, S)
    block, start = skew + column // S.kind.values * S.kind.nbytes, column % S.kind.values
    if S.is_spread:
        start = start // 128 * 128 + start % 128 // 4
    parts: tl.tuple = ()
    for i in tl.static_range(S.tile.run // S.block):
        parts = parts + ((starts, block, start + 32 * i),)
    return parts


@triton.jit
def _load_scales(block_scales: tl.tensor, first: tl.tensor, column: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The bits of a run's block scales: one for each `S.shared` columns, or two bytes together."""
    among = tl.arange(0, S.tile.rows)[:, None]
    loaded: tl.tuple = ()
    if S.layout == "mx":
        loaded = (load_integer(block_scales + swizzled(first + among, column // 32, S.width), tl.int8, S.has_ptx),)
    elif block_scales is not None:
        row = block_scales + first.to(tl.int64) * (S.width // S.scale_group) + among * (S.width // S.scale_group)
        TYPE: tl.constexpr = tl.int32 if S.float_scales else tl.uint16 if S.paired_scales else tl.int8
        for i in tl.static_range(0, S.tile.run, S.tile.run if S.paired_scales else S.shared):
            loaded = loaded + (load_integer(row + (column + i) // S.scale_group, TYPE, S.has_ptx),)
    return loaded


@triton.jit
def _scale(loaded: tl.tuple, COLUMN: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The float32 or the sign-extended e4m3 byte that scales one column of a run."""
    if S.paired_scales:
        return byte_at(loaded[0], COLUMN // S.shared)
    elif S.float_scales:
        return loaded[COLUMN // S.shared].to(tl.float32, bitcast=True)
    else:
        return loaded[COLUMN // S.shared]


@triton.jit
def load_run(
    codes: tl.tensor, block_scales: tl.tensor, first: tl.tensor, column: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Start all the loads of the runs at `column` of the rows from `first` on. Returns tuples of words."""
    if S.kind is not None:
        parts = _gguf_parts(codes, first, column, S)
        loaded: tl.tuple = ()
        for i in tl.static_range(len(parts)):  # a part leaves out the bytes that an earlier one has
            low, high, floats, scales = gguf_runs.load_run(parts[i], S.block, S.kind, S.has_ptx)
            own = (low if 32 * i < S.kind.codes.low.run else (), scales)
            loaded = loaded + (own + (high, floats) if i == 0 else own,)
        return loaded
    else:
        starts, _ = _rows(codes, first, S)
        BITS: tl.constexpr = 4 if S.layout == "w6a8" else S.bits
        words = load_words(starts, column // 8 * BITS, S.tile.run * BITS // 32, S.row_bytes, S.has_ptx)
        top: tl.tuple = ()
        if S.layout == "w6a8":
            place = S.width // 2 + column // 4
            top = load_words(starts, place, S.tile.run // 16, S.row_bytes | S.width // 2, S.has_ptx)
        return words, top, _load_scales(block_scales, first, column, S)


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
def _float_product(loaded: tl.tuple, x: tl.tuple, S: tl.constexpr) -> tl.tensor:
    words, _, scales = loaded
    total = tl.zeros(words[0].shape, tl.float32)
    for i in tl.static_range(len(words)):
        values = _floats(words[i], S)
        for j in tl.static_range(len(values)):
            total = tl.fma(values[j], x[len(values) * i + j], total)
    if S.codes == "e4m3" and not S.native_e4m3:
        total *= 256.0
    if S.layout == "mx":
        total *= from_e8m0(scales[0] & 255)
    return total


@triton.jit
def _dot(words: tl.tuple, pairs: tl.tuple, total: tl.tensor, BLOCK: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Add to `total` the products of some signed bytes and the mantissas of block BLOCK of the run."""
    for i in tl.static_range(S.block // 4):
        front, back = pairs[BLOCK * S.block // 2 + 2 * i], pairs[BLOCK * S.block // 2 + 2 * i + 1]
        word = words[i]
        if S.has_ptx:
            total = tl.inline_asm_elementwise(_DOT_FOUR, "=r,r,r,r,r", [front, back, word, total], tl.int32, True, 1)
        else:
            total += byte_at(word, 0) * ((front << 16) >> 16) + byte_at(word, 1) * (front >> 16)
            total += byte_at(word, 2) * ((back << 16) >> 16) + byte_at(word, 3) * (back >> 16)
    return total


@triton.jit
def _dot_by_table(nibbles: tl.tuple, tables: tl.tuple, pairs: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """The product of a whole run whose codes pick signed bytes, from a table for each word.

    Multiplying both halves of the table is quicker than choosing between them, since it uses other units of the SM.
    """
    firsts: tl.tuple = ()
    seconds: tl.tuple = ()
    for i in tl.static_range(len(nibbles)):
        first, second = picked_halves(nibbles[i], tables[i])
        firsts, seconds = firsts + first, seconds + second
    start = tl.zeros_like(nibbles[0])
    return _dot(firsts, pairs, start, 0, S) - _dot(seconds, pairs, start, 0, S)


@triton.jit
def _iq4_dot(nibbles: tl.tuple, zero: tl.tensor, pairs: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """The run is a whole sub-block, which is looked up in the order of its nibbles."""
    if S.has_ptx:
        table = (zero + _IQ4_0, _IQ4_1, zero + _IQ4_2, _IQ4_3)
        return _dot_by_table(nibbles, (table, table, table, table), pairs, S)
    else:
        words: tl.tuple = ()
        for i in tl.static_range(4):
            words = words + look_up(nibbles[i], gguf_runs.iq4_levels(), False)
        return _dot(words, pairs, zero, 0, S)


@triton.jit
def _gguf_product(loaded: tl.tuple, parts: tl.tuple, zero: tl.tensor, x: tl.tuple, S: tl.constexpr) -> tl.tensor:
    pairs, sums, _ = x
    total = tl.zeros((S.tile.rows, zero.shape[1]), tl.float32)
    for i in tl.static_range(len(parts)):
        low, scales = loaded[32 * i % max(32, S.kind.codes.low.run) // 32][0], loaded[i][1]
        part = (low, loaded[0][2], loaded[0][3], scales)
        if S.kind.uses_levels:
            dot = _iq4_dot(realigned(low, parts[i][1] + S.kind.codes.low.offset, 4), zero, pairs, S)
        else:
            dot = _dot(gguf_runs.run_codes(part, parts[i], S.block, S.kind), pairs, sums[i] * -S.kind.codes.zero, i, S)
        step, offset = gguf_runs.step_and_offset(part, parts[i], S.kind)
        total += dot.to(tl.float32) * step
        if S.kind.minimum_offset is not None:
            total += sums[i].to(tl.float32) * offset
    return total


@triton.jit
def _nvfp4_product(loaded: tl.tuple, zero: tl.tensor, x: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Twice the product."""
    nibbles, _, scales = loaded
    pairs, sums, _ = x
    total = tl.zeros(nibbles[0].shape, tl.float32)
    for i in tl.static_range(S.tile.run // S.block):
        words = ()
        for j in tl.static_range(i * S.block // 8, (i + 1) * S.block // 8):
            words = words + look_up(nibbles[j], (zero + _E2M1_0, _E2M1_1, zero + _E2M1_2, _E2M1_3), S.has_ptx)
        scale = from_e4m3(_scale(scales, i * S.block, S))
        total += _dot(words, pairs, sums[i] * -_E2M1_ZERO, i, S).to(tl.float32) * scale
    return total


@triton.jit
def _narrow_dot(loaded: tl.tuple, levels: tl.tensor, pairs: tl.tuple, S: tl.constexpr) -> tl.tensor:
    nibbles, top, scales = loaded
    if S.layout == "w4a8" and S.quick_narrow:
        tables: tl.tuple = ()
        for i in tl.static_range(len(nibbles)):
            tables = tables + (table_row(levels, _scale(scales, 8 * i, S)),)
        return _dot_by_table(nibbles, tables, pairs, S)
    else:
        words: tl.tuple = ()
        for i in tl.static_range(len(nibbles)):
            top_bits = top[i // 2] if S.layout == "w6a8" else nibbles[i]  # unused with 4 bits
            words = words + eight_values(nibbles[i], top_bits, i % 2, _scale(scales, 8 * i, S), levels, S)
        return _dot(words, pairs, tl.zeros_like(nibbles[0]), 0, S)


@triton.jit
def run_product(loaded: tl.tuple, place: tl.tuple, lookups: tl.tuple, x: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """The product of what `load_run` gave and its activations, without the scale of the tensor or the row.

    place: the codes, first row and column that `load_run` was given.
    lookups: w4a8's codebook or `shared_table`, and a zero that the compiler does not know. Added to a constant, that
        keeps it in a register.
    """
    levels, zero = lookups
    if S.is_float:
        return _float_product(loaded, x, S)
    elif S.kind is not None:
        return _gguf_product(loaded, _gguf_parts(place[0], place[1], place[2], S), zero, x, S) * x[2]
    elif S.layout == "nvfp4":
        return _nvfp4_product(loaded, zero, x, S) * (x[2] * 0.5)
    elif S.layout == "plain":
        return _dot(loaded[0], x[0], tl.zeros_like(zero), 0, S).to(tl.float32) * x[2]
    else:
        return _narrow_dot(loaded, levels, x[0], S).to(tl.float32) * x[2]
