"""Rules for operators that only move values: resizing, padding, picking and joining frames, and changing shapes."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import conv
from .deferred import Deferred, Slot, Work, copies, is_pending, video_shape
from .recipe import Recipe
from .registry import is_axis, rule


def _shape(sizes: tuple) -> Sequence[int]:
    """Sizes that were given one by one, or as one sequence."""
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes


def _is_channels_last(work: Work, x: Tensor) -> bool:
    return type(x) is Tensor and work.is_picture(x) and x.stride(1) == 1


# Height and width


@rule(F.interpolate)
def _interpolate(
    work: Work,
    x: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor | None:
    if not work.is_picture(x) or mode not in ("nearest", "nearest-exact") or align_corners is not None or antialias:
        return None
    factors, sides = (1, 2, 2)[5 - x.ndim :], (*x.shape[2:-2], x.shape[-2] * 2, x.shape[-1] * 2)
    asked, doubling = (scale_factor, factors) if size is None else (size, sides)
    if (tuple(asked) if isinstance(asked, Sequence) else (asked,) * len(sides)) != doubling:
        return None
    return work.apply(x, Recipe.upsampled, shape=(*x.shape[:2], *sides))


@rule(F.pad)
def _pad(
    work: Work, x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor | None:
    if not work.is_picture(x) or len(pad) not in (4, 2 * x.ndim - 4) or min(pad) < 0 or not any(pad) or value:
        return None
    left, right, top, bottom, before, after = (*pad, 0, 0)[:6]
    fits = {
        "constant": not before and not after,
        "reflect": not before and not after and max(left, right) < x.shape[-1] and max(top, bottom) < x.shape[-2],
        "replicate": True,
    }
    if not fits.get(mode) or (mode != "constant" and len(pad) != 2 * x.ndim - 4):
        return None
    if before or after:
        slots = work.separable(x)
        x = _joined(work, x, [*slots[:1] * before, *slots, *slots[-1:] * after])
    border = conv.Border(left, right, top, bottom, "zeros" if mode == "constant" else mode)  # type: ignore[arg-type]
    shape = (*x.shape[:-2], x.shape[-2] + top + bottom, x.shape[-1] + left + right)
    return work.apply(x, lambda recipe: recipe.padded(border), shape=shape)


# Frames


def _joined(work: Work, like: Tensor, slots: list[Slot]) -> Deferred:
    return work.defer(like, video_shape(like.shape, len(slots)), copies(slots))


def _is_pending_video(x: Any, dim: Any = 2) -> bool:
    return is_pending(x) and x.ndim == 5 and is_axis(x, dim, 2)


def _frames(work: Work, x: Any, start: int, stop: int) -> Tensor:
    if start >= stop:
        return work.empty(x, 0)
    work.separable(x)
    return x.frames(start, stop)


@rule(Tensor.__getitem__)
def _index(work: Work, x: Tensor, index: Any) -> Tensor | None:
    if not _is_pending_video(x) or type(index) is not tuple or not 3 <= len(index) <= 5:
        return None
    if set(map(type, index)) != {slice} or index[:2] + index[3:] != (slice(None),) * (len(index) - 1):
        return None
    start, stop, step = index[2].indices(x.shape[2])
    return _frames(work, x, start, stop) if step == 1 else None


@rule(Tensor.narrow, torch.narrow)
def _narrow(work: Work, x: Tensor, dim: int, start: int, length: int) -> Tensor | None:
    fits = _is_pending_video(x, dim) and type(start) is int and 0 <= start <= start + length <= x.shape[2]
    return _frames(work, x, start, start + length) if fits else None


def _parts(work: Work, x: Tensor, parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Views of as many frames as each of `parts` has values."""
    edges = itertools.accumulate(map(len, parts), initial=0)
    return tuple(_frames(work, x, start, stop) for start, stop in itertools.pairwise(edges))


@rule(Tensor.split, torch.split)
def _split(work: Work, x: Tensor, sizes: Any, dim: int = 0) -> tuple[Tensor, ...] | None:
    return _parts(work, x, torch.empty(x.shape[2]).split(sizes)) if _is_pending_video(x, dim) else None


@rule(Tensor.chunk, torch.chunk)
def _chunk(work: Work, x: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...] | None:
    return _parts(work, x, torch.empty(x.shape[2]).chunk(chunks)) if _is_pending_video(x, dim) else None


@rule(Tensor.repeat)
def _repeat(work: Work, x: Tensor, *sizes: Any) -> Tensor | None:
    counts = _shape(sizes)
    if not work.is_picture(x) or len(counts) != x.ndim or min(counts) < 1:
        return None
    if _is_pending_video(x) and math.prod(counts) == counts[2]:
        return _joined(work, x, work.separable(x) * counts[2])
    if _is_channels_last(work, x) and math.prod(counts) == counts[1]:
        return x.movedim(1, -1).tile(counts[1]).movedim(-1, 1)
    return None


@rule(torch.cat)
def _cat(work: Work, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    if not tensors or tensors[0].ndim != 5 or not is_axis(tensors[0], dim, 2):
        return None
    if len({(x.dtype, x.shape[:2], x.shape[3:]) for x in tensors}) > 1:
        return None
    filled = [x for x in tensors if x.shape[2]]
    if not filled or not all(map(work.is_picture, filled)):
        return None
    return _joined(work, filled[0], [slot for x in filled for slot in work.separable(x)])


# Copies that torch would make with the channels first


@rule(Tensor.reshape, torch.reshape)
def _reshape(work: Work, x: Tensor, *sizes: Any) -> Tensor | None:
    """The last step of depth to space, or of the reverse: adjacent dimensions of a permuted picture are merged."""
    shape = _shape(sizes)
    if type(x) is not Tensor or x.ndim <= 5 or len(shape) not in (4, 5) or x.device != work.device:
        return None
    if min(shape) < 1 or math.prod(shape) != x.numel():
        return None
    with contextlib.suppress(RuntimeError):
        return x.view(shape)
    out = conv.empty_pixels(tuple(shape), x.dtype, x.device)
    try:
        unmerged = out.view(x.shape)
    except RuntimeError:
        return None
    unmerged.copy_(x)
    return out


@rule(Tensor.new_empty)
def _new_empty(work: Work, x: Tensor, *sizes: Any) -> Tensor | None:
    """A buffer that strips of a picture are gathered in."""
    shape = tuple(_shape(sizes))
    fits = len(shape) == x.ndim and (type(x) is Deferred or _is_channels_last(work, x))
    return conv.empty_pixels(shape, x.dtype, x.device) if fits else None


@rule(torch.stack)
def _stack(work: Work, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    if dim < 2 or not all(_is_channels_last(work, x) for x in tensors):
        return None
    return torch.stack([x.movedim(1, -1) for x in tensors], dim - 1).movedim(-1, 1)
