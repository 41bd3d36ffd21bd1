"""The GEMV's input: a row after its prologue, held in a program's registers.

The row is cut into chunks. Each thread holds one run of consecutive values of every chunk, as a tuple of tensors
[1, threads].
"""

import triton
import triton.language as tl

from ..operands import SMALLEST_AMAX
from ..quantize.rotate import rotate
from ..quantize.row_ops import apply_ops, inverse_rms, load_chunk, normalise

_SMALLEST_AMAX = tl.constexpr(SMALLEST_AMAX)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits


@triton.jit
def _by_thread(values: tl.tensor) -> tl.tuple:
    """The columns of a matrix [threads, run].

    It is cut in halves, not in even and odd columns, so that Triton moves the values between threads only once.
    """
    THREADS: tl.constexpr = values.shape[0]
    HALF: tl.constexpr = values.shape[1] // 2
    front, back = tl.split(tl.permute(tl.reshape(values, (THREADS, 2, HALF)), (0, 2, 1)))
    if HALF == 1:
        return tl.reshape(front, (1, THREADS)), tl.reshape(back, (1, THREADS))
    else:
        return _by_thread(front) + _by_thread(back)


@triton.jit
def load_runs(x: tl.tensor, smooth: tl.tensor, operands: tl.tuple, periods: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """For each chunk, the threads' runs of `rotate(prologue(x) * smooth)` in float32, with zeros past the row's end.

    Also returns a factor that they still lack. An RMS norm leaves its own there, so that no load waits for the sum.
    """
    chunks: tl.tuple = ()
    for i in tl.static_range(S.chunks):
        y = load_chunk(x, i * S.chunk, S.width, S.chunk)
        if S.program.before is not None:
            y = apply_ops(y, operands, periods, i * S.chunk, S.program.before, S)
        chunks = chunks + (y,)
    if S.program.norm is not None and not S.defers_norm:
        chunks = normalise(chunks, S)
    runs: tl.tuple = ()
    for i in tl.static_range(S.chunks):
        y = chunks[i]
        if S.program.after is not None:
            y = apply_ops(y, operands, periods, i * S.chunk, S.program.after, S)
        if smooth is not None:
            y *= load_chunk(smooth, i * S.chunk, S.width, S.chunk)
        if S.group:
            y = rotate(y, S.group, tl.float32)
        runs = runs + (_by_thread(tl.reshape(y, (S.chunk // S.tile.run, S.tile.run))),)
    return runs, inverse_rms(chunks, S) if S.defers_norm else 1.0


@triton.jit
def to_block_float(run: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """A run as 16-bit mantissas with one scale, which an integer dot product can take at half an instruction a weight.

    Returns the mantissas in pairs, ordered as the layout's decoded bytes are; their sum for each block; and the scale.
    """
    size = run[0].to(tl.int32, bitcast=True) & 0x7FFFFFFF  # compared as integers, so that a NaN propagates
    for i in tl.static_range(1, len(run)):
        size = tl.maximum(size, run[i].to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    amax = tl.maximum(size.to(tl.float32, bitcast=True), _SMALLEST_AMAX, tl.PropagateNan.ALL)
    inverse = 32767.0 / amax
    pairs: tl.tuple = ()
    sums: tl.tuple = ()
    for start in tl.static_range(0, len(run), S.block):
        total = tl.zeros_like(size)
        for i in tl.static_range(start, start + S.block, 2):
            first = tl.fma(run[i // 8 * 8 + (S.order >> (i % 8 * 4)) % 8], inverse, _ROUNDER).to(tl.int32, bitcast=True)
            second = tl.fma(run[i // 8 * 8 + (S.order >> (i % 8 * 4 + 4)) % 8], inverse, _ROUNDER).to(
                tl.int32, bitcast=True
            )
            pairs = pairs + ((first & 0xFFFF) | (second << 16),)
            total += first + second
        sums = sums + ((total << 10) >> 10,)  # the rounders' bits all lie above these
    return pairs, sums, amax * (1.0 / 32767.0)
