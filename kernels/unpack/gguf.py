"""One pass over a GGUF weight: to floats, or on to rotated int8 with a scale a row. `gguf_types` has the layouts.

A program holds one row in registers, in chunks. Each thread decodes one run of LANES consecutive values of a chunk. A
run lies in one sub-block, so its scales are worked out once. Nothing moves between threads before the rotation.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import hardware
from ..gguf_types import BLOCK_TYPES, BlockType
from ..launch import launch
from ..quantize.rotate import rotate
from ..reference import torch_ops
from .gguf_runs import iq4_levels, load_run, run_codes, step_and_offset
from .row import WIDEST, store_as_int8, store_chunk, warps_for
from .words import table_entry

_LANES = 8
LANES = tl.constexpr(_LANES)


@dataclass(frozen=True)
class Spec:
    kind: BlockType
    width: int
    chunk: int
    group: int
    has_ptx: bool


@triton.jit
def _chunk(row: tl.tuple, START: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Float32 values from column START on, with zeros past the end.

    The row starts `lead` values into the block that lies `skew` bytes after `base`.
    """
    base, skew, lead = row
    columns = START + tl.arange(0, S.chunk // LANES) * LANES
    inside = columns < S.width
    if START + S.chunk > S.width:
        columns = tl.where(inside, columns, 0)
    index = (lead + columns).to(tl.uint32)
    at = (base, skew + (index // S.kind.values * S.kind.nbytes).to(tl.int32), (index % S.kind.values).to(tl.int32))
    # Without PTX: it is from these loads that Triton learns the layout in which the lanes are joined.
    loaded = load_run(at, LANES.value, S.kind, False)
    step, offset = step_and_offset(loaded, at, S.kind)
    words = run_codes(loaded, at, LANES.value, S.kind)
    BIAS: tl.constexpr = 128 if S.kind.uses_levels or S.kind.codes.low.bits == 8 else 0  # makes a code unsigned
    lanes: tl.tuple = ()
    for lane in tl.static_range(LANES):
        # Build the float 2**23 + BIAS + code from bits: the conversion instruction is 8 times slower.
        code = (words[lane // 4] >> (lane % 4 * 8)) & 255
        if S.kind.uses_levels:
            code = table_entry(code, iq4_levels())
        bits = code ^ (0x4B000000 + BIAS)
        value = (bits.to(tl.float32, bitcast=True) - (2.0**23 + BIAS + S.kind.codes.zero)) * step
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
        start, lead = index * (S.width // S.kind.values * S.kind.nbytes), 0
    else:
        start, lead = index * S.width // S.kind.values * S.kind.nbytes, (index * S.width % S.kind.values).to(tl.int32)
    row = (packed + (start & -4), (start & 2).to(tl.int32), lead)

    if scale is None:
        for i in tl.static_range(CHUNKS):
            store_chunk(out, _chunk(row, i * S.chunk, S), i * S.chunk, S)
    else:
        chunks: tl.tuple = ()
        for i in tl.static_range(CHUNKS):
            values = _chunk(row, i * S.chunk, S)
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
    if packed.data_ptr() % max(4, math.gcd(kind.nbytes, 16)):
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
