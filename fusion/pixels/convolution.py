"""The rule for a convolution. It runs at once, since a streamed weight is there only during its module's call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime import conv
from .deferred import Run, Slot, Work, is_pending, runs, video_shape
from .recipe import PLAIN, Recipe, summed
from .registry import is_plain, kept, rule


def _each(value: Any, count: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * count if len(values) == 1 else values


def _result(work: Work, y: Tensor, ndim: int, recipe: Recipe) -> Tensor:
    """A convolution's output is deferred even with nothing to do, so that the operators after it are."""
    video = y if y.ndim == 5 else y.unsqueeze(2)
    slots = [Slot(frame, recipe) for frame in work.memory.own(video)]
    return work.defer(y, video.shape if ndim == 5 else y.shape, slots)


def _parts(work: Work, slots: list[Slot]) -> list[Run]:
    """The runs to compute, after making room for them."""
    work.memory.compact({slot.frame.buffer for slot in slots})
    return runs(slots)


def _through_bias(work: Work, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """For a weight of one tap, `conv(x + b)` is `conv(x) + conv(b)`, which saves a pass and its buffer."""
    parts = runs(x.slots) if is_pending(x) else []  # type: ignore[attr-defined]
    if len(parts) != 1 or parts[0].recipe is PLAIN or not parts[0].recipe.has_room_for("norm"):
        return x, bias
    before: Any = parts[0].recipe.ops.bias
    after = (before.float()[:, None] * weight.flatten(1)).sum(-1)
    return work.apply(x, lambda recipe: PLAIN), summed(after, bias)


def _in_floats(work: Work, x: Tensor, product: Callable[[Tensor], Tensor], bias: Tensor | None) -> Tensor:
    slots = work.slots(x)
    parts = _parts(work, slots)
    is_ready = len(parts) == 1 and parts[0].recipe is PLAIN
    y = product(parts[0].x if is_ready else work.fill(work.empty(x, len(slots)), parts))
    work.counts["float convolutions"] += 1
    return _result(work, y, x.ndim, PLAIN if bias is None else PLAIN.plus(kept(bias, y.shape[1])))  # type: ignore[arg-type]


def _in_int8(work: Work, x: Tensor, weight: conv.Int8Filter, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
    *_, rows, columns = padding
    if rows or columns:
        border = conv.Border(columns, columns, rows, rows)
        shape = (*x.shape[:-2], x.shape[-2] + 2 * rows, x.shape[-1] + 2 * columns)
        padded = work.apply(x, lambda recipe: recipe.padded(border), shape=shape)
        return _in_int8(work, padded, weight, bias, (0, 0))
    slots = work.slots(x)
    parts = _parts(work, slots)
    codes = work.fill(conv.empty_int8_pixels(video_shape(x.shape, len(slots)), work.device), parts)
    y = work.launch(conv.convolve_int8, codes, weight, x.dtype, bias)
    work.counts["int8 convolutions"] += 1
    return _result(work, y if x.ndim == 5 else y.squeeze(2), x.ndim, PLAIN)


def _convolve(
    work: Work,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: tuple[Any, Any, Any, int],
    product: Callable[..., Tensor],
) -> Tensor | None:
    """`product(x, weight, stride=, padding=)` multiplies floats."""
    if not work.is_picture(x) or not is_plain(weight) or (weight.ndim, weight.dtype) != (x.ndim, x.dtype):
        return None
    stride, padding, dilation = (_each(option, x.ndim - 2) for option in options[:3])
    if isinstance(options[1], str) or set(dilation) != {1} or options[3] != 1 or weight.shape[1] != x.shape[1]:
        return None
    if not (bias is None or is_plain(bias)):
        return None
    int8 = work.int8_filter(weight)
    if int8 is not None and conv.fits_int8(weight.shape, stride) and not any(padding[:-2]):
        return _in_int8(work, x, int8, bias, padding)
    if max(weight.shape[2:]) == 1 and not any(padding):
        x, bias = _through_bias(work, x, weight, bias)
    if x.ndim == 5 and (x.shape[2], weight.shape[2], padding[0]) != (1, 1, 0):
        return _in_floats(work, x, lambda video: product(video, weight, stride=stride, padding=padding), bias)
    flat = weight.squeeze(2) if x.ndim == 5 else weight  # libraries are faster in two dimensions
    return _in_floats(
        work, x, lambda one: product(one.squeeze(2), flat, stride=stride[-2:], padding=padding[-2:]), bias
    )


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
    return _convolve(work, x, weight, bias, (stride, padding, dilation, groups), conv.convolve)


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
    """A network calls this where torch's own choice would avoid cuDNN, at a great cost in memory."""

    def product(x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]) -> Tensor:
        x, weight, ones = conv.channels_last(x), conv.channels_last(weight), [1] * len(stride)
        return torch.cudnn_convolution(x, weight, padding, stride, ones, 1, benchmark, deterministic, allow_tf32)

    return _convolve(work, x, weight, None, (stride, padding, dilation, groups), product)
