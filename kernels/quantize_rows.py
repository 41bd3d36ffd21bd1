"""Quantize with one scale a row, in one pass that also does the prologue, the smoothing and the rotation.

A program holds a row in registers, as a tuple of equal chunks: padding 5,120 values to a power of two would waste
three eighths of the work.
"""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import hardware, torch_ops
from .convert import largest, to_e4m3, to_int8
from .launch import Launcher, aligned, vector
from .operands import CODE_MAX, NO_PROLOGUE, SMALLEST_AMAX, Prologue
from .rotate import rotate

_WIDEST = 1 << 16  # wider rows do not fit in registers
_SMALLEST_AMAX = tl.constexpr(SMALLEST_AMAX)


@dataclass(frozen=True)
class Spec:
    width: int  # of x
    head_width: int
    stride: int
    up_stride: int
    head_stride: int
    chunk: int
    group: int
    code_max: float
    native_e4m3: bool
    norm: str | None
    eps: float
    gain_offset: float
    act: str | None
    rounding_is_free: bool  # the rotation's input may be held in x's own 16-bit dtype


@triton.jit
def _load(row: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    columns = START + tl.arange(0, CHUNK)
    if START + CHUNK <= WIDTH:
        return tl.load(row + columns).to(tl.float32)
    else:
        return tl.load(row + columns, columns < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _normalise(chunks: tl.tuple, S: tl.constexpr) -> tl.tuple:
    if S.norm == "layer":
        total = chunks[0]
        for i in tl.static_range(1, len(chunks)):
            total += chunks[i]
        mean = tl.sum(total) * (1.0 / S.width)
        centred: tl.tuple = ()
        for i in tl.static_range(len(chunks)):
            centred = centred + (tl.where(i * S.chunk + tl.arange(0, S.chunk) < S.width, chunks[i] - mean, 0.0),)
        chunks = centred
    power = chunks[0] * chunks[0]
    for i in tl.static_range(1, len(chunks)):
        power = tl.fma(chunks[i], chunks[i], power)
    factor = tl.rsqrt(tl.sum(power) * (1.0 / S.width) + S.eps)
    scaled: tl.tuple = ()
    for i in tl.static_range(len(chunks)):
        scaled = scaled + (chunks[i] * factor,)
    return scaled


@triton.jit
def _activate(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Both activations are x * sigmoid(something); the constants carry log2(e)."""
    if S.act == "gelu_tanh":
        exponent = x * tl.fma(x * x, -0.10294324, -2.3022082)
    else:
        exponent = x * -1.442695
    return tl.fdiv(x, 1.0 + tl.exp2(tl.minimum(exponent, 100.0)))


@triton.jit
def _prepare(
    y: tl.tensor, smooth: tl.tensor, START: tl.constexpr, END: tl.constexpr, DTYPE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    if smooth is not None:
        y *= _load(smooth, START, END, S.chunk)
    if S.group:
        y = rotate(y, S.group, DTYPE if S.rounding_is_free else tl.float32)
    return y


@triton.jit
def _store(y: tl.tensor, row: tl.tensor, START: tl.constexpr, END: tl.constexpr, S: tl.constexpr) -> None:
    if row.dtype.element_ty == tl.int8:
        y = to_int8(y)
    elif row.dtype.element_ty == tl.uint8:
        y = to_e4m3(y, S.native_e4m3)
    columns = START + tl.arange(0, S.chunk)
    tl.store(row + columns, y, columns < END)


@triton.jit
def octavo_quantize_rows(
    x: tl.tensor,
    codes: tl.tensor,
    scale: tl.tensor,
    smooth: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    up: tl.tensor,
    head: tl.tensor,
    S: tl.constexpr,
) -> None:
    HEAD: tl.constexpr = (S.head_width + S.chunk - 1) // S.chunk
    BODY: tl.constexpr = (S.width + S.chunk - 1) // S.chunk
    TOTAL: tl.constexpr = S.head_width + S.width
    DTYPE: tl.constexpr = x.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)

    front: tl.tuple = ()
    for i in tl.static_range(HEAD):
        front = front + (_load(head + row * S.head_stride, i * S.chunk, S.head_width, S.chunk),)
    body: tl.tuple = ()
    for i in tl.static_range(BODY):
        body = body + (_load(x + row * S.stride, i * S.chunk, S.width, S.chunk),)
    if S.norm is not None:
        body = _normalise(body, S)

    ready: tl.tuple = ()
    for i in tl.static_range(HEAD):
        ready = ready + (_prepare(front[i], smooth, i * S.chunk, S.head_width, DTYPE, S),)
    for i in tl.static_range(BODY):
        y = body[i]
        if gain is not None:
            y *= S.gain_offset + _load(gain, i * S.chunk, S.width, S.chunk)
        if shift is not None:
            y += _load(shift, i * S.chunk, S.width, S.chunk)
        if S.act is not None:
            y = _activate(y, S)
        if up is not None:
            y *= _load(up + row * S.up_stride, i * S.chunk, S.width, S.chunk)
        ready = ready + (_prepare(y, smooth, S.head_width + i * S.chunk, TOTAL, DTYPE, S),)

    sizes = tl.abs(ready[0])
    for i in tl.static_range(1, HEAD + BODY):
        sizes = tl.maximum(sizes, tl.abs(ready[i]), tl.PropagateNan.ALL)
    amax = tl.maximum(largest(sizes, 0), _SMALLEST_AMAX, tl.PropagateNan.ALL)
    top = tl.full((), S.code_max, tl.float32)
    tl.store(scale + row, tl.div_rn(amax, top))
    inverse = tl.div_rn(top, amax)
    for i in tl.static_range(HEAD):
        _store(ready[i] * inverse, codes + row * TOTAL, i * S.chunk, S.head_width, S)
    for i in tl.static_range(BODY):
        _store(ready[HEAD + i] * inverse, codes + row * TOTAL, S.head_width + i * S.chunk, TOTAL, S)


def _warps(width: int) -> int:
    return 2 if width <= 4096 else 4 if width <= 8192 else 8 if width <= 24576 else 16


_Matrix = tuple[int, int, torch.dtype] | None  # width, row stride, dtype


@functools.cache
def _launcher(
    device: torch.device,
    dtype: torch.dtype,
    group: int,
    x: tuple[int, int, torch.dtype],
    smooth: torch.dtype | None,
    steps: tuple[str | None, float, float, str | None] = (None, 0.0, 0.0, None),
    up: _Matrix = None,
    head: _Matrix = None,
    *vectors: torch.dtype | None,
) -> Launcher:
    width, stride, x_dtype = x
    head_width, head_stride, head_dtype = head or (0, 0, x_dtype)
    warps = _warps(width + head_width)
    card = hardware.card_of(device)
    # bfloat16 after a prologue is what the unfused model has too. float16 could overflow there.
    free = x_dtype == torch.bfloat16 or (x_dtype == torch.float16 and not vectors)
    spec = Spec(
        *(width, head_width, stride, up[1] if up else 0, head_stride, warps * 256, group),
        *(CODE_MAX[dtype], card.has_e4m3, *steps, free and smooth is None and head_dtype == x_dtype),
    )
    # Without contraction into fused multiply-adds, codes equal the twin's bit for bit.
    return Launcher(octavo_quantize_rows, device, spec, num_warps=warps, enable_fp_fusion=False)


def _describe(matrix: Tensor | None) -> _Matrix:
    return None if matrix is None else (matrix.shape[1], matrix.stride(0), matrix.dtype)


def quantize_rows(
    x: Tensor, dtype: torch.dtype, group: int = 0, smooth: Tensor | None = None, prologue: Prologue = NO_PROLOGUE
) -> tuple[Tensor, Tensor]:
    """Codes [M, K] and one float32 scale a row, of `rotate(prologue(x) * smooth, group)`.

    `dtype` is int8, uint8 for e4m3, or a 16-bit float. `group` is 0, 4, 16, 64 or 256.
    """
    x, smooth = aligned(x), vector(smooth)
    rows, width = x.shape
    key: tuple = (x.device, dtype, group, (width, x.stride(0), x.dtype), None if smooth is None else smooth.dtype)
    gain = shift = up = head = None
    if prologue is not NO_PROLOGUE:
        if prologue.head is not None and prologue.head.shape[1] % 256:  # the tiles would straddle the seam
            return quantize_rows(torch_ops.apply_prologue(x, prologue), dtype, group, smooth)
        gain, shift = vector(prologue.gain), vector(prologue.shift)
        up = None if prologue.up is None else aligned(prologue.up)
        head = None if prologue.head is None else aligned(prologue.head)
        width += 0 if head is None else head.shape[1]
        key += ((prologue.norm, prologue.eps, prologue.gain_offset, prologue.act), _describe(up), _describe(head))
        key += (None if gain is None else gain.dtype, None if shift is None else shift.dtype)
    if width > _WIDEST:
        return torch_ops.quantize_rows(x, dtype, group, smooth, prologue)
    codes, scale = x.new_empty((rows, width), dtype=dtype), x.new_empty(rows, dtype=torch.float32)
    _launcher(*key)(rows, 1, x, codes, scale, smooth, gain, shift, up, head)
    return codes, scale
