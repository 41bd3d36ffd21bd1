"""Row-wise quantization in one pass: the prologue, smoothing, rotation, then codes with one scale for each row.

A program holds a row in registers, as a tuple of equal chunks: padding 5,120 values to a power of two would waste
three eighths of the work.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import hardware
from ..convert import largest, to_e4m3, to_int8
from ..launch import aligned, launch, vector
from ..operands import CODE_MAX, NO_PROLOGUE, SMALLEST_AMAX, Prologue
from ..reference import torch_ops
from .rotate import rotate
from .row_ops import Program, apply_ops, compile_ops, load_chunk, normalise

_WIDEST = 1 << 16  # wider rows do not fit in registers
_SMALLEST_AMAX = tl.constexpr(SMALLEST_AMAX)


@dataclass(frozen=True)
class Spec:
    width: int  # of x
    head_width: int
    stride: int
    head_stride: int
    out_stride: int
    chunk: int
    program: Program
    group: int
    code_max: float
    native_e4m3: bool
    native_tanh: bool
    rounding_is_free: bool  # the rotation's input may be held in x's own 16-bit dtype
    stripes: None = None  # a chunk's columns are consecutive


@triton.jit
def _prepare(
    y: tl.tensor, smooth: tl.tensor, START: tl.constexpr, END: tl.constexpr, DTYPE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Smooth and rotate the chunk that begins at column START."""
    if smooth is not None:
        y *= load_chunk(smooth, START, END, S.chunk)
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


@triton.jit(
    do_not_specialize=["period0", "period1", "period2", "period3", "period4"],
    do_not_specialize_on_alignment=["scale"],  # a segment's scales may start at the prompt's length
)
def octavo_rows(
    x: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    smooth: tl.tensor,
    head: tl.tensor,
    operand0: tl.tensor,
    operand1: tl.tensor,
    operand2: tl.tensor,
    operand3: tl.tensor,
    operand4: tl.tensor,
    period0: tl.int32,
    period1: tl.int32,
    period2: tl.int32,
    period3: tl.int32,
    period4: tl.int32,
    S: tl.constexpr,
) -> None:
    """One program a row. If `scale` is None, the prologue's result is stored without quantization."""
    HEAD: tl.constexpr = (S.head_width + S.chunk - 1) // S.chunk
    BODY: tl.constexpr = (S.width + S.chunk - 1) // S.chunk
    TOTAL: tl.constexpr = S.head_width + S.width
    DTYPE: tl.constexpr = x.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    operands, periods = (
        (operand0, operand1, operand2, operand3, operand4),
        (period0, period1, period2, period3, period4),
    )

    front: tl.tuple = ()
    for i in tl.static_range(HEAD):
        front = front + (load_chunk(head + row * S.head_stride, i * S.chunk, S.head_width, S.chunk),)
    body: tl.tuple = ()
    for i in tl.static_range(BODY):
        y = load_chunk(x + row * S.stride, i * S.chunk, S.width, S.chunk)
        if S.program.before is not None:
            y = apply_ops(y, operands, periods, i * S.chunk, S.program.before, S)
        body = body + (y,)
    if S.program.norm is not None:
        body = normalise(body, S)

    ready: tl.tuple = ()
    for i in tl.static_range(HEAD):
        ready = ready + (_prepare(front[i], smooth, i * S.chunk, S.head_width, DTYPE, S),)
    for i in tl.static_range(BODY):
        y = body[i]
        if S.program.after is not None:
            y = apply_ops(y, operands, periods, i * S.chunk, S.program.after, S)
        ready = ready + (_prepare(y, smooth, S.head_width + i * S.chunk, TOTAL, DTYPE, S),)

    inverse = 1.0
    if scale is not None:
        sizes = tl.abs(ready[0])
        for i in tl.static_range(1, HEAD + BODY):
            sizes = tl.maximum(sizes, tl.abs(ready[i]), tl.PropagateNan.ALL)
        amax = tl.maximum(largest(sizes, 0), _SMALLEST_AMAX, tl.PropagateNan.ALL)
        top = tl.full((), S.code_max, tl.float32)
        tl.store(scale + row, tl.div_rn(amax, top))
        inverse = tl.div_rn(top, amax)
    for i in tl.static_range(HEAD):
        _store(ready[i] * inverse, out + row * S.out_stride, i * S.chunk, S.head_width, S)
    for i in tl.static_range(BODY):
        _store(ready[HEAD + i] * inverse, out + row * S.out_stride, S.head_width + i * S.chunk, TOTAL, S)


def _warps(width: int) -> int:
    for widest, warps in ((4096, 2), (8192, 4), (24576, 8)):
        if width <= widest:
            return warps
    return 16


def _launch(
    x: Tensor, prologue: Prologue, out: Tensor, scale: Tensor | None, smooth: Tensor | None, group: int
) -> None:
    x = aligned(x)
    gpu = hardware.gpu_of(x.device)
    warps = _warps(out.shape[1])
    head = None if prologue.head is None else aligned(prologue.head)
    program, operands = compile_ops(prologue.ops, x.shape)
    # The rotation may round its input to x's dtype. The unfused model also rounds a prologue's result to bfloat16,
    # but float16 could overflow there.
    narrow = x.dtype == torch.bfloat16 or (x.dtype == torch.float16 and not prologue.ops)
    spec = Spec(
        width=x.shape[1],
        head_width=out.shape[1] - x.shape[1],
        stride=x.stride(0),
        head_stride=0 if head is None else head.stride(0),
        out_stride=out.stride(0),
        chunk=warps * 256,
        program=program,
        group=group,
        code_max=CODE_MAX[out.dtype],
        native_e4m3=gpu.has_e4m3,
        native_tanh=gpu.sm >= 75 and scale is not None,
        rounding_is_free=narrow and smooth is None,
    )
    args = (x, out, scale, vector(smooth), head, *operands)
    # Without contraction into fused multiply-adds, unrotated codes equal the reference's bit for bit.
    launch(octavo_rows, x.device, (len(x), 1), *args, spec=spec, num_warps=warps, enable_fp_fusion=False)


def quantize_rows(
    x: Tensor,
    dtype: torch.dtype,
    group: int = 0,
    smooth: Tensor | None = None,
    prologue: Prologue = NO_PROLOGUE,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantize `rotate(prologue(x) * smooth, group)` with one scale a row, `max(abs(row)) / CODE_MAX[dtype]`.

    x: floats, M rows. K is the width after the prologue: x's own, plus that of `prologue.head`.
    dtype: of the codes: int8, uint8 for e4m3, or a 16-bit float.
    group: the size of the Hadamard rotation: 4, 16, 64 or 256, dividing K, or 0 for none.
    smooth: floats [K], a factor for each channel.
    out: codes and scales to write into, instead of new tensors.

    Returns codes [M, K] in `dtype` and float32 scales [M]. Rows too wide for the kernel go to the reference.
    """
    width = prologue.width(x)
    if width % (group or 1) or group not in (0, 4, 16, 64, 256):
        raise ValueError(f"The rotation group must be a power of 4, up to 256, that divides {width}; it is {group}.")
    if width > _WIDEST:
        return torch_ops.quantize_rows(x, dtype, group, smooth, prologue, out)
    if x.shape[1] % (group or 1):  # a group spans the head and x, which the kernel would rotate apart
        x, prologue = transform_rows(x, prologue, x.new_empty((len(x), width), dtype=torch.float32)), NO_PROLOGUE
    codes, scale = out or torch_ops.empty_codes(x, dtype, prologue)
    _launch(x, prologue, codes, scale, smooth, group)
    return codes, scale


def transform_rows(x: Tensor, prologue: Prologue, out: Tensor) -> Tensor:
    """Store `prologue(x)`, computed in float32 and not quantized, in `out`, and return `out`.

    x is floats with M rows. `out` is floats [M, K] with dense rows, where K is x's width plus that of `prologue.head`.
    `out` may be x or one of the prologue's operands.
    """
    if prologue.width(x) > _WIDEST:
        return torch_ops.transform_rows(x, prologue, out)
    _launch(x, prologue, out, None, None, 0)
    return out
