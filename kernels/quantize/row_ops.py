"""Compile a prologue's `RowOp`s into device code. They are unrolled at compile time: each list is its own kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..operands import MOST_OPERANDS, NORMS, RowOp


class Instruction(NamedTuple):
    """A `RowOp` without its tensor. Instructions form a linked list: device code can recurse on a spec, not loop."""

    name: str
    constant: float
    slot: int | None  # which of the kernel's operand arguments it reads
    stride: int  # between the operand's rows, or 0 if one row serves all
    repeat: int  # columns for each value of the operand
    through: Any  # an Instruction or None
    next: Any


class Stripes(NamedTuple):
    """Each `chunks` chunks of a row interleave, `width` columns at a time."""

    chunks: int
    width: int


class Program(NamedTuple):
    """A prologue split at its norm. Without a norm, all the instructions are in `after`."""

    before: Instruction | None
    norm: str | None
    eps: float
    after: Instruction | None


def _link(ops: Sequence[RowOp], shape: Sequence[int], operands: list[Tensor], periods: list[int]) -> Instruction | None:
    """Turn `ops` into a linked list and return its head. Their operands and periods are appended to the given lists."""
    if not ops:
        return None
    name, value, operand, period, through = ops[0]
    slot, stride, repeat = None, 0, 1
    if operand is not None:
        groups, width = operand.shape
        if shape[1] % width or (groups > 1 and groups * period < shape[0]):
            raise ValueError(f"An operand {tuple(operand.shape)} with period {period} does not fit {tuple(shape)}.")
        operand = operand if operand.stride(1) == 1 else operand.contiguous()
        slot = len(operands)
        stride = operand.stride(0) if groups > 1 else 0
        repeat = shape[1] // width
        operands.append(operand)
        periods.append(period)
    on_operand = _link(through, shape, operands, periods)
    following = _link(ops[1:], shape, operands, periods)
    return Instruction(name, float(value), slot, stride, repeat, on_operand, following)


def compile_ops(ops: Sequence[RowOp], shape: Sequence[int]) -> tuple[Program, list[Tensor | int | None]]:
    """Compile `ops` for an input of `shape` [M, K].

    Returns the program, and the kernel's arguments: `MOST_OPERANDS` operands, padded with None, then as many periods.
    """
    operands, periods = list[Tensor](), list[int]()
    norms = [index for index, op in enumerate(ops) if op.name in NORMS]
    if norms:
        at = norms[0]
        before = _link(ops[:at], shape, operands, periods)
        after = _link(ops[at + 1 :], shape, operands, periods)
        program = Program(before, ops[at].name, ops[at].value, after)
    else:
        program = Program(None, None, 0.0, _link(ops, shape, operands, periods))
    if len(norms) > 1 or len(operands) > MOST_OPERANDS:
        raise ValueError(f"A prologue can have one norm and {MOST_OPERANDS} operands at most.")
    unused = MOST_OPERANDS - len(operands)
    return program, [*operands, *[None] * unused, *periods, *[1] * unused]


@triton.jit
def _columns(START: tl.constexpr, CHUNK: tl.constexpr, STRIPES: tl.constexpr) -> tl.tensor:
    """Of the chunk that begins at column START."""
    places = tl.arange(0, CHUNK)
    if STRIPES is not None:
        places = places // STRIPES.width * (STRIPES.width * STRIPES.chunks) + places % STRIPES.width
    return START + places


@triton.jit
def _is_inside(START: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, STRIPES: tl.constexpr) -> tl.tensor:
    """For each column of a chunk. If all are, it is a constant, which costs nothing."""
    REACH: tl.constexpr = CHUNK if STRIPES is None else (CHUNK - STRIPES.width) * STRIPES.chunks + STRIPES.width
    if START + REACH <= WIDTH:
        return tl.full((CHUNK,), True, tl.int1)
    else:
        return _columns(START, CHUNK, STRIPES) < WIDTH


@triton.jit
def load_chunk(
    row: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, STRIPES: tl.constexpr = None
) -> tl.tensor:
    """CHUNK values as float32, with zeros past the end of the row."""
    columns = _columns(START, CHUNK, STRIPES)
    return tl.load(row + columns, _is_inside(START, WIDTH, CHUNK, STRIPES), 0.0).to(tl.float32)


@triton.jit
def inverse_rms(chunks: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """What an RMS norm multiplies a row by."""
    power = chunks[0] * chunks[0]
    for i in tl.static_range(1, len(chunks)):
        power = tl.fma(chunks[i], chunks[i], power)
    return tl.rsqrt(tl.sum(power) * (1.0 / S.width) + S.program.eps)


@triton.jit
def normalise(chunks: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Layer norm or RMS norm, without weights, of one row that is held as a tuple of float32 chunks."""
    if S.program.norm == "layer_norm":
        total = chunks[0]
        for i in tl.static_range(1, len(chunks)):
            total += chunks[i]
        mean = tl.sum(total) * (1.0 / S.width)
        TOGETHER: tl.constexpr = 1 if S.stripes is None else S.stripes.chunks
        STRIPE: tl.constexpr = 0 if S.stripes is None else S.stripes.width
        centred: tl.tuple = ()
        for i in tl.static_range(len(chunks)):
            inside = _is_inside(i // TOGETHER * TOGETHER * S.chunk + i % TOGETHER * STRIPE, S.width, S.chunk, S.stripes)
            centred = centred + (tl.where(inside, chunks[i] - mean, 0.0),)
        chunks = centred
    factor = inverse_rms(chunks, S)
    scaled: tl.tuple = ()
    for i in tl.static_range(len(chunks)):
        scaled = scaled + (chunks[i] * factor,)
    return scaled


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-tl.maximum(x, -80.0, tl.PropagateNan.ALL)))


@triton.jit
def _tanh(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.native_tanh:  # good to 11 bits, in one instruction where the other way takes ten
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return 2.0 * _sigmoid(2.0 * x) - 1.0


@triton.jit
def _without_operand(x: tl.tensor, OP: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    if OP.name == "mul":
        y = x * OP.constant
    elif OP.name == "add":
        y = x + OP.constant
    elif OP.name == "gelu" and S.native_tanh:  # a fit that is within 3e-5, at a third of the cost
        square = tl.minimum(x * x, 49.0)
        inner = x * tl.fma(tl.fma(square, -0.00035151, 0.03700565), square, 0.79750788)
        y = tl.fma(x * 0.5, _tanh(inner, S), x * 0.5)
    elif OP.name == "gelu":
        y = tl.fma(x * 0.5, tl.erf(x * 0.70710678), x * 0.5)
    elif OP.name == "gelu_tanh":
        y = tl.fma(x * 0.5, _tanh(x * tl.fma(x * x, 0.035677408, 0.79788456), S), x * 0.5)
    elif OP.name == "silu":
        y = tl.fma(x * 0.5, _tanh(x * 0.5, S), x * 0.5)
    elif OP.name == "sigmoid":
        y = _sigmoid(x)
    elif OP.name == "tanh":
        y = _tanh(x, S)
    elif OP.name == "relu":
        y = tl.where(x < 0.0, 0.0, x)
    else:
        tl.static_assert(OP.name == "clamp" or OP.name == "finite")
        y = tl.where(x > OP.constant, OP.constant, tl.where(x < -OP.constant, -OP.constant, x))
        if OP.name == "finite":
            y = tl.where(x != x, 0.0, y)
    return y


@triton.jit
def _run(
    x: tl.tensor, operands: tl.tuple, periods: tl.tuple, START: tl.constexpr, OP: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    if OP.slot is None:
        y = _without_operand(x, OP, S)
    else:
        row = operands[OP.slot]
        if OP.stride:
            row += (tl.program_id(0) // periods[OP.slot]).to(tl.int64) * OP.stride
        if OP.repeat == 1:
            other = load_chunk(row, START, S.width, S.chunk, S.stripes)
        else:
            columns = _columns(START, S.chunk, S.stripes)
            other = tl.load(row + columns // OP.repeat, columns < S.width, 0.0).to(tl.float32)
        if OP.through is not None:
            other = _run(other, operands, periods, START, OP.through, S)
        y = x * other if OP.name == "mul" else x + other
    if OP.next is not None:
        y = _run(y, operands, periods, START, OP.next, S)
    return y


@triton.jit
def apply_ops(
    x: tl.tensor, operands: tl.tuple, periods: tl.tuple, START: tl.constexpr, OP: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Apply OP and the instructions after it to the row's chunk that begins at column START. Padding stays zero."""
    y = _run(x, operands, periods, START, OP, S)
    return tl.where(_is_inside(START, S.width, S.chunk, S.stripes), y, 0.0)
