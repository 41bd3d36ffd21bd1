"""One pass over an fp8, MXFP8 or NVFP4 weight: to plain floats, or on to rotated int8 with a scale a row.

A program holds one row in registers, in chunks. Sixteen bits hold every stored value exactly, so the rotation takes one
dot for each side, and the pass runs at the speed of memory.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import hardware
from ..convert import decode, from_e2m1, from_e8m0, nvfp4_blocks, nvfp4_scale, swizzled
from ..launch import aligned, launch
from ..operands import WeightScale
from ..quantize.rotate import rotate_narrow
from ..reference import torch_ops
from .row import WIDEST, store_as_int8, store_chunk, warps_for


@dataclass(frozen=True)
class Spec:
    width: int
    chunk: int
    group: int
    scales: str
    needs_range: bool  # float16 could overflow
    native_e4m3: bool
    has_ptx: bool


@triton.jit
def _nvfp4_chunk(codes: tl.tensor, scale: tl.tensor, row: tl.tensor, START: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Each thread decodes one word of eight values, so that nothing moves between threads."""
    words = START // 8 + tl.arange(0, S.chunk // 8)
    inside = words < S.width // 8
    word = tl.load(codes.to(tl.pointer_type(tl.int32)) + row * (S.width // 8) + words, inside, 0)
    factor = decode(tl.load(nvfp4_blocks(scale) + row * (S.width // 16) + words // 2, inside, 0), False)
    lanes: tl.tuple = ()
    for lane in tl.static_range(8):  # the first of a byte's two values is its high nibble
        lanes = lanes + (from_e2m1(word, 4 * (lane ^ 1)) * factor,)
    even = tl.join(tl.join(lanes[0], lanes[4]), tl.join(lanes[2], lanes[6]))
    odd = tl.join(tl.join(lanes[1], lanes[5]), tl.join(lanes[3], lanes[7]))
    return tl.reshape(tl.join(even, odd), (S.chunk,))


@triton.jit
def _chunk(codes: tl.tensor, scale: tl.tensor, row: tl.tensor, START: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """A row's values from column START on, with their blocks' scales and without `_factor`. Past the end they are 0."""
    if S.scales == "nvfp4":
        return _nvfp4_chunk(codes, scale, row, START, S)
    else:
        columns = START + tl.arange(0, S.chunk)
        values = decode(tl.load(codes + row * S.width + columns, columns < S.width, 0.0), S.native_e4m3)
        if S.scales == "mx":
            runs = START + tl.arange(0, S.chunk // 8) * 8
            factors = from_e8m0(tl.load(scale + swizzled(row, runs // 32, S.width), runs < S.width, 0))
            values = tl.reshape(tl.reshape(values.to(tl.float32), (S.chunk // 8, 8)) * factors[:, None], (S.chunk,))
        return values


@triton.jit
def _factor(scale: tl.tensor, row: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The scale that a whole row shares."""
    if S.scales == "nvfp4":
        return nvfp4_scale(scale)
    elif S.scales == "mx":
        return 1.0
    else:
        return tl.load(scale + row * (S.scales == "row"))


@triton.jit
def _rotated(values: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.group:
        held = values.to(tl.float32).to(tl.bfloat16) if S.needs_range else values
        if S.has_ptx:  # an opaque move, or Triton lays the dot's operand out for the bytes that were loaded
            held = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [held], held.dtype, False, 2)
        return rotate_narrow(held, S.group)
    else:
        return values.to(tl.float32)


@triton.jit
def octavo_unpack_floats(
    codes: tl.tensor, scale: tl.tensor, out: tl.tensor, out_scale: tl.tensor, S: tl.constexpr
) -> None:
    """Without `out_scale`, the values are stored as they are."""
    CHUNKS: tl.constexpr = (S.width + S.chunk - 1) // S.chunk
    row = tl.program_id(0).to(tl.int64)
    out += row * S.width
    factor = _factor(scale, row, S)
    loaded: tl.tuple = ()  # all the chunks first, so that their loads are in flight together
    for i in tl.static_range(CHUNKS):
        loaded = loaded + (_chunk(codes, scale, row, i * S.chunk, S),)

    if out_scale is None:
        for i in tl.static_range(CHUNKS):
            store_chunk(out, loaded[i].to(tl.float32) * factor, i * S.chunk, S)
    else:
        chunks: tl.tuple = ()
        for i in tl.static_range(CHUNKS):
            chunks = chunks + (_rotated(loaded[i], S),)
        tl.store(out_scale + row, store_as_int8(out, chunks, S) * factor)


def _launch(codes: Tensor, scale: WeightScale, out: Tensor, out_scale: Tensor | None, group: int) -> None:
    gpu, warps = hardware.gpu_of(codes.device), warps_for(out.shape[1])
    spec = Spec(
        width=out.shape[1],
        chunk=warps * 256,
        group=group,
        scales=scale.kind,
        needs_range=scale.kind == "mx" or codes.dtype == torch.float8_e5m2,
        native_e4m3=gpu.has_e4m3,
        has_ptx=gpu.sm > 0,
    )
    args = (aligned(codes.contiguous()), scale.values.contiguous(), out, out_scale)
    launch(octavo_unpack_floats, codes.device, (len(codes), 1), *args, spec=spec, num_warps=warps)


def decode_floats(codes: Tensor, scale: WeightScale, dtype: torch.dtype) -> Tensor:
    """The matrix [N, K] that a weight's codes and scales stand for, in `dtype`. `WeightScale` has their layouts."""
    if scale.width(codes) > WIDEST:
        return torch_ops.decode_floats(codes, scale, dtype)
    out = codes.new_empty((len(codes), scale.width(codes)), dtype=dtype)
    _launch(codes, scale, out, None, 0)
    return out


def unpack_floats(codes: Tensor, scale: WeightScale, group: int) -> tuple[Tensor, Tensor]:
    """That matrix, rotated in groups of `group` values, as int8 codes [N, K] and float32 scales [N]."""
    if scale.width(codes) > WIDEST:
        return torch_ops.unpack_floats(codes, scale, group)
    out = codes.new_empty((len(codes), scale.width(codes)), dtype=torch.int8)
    out_scale = codes.new_empty(len(codes), dtype=torch.float32)
    _launch(codes, scale, out, out_scale, group)
    return out, out_scale
