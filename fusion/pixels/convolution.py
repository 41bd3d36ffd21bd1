"""The rule for a convolution. It runs at once, since a streamed weight is there only during its module's call."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import conv
from .deferred import Run, Slot, Work, is_pending, runs, video_shape
from .recipe import PLAIN, Recipe
from .registry import is_plain, kept, rule


def _each(value: Any, count: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * count if len(values) == 1 else values


def _result(work: Work, x: Tensor, video: Tensor, recipe: Recipe) -> Tensor:
    """A convolution's output is deferred even with nothing to do, so that the operators after it are."""
    shape = video.shape if x.ndim == 5 else (*video.shape[:2], *video.shape[3:])
    return work.defer(x, shape, [Slot(frame, recipe) for frame in work.memory.own(video)])


def _parts(work: Work, x: Tensor) -> list[Run]:
    """The runs of a convolution's input, after making room for them."""
    slots = work.slots(x)
    work.convolved += x.numel()
    work.memory.compact({slot.frame.buffer for slot in slots})
    return runs(slots)


def _floats(work: Work, x: Tensor) -> Tensor:
    """A convolution's input as [B, C, T, H, W], which only it will read."""
    parts, frames = _parts(work, x), x.shape[2] if x.ndim == 5 else 1
    work.counts["float convolutions"] += 1
    is_ready = len(parts) == 1 and parts[0].recipe is PLAIN
    return parts[0].x if is_ready else work.fill(work.empty(x, frames), parts)


def _as_linear(work: Work, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """A convolution of one tap. A pending bias goes through it, which saves a pass and that pass's buffer."""
    parts, after = runs(work.slots(x)) if is_pending(x) else [], PLAIN
    if len(parts) == 1 and parts[0].recipe.has_room_for("norm") and (before := parts[0].recipe.ops.bias) is not None:
        x, after = work.apply(x, lambda recipe: PLAIN), Recipe.of_bias(F.linear(before.float(), matrix.float()))
    pixels = _floats(work, x).movedim(1, -1).contiguous()
    return _result(work, x, F.linear(pixels, matrix, bias).movedim(-1, 1), after)


def _in_floats(
    work: Work, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    if max(*weight.shape[2:], *stride) == 1 and not any(padding):
        return _as_linear(work, x, weight.flatten(1), bias)
    is_upsampled = is_pending(x) and work.slots(x)[0].recipe.before_upsampling is not None
    if is_upsampled and (weight.shape[2:], stride, padding) == ((3, 3), (1, 1), (1, 1)):
        batch, channels, height, width = x.shape
        small = work.apply(x, lambda recipe: recipe.before_upsampling, shape=(batch, channels, height // 2, width // 2))
        y = conv.convolve_upsampled(_floats(work, small).squeeze(2), weight).unsqueeze(2)
    elif x.ndim == 4:
        y = conv.convolve(_floats(work, x).squeeze(2), weight, stride, padding).unsqueeze(2)
    else:
        y = conv.convolve(_floats(work, x), weight, stride, padding)
    return _result(work, x, y, PLAIN if bias is None else Recipe.of_bias(kept(bias, y.shape[1])))


def _in_int8(work: Work, x: Tensor, weight: conv.Int8Filter, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
    *_, rows, columns = padding
    if rows or columns:
        border = conv.Border(columns, columns, rows, rows)
        shape = (*x.shape[:-2], x.shape[-2] + 2 * rows, x.shape[-1] + 2 * columns)
        x = work.apply(x, lambda recipe: recipe.padded(border), shape=shape)
    parts, frames = _parts(work, x), x.shape[2] if x.ndim == 5 else 1
    codes = work.fill(conv.empty_int8_pixels(video_shape(x.shape, frames), work.device), parts)
    work.counts["int8 convolutions"] += 1
    return _result(work, x, work.launch(conv.convolve_int8, codes, weight, x.dtype, bias), PLAIN)


@rule(torch.conv2d, torch.conv3d)
def _convolution(
    work: Work,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    if not work.is_picture(x) or not is_plain(weight) or not (bias is None or is_plain(bias)):
        return None
    if (weight.ndim, weight.dtype, weight.shape[1]) != (x.ndim, x.dtype, x.shape[1]):
        return None
    if isinstance(padding, str) or set(_each(dilation, 1)) != {1} or groups != 1:
        return None
    stride, padding = _each(stride, x.ndim - 2), _each(padding, x.ndim - 2)
    int8 = work.int8_filter(weight) if conv.fits_int8(weight.shape, stride) and not any(padding[:-2]) else None
    if int8 is None:
        return _in_floats(work, x, weight, bias, stride, padding)
    return _in_int8(work, x, int8, bias, padding)


@rule(torch.cudnn_convolution)
def _cudnn_convolution(
    work: Work,
    x: Tensor,
    weight: Tensor,
    padding: Any,
    stride: Any,
    dilation: Any,
    groups: int,
    benchmark: bool,
    deterministic: bool,
    allow_tf32: bool,
) -> Tensor | None:
    """A network calls this where torch's own choice would avoid cuDNN. `conv.convolve` does the same."""
    return _convolution(work, x, weight, None, stride, padding, dilation, groups)
