"""Quantize with one scale a row, in one pass that also does the prologue, the smoothing and the rotation.

A program holds a row in registers, as a tuple of equal chunks: padding 5,120 values to a power of two would waste
three eighths of the work.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import hardware, torch_ops
from .convert import largest, to_e4m3, to_int8
from .launch import aligned, launch, vector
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
    native_tanh: bool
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
    """Both activations are x * (1 + tanh(something)) / 2."""
    inner = x * tl.fma(x * x, 0.035677408, 0.79788456) if S.act == "gelu_tanh" else x * 0.5
    if S.native_tanh:  # good to 11 bits, in one instruction where the other way takes ten
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, True, 1)
    else:
        tanh = 1.0 - 2.0 / (1.0 + tl.exp(tl.minimum(2.0 * inner, 80.0)))
    return tl.fma(x * 0.5, tanh, x * 0.5)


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


def quantize_rows(
    x: Tensor, dtype: torch.dtype, group: int = 0, smooth: Tensor | None = None, prologue: Prologue = NO_PROLOGUE
) -> tuple[Tensor, Tensor]:
    """Codes [M, K] and one float32 scale a row, of `rotate(prologue(x) * smooth, group)`.

    `dtype` is int8, uint8 for e4m3, or a 16-bit float. `group` is 0, 4, 16, 64 or 256.
    """
    head_width = 0 if prologue.head is None else prologue.head.shape[1]
    rows, total = len(x), head_width + x.shape[1]
    if total % (group or 1) or group not in (0, 4, 16, 64, 256):
        raise ValueError(f"The rotation group must be a power of 4, up to 256, that divides {total}; it is {group}.")
    if total > _WIDEST or head_width % 256:  # beyond the registers, or a tile would straddle the seam
        return torch_ops.quantize_rows(x, dtype, group, smooth, prologue)
    x, card, warps = aligned(x), hardware.card_of(x.device), _warps(total)
    up, head = (None if matrix is None else aligned(matrix) for matrix in (prologue.up, prologue.head))
    # bfloat16 after a prologue is what the unfused model has too. float16 could overflow there.
    narrow = x.dtype == torch.bfloat16 or (x.dtype == torch.float16 and prologue is NO_PROLOGUE)
    spec = Spec(
        width=x.shape[1],
        head_width=head_width,
        stride=x.stride(0),
        up_stride=0 if up is None else up.stride(0),
        head_stride=0 if head is None else head.stride(0),
        chunk=warps * 256,
        group=group,
        code_max=CODE_MAX[dtype],
        native_e4m3=card.has_e4m3,
        native_tanh=card.sm >= 75,
        norm=prologue.norm,
        eps=prologue.eps,
        gain_offset=prologue.gain_offset,
        act=prologue.act,
        rounding_is_free=narrow and smooth is None,
    )
    codes, scale = x.new_empty((rows, total), dtype=dtype), x.new_empty(rows, dtype=torch.float32)
    args = (x, codes, scale, vector(smooth), vector(prologue.gain), vector(prologue.shift), up, head)
    # Without contraction into fused multiply-adds, unrotated codes equal the twin's bit for bit.
    launch(octavo_quantize_rows, x.device, (rows, 1), *args, spec=spec, num_warps=warps, enable_fp_fusion=False)
    return codes, scale
