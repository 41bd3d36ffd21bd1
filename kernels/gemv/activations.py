"""The GEMV's input: a row after its prologue, held in a program's registers.

The row is cut into spans. Each thread holds one run of values of every span, as a tuple of tensors
[1, threads]. Where nothing needs consecutive columns, a span is loaded as several chunks that each have eight values of
every run. Then no value has to move between threads.
"""

import triton
import triton.language as tl

from ..operands import SMALLEST_AMAX
from ..quantize.rotate import rotate
from ..quantize.row_ops import apply_ops, load_chunk, normalise
from ..unpack.words import permute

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
def load_row(x: tl.tensor, smooth: tl.tensor, operands: tl.tuple, periods: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """The chunks of `prologue(x) * smooth` in float32, with zeros past the row's end, and the chunks before its norm.

    With `S.defers_norm` the norm is left out, so that no load waits for its sum. The caller applies it to the product.
    """
    chunks: tl.tuple = ()
    for span in tl.static_range(0, S.width, S.span):
        for start in tl.static_range(span, span + S.span // S.chunk * S.stripe, S.stripe):
            y = load_chunk(x, start, S.width, S.chunk, S.stripes)
            if S.program.before is not None:
                y = apply_ops(y, operands, periods, start, S.program.before, S)
            chunks = chunks + (y,)
    if S.program.norm is not None and not S.defers_norm:
        chunks = normalise(chunks, S)
    ready: tl.tuple = ()
    for span in tl.static_range(0, S.width, S.span):
        for start in tl.static_range(span, span + S.span // S.chunk * S.stripe, S.stripe):
            y = chunks[len(ready)]
            if S.program.after is not None:
                y = apply_ops(y, operands, periods, start, S.program.after, S)
            if smooth is not None:
                y *= load_chunk(smooth, start, S.width, S.chunk, S.stripes)
            ready = ready + (y,)
    return ready, chunks


@triton.jit
def _block_float(run: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """A run as 16-bit mantissas with one scale, which an integer dot product takes at half an instruction a weight.

    Returns the mantissas in pairs, in the order of the layout's decoded bytes; their sum for each block; and the scale.
    """
    amax = tl.full(run[0].shape, _SMALLEST_AMAX, tl.float32)
    for i in tl.static_range(len(run)):
        amax = tl.maximum(amax, tl.abs(run[i]), tl.PropagateNan.ALL)
    inverse = 32767.0 / amax
    pairs: tl.tuple = ()
    sums: tl.tuple = ()
    for start in tl.static_range(0, len(run), S.block):
        total = tl.zeros(amax.shape, tl.int32)
        for i in tl.static_range(start, start + S.block, 2):
            first = tl.fma(run[(S.order >> 5 * i) % 32], inverse, _ROUNDER).to(tl.int32, bitcast=True)
            second = tl.fma(run[(S.order >> 5 * (i + 1)) % 32], inverse, _ROUNDER).to(tl.int32, bitcast=True)
            pairs = pairs + (permute(first, second, 0x5410) if S.has_ptx else (first & 0xFFFF) | (second << 16),)
            total += first + second
        sums = sums + ((total << 10) >> 10,)  # the rounders' bits all lie above these
    return pairs, sums, amax * (1.0 / 32767.0)


@triton.jit
def to_runs(chunks: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Rotate the chunks, and make each span's runs of them: float32 if `S.is_float`, and otherwise block floats."""
    THREADS: tl.constexpr = 32 * S.tile.warps
    runs: tl.tuple = ()
    for first in tl.static_range(0, len(chunks), S.span // S.chunk):
        run = ()
        for i in tl.static_range(first, first + S.span // S.chunk):
            y = chunks[i]
            if S.group:
                y = rotate(y, S.group, tl.bfloat16 if S.rounding_is_free else tl.float32)
            run = run + _by_thread(tl.reshape(y, (THREADS, S.chunk // THREADS)))
        runs = runs + (run if S.is_float else _block_float(run, S),)
    return runs
