"""Device functions on packed bytes, four to an int32 word. With `PTX` each is an instruction or a few.

Triton lays a tensor out for the loads behind it, and moves data between threads where two layouts meet. It cannot see
into inline PTX, so what a thread loads here stays in that thread.
"""

import triton
import triton.language as tl

_FUNNEL_SHIFT = tl.constexpr("shf.r.wrap.b32 $0, $1, $2, $3;")


@triton.jit
def load_integer(place: tl.tensor, TYPE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """The int8, uint8, uint16 or int32 at each of some pointers, as an int32."""
    if not PTX:
        return tl.load(place.to(tl.pointer_type(TYPE))).to(tl.int32)
    else:
        NAME: tl.constexpr = (
            "s8" if tl.int8 == TYPE else "u8" if tl.uint8 == TYPE else "u16" if tl.uint16 == TYPE else "b32"
        )
        return tl.inline_asm_elementwise(
            "ld.global." + NAME + " $0, [$1];", "=r,l", [place.to(tl.int64)], tl.int32, True, 1
        )


@triton.jit
def _load_vector(place: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    address = [place.to(tl.int64)]
    if COUNT == 4:
        a, b, c, d = tl.inline_asm_elementwise(
            "ld.global.v4.b32 {$0, $1, $2, $3}, [$4];",
            "=r,=r,=r,=r,l",
            address,
            (tl.int32, tl.int32, tl.int32, tl.int32),
            True,
            1,
        )
        return a, b, c, d
    else:
        a, b = tl.inline_asm_elementwise(
            "ld.global.v2.b32 {$0, $1}, [$2];", "=r,=r,l", address, (tl.int32, tl.int32), True, 1
        )
        return a, b


@triton.jit
def load_words(
    base: tl.tensor, offset: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr, PTX: tl.constexpr
) -> tl.tuple:
    """COUNT consecutive words from `base + offset`, in as few loads as their alignment allows.

    Their address is a multiple of the lowest set bit of STEP, which is 2 or more. `base` is aligned to 4 in any case.
    """
    words: tl.tuple = ()
    if STEP % 4 and not PTX:
        for i in tl.static_range(COUNT):
            place = base + offset + 4 * i
            words = words + (load_integer(place, tl.uint16, PTX) | (load_integer(place + 2, tl.uint16, PTX) << 16),)
    elif STEP % 4:  # the aligned words that hold them, shifted by 0 or 16 bits
        aligned = load_words(base, offset & -4, COUNT, 4, PTX)
        aligned = aligned + (load_integer(base + ((offset + (4 * COUNT - 2)) & -4), tl.int32, PTX),)
        for i in tl.static_range(COUNT):
            pair = [aligned[i], aligned[i + 1], (offset & 2) * 8]
            words = words + (tl.inline_asm_elementwise(_FUNNEL_SHIFT, "=r,r,r,r", pair, tl.int32, True, 1),)
    else:
        AT_ONCE: tl.constexpr = 4 if (STEP | 4 * COUNT) % 16 == 0 else 2 if (STEP | 4 * COUNT) % 8 == 0 else 1
        if PTX and AT_ONCE > 1:
            for i in tl.static_range(0, COUNT, AT_ONCE):
                words = words + _load_vector(base + offset + 4 * i, AT_ONCE)
        else:
            for i in tl.static_range(COUNT):
                words = words + (load_integer(base + offset + 4 * i, tl.int32, PTX),)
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
def alternate_bytes(low: tl.tensor, high: tl.tensor, FIRST: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Every other byte of two words, from byte 0 or 1 on."""
    if PTX:
        return permute(low, high, 0x6420 + 0x1111 * FIRST)
    else:
        low, high = (low >> (8 * FIRST)) & 0x00FF00FF, (high >> (8 * FIRST)) & 0x00FF00FF
        return ((low | (low >> 8)) & 0xFFFF) | ((high | (high >> 8)) << 16)


@triton.jit
def _look_up_four(nibbles: tl.tensor, table: tl.tuple) -> tl.tensor:
    four = tl.zeros_like(nibbles)
    for i in tl.static_range(4):
        code = (nibbles >> (4 * i)) & 15
        word = tl.where(code < 8, tl.where(code < 4, table[0], table[1]), tl.where(code < 12, table[2], table[3]))
        four |= ((word >> ((code & 3) * 8)) & 255) << (8 * i)
    return four


@triton.jit
def look_up(nibbles: tl.tensor, table: tl.tuple, SMALL: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """Two words with the bytes that a word's eight nibbles, lowest first, pick from a table of four words.

    SMALL promises that no entry is above 127, which saves a fifth of the work.
    """
    if not PTX:
        return _look_up_four(nibbles, table), _look_up_four(nibbles >> 16, table)
    else:
        words: tl.tuple = ()
        if SMALL:  # the half of the table that a code is not in gives an entry's sign, which is 0
            flipped = nibbles ^ -0x77777778
            for i in tl.static_range(2):
                first = permute(table[0], table[1], nibbles >> (16 * i))
                words = words + (first + permute(table[2], table[3], flipped >> (16 * i)),)
        else:
            within, halves = nibbles & 0x77777777, ((nibbles >> 1) & 0x44444444) | 0x32103210
            for i in tl.static_range(2):
                first = permute(table[0], table[1], within >> (16 * i))
                second = permute(table[2], table[3], within >> (16 * i))
                words = words + (permute(first, second, halves >> (16 * i)),)
        return words


def table_words(entries: tuple[int, ...]) -> tuple[tl.constexpr, ...]:
    """Sixteen signed bytes as the four constants of a table."""
    stored = bytes(entry % 256 for entry in entries)
    return tuple(tl.constexpr(int.from_bytes(stored[at : at + 4], "little", signed=True)) for at in range(0, 16, 4))
