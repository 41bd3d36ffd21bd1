"""One pass over a GGUF weight: to floats, or on to rotated int8 with a scale a row. `gguf_types` has the layouts.

A program holds one row in registers, in chunks. Each thread decodes one run of LANES consecutive values of a chunk. A
run lies in one sub-block, so its scales are worked out once, and its codes are the bytes of two 32-bit words. Every
load has one element a thread, so that Triton moves nothing between threads before the rotation.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import hardware
from ..gguf_types import BLOCK_TYPES, IQ4_LEVELS, BlockType
from ..launch import launch
from ..quantize.rotate import rotate
from ..reference import torch_ops
from .row import WIDEST, store_as_int8, store_chunk, warps_for

_LANES = 8
LANES = tl.constexpr(_LANES)
_EACH_BYTE, _SIGN_BITS = tl.constexpr(0x01010101), tl.constexpr(0x80808080 - 2**32)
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
    has_ptx: bool


@triton.jit
def _place(index: tl.tensor, PLANE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where a plane's field lies: the byte of the block, and the bit of that byte."""
    PER_BYTE: tl.constexpr = 8 // PLANE.bits
    index += PLANE.skip
    byte = PLANE.offset + index // (PLANE.run * PER_BYTE) * PLANE.run + index % PLANE.run
    return byte, index // PLANE.run % PER_BYTE * PLANE.bits


@triton.jit
def _field(blocks: tl.tensor, index: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    byte, bit = _place(index, PLANE)
    signed = tl.load(blocks + byte).to(tl.int32)
    return signed if PLANE.bits == 8 else (signed >> bit) & (2**PLANE.bits - 1)


@triton.jit
def _integer(blocks: tl.tensor, index: tl.tensor, LIST: tl.constexpr) -> tl.tensor:
    value = _field(blocks, index, LIST.low)
    if LIST.high is not None:
        value |= _field(blocks, index, LIST.high) << LIST.low.bits
    return value - LIST.zero


@triton.jit
def _word(place: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Four bytes as an int32. The blocks of some types are aligned only to two."""
    if KIND.nbytes % 4 == 0:
        return tl.load(place.to(tl.pointer_type(tl.int32)))
    else:
        halves = place.to(tl.pointer_type(tl.uint16))
        return tl.load(halves).to(tl.int32) | (tl.load(halves + 1).to(tl.int32) << 16)


@triton.jit
def _four_fields(
    blocks: tl.tensor, first: tl.tensor, HALF: tl.constexpr, PLANE: tl.constexpr, KIND: tl.constexpr
) -> tl.tensor:
    """Half HALF of the run that starts at field `first`, a field to a byte. Signed fields have 128 added."""
    byte, bit = _place(first, PLANE)
    if PLANE.run == 1:  # the run is the bits of one byte, and the product spreads four of them
        tl.static_assert(PLANE.bits == 1)
        nibble = (tl.load(blocks + byte).to(tl.int32) >> (4 * HALF)) & 15
        return (nibble * 0x00204081) & _EACH_BYTE
    elif PLANE.bits == 8:
        return _word(blocks + byte + 4 * HALF, KIND) ^ _SIGN_BITS
    else:
        return (_word(blocks + byte + 4 * HALF, KIND) >> bit) & ((2**PLANE.bits - 1) * _EACH_BYTE)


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
    return (word >> ((code & 3) * 8)) & 255


@triton.jit
def _codes(blocks: tl.tensor, first: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """For each lane, the runs' codes as float32."""
    ZERO: tl.constexpr = 128 if KIND.uses_levels or KIND.codes.low.bits == 8 else KIND.codes.zero
    lanes: tl.tuple = ()
    for half in tl.static_range(2):
        word = _four_fields(blocks, first, half, KIND.codes.low, KIND)
        if KIND.codes.high is not None:
            word |= _four_fields(blocks, first, half, KIND.codes.high, KIND) << KIND.codes.low.bits
        for byte in tl.static_range(4):
            code = (word >> (8 * byte)) & 255
            if KIND.uses_levels:
                code = _level(code)
            # Build the float 2**23 + code from bits: the conversion instruction is 8 times slower.
            lanes = lanes + ((code | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + ZERO),)
    return lanes


@triton.jit
def _chunk(row: tl.tensor, lead: tl.tensor, START: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Float32 values from column START on, with zeros past the end. The row starts `lead` values into block `row`."""
    columns = START + tl.arange(0, S.chunk // LANES) * LANES
    inside = columns < S.width
    if START + S.chunk > S.width:
        columns = tl.where(inside, columns, 0)
    index = (lead + columns).to(tl.uint32)
    blocks, first = row + index // S.kind.values * S.kind.nbytes, (index % S.kind.values).to(tl.int32)
    sub_block = first // S.kind.sub_block

    step = _float16(blocks + S.kind.scale_offset)
    if S.kind.sub_scales is not None:
        step *= _integer(blocks, sub_block, S.kind.sub_scales).to(tl.float32)
    if S.kind.minimum_offset is not None:
        offset = _float16(blocks + S.kind.minimum_offset)
        if S.kind.pairs_offset is not None:
            sub_scale, sub_minimum = _six_bit_pair(blocks + S.kind.pairs_offset, sub_block)
            step *= sub_scale.to(tl.float32)
            offset *= -1.0 * sub_minimum.to(tl.float32)
        elif S.kind.sub_minimums is not None:
            offset *= -1.0 * _integer(blocks, sub_block, S.kind.sub_minimums).to(tl.float32)
    codes = _codes(blocks, first, S.kind)
    lanes: tl.tuple = ()
    for lane in tl.static_range(LANES):
        value = codes[lane] * step
        if S.kind.minimum_offset is not None:
            value += offset
        if START + S.chunk > S.width:
            value = tl.where(inside, value, 0.0)
        lanes = lanes + (value,)
    even = tl.join(tl.join(lanes[0], lanes[4]), tl.join(lanes[2], lanes[6]))
    odd = tl.join(tl.join(lanes[1], lanes[5]), tl.join(lanes[3], lanes[7]))
    return tl.reshape(tl.join(even, odd), (S.chunk,))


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
            store_chunk(out, _chunk(row, lead, i * S.chunk, S), i * S.chunk, S)
    else:
        chunks: tl.tuple = ()
        for i in tl.static_range(CHUNKS):
            values = _chunk(row, lead, i * S.chunk, S)
            if S.group:
                # Triton lays a dot's operand out for the narrowest load behind it, which here would cost a trip through
                # shared memory. An opaque move hides the loads.
                if S.has_ptx:
                    values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [values], tl.float32, False, 1)
                values = rotate(values, S.group, tl.float32)
            chunks = chunks + (values,)
        tl.store(scale + index, store_as_int8(out, chunks, S))


def _fits(width: int) -> bool:
    return width <= WIDEST and width % _LANES == 0


def _launch(packed: Tensor, type_name: str, width: int, dtype: torch.dtype, group: int) -> tuple[Tensor, Tensor | None]:
    kind = BLOCK_TYPES[type_name]
    if kind.nbytes % 4 == 0 and packed.data_ptr() % 4:
        packed = packed.clone()
    rows = packed.numel() // kind.nbytes * kind.values // width
    out = packed.new_empty((rows, width), dtype=dtype)
    scale = packed.new_empty(rows, dtype=torch.float32) if dtype == torch.int8 else None
    warps = warps_for(width)
    spec = Spec(kind, width, chunk=warps * 32 * _LANES, group=group, has_ptx=hardware.gpu_of(packed.device).sm > 0)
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
