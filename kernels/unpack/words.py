"""Device functions on packed bytes, four to an int32 word. With `PTX` each is an instruction or a few.

Triton lays a tensor out for the loads behind it, and moves data between threads where two layouts meet. It cannot see
into inline PTX, so what a thread loads here stays in that thread.
"""

import triton
import triton.language as tl

_FUNNEL_SHIFT = tl.constexpr("shf.r.wrap.b32 $0, $1, $2, $3;")
_LOAD_TWO = tl.constexpr("ld.global.v2.b32 {$0, $1}, [$2];")
_LOAD_FOUR = tl.constexpr("ld.global.v4.b32 {$0, $1, $2, $3}, [$4];")


@triton.jit
def load_integer(place: tl.tensor, TYPE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """The int8, uint16 or int32 at each of some pointers, as an int32."""
    if PTX:
        BITS: tl.constexpr = TYPE.primitive_bitwidth
        TEXT: tl.constexpr = "ld.global." + ("s8" if BITS == 8 else "u16" if BITS == 16 else "b32") + " $0, [$1];"
        return tl.inline_asm_elementwise(TEXT, "=r,l", [place.to(tl.int64)], tl.int32, True, 1)
    else:
        return tl.load(place.to(tl.pointer_type(TYPE))).to(tl.int32)


@triton.jit
def four_words(TEXT: tl.constexpr, CONSTRAINTS: tl.constexpr, argument: tl.tensor) -> tl.tuple:
    """The results of an instruction that has four."""
    a, b, c, d = tl.inline_asm_elementwise(
        TEXT, CONSTRAINTS, [argument], (tl.int32, tl.int32, tl.int32, tl.int32), True, 1
    )
    return a, b, c, d


@triton.jit
def load_words(
    base: tl.tensor, offset: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr, PTX: tl.constexpr
) -> tl.tuple:
    """COUNT consecutive words from `base + offset`, in as few loads as their alignment allows.

    Their address is a multiple of the lowest set bit of STEP. If that is 2, `base` must be aligned to 4, and the result
    must go through `realigned`.
    """
    ALIGNMENT: tl.constexpr = STEP | 4 * COUNT
    place = base + offset
    words: tl.tuple = ()
    if PTX and ALIGNMENT % 4:  # the aligned words that hold them
        last = load_integer(base + ((offset + (4 * COUNT - 2)) & -4), tl.int32, PTX)
        words = load_words(base, offset & -4, COUNT, 4, PTX) + (last,)
    elif ALIGNMENT % 4:
        for i in tl.static_range(0, 4 * COUNT, 4):
            low, high = load_integer(place + i, tl.uint16, PTX), load_integer(place + i + 2, tl.uint16, PTX)
            words = words + (low | (high << 16),)
    elif PTX and ALIGNMENT % 16 == 0:
        for i in tl.static_range(0, 4 * COUNT, 16):
            words = words + four_words(_LOAD_FOUR, "=r,=r,=r,=r,l", (place + i).to(tl.int64))
    elif PTX and ALIGNMENT % 8 == 0:
        for i in tl.static_range(0, 4 * COUNT, 8):
            address = [(place + i).to(tl.int64)]
            low, high = tl.inline_asm_elementwise(_LOAD_TWO, "=r,=r,l", address, (tl.int32, tl.int32), True, 1)
            words = words + (low, high)
    else:
        for i in tl.static_range(0, 4 * COUNT, 4):
            words = words + (load_integer(place + i, tl.int32, PTX),)
    return words


@triton.jit
def realigned(loaded: tl.tuple, offset: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The COUNT words that `load_words` was asked for. It is a step of its own, because it waits for the loads."""
    if len(loaded) == COUNT:
        return loaded
    else:
        words: tl.tuple = ()
        for i in tl.static_range(COUNT):
            pair = [loaded[i], loaded[i + 1], (offset & 2) * 8]
            words = words + (tl.inline_asm_elementwise(_FUNNEL_SHIFT, "=r,r,r,r", pair, tl.int32, True, 1),)
        return words


@triton.jit
def half_at(word: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    """The float16 that starts at bit 0 or 16 of a word, as float32."""
    return (word >> BIT).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def byte_at(word: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """A word's signed byte, as an int32."""
    return (word << (24 - 8 * INDEX)) >> 24


@triton.jit
def permute(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """The four of eight bytes that the low nibbles of `selectors` name. A nibble's top bit asks for the byte's sign."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.int32, True, 1)


@triton.jit
def table_entry(code: tl.tensor, table: tl.tuple) -> tl.tensor:
    """One of the sixteen bytes in four words, without a sign."""
    word = tl.where(code < 8, tl.where(code < 4, table[0], table[1]), tl.where(code < 12, table[2], table[3]))
    return (word >> ((code & 3) * 8)) & 255


@triton.jit
def _look_up_four(nibbles: tl.tensor, table: tl.tuple) -> tl.tensor:
    four = tl.zeros_like(nibbles)
    for i in tl.static_range(4):
        four |= table_entry((nibbles >> (4 * i)) & 15, table) << (8 * i)
    return four


@triton.jit
def picked_halves(nibbles: tl.tensor, table: tl.tuple) -> tl.tuple:
    """What eight nibbles pick from each half of a table, as two pairs of words. It needs PTX.

    From the half that a code is not in, it gets 0 or -1: the sign of the entry that is 8 away from its own.
    """
    flipped = nibbles ^ -0x77777778
    first = permute(table[0], table[1], nibbles), permute(table[0], table[1], nibbles >> 16)
    second = permute(table[2], table[3], flipped), permute(table[2], table[3], flipped >> 16)
    return first, second


@triton.jit
def look_up(nibbles: tl.tensor, table: tl.tuple, PTX: tl.constexpr) -> tl.tuple:
    """Two words with the bytes that eight nibbles, lowest first, pick. With PTX, no entry may be above 127."""
    if PTX:
        first, second = picked_halves(nibbles, table)
        return first[0] + second[0], first[1] + second[1]
    else:
        return _look_up_four(nibbles, table), _look_up_four(nibbles >> 16, table)


def table_words(entries: tuple[int, ...]) -> tuple[tl.constexpr, ...]:
    """Sixteen signed bytes as the four constants of a table."""
    stored = bytes(entry % 256 for entry in entries)
    return tuple(tl.constexpr(int.from_bytes(stored[at : at + 4], "little", signed=True)) for at in range(0, 16, 4))
