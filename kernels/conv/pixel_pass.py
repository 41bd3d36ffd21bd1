"""The pixel pass: sum, norm, modulation, SiLU, upsampling, border and int8 rounding in one read and one write.

A program makes some consecutive pixels of one output frame, border included, and finds the input pixel of each. It
holds all their channels as a few equal chunks, so that 96 or 640 channels leave no thread idle. Only the number of
channels and the dtypes are compiled in. The operations are branches, so that a network needs few kernels.
"""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..convert import INTERPRETED, dot16, largest, to_int8
from ..launch import launch
from ..operands import SMALLEST_AMAX
from . import layout
from .group_norm import group_norm_affine
from .operands import ROTATION, VECTORS, Border, Int8Pixels, PixelOps, empty_pixels, rotation_signs

_SMALLEST_AMAX, _ROTATION = tl.constexpr(SMALLEST_AMAX), tl.constexpr(ROTATION)
_LOG2_E = tl.constexpr(1.4426950408889634)
_MOST_CHUNKS = 5
_WARP_VALUES = 1536  # the most that one warp holds. A program of one warp needs no barrier, and is the quickest.
_DOT_VALUES = 16 * ROTATION  # the fewest that can be rotated

# The bits of `steps`, which says what a launch does.
_BIAS, _GAIN, _OFFSET, _SCALE, _SHIFT, _RESIDUAL, _SILU = (tl.constexpr(1 << bit) for bit in range(7))
_CENTRE, _RMS, _L2, _MOVE, _ZEROS, _REFLECT = (tl.constexpr(1 << bit) for bit in range(7, 13))
_NORMS = {None: 0, "layer": _CENTRE.value | _RMS.value, "rms": _RMS.value, "l2": _L2.value}
_BORDERS = {"replicate": _MOVE.value, "zeros": _MOVE.value | _ZEROS.value, "reflect": _MOVE.value | _REFLECT.value}


@dataclass(frozen=True)
class Spec:
    channels: int
    align: int  # divides every stride
    rows: int  # pixels in a program
    width: int  # channels in a chunk
    chunks: int
    warps: int


@triton.jit
def _source(index: tl.tensor, size: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """The row or column that stands in for one that may be in the border."""
    index = tl.where(steps & _REFLECT != 0, size - 1 - tl.abs(size - 1 - tl.abs(index)), index)
    return tl.minimum(tl.maximum(index, 0), size - 1)


@triton.jit
def _pixels(picture: tl.tuple, frame: tl.tensor, pixel: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Pointers to the first chunk of each pixel."""
    start, sample_stride, frame_stride, pixel_stride = picture
    offset = tl.program_id(1) * sample_stride + frame * frame_stride + pixel.to(tl.int64) * pixel_stride
    return start + tl.multiple_of(offset, S.align)[:, None] + tl.arange(0, S.width)[None, :]


@triton.jit
def _exists(CHUNK: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    return CHUNK * S.width + tl.arange(0, S.width)[None, :] < S.channels


@triton.jit
def _load(pointers: tl.tensor, S: tl.constexpr) -> tl.tuple:
    chunks: tl.tuple = ()
    for i in tl.static_range(S.chunks):
        if S.channels >= (i + 1) * S.width:
            chunks += (tl.load(pointers + i * S.width),)
        else:
            chunks += (tl.load(pointers + i * S.width, _exists(i, S), 0.0),)
    return chunks


@triton.jit
def _floats(chunks: tl.tuple, S: tl.constexpr) -> tl.tuple:
    results: tl.tuple = ()
    for i in tl.static_range(S.chunks):
        results += (chunks[i].to(tl.float32),)
    return results


@triton.jit
def _plus(chunks: tl.tuple, others: tl.tuple, S: tl.constexpr) -> tl.tuple:
    results: tl.tuple = ()
    for i in tl.static_range(S.chunks):
        results += (chunks[i].to(tl.float32) + others[i].to(tl.float32),)
    return results


@triton.jit
def _times(chunks: tl.tuple, others: tl.tuple, PLUS_ONE: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    results: tl.tuple = ()
    for i in tl.static_range(S.chunks):
        product = chunks[i] * others[i].to(tl.float32)
        results += (product + chunks[i] if PLUS_ONE else product,)
    return results


@triton.jit
def _vector(vector: tl.tensor, stride: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """It is loaded for each pixel. Loaded as one row, it would draw the whole tile into its layout."""
    pointers = vector + tl.program_id(1) * stride // S.align * S.align + tl.arange(0, S.width)[None, :]
    return _load(tl.broadcast_to(pointers, (S.rows, S.width)), S)


@triton.jit
def _centred(chunks: tl.tuple, S: tl.constexpr) -> tl.tuple:
    sums = chunks[0]
    for i in tl.static_range(1, S.chunks):
        sums += chunks[i]
    mean = tl.sum(sums, 1)[:, None] / S.channels
    results: tl.tuple = ()
    for i in tl.static_range(S.chunks):
        results += (tl.where(_exists(i, S), chunks[i] - mean, 0.0),)
    return results


@triton.jit
def _normalized(chunks: tl.tuple, eps: tl.tensor, factor: tl.tensor, steps: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Times the factor."""
    by_pixel = tl.full((S.rows,), factor, tl.float32)
    if steps & (_RMS | _L2):
        squares = chunks[0] * chunks[0]
        for i in tl.static_range(1, S.chunks):
            squares += chunks[i] * chunks[i]
        power = tl.sum(squares, 1)
        by_pixel /= tl.where(steps & _L2 != 0, tl.maximum(tl.sqrt(power), eps), tl.sqrt(power / S.channels + eps))
    results: tl.tuple = ()
    for i in tl.static_range(S.chunks):
        results += (chunks[i] * by_pixel[:, None],)
    return results


@triton.jit
def _silu(chunks: tl.tuple, S: tl.constexpr) -> tl.tuple:
    results: tl.tuple = ()
    for i in tl.static_range(S.chunks):
        root = tl.rsqrt(1.0 + tl.exp2(chunks[i] * -_LOG2_E))  # a division takes twice the instructions
        results += (chunks[i] * root * root,)
    return results


@triton.jit
def _quantized(chunks: tl.tuple, signs: tl.tensor, is_zero: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The rotated chunks' codes, and each pixel's scale. Rounding to bfloat16 first costs far less than int8 does."""
    index = tl.arange(0, _ROTATION)
    matrix = tl.load(signs + index[:, None] * _ROTATION + index[None, :])
    rotated: tl.tuple = ()
    for i in tl.static_range(S.chunks):
        rounded = chunks[i] if INTERPRETED else chunks[i].to(tl.bfloat16)
        groups = tl.reshape(rounded, (S.rows * S.width // _ROTATION, _ROTATION))
        rotated += (tl.reshape(dot16(groups, matrix, None), (S.rows, S.width)),)
    sizes = tl.abs(rotated[0])
    for i in tl.static_range(1, S.chunks):
        sizes = tl.maximum(sizes, tl.abs(rotated[i]), tl.PropagateNan.ALL)
    amax = tl.maximum(largest(sizes, 1), _SMALLEST_AMAX, tl.PropagateNan.ALL)
    to_code = tl.where(is_zero, 0.0, 127.0 / amax)[:, None]
    codes: tl.tuple = ()
    for i in tl.static_range(S.chunks):
        codes += (to_int8(rotated[i] * to_code),)
    return codes, tl.where(is_zero, 0.0, amax * (_ROTATION**-0.5 / 127))


_SIZES = ["steps", "height", "width", "out_height", "out_width", "top", "left", "up_t", "up_h", "up_w"]
_SIZES += [f"{name}_b" for name in VECTORS]
_SIZES += [f"{name}_{axis}" for name in ("x", "residual", "out", "out_scale") for axis in "btp"]


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["out_scale"])
def octavo_pixel_pass(
    x: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    out_scale: tl.tensor,
    signs: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    offset: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    steps: tl.int32,
    eps: tl.float32,
    factor: tl.float32,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    top: tl.int32,
    left: tl.int32,
    up_t: tl.int32,
    up_h: tl.int32,
    up_w: tl.int32,
    bias_b: tl.int32,
    gain_b: tl.int32,
    offset_b: tl.int32,
    scale_b: tl.int32,
    shift_b: tl.int32,
    x_b: tl.int64,
    x_t: tl.int64,
    x_p: tl.int32,
    residual_b: tl.int64,
    residual_t: tl.int64,
    residual_p: tl.int32,
    out_b: tl.int64,
    out_t: tl.int64,
    out_p: tl.int32,
    out_scale_b: tl.int64,
    out_scale_t: tl.int64,
    out_scale_p: tl.int32,
    S: tl.constexpr,
) -> None:
    """`height` and `width` are those after upsampling. Strides end in _b, _t and _p: of samples, frames and pixels."""
    programs = tl.cdiv(out_height * out_width, S.rows)
    out_frame = tl.program_id(0) // programs
    out_pixel = tl.program_id(0) % programs * S.rows + tl.arange(0, S.rows)
    is_output = out_pixel < out_height * out_width
    frame, pixel, is_zero = out_frame // up_t, tl.minimum(out_pixel, height * width - 1), ~is_output
    if steps & _MOVE:
        row, column = out_pixel // out_width - top, out_pixel % out_width - left
        source_row, source_column = _source(row, height, steps), _source(column, width, steps)
        is_zero = (steps & _ZEROS != 0) & ((source_row != row) | (source_column != column))
        pixel = source_row * width + source_column
        if up_h * up_w > 1:
            pixel = source_row // up_h * (width // up_w) + source_column // up_w

    loaded = _load(_pixels((x, x_b, x_t, x_p), frame, pixel, S), S)
    if steps & _RESIDUAL:
        y = _plus(loaded, _load(_pixels((residual, residual_b, residual_t, residual_p), frame, pixel, S), S), S)
    else:
        y = _floats(loaded, S)
    if steps & _BIAS:
        y = _plus(y, _vector(bias, bias_b, S), S)
    if steps & _CENTRE:
        y = _centred(y, S)
    y = _normalized(y, eps, factor, steps, S)
    if steps & _GAIN:
        y = _times(y, _vector(gain, gain_b, S), False, S)
    if steps & _OFFSET:
        y = _plus(y, _vector(offset, offset_b, S), S)
    if steps & _SCALE:
        y = _times(y, _vector(scale, scale_b, S), True, S)
    if steps & _SHIFT:
        y = _plus(y, _vector(shift, shift_b, S), S)
    if steps & _SILU:
        y = _silu(y, S)

    if signs is not None:
        y, scales = _quantized(y, signs, is_zero, S)
        place = tl.program_id(1) * out_scale_b + out_frame * out_scale_t + out_pixel * out_scale_p
        tl.store(out_scale + place, scales, is_output)
    targets = _pixels((out, out_b, out_t, out_p), out_frame, out_pixel, S)
    for i in tl.static_range(S.chunks):
        result = y[i] if signs is not None else tl.where(is_zero[:, None], 0.0, y[i]).to(out.dtype.element_ty)
        tl.store(targets + i * S.width, result, is_output[:, None] & _exists(i, S))


@functools.cache
def _spec(channels: int, align: int) -> Spec:
    width = channels & -channels
    while channels > width * _MOST_CHUNKS:
        width *= 2
    chunks = triton.cdiv(channels, width)
    rows = max(1, _DOT_VALUES // width, triton.next_power_of_2(_WARP_VALUES // (width * chunks) + 1) // 2)
    warps = triton.next_power_of_2(triton.cdiv(rows * width * chunks, _WARP_VALUES))
    return Spec(channels, align, rows, width, chunks, min(warps, 16))


def _launch(x: Tensor, ops: PixelOps, out: Tensor, out_scale: Tensor | None, border: Border) -> None:
    batch, channels, frames, out_height, out_width = out.shape
    *_, height, width = x.shape
    steps = _NORMS[ops.norm] | ops.silu * _SILU.value | (ops.residual is not None) * _RESIDUAL.value
    if (out_height, out_width) != (height, width):
        steps |= _BORDERS[border.mode]
    vectors, strides = [], []
    for bit, name in enumerate(VECTORS):
        vector, stride = layout.per_channel(getattr(ops, name), channels)
        steps |= (vector is not None) << bit
        vectors.append(x if vector is None else vector)  # one that is not read has the likeliest dtype
        strides.append(stride)
    strides += [*layout.strides(x), *layout.strides(ops.residual), *layout.strides(out)]
    spec = _spec(channels, layout.alignment(channels, *strides))

    signs = None if out_scale is None else rotation_signs(x.device, torch.bfloat16)
    tensors = (x, x if ops.residual is None else ops.residual, out, out_scale, signs, *vectors)
    sizes = (height * ops.upsample[1], width * ops.upsample[2], out_height, out_width, border.top, border.left)
    numbers = (steps, float(ops.eps), float(ops.factor), *sizes, *ops.upsample, *strides, *layout.strides(out_scale))
    grid = (frames * -(-out_height * out_width // spec.rows), batch)
    launch(octavo_pixel_pass, x.device, grid, *tensors, *numbers, spec=spec, num_warps=spec.warps)


def pixel_pass(x: Tensor, ops: PixelOps, out: Tensor | Int8Pixels, border: Border) -> None:
    """Store `ops(x)` in `out`, with a border. `runtime.conv.pixel_pass` says what the arguments are."""
    x = layout.with_even_pixels(x)
    if ops.residual is not None:
        ops = ops._replace(residual=layout.with_even_pixels(ops.residual))
    if ops.norm == "group":
        gain, offset = group_norm_affine(x, ops)
        ops = ops._replace(norm=None, factor=1.0, gain=gain, offset=offset)

    targets = out if isinstance(out, Int8Pixels) else (out,)
    even = [t if layout.has_even_pixels(t) else empty_pixels(t.shape, t.dtype, t.device) for t in targets]
    _launch(x, ops, even[0], even[1] if len(even) > 1 else None, border)
    for target, written in zip(targets, even, strict=True):
        if written is not target:
            target.copy_(written)
