"""The int8 convolution in plain Triton, for any GPU, and the geometry that the Hopper kernel shares.

A padded frame is flattened to [pixels, channels]. A tap is then an offset in rows, so the convolution is a GEMM whose
left operand shifts, with no im2col. Outputs are computed in the padded frame's places, and those that fall in its right
border are dropped. Each tap reads other pixels, with other scales, so its int32 sums are scaled and added in float32.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .tiles import Tile


@dataclass(frozen=True)
class Spec:
    tile: Tile
    kernel_height: int
    kernel_width: int
    depth: int  # a step takes `depth + extra` input channels, both powers of two
    extra: int  # or 0


@triton.jit
def place_tile(tile: tl.tensor, sizes: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """A tile's sample, frame, first place in the frame, and first output channel, and its first row of codes.

    Channels change fastest and frames next, so that the tiles that read the same pixels run together.
    """
    outputs, _channels, taps, frames, height, pitch = sizes
    across, down = tl.cdiv(outputs, S.tile.n), tl.cdiv((height - S.kernel_height + 1) * pitch, S.tile.m)
    frame, rest = tile // across % frames, tile // across // frames
    sample, place = rest // down, rest % down * S.tile.m
    input_frames = frames + taps // (S.kernel_height * S.kernel_width) - 1
    return sample, frame, place, tile % across * S.tile.n, (sample * input_frames + frame) * height * pitch + place


@triton.jit
def tap_offset(tap: tl.tensor, sizes: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """In rows of codes."""
    height, pitch, row = sizes[4], sizes[5], tap // S.kernel_width
    return (row // S.kernel_height * height + row % S.kernel_height) * pitch + tap % S.kernel_width


@triton.jit
def last_place(sizes: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """That of a frame's last output. The taps of later ones may lie beyond the codes."""
    return (sizes[4] - S.kernel_height + 1) * sizes[5] - S.kernel_width


@triton.jit
def output_pixels(out: tl.tensor, at: tl.tuple, index: tl.tensor, sizes: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Columns with a pointer to the output pixel of each place, and with whether it has one.

    `at` is a sample, a frame and a place, from which `index` counts.
    """
    sample, frame, place = at
    outputs, _channels, _taps, frames, height, pitch = sizes
    along = place % pitch + index
    rows = ((along.to(tl.float32) + 0.5) * (1.0 / pitch)).to(tl.int32)  # exact for numbers this small, and quick
    exists = (index <= last_place(sizes, S) - place) & (along - rows * pitch <= pitch - S.kernel_width)
    first_row = (sample * frames + frame) * (height - S.kernel_height + 1) + place // pitch
    out += first_row.to(tl.int64) * (pitch - S.kernel_width + 1) * outputs
    return out + ((along - rows * (S.kernel_width - 1)) * outputs)[:, None], exists[:, None]


SIZES = ["taps", "frames", "height", "pitch", "bias_b"]


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=["x_scale"])
def octavo_conv(
    x: tl.tensor,
    weight: tl.tensor,
    x_scale: tl.tensor,
    weight_scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    outputs: tl.int32,
    channels: tl.int32,
    taps: tl.int32,
    frames: tl.int32,
    height: tl.int32,
    pitch: tl.int32,
    bias_b: tl.int32,
    S: tl.constexpr,
) -> None:
    """`frames` are the output's, and `height` and `pitch` the padded input's."""
    PARTS: tl.constexpr = S.tile.n // S.tile.part
    sizes = (outputs, channels, taps, frames, height, pitch)
    sample, frame, place, column, first_row = place_tile(tl.program_id(0), sizes, S)
    # Past an edge, read the last pixel or the last output channel again, and drop the results.
    rows = tl.minimum(tl.arange(0, S.tile.m), last_place(sizes, S) - place)
    x += first_row.to(tl.int64) * channels
    x_scale += first_row
    totals: tl.tuple = ()
    for _ in tl.static_range(PARTS):
        totals += (tl.zeros((S.tile.m, S.tile.part), tl.float32),)

    tap, start = 0, 0
    for _step in range(taps * (channels // (S.depth + S.extra))):
        shift = tap_offset(tap, sizes, S)
        start = start // 16 * 16
        lefts = x + (shift.to(tl.int64) * channels + start) + rows[:, None] * channels
        left = tl.load(lefts + tl.arange(0, S.depth)[None, :])
        if S.extra > 0:
            more = tl.load(lefts + S.depth + tl.arange(0, S.extra)[None, :])
        by_row = tl.load(x_scale + shift + rows)[:, None]
        updated: tl.tuple = ()
        for i in tl.static_range(PARTS):
            columns = tl.minimum(column + i * S.tile.part + tl.arange(0, S.tile.part), outputs - 1)
            rights = weight + (tap * outputs * channels + start) + columns[None, :] * channels
            sums = tl.dot(left, tl.load(rights + tl.arange(0, S.depth)[:, None]), out_dtype=tl.int32)
            if S.extra > 0:
                sums = tl.dot(
                    more, tl.load(rights + S.depth + tl.arange(0, S.extra)[:, None]), sums, out_dtype=tl.int32
                )
            updated += (totals[i] + sums.to(tl.float32) * by_row,)
        totals = updated
        start += S.depth + S.extra
        tap, start = tap + (start == channels).to(tl.int32), tl.where(start == channels, 0, start)

    pixels, exists = output_pixels(out, (sample, frame, place), tl.arange(0, S.tile.m), sizes, S)
    for i in tl.static_range(PARTS):
        columns = column + i * S.tile.part + tl.arange(0, S.tile.part)[None, :]
        y = totals[i] * tl.load(weight_scale + columns, columns < outputs)
        if bias is not None:
            y += tl.load(bias + sample * bias_b // 8 * 8 + columns, columns < outputs).to(tl.float32)
        tl.store(pixels + columns, y.to(out.dtype.element_ty), exists & (columns < outputs))
