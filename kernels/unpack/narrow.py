"""Unpack w4a8 and w6a8 weights to int8. `reference/unpack_narrow.py` describes their layout."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..convert import decode, to_int8
from ..launch import aligned, launch

_ROWS, _WORDS = 4, 64  # of one program; a word is the 32 bits that hold eight nibbles


@dataclass(frozen=True)
class Spec:
    bits: int
    words: int  # in a row's plane of nibbles
    row_bytes: int
    groups: int  # in a row
    group_words: int
    tile_rows: int = _ROWS
    tile_words: int = _WORDS


@triton.jit(do_not_specialize=["n"])
def octavo_unpack_narrow(
    codes: tl.tensor, group_scales: tl.tensor, codebook: tl.tensor, out: tl.tensor, n: tl.int32, S: tl.constexpr
) -> None:
    """Each element of the tile is eight columns: it is read as one word of nibbles, and written as one int64."""
    row = tl.program_id(0).to(tl.int64) * S.tile_rows + tl.arange(0, S.tile_rows)[:, None]
    word = tl.program_id(1).to(tl.int64) * S.tile_words + tl.arange(0, S.tile_words)[None, :]
    inside = (row < n) & (word < S.words)

    row_words = codes.to(tl.pointer_type(tl.int32)) + row * (S.row_bytes // 4)
    nibbles = tl.load(row_words + word, inside, 0)
    if S.bits == 6:
        row_halves = codes.to(tl.pointer_type(tl.int16)) + row * (S.row_bytes // 2)
        top_bits = tl.load(row_halves + 2 * S.words + word, inside, 0).to(tl.int32)
    scale = decode(tl.load(group_scales + row * S.groups + word // S.group_words, inside, 0), False).to(tl.float32)

    eight = tl.zeros((S.tile_rows, S.tile_words), tl.int64)
    for column in tl.static_range(8):
        code = (nibbles >> (4 * column)) & 15
        if S.bits == 6:
            level = (code + ((top_bits >> (2 * column)) & 3) * 16 - 32).to(tl.float32)
        else:
            level = tl.load(codebook + code)
        value = to_int8(tl.minimum(tl.maximum(level * scale, -127.0), 127.0))
        eight |= value.to(tl.uint8, bitcast=True).to(tl.int64) << (8 * column)
    tl.store(out.to(tl.pointer_type(tl.int64)) + row * S.words + word, eight, inside)


def unpack_narrow(codes: Tensor, group_scales: Tensor, codebook: Tensor | None) -> Tensor:
    """int8 [N, K] from packed codes, their groups' scales and, for 4 bits, the codebook."""
    codes, bits = aligned(codes.contiguous()), 6 if codebook is None else 4
    (rows, row_bytes), groups = codes.shape, group_scales.shape[1]
    words = row_bytes // bits
    out = codes.new_empty((rows, 8 * words), dtype=torch.int8)
    grid = (triton.cdiv(rows, _ROWS), triton.cdiv(words, _WORDS))
    spec = Spec(bits, words, row_bytes, groups, words // groups)
    operands = (codes, group_scales.contiguous(), codebook, out, rows)
    launch(octavo_unpack_narrow, codes.device, grid, *operands, spec=spec, enable_fp_fusion=False)
    return out
