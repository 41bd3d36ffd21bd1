"""All that is compiled into the GEMV. The numbers of rows and outputs, and a LoRA's exact rank, are not."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import hardware
from ..gguf_types import BLOCK_TYPES, BlockType
from ..operands import E4M3, StoredWeight
from ..quantize.row_ops import Instruction, Program, Stripes
from .tiles import Tile

_FLOATS = {E4M3: "e4m3", torch.float8_e5m2: "e5m2", torch.float16: "float16", torch.bfloat16: "bfloat16"}


@dataclass(frozen=True)
class Spec:
    tile: Tile
    has_ptx: bool
    rank_chunks: int  # ranks of a LoRA for each thread

    # The input
    width: int
    span: int
    spans: int
    chunk: int
    stripes: Stripes | None
    stripe: int  # between the starts of a span's chunks
    program: Program
    defers_norm: bool  # its norm can be applied to the product
    group: int  # of the rotation
    rounding_is_free: bool  # the rotation's input may be held in bfloat16, as the unfused model holds it
    native_tanh: bool

    # The weight's codes
    layout: str
    kind: BlockType | None
    is_spread: bool  # a run is 4 x 8 values that lie 32 apart, because these share their bytes
    bits: int
    row_bytes: int
    is_float: bool
    codes: str  # which floats they are
    native_e4m3: bool
    quick_narrow: bool
    order: int  # five bits for each decoded byte of a run, lowest first: the column that it is
    block: int  # adjacent bytes of a run whose products are added up as integers

    # Its scales
    row_scales: bool
    scale_group: int  # columns for each of its block scales
    shared: int  # adjacent columns of a run that are sure to have the same one
    float_scales: bool
    paired_scales: bool  # a run has two, in adjacent bytes


def _only_multiplies(instruction: Instruction | None) -> bool:
    return instruction is None or (instruction.name == "mul" and _only_multiplies(instruction.next))


def _column(byte: int, layout: str, quick_narrow: bool) -> int:
    """Weights are decoded in whatever order is cheapest, and the activations are put in that order once."""
    if layout == "nvfp4":
        return byte ^ 1
    if layout == "w6a8" and quick_narrow:
        return byte // 8 * 8 + (0, 1, 4, 5, 2, 3, 6, 7)[byte % 8]
    if layout in BLOCK_TYPES and BLOCK_TYPES[layout].uses_levels:
        return byte // 2 + byte % 2 * 16
    return byte


def spec_for(x: Tensor, weight: StoredWeight, tile: Tile, program: Program, smooth: Tensor | None, rank: int) -> Spec:
    gpu, k, threads = hardware.gpu_of(x.device), weight.shape[1], tile.threads
    layout, codes, scales, kind = weight.layout, weight.codes, weight.block_scales, BLOCK_TYPES.get(weight.layout)
    scale_group = k if scales is None or layout == "mx" else k // scales.shape[1]
    byte_scales = scales is not None and layout != "mx" and scales.dtype == E4M3
    quick_narrow = byte_scales and gpu.sm >= (86 if layout == "w6a8" else 1)
    is_spread = kind is not None and kind.sub_block < 32
    stripes = None if weight.rotation else Stripes(tile.run // 8, 32 if is_spread else 8)
    return Spec(
        tile=tile,
        has_ptx=gpu.sm > 0,
        rank_chunks=-(-rank // threads),
        width=k,
        span=threads * tile.run,
        spans=tile.spans(k),
        chunk=threads * (8 if stripes else tile.run),
        stripes=stripes,
        stripe=stripes.width if stripes else 1,
        program=program,
        defers_norm=program.norm == "rms_norm" and _only_multiplies(program.after),
        group=weight.rotation,
        rounding_is_free=x.dtype == torch.bfloat16 and smooth is None,
        native_tanh=gpu.sm >= 75 and x.dtype == torch.bfloat16,
        layout=layout,
        kind=kind,
        is_spread=is_spread,
        bits=weight.bits,
        row_bytes=k // kind.values * kind.nbytes if kind else codes.stride(0) * codes.element_size(),
        is_float=weight.is_float,
        codes=_FLOATS[codes.dtype] if weight.is_float else "",
        native_e4m3=gpu.sm >= 89,
        quick_narrow=quick_narrow,
        order=sum(_column(byte, layout, quick_narrow) << 5 * byte for byte in range(tile.run)),
        block=8 if is_spread else math.gcd(tile.run, scale_group if layout == "nvfp4" else 0),
        row_scales=weight.scale is not None and weight.scale.numel() > 1,
        scale_group=scale_group,
        shared=math.gcd(scale_group, tile.run),
        float_scales=scales is not None and scales.dtype == torch.float32,
        paired_scales=byte_scales and tile.run == 2 * scale_group,
    )
