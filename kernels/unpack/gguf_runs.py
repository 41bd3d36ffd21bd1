"""Decode a thread's run of 8, 16 or 32 consecutive values of a GGUF block. `gguf_types` has the layouts.

A block is given as a pointer `base`, aligned to 4 bytes, and the offset `block` from there.
"""

import triton
import triton.language as tl

from ..gguf_types import IQ4_LEVELS
from .words import alternate_bytes, half_at, load_integer, load_words, look_up, table_words

_EACH_BYTE = tl.constexpr(0x01010101)
_LEVELS0, _LEVELS1, _LEVELS2, _LEVELS3 = table_words(IQ4_LEVELS)


@triton.jit
def _place(index: tl.tensor, PLANE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where a plane's field lies: the byte of the block, and the bit of that byte."""
    PER_BYTE: tl.constexpr = 8 // PLANE.bits
    index += PLANE.skip
    byte = PLANE.offset + index // (PLANE.run * PER_BYTE) * PLANE.run + index % PLANE.run
    return byte, index // PLANE.run % PER_BYTE * PLANE.bits


@triton.jit
def _field(blocks: tl.tensor, index: tl.tensor, PLANE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    byte, bit = _place(index, PLANE)
    signed = load_integer(blocks + byte, tl.int8, PTX)
    return signed if PLANE.bits == 8 else (signed >> bit) & (2**PLANE.bits - 1)


@triton.jit
def _integer(blocks: tl.tensor, index: tl.tensor, LIST: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    value = _field(blocks, index, LIST.low, PTX)
    if LIST.high is not None:
        value |= _field(blocks, index, LIST.high, PTX) << LIST.low.bits
    return (value - LIST.zero).to(tl.float32)


@triton.jit
def _fields(at: tl.tuple, RUN: tl.constexpr, PLANE: tl.constexpr, KIND: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """The run's fields in one plane, a field to a byte."""
    base, block, first = at
    words: tl.tuple = ()
    if PLANE.run == 1:  # the block's fields are the bits of one word, and the product spreads four of them
        tl.static_assert(PLANE.bits == 1 and KIND.values == 32)
        bits = load_words(base, block + PLANE.offset, 1, KIND.nbytes | PLANE.offset, PTX)[0] >> first
        for i in tl.static_range(RUN // 4):
            words = words + ((((bits >> (4 * i)) & 15) * 0x00204081) & _EACH_BYTE,)
    else:
        # A run that is longer than the plane's takes the same bytes again, for their next bits.
        BYTES: tl.constexpr = RUN if PLANE.run > RUN else PLANE.run
        byte, bit = _place(first, PLANE)
        loaded = load_words(base, block + byte, BYTES // 4, KIND.nbytes | PLANE.offset | BYTES, PTX)
        for i in tl.static_range(RUN // 4):
            word = loaded[i % (BYTES // 4)]
            if PLANE.bits < 8:
                word = (word >> (bit + 4 * i // BYTES * PLANE.bits)) & ((2**PLANE.bits - 1) * _EACH_BYTE)
            words = words + (word,)
    return words


@triton.jit
def run_codes(at: tl.tuple, zero: tl.tensor, RUN: tl.constexpr, KIND: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """Words of signed bytes, from which `KIND.codes.zero` is yet to be taken. `at` is base, block and first value."""
    low = _fields(at, RUN, KIND.codes.low, KIND, PTX)
    words: tl.tuple = ()
    if KIND.uses_levels:
        for i in tl.static_range(0, RUN // 4, 2):  # two words share a lookup, and get their bytes back
            words = words + _levels(low[i], low[i + 1], zero, PTX)
    elif KIND.codes.high is not None:
        high = _fields(at, RUN, KIND.codes.high, KIND, PTX)
        for i in tl.static_range(RUN // 4):
            words = words + (low[i] | (high[i] << KIND.codes.low.bits),)
    else:
        words = low
    return words


@triton.jit
def _levels(first: tl.tensor, second: tl.tensor, zero: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    """The IQ4 levels of two words of codes."""
    front, back = look_up(first | (second << 4), (zero + _LEVELS0, _LEVELS1, zero + _LEVELS2, _LEVELS3), False, PTX)
    return alternate_bytes(front, back, 0, PTX), alternate_bytes(front, back, 1, PTX)


@triton.jit
def _six_bit_pair(words: tl.tuple, sub_block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    bit = sub_block % 4 * 8
    scale, minimum, rest = words[1] >> bit, words[2] >> bit, words[3] >> bit
    return (
        tl.where(sub_block < 4, scale & 63, ((scale >> 2) & 48) | (rest & 15)).to(tl.float32),
        tl.where(sub_block < 4, minimum & 63, ((minimum >> 2) & 48) | ((rest >> 4) & 15)).to(tl.float32),
    )


@triton.jit
def step_and_offset(at: tl.tuple, KIND: tl.constexpr, PTX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """What the codes of the first value's sub-block are multiplied by, and what is then added."""
    base, block, first = at
    sub_block = first // KIND.sub_block
    if KIND.pairs_offset is not None:
        tl.static_assert(KIND.scale_offset == 0 and KIND.minimum_offset == 2 and KIND.pairs_offset == 4)
        header = load_words(base, block, 4, KIND.nbytes, PTX)
        sub_scale, sub_minimum = _six_bit_pair(header, sub_block)
        return half_at(header[0], 0) * sub_scale, half_at(header[0], 16) * (sub_minimum * -1.0)
    else:
        if KIND.minimum_offset is not None:
            tl.static_assert(
                KIND.minimum_offset == KIND.scale_offset + 2 and (KIND.nbytes | KIND.scale_offset) % 4 == 0
            )
            both = load_integer(base + block + KIND.scale_offset, tl.int32, PTX)
            step, offset = half_at(both, 0), half_at(both, 16)
        else:
            step = half_at(load_integer(base + block + KIND.scale_offset, tl.uint16, PTX), 0)
            offset = tl.zeros_like(step)
        if KIND.sub_scales is not None:
            step *= _integer(base + block, sub_block, KIND.sub_scales, PTX)
        if KIND.sub_minimums is not None:
            offset *= _integer(base + block, sub_block, KIND.sub_minimums, PTX) * -1.0
        return step, offset
