"""Load and decode a thread's run: 8, 16 or 32 consecutive values in one sub-block of a GGUF block.

`gguf_types` has the layouts. `at` says where the run is: a pointer that is aligned to 4 bytes, the block's offset from
there, and the index of the run's first value in the block. Loading waits for nothing, so it can be done well ahead.
"""

import triton
import triton.language as tl

from ..gguf_types import IQ4_LEVELS
from .words import half_at, load_integer, load_words, realigned, table_words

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
def _load_codes(
    at: tl.tuple, RUN: tl.constexpr, PLANE: tl.constexpr, KIND: tl.constexpr, PTX: tl.constexpr
) -> tl.tuple:
    base, block, first = at
    if PLANE is None:
        return ()
    elif PLANE.run == 1:  # the block's fields are the bits of one word
        tl.static_assert(PLANE.bits == 1 and KIND.values == 32)
        return load_words(base, block + PLANE.offset, 1, KIND.nbytes | PLANE.offset, PTX)
    else:
        BYTES: tl.constexpr = min(RUN, PLANE.run)
        return load_words(base, block + _place(first, PLANE)[0], BYTES // 4, KIND.nbytes | PLANE.offset, PTX)


@triton.jit
def _load_list(at: tl.tuple, LIST: tl.constexpr, KIND: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """In each plane of a list, the byte of the run's sub-block."""
    base, block, first = at
    loaded: tl.tuple = ()
    if LIST is not None:
        loaded = (load_integer(base + block + _place(first // KIND.sub_block, LIST.low)[0], tl.int8, PTX),)
        if LIST.high is not None:
            loaded = loaded + (
                load_integer(base + block + _place(first // KIND.sub_block, LIST.high)[0], tl.int8, PTX),
            )
    return loaded


@triton.jit
def load_run(at: tl.tuple, RUN: tl.constexpr, KIND: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """Tuples of words: the codes' low bits, their high bits, the block's floats, and the sub-block's scales."""
    base, block, _ = at
    if KIND.minimum_offset is None:
        floats = (load_integer(base + block + KIND.scale_offset, tl.uint16, PTX),)
    else:  # the minimum follows the scale, and any pairs follow that
        tl.static_assert(KIND.minimum_offset == KIND.scale_offset + 2 and (KIND.nbytes | KIND.scale_offset) % 4 == 0)
        COUNT: tl.constexpr = 1 if KIND.pairs_offset is None else 4
        floats = load_words(base, block + KIND.scale_offset, COUNT, KIND.nbytes | KIND.scale_offset, PTX)
    return (
        _load_codes(at, RUN, KIND.codes.low, KIND, PTX),
        _load_codes(at, RUN, KIND.codes.high, KIND, PTX),
        floats,
        _load_list(at, KIND.sub_scales, KIND, PTX),
    )


@triton.jit
def _fields(loaded: tl.tuple, at: tl.tuple, RUN: tl.constexpr, PLANE: tl.constexpr) -> tl.tuple:
    """The run's fields in one plane, a field to a byte."""
    _, block, first = at
    fields: tl.tuple = ()
    if PLANE.run == 1:
        bits = realigned(loaded, block + PLANE.offset, 1)[0] >> first
        for i in tl.static_range(RUN // 4):  # the product spreads four bits over four bytes
            fields = fields + ((((bits >> (4 * i)) & 15) * 0x00204081) & _EACH_BYTE,)
    else:  # a run that is longer than the plane's takes the same bytes again, for their next bits
        BYTES: tl.constexpr = min(RUN, PLANE.run)
        words, bit = realigned(loaded, block + PLANE.offset, BYTES // 4), _place(first, PLANE)[1]
        for i in tl.static_range(RUN // 4):
            word = words[i % (BYTES // 4)]
            if PLANE.bits < 8:
                word = (word >> (bit + 4 * i // BYTES * PLANE.bits)) & ((2**PLANE.bits - 1) * _EACH_BYTE)
            fields = fields + (word,)
    return fields


@triton.jit
def run_codes(loaded: tl.tuple, at: tl.tuple, RUN: tl.constexpr, KIND: tl.constexpr) -> tl.tuple:
    """The codes as words of signed bytes. `KIND.codes.zero` is yet to be taken off, and levels to be looked up."""
    low = _fields(loaded[0], at, RUN, KIND.codes.low)
    if KIND.codes.high is None:
        return low
    else:
        high = _fields(loaded[1], at, RUN, KIND.codes.high)
        words: tl.tuple = ()
        for i in tl.static_range(RUN // 4):
            words = words + (low[i] | (high[i] << KIND.codes.low.bits),)
        return words


@triton.jit
def iq4_levels() -> tl.tuple:
    """`IQ4_LEVELS` as a table of four words."""
    return _LEVELS0, _LEVELS1, _LEVELS2, _LEVELS3


@triton.jit
def _field(loaded: tl.tensor, sub_block: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    return loaded if PLANE.bits == 8 else (loaded >> _place(sub_block, PLANE)[1]) & (2**PLANE.bits - 1)


@triton.jit
def _integer(loaded: tl.tuple, sub_block: tl.tensor, LIST: tl.constexpr) -> tl.tensor:
    value = _field(loaded[0], sub_block, LIST.low)
    if LIST.high is not None:
        value |= _field(loaded[1], sub_block, LIST.high) << LIST.low.bits
    return (value - LIST.zero).to(tl.float32)


@triton.jit
def _six_bit_pair(words: tl.tuple, sub_block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    bit = sub_block % 4 * 8
    scale, minimum, rest = words[1] >> bit, words[2] >> bit, words[3] >> bit
    return (
        tl.where(sub_block < 4, scale & 63, ((scale >> 2) & 48) | (rest & 15)).to(tl.float32),
        tl.where(sub_block < 4, minimum & 63, ((minimum >> 2) & 48) | ((rest >> 4) & 15)).to(tl.float32),
    )


@triton.jit
def step_and_offset(loaded: tl.tuple, at: tl.tuple, KIND: tl.constexpr) -> tl.tuple:
    """What the run's codes are multiplied by, and what is then added if the type has a minimum."""
    floats, sub_block = loaded[2], at[2] // KIND.sub_block
    step, offset = half_at(floats[0], 0), half_at(floats[0], 16)
    if KIND.pairs_offset is not None:
        sub_scale, sub_minimum = _six_bit_pair(floats, sub_block)
        step, offset = step * sub_scale, offset * (sub_minimum * -1.0)
    if KIND.sub_scales is not None:
        step *= _integer(loaded[3], sub_block, KIND.sub_scales)
    if KIND.sub_minimums is not None:
        tl.static_assert(KIND.sub_minimums.low.offset == KIND.sub_scales.low.offset)  # they share a byte
        offset *= _integer(loaded[3], sub_block, KIND.sub_minimums) * -1.0
    return step, offset
