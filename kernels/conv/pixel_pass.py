"""The pixel pass: sum, norm, modulation, SiLU, upsampling, border and int8 rounding in one read and one write.

A program makes some consecutive pixels of one output frame, border included, and finds the input pixel of each. It
holds all their channels as a few equal chunks, so that 96 or 640 channels leave no thread idle. The number of channels
is compiled in, and the picture's sides are not.
"""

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
from .operands import NO_BORDER, ROTATION, VECTORS, Border, Int8Pixels, PixelOps, empty_pixels, rotation_signs

_SMALLEST_AMAX, _ROTATION = tl.constexpr(SMALLEST_AMAX), tl.constexpr(ROTATION)
_LOG2_E = tl.constexpr(1.4426950408889634)
_MOST_CHUNKS = 5
_TILE = 6144  # the most values in a program of four warps
_WARPS = 4


@dataclass(frozen=True)
class Spec:
    channels: int
    rows: int  # pixels in a program
    width: int  # channels in a chunk
    chunks: int
    align: int  # divides every stride
    norm: str
    silu: bool
    border: str  # its mode; "none" if each output pixel is the input pixel in the same place


@triton.jit
def _source(index: tl.tensor, size: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The row or column that stands in for one that may be in the border."""
    if S.border == "reflect":
        index = size - 1 - tl.abs(size - 1 - tl.abs(index))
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
def _load(pointers: tl.tensor, CHUNK: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    if S.channels >= (CHUNK + 1) * S.width:
        return tl.load(pointers + CHUNK * S.width).to(tl.float32)
    else:
        return tl.load(pointers + CHUNK * S.width, _exists(CHUNK, S), 0.0).to(tl.float32)


@triton.jit
def _vector(vector: tl.tensor, stride: tl.tensor, CHUNK: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """It is loaded for each pixel. Loaded as one row, it would draw the whole tile into its layout."""
    pointers = vector + tl.program_id(1) * stride // S.align * S.align + tl.arange(0, S.width)[None, :]
    return _load(tl.broadcast_to(pointers, (S.rows, S.width)), CHUNK, S)


@triton.jit
def _store(pointers: tl.tensor, chunks: tl.tuple, wanted: tl.tensor, S: tl.constexpr) -> None:
    for i in tl.static_range(S.chunks):
        tl.store(pointers + i * S.width, chunks[i].to(pointers.dtype.element_ty), wanted[:, None] & _exists(i, S))


@triton.jit
def _centred(chunks: tl.tuple, S: tl.constexpr) -> tl.tuple:
    sums = chunks[0]
    for i in tl.static_range(1, S.chunks):
        sums += chunks[i]
    mean = tl.sum(sums, 1)[:, None] / S.channels
    centred: tl.tuple = ()
    for i in tl.static_range(S.chunks):
        centred += (tl.where(_exists(i, S), chunks[i] - mean, 0.0),)
    return centred


@triton.jit
def _inverse_norm(chunks: tl.tuple, eps: tl.tensor, S: tl.constexpr) -> tl.tensor:
    squares = chunks[0] * chunks[0]
    for i in tl.static_range(1, S.chunks):
        squares += chunks[i] * chunks[i]
    power = tl.sum(squares, 1)[:, None]
    return 1.0 / tl.maximum(tl.sqrt(power), eps) if S.norm == "l2" else tl.rsqrt(power / S.channels + eps)


@triton.jit
def _silu(y: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1.0 + tl.exp2(y * -_LOG2_E))  # a division takes twice the instructions
    return y * root * root


@triton.jit
def _quantized(chunks: tl.tuple, signs: tl.tensor, is_zero: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The rotated chunks' codes, and each pixel's scale. Rounding to bfloat16 first costs far less than int8 does."""
    index = tl.arange(0, _ROTATION)
    matrix = tl.load(signs + index[:, None] * _ROTATION + index[None, :])
    rotated: tl.tuple = ()
    sizes = tl.zeros((S.rows, S.width), tl.float32)
    for i in tl.static_range(S.chunks):
        groups = tl.reshape(
            chunks[i] if INTERPRETED else chunks[i].to(tl.bfloat16), (S.rows * S.width // _ROTATION, _ROTATION)
        )
        rotated += (tl.reshape(dot16(groups, matrix, None), (S.rows, S.width)),)
        sizes = tl.maximum(sizes, tl.abs(rotated[i]), tl.PropagateNan.ALL)
    amax = tl.maximum(largest(sizes, 1), _SMALLEST_AMAX, tl.PropagateNan.ALL)
    to_code = tl.where(is_zero, 0.0, 127.0 / amax)[:, None]
    codes: tl.tuple = ()
    for i in tl.static_range(S.chunks):
        codes += (to_int8(rotated[i] * to_code),)
    return codes, tl.where(is_zero, 0.0, amax * (_ROTATION**-0.5 / 127))


_SIZES = ["frames", "height", "width", "out_height", "out_width", "top", "left", "up_t", "up_h", "up_w", "tail_start"]
_SIZES += [f"{name}_b" for name in VECTORS]
_SIZES += [f"{name}_{axis}" for name in ("x", "residual", "total", "tail", "out", "out_scale") for axis in "btp"]


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["out_scale"])
def octavo_pixel_pass(
    x: tl.tensor,
    residual: tl.tensor,
    total: tl.tensor,
    tail: tl.tensor,
    out: tl.tensor,
    out_scale: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    offset: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    signs: tl.tensor,
    eps: tl.float32,
    factor: tl.float32,
    frames: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    top: tl.int32,
    left: tl.int32,
    up_t: tl.int32,
    up_h: tl.int32,
    up_w: tl.int32,
    tail_start: tl.int32,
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
    total_b: tl.int64,
    total_t: tl.int64,
    total_p: tl.int32,
    tail_b: tl.int64,
    tail_t: tl.int64,
    tail_p: tl.int32,
    out_b: tl.int64,
    out_t: tl.int64,
    out_p: tl.int32,
    out_scale_b: tl.int64,
    out_scale_t: tl.int64,
    out_scale_p: tl.int32,
    S: tl.constexpr,
) -> None:
    """`frames`, `height` and `width` are those after upsampling. Strides end in _b, _t and _p: sample, frame, pixel."""
    programs = tl.cdiv(out_height * out_width, S.rows)
    out_frame = tl.program_id(0) // programs
    frame = out_frame // up_t
    out_pixel = tl.program_id(0) % programs * S.rows + tl.arange(0, S.rows)
    is_output = out_pixel < out_height * out_width
    if S.border == "none":
        pixel = tl.minimum(out_pixel, height * width - 1)
        inner_pixel, is_inner, is_first_copy = pixel, is_output, is_output
    else:
        row, column = out_pixel // out_width - top, out_pixel % out_width - left
        source_row, source_column = _source(row, height, S), _source(column, width, S)
        inner_pixel, is_inner = row * width + column, (source_row == row) & (source_column == column)
        pixel = source_row * width + source_column
        is_first_copy = is_inner
        if up_h * up_w > 1:
            pixel = source_row // up_h * (width // up_w) + source_column // up_w
            is_first_copy = is_inner & (source_row % up_h == 0) & (source_column % up_w == 0)

    sums: tl.tuple = ()
    for i in tl.static_range(S.chunks):
        y = _load(_pixels((x, x_b, x_t, x_p), frame, pixel, S), i, S)
        if bias is not None:
            y += _vector(bias, bias_b, i, S)
        if residual is not None:
            y += _load(_pixels((residual, residual_b, residual_t, residual_p), frame, pixel, S), i, S)
        sums += (y,)
    if total is not None:
        is_first_copy &= out_frame % up_t == 0
        _store(_pixels((total, total_b, total_t, total_p), frame, pixel, S), sums, is_first_copy, S)

    if S.norm == "layer":
        sums = _centred(sums, S)
    by_pixel = factor if S.norm == "none" else factor * _inverse_norm(sums, eps, S)
    results: tl.tuple = ()
    for i in tl.static_range(S.chunks):
        y = sums[i] * by_pixel
        if gain is not None:
            y *= _vector(gain, gain_b, i, S)
        if offset is not None:
            y += _vector(offset, offset_b, i, S)
        if scale is not None:
            y *= 1.0 + _vector(scale, scale_b, i, S)
        if shift is not None:
            y += _vector(shift, shift_b, i, S)
        if S.silu:
            y = _silu(y)
        if S.border == "zeros" and signs is None:
            y = tl.where(is_inner[:, None], y, 0.0)
        results += (y,)
    if tail is not None:  # noqa: SIM102 (this condition is known when compiling, and the next is not)
        if out_frame >= tail_start:
            target = _pixels((tail, tail_b, tail_t, tail_p), out_frame - tail_start, inner_pixel, S)
            _store(target, results, is_inner, S)

    if signs is not None:
        results, scales = _quantized(results, signs, ~(is_inner if S.border == "zeros" else is_output), S)
        place = tl.program_id(1) * out_scale_b + out_frame * out_scale_t + out_pixel * out_scale_p
        tl.store(out_scale + place, scales, is_output)
    _store(_pixels((out, out_b, out_t, out_p), out_frame, out_pixel, S), results, is_output, S)


def _tile(channels: int) -> tuple[int, int, int, int]:
    """Pixels, channels in a chunk, chunks, and warps."""
    width = channels & -channels
    while channels > width * _MOST_CHUNKS:
        width *= 2
    chunks = triton.cdiv(channels, width)
    rows = triton.next_power_of_2(_TILE // (width * chunks) + 1) // 2
    return max(rows, 1), width, chunks, _WARPS if rows else 4 * _WARPS


def _launch(
    x: Tensor,
    ops: PixelOps,
    out: Tensor,
    out_scale: Tensor | None,
    border: Border,
    total: Tensor | None,
    tail: Tensor | None,
) -> None:
    batch, channels, frames, out_height, out_width = out.shape
    vectors, vector_strides = zip(*(layout.per_channel(getattr(ops, name), channels) for name in VECTORS), strict=True)
    pictures = (x, ops.residual, total, tail, out)
    strides = [stride for picture in pictures for stride in layout.strides(picture)]
    signs = None if out_scale is None else rotation_signs(x.device, torch.bfloat16)
    rows, width, chunks, warps = _tile(channels)
    is_in_place = (out_height, out_width) == x.shape[3:]
    mode = "none" if is_in_place else "replicate" if border[:4] == NO_BORDER[:4] else border.mode
    align = layout.alignment(channels, *vector_strides, *strides)
    spec = Spec(channels, rows, width, chunks, align, ops.norm or "none", ops.silu, mode)

    inner = (frames, x.shape[3] * ops.upsample[1], x.shape[4] * ops.upsample[2])
    tail_start = 0 if tail is None else frames - tail.shape[2]
    sizes = (*inner, out_height, out_width, border.top, border.left, *ops.upsample, tail_start)
    numbers = (float(ops.eps), float(ops.factor), *sizes, *vector_strides, *strides, *layout.strides(out_scale))
    grid = (frames * triton.cdiv(out_height * out_width, rows), batch)
    launch(
        octavo_pixel_pass, x.device, grid, *pictures, out_scale, *vectors, signs, *numbers, spec=spec, num_warps=warps
    )


def pixel_pass(
    x: Tensor, ops: PixelOps, out: Tensor | Int8Pixels, border: Border, total: Tensor | None, tail: Tensor | None
) -> None:
    """Store `ops(x)` in `out`, with a border. `runtime.conv.pixel_pass` says what the arguments are."""
    x = layout.with_even_pixels(x)
    if ops.residual is not None:
        ops = ops._replace(residual=layout.with_even_pixels(ops.residual))
    if ops.norm == "group":
        early = total if total is not None and layout.has_even_pixels(total, across_frames=True) else None
        gain, offset = group_norm_affine(x, ops, early)
        ops = ops._replace(norm=None, factor=1.0, gain=gain, offset=offset)
        if early is not None:  # the sum is stored already, and is less to read than its terms
            x, ops, total = early, ops._replace(bias=None, residual=None), None

    copies = []

    def writable(target: Tensor) -> Tensor:
        if layout.has_even_pixels(target):
            return target
        copies.append((target, empty_pixels(target.shape, target.dtype, target.device)))
        return copies[-1][1]

    values, scale = out if isinstance(out, Int8Pixels) else (out, None)
    scale, total, tail = (None if target is None else writable(target) for target in (scale, total, tail))
    _launch(x, ops, writable(values), scale, border, total, tail)
    for target, temporary in copies:
        target.copy_(temporary)
