"""Unpack w4a8 and w6a8 weights to int8. `reference/unpack_narrow.py` describes their layout."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..convert import decode, to_int8
from ..launch import aligned, launch

_ROWS, _WORDS = 4, 128  # of one program; a word is the 32 bits that hold eight nibbles


@dataclass(frozen=True)
class Spec:
    bits: int
    words: int  # in a row's plane of nibbles
    row_bytes: int
    groups: int  # in a row
    group_words: int
    tile_rows: int
    tile_words: int


@triton.jit
def rounded_value(level: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The int8 that a level stands for in a group with this scale."""
    return to_int8(tl.minimum(tl.maximum(level * scale, -127.0), 127.0))


@triton.jit
def four_values(
    nibbles: tl.tensor, top_bits: tl.tensor, scale: tl.tensor, codebook: tl.tensor, FIRST: tl.constexpr
) -> tl.tensor:
    """Four of a word's columns, from FIRST on, as the bytes of a uint32."""
    four = tl.zeros(nibbles.shape, tl.uint32)
    for column in tl.static_range(FIRST, FIRST + 4):
        code = (nibbles >> (4 * column)) & 15
        if codebook is None:  # build the float 2**23 + code from bits: the conversion instruction is 8 times slower
            code |= ((top_bits >> (2 * column)) & 3) << 4
            level = (code | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 32)
        else:
            level = tl.load(codebook + code)
        four |= rounded_value(level, scale).to(tl.uint8, bitcast=True).to(tl.uint32) << (8 * (column - FIRST))
    return four


@triton.jit(do_not_specialize=["n"])
def octavo_unpack_narrow(
    codes: tl.tensor, group_scales: tl.tensor, codebook: tl.tensor, out: tl.tensor, n: tl.int32, S: tl.constexpr
) -> None:
    """A thread takes eight columns of each of a few rows: it reads one word of nibbles, and writes one int64.

    With more than one element a thread, Triton would pass each codebook lookup through shared memory.
    """
    first_row = tl.program_id(0).to(tl.int64) * S.tile_rows
    word = tl.program_id(1) * S.tile_words + tl.arange(0, S.tile_words)

    loaded: tl.tuple = ()  # all the rows first, so that their loads are in flight together
    for i in tl.static_range(S.tile_rows):
        row = first_row + i
        inside = (row < n) & (word < S.words)
        nibbles = tl.load(codes.to(tl.pointer_type(tl.int32)) + row * (S.row_bytes // 4) + word, inside, 0)
        top_bits = nibbles  # unused with 4 bits
        if S.bits == 6:
            row_halves = codes.to(tl.pointer_type(tl.int16)) + row * (S.row_bytes // 2)
            top_bits = tl.load(row_halves + 2 * S.words + word, inside, 0).to(tl.int32)
        scale = tl.load(group_scales + row * S.groups + word // S.group_words, inside, 0)
        loaded = loaded + ((nibbles, top_bits, scale),)

    for i in tl.static_range(S.tile_rows):
        row = first_row + i
        nibbles, top_bits, stored_scale = loaded[i]
        factor = decode(stored_scale, False).to(tl.float32)
        low = four_values(nibbles, top_bits, factor, codebook, 0)
        high = four_values(nibbles, top_bits, factor, codebook, 4)
        eight = low.to(tl.uint64) | (high.to(tl.uint64) << 32)
        tl.store(out.to(tl.pointer_type(tl.uint64)) + row * S.words + word, eight, (row < n) & (word < S.words))


def unpack_narrow(codes: Tensor, group_scales: Tensor, codebook: Tensor | None) -> Tensor:
    """int8 [N, K] from packed codes, their groups' scales and, for 4 bits, the codebook."""
    codes, bits = aligned(codes.contiguous()), 6 if codebook is None else 4
    (rows, row_bytes), groups = codes.shape, group_scales.shape[1]
    words = row_bytes // bits
    out = codes.new_empty((rows, 8 * words), dtype=torch.int8)
    grid = (triton.cdiv(rows, _ROWS), triton.cdiv(words, _WORDS))
    spec = Spec(bits, words, row_bytes, groups, words // groups, _ROWS, _WORDS)
    operands = (codes, group_scales.contiguous(), codebook, out, rows)
    launch(
        octavo_unpack_narrow, codes.device, grid, *operands, spec=spec, num_warps=_WORDS // 32, enable_fp_fusion=False
    )
    return out
