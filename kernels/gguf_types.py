"""The byte layout of each GGUF block type, as data that both the Triton kernel and its reference follow.

A block holds 32 or 256 values, in sub-blocks. Each value is

    scale * sub_scale * code + minimum * sub_minimum

where `scale` and `minimum` are the block's float16s and the rest are small integers. The K types subtract the second
term. A part that a type lacks is 1, or 0 for the minimum.
"""

from typing import NamedTuple

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
"""What the 4-bit codes of the IQ4 types stand for."""


class Plane(NamedTuple):
    """A list of bit fields, each `bits` wide. Fields of 8 bits are signed.

    The first `run` fields take the low bits of `run` consecutive bytes. The next `run` take the next bits of the same
    bytes, and so on until those bytes are full.
    """

    offset: int  # in bytes, from the start of the block
    bits: int
    run: int
    skip: int = 0  # fields of another list that come first


class Integers(NamedTuple):
    """A list of integers: `low`, with `high` above its bits, minus `zero`."""

    low: Plane
    high: Plane | None = None
    zero: int = 0


class BlockType(NamedTuple):
    values: int  # in a block
    nbytes: int
    scale_offset: int
    codes: Integers
    sub_block: int = 32  # values that share a sub-scale
    sub_scales: Integers | None = None
    minimum_offset: int | None = None
    sub_minimums: Integers | None = None
    pairs_offset: int | None = None
    """Where Q4_K and Q5_K have the 12 bytes that hold 8 sub-scales and 8 sub-minimums of 6 bits.

    Bytes 0-3 have the first four sub-scales in their low 6 bits, and bytes 4-7 the first four sub-minimums. The other
    four of each take their top 2 bits from those bytes, and their low 4 from the low and high halves of bytes 8-11.
    """
    uses_levels: bool = False  # whether a code is an index into IQ4_LEVELS

    @property
    def bits(self) -> int:
        """The width of a code."""
        return self.codes.low.bits + (self.codes.high.bits if self.codes.high else 0)


BLOCK_TYPES = {
    "Q8_0": BlockType(32, 34, 0, Integers(Plane(2, 8, 32))),
    "Q4_0": BlockType(32, 18, 0, Integers(Plane(2, 4, 16), zero=8)),
    "Q4_1": BlockType(32, 20, 0, Integers(Plane(4, 4, 16)), minimum_offset=2),
    "Q5_0": BlockType(32, 22, 0, Integers(Plane(6, 4, 16), Plane(2, 1, 1), zero=16)),
    "Q5_1": BlockType(32, 24, 0, Integers(Plane(8, 4, 16), Plane(4, 1, 1)), minimum_offset=2),
    "Q2_K": BlockType(
        values=256,
        nbytes=84,
        scale_offset=80,
        codes=Integers(Plane(16, 2, 32)),
        sub_block=16,
        sub_scales=Integers(Plane(0, 4, 16)),
        minimum_offset=82,
        sub_minimums=Integers(Plane(0, 4, 16, skip=16)),
    ),
    "Q3_K": BlockType(
        values=256,
        nbytes=110,
        scale_offset=108,
        codes=Integers(Plane(32, 2, 32), Plane(0, 1, 32), zero=4),
        sub_block=16,
        sub_scales=Integers(Plane(96, 4, 8), Plane(104, 2, 4), zero=32),
    ),
    "Q4_K": BlockType(256, 144, 0, Integers(Plane(16, 4, 32)), minimum_offset=2, pairs_offset=4),
    "Q5_K": BlockType(256, 176, 0, Integers(Plane(48, 4, 32), Plane(16, 1, 32)), minimum_offset=2, pairs_offset=4),
    "Q6_K": BlockType(
        values=256,
        nbytes=210,
        scale_offset=208,
        codes=Integers(Plane(0, 4, 64), Plane(128, 2, 32), zero=32),
        sub_block=16,
        sub_scales=Integers(Plane(192, 8, 16)),
    ),
    "IQ4_NL": BlockType(32, 18, 0, Integers(Plane(2, 4, 16)), uses_levels=True),
    "IQ4_XS": BlockType(
        values=256,
        nbytes=136,
        scale_offset=0,
        codes=Integers(Plane(8, 4, 16)),
        sub_scales=Integers(Plane(4, 4, 1), Plane(2, 2, 1), zero=32),
        uses_levels=True,
    ),
}
