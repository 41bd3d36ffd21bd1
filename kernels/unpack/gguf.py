"""One pass over a GGUF weight: to floats, or on to rotated int8 with a scale a row. `gguf_types` has the layouts.

A program holds one row in registers, in chunks. A chunk is decoded as a tile [runs, LANES], in which each run of
consecutive values lies in one sub-block, so that its scales are worked out once.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..convert import largest, to_int8
from ..gguf_types import BLOCK_TYPES, IQ4_LEVELS, BlockType
from ..launch import launch
from ..operands import SMALLEST_AMAX
from ..quantize.rotate import rotate
from ..reference import torch_ops

_WIDEST = 1 << 15  # wider rows do not fit in registers
_LANES = 8
LANES = tl.constexpr(_LANES)
_SMALLEST_AMAX = tl.constexpr(SMALLEST_AMAX)
# Four to a word, as unsigned bytes: a register lookup is quicker than a gather from memory.
_LEVELS = bytes(level + 128 for level in IQ4_LEVELS)
_WORD0, _WORD1, _WORD2, _WORD3 = (
    tl.constexpr(int.from_bytes(_LEVELS[start : start + 4], "little", signed=True)) for start in range(0, 16, 4)
)


@dataclass(frozen=True)
class Spec:
    kind: BlockType
    width: int
    chunk: int
    group: int


@triton.jit
def _fields(blocks: tl.tensor, first: tl.tensor, lane: tl.tensor, PLANE: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    """The fields `first + lane` as int32. WIDE says that the lanes are LANES consecutive fields, and not just 0."""
    PER_BYTE: tl.constexpr = 8 // PLANE.bits
    index = first + PLANE.skip
    if WIDE and PLANE.run < LANES:
        index += lane
        place = index // (PLANE.run * PER_BYTE) * PLANE.run + index % PLANE.run
    else:  # the lanes are neighbouring bytes, and share a shift
        place = index // (PLANE.run * PER_BYTE) * PLANE.run + index % PLANE.run + lane
    signed = tl.load(blocks + PLANE.offset + place).to(tl.int32)
    if PLANE.bits == 8:
        return signed
    else:
        return (signed >> (index // PLANE.run % PER_BYTE * PLANE.bits)) & (2**PLANE.bits - 1)


@triton.jit
def _integers(
    blocks: tl.tensor, first: tl.tensor, lane: tl.tensor, LIST: tl.constexpr, WIDE: tl.constexpr
) -> tl.tensor:
    values = _fields(blocks, first, lane, LIST.low, WIDE)
    if LIST.high is not None:
        values |= _fields(blocks, first, lane, LIST.high, WIDE) << LIST.low.bits
    return values - LIST.zero


@triton.jit
def _six_bit_pair(pairs: tl.tensor, sub_block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    column = pairs + sub_block % 4
    scale, minimum, rest = tl.load(column).to(tl.int32), tl.load(column + 4).to(tl.int32), tl.load(column + 8)
    rest = rest.to(tl.int32)
    return (
        tl.where(sub_block < 4, scale & 63, ((scale >> 2) & 48) | (rest & 15)),
        tl.where(sub_block < 4, minimum & 63, ((minimum >> 2) & 48) | ((rest >> 4) & 15)),
    )


@triton.jit
def _float16(place: tl.tensor) -> tl.tensor:
    return tl.load(place.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _level(code: tl.tensor) -> tl.tensor:
    word = tl.where(code < 8, tl.where(code < 4, _WORD0, _WORD1), tl.where(code < 12, _WORD2, _WORD3))
    return ((word >> ((code & 3) * 8)) & 255) - 128


@triton.jit
def _chunk(row: tl.tensor, lead: tl.tensor, START: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Float32 values from column START on, with zeros past the end. The row starts `lead` values into block `row`."""
    columns = START + tl.arange(0, S.chunk // LANES)[:, None] * LANES
    inside = columns < S.width
    if START + S.chunk > S.width:
        columns = tl.where(inside, columns, 0)
    index = lead + columns
    blocks, first = row + index // S.kind.values * S.kind.nbytes, index % S.kind.values
    sub_block = first // S.kind.sub_block

    codes = _integers(blocks, first, tl.arange(0, LANES)[None, :], S.kind.codes, True)
    if S.kind.uses_levels:
        codes = _level(codes)
    step = _float16(blocks + S.kind.scale_offset)
    if S.kind.sub_scales is not None:
        step *= _integers(blocks, sub_block, 0, S.kind.sub_scales, False).to(tl.float32)
    if S.kind.minimum_offset is None:
        values = codes.to(tl.float32) * step
    else:
        minimum = _float16(blocks + S.kind.minimum_offset)
        if S.kind.pairs_offset is not None:
            sub_scale, sub_minimum = _six_bit_pair(blocks + S.kind.pairs_offset, sub_block)
            values = codes.to(tl.float32) * (step * sub_scale.to(tl.float32)) - minimum * sub_minimum.to(tl.float32)
        elif S.kind.sub_minimums is not None:
            sub_minimum = _integers(blocks, sub_block, 0, S.kind.sub_minimums, False)
            values = codes.to(tl.float32) * step - minimum * sub_minimum.to(tl.float32)
        else:
            values = codes.to(tl.float32) * step + minimum
    if START + S.chunk > S.width:
        values = tl.where(inside, values, 0.0)
    return tl.reshape(values, (S.chunk,))


@triton.jit
def _store(row: tl.tensor, values: tl.tensor, START: tl.constexpr, S: tl.constexpr) -> None:
    columns = START + tl.arange(0, S.chunk)
    tl.store(row + columns, values, columns < S.width)


@triton.jit
def octavo_unpack_gguf(packed: tl.tensor, out: tl.tensor, scale: tl.tensor, S: tl.constexpr) -> None:
    """Without `scale`, the values are stored as they are."""
    CHUNKS: tl.constexpr = (S.width + S.chunk - 1) // S.chunk
    index = tl.program_id(0).to(tl.int64)
    out += index * S.width
    if S.width % S.kind.values == 0:
        row, lead = packed + index * (S.width // S.kind.values * S.kind.nbytes), 0
    else:
        row = packed + index * S.width // S.kind.values * S.kind.nbytes
        lead = (index * S.width % S.kind.values).to(tl.int32)

    if scale is None:
        for i in tl.static_range(CHUNKS):
            _store(out, _chunk(row, lead, i * S.chunk, S), i * S.chunk, S)
    else:
        chunks: tl.tuple = ()
        for i in tl.static_range(CHUNKS):
            values = _chunk(row, lead, i * S.chunk, S)
            if S.group:
                values = rotate(values, S.group, tl.float32)
            chunks = chunks + (values,)
        sizes = tl.abs(chunks[0])
        for i in tl.static_range(1, CHUNKS):
            sizes = tl.maximum(sizes, tl.abs(chunks[i]), tl.PropagateNan.ALL)
        amax = tl.maximum(largest(sizes, 0), _SMALLEST_AMAX, tl.PropagateNan.ALL)
        top = tl.full((), 127.0, tl.float32)
        tl.store(scale + index, tl.div_rn(amax, top))
        inverse = tl.div_rn(top, amax)
        for i in tl.static_range(CHUNKS):
            _store(out, to_int8(chunks[i] * inverse), i * S.chunk, S)


def _fits(width: int) -> bool:
    return width <= _WIDEST and width % _LANES == 0


def _launch(packed: Tensor, type_name: str, width: int, dtype: torch.dtype, group: int) -> tuple[Tensor, Tensor | None]:
    kind = BLOCK_TYPES[type_name]
    rows = packed.numel() // kind.nbytes * kind.values // width
    out = packed.new_empty((rows, width), dtype=dtype)
    scale = packed.new_empty(rows, dtype=torch.float32) if dtype == torch.int8 else None
    warps = 2 if width <= 4096 else 4 if width <= 8192 else 8 if width <= 16384 else 16
    spec = Spec(kind, width, chunk=warps * 32 * _LANES, group=group)
    launch(octavo_unpack_gguf, packed.device, (rows, 1), packed, out, scale, spec=spec, num_warps=warps)
    return out, scale


def decode_gguf(packed: Tensor, type_name: str, width: int, dtype: torch.dtype) -> Tensor:
    """The float matrix [N, width] that some contiguous int8 bytes of GGUF blocks hold. A block may span two rows."""
    if not _fits(width):
        return torch_ops.decode_gguf(packed, type_name, width, dtype)
    return _launch(packed, type_name, width, dtype, 0)[0]


def unpack_gguf(packed: Tensor, type_name: str, width: int, group: int) -> tuple[Tensor, Tensor]:
    """That matrix, rotated in groups of `group` values, as int8 codes [N, width] and float32 scales [N]."""
    if not _fits(width):
        return torch_ops.unpack_gguf(packed, type_name, width, group)
    codes, scale = _launch(packed, type_name, width, torch.int8, group)
    assert scale is not None, "int8 comes with scales"
    return codes, scale
