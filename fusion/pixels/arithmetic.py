"""Rules for norms, activations and arithmetic."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import conv
from .deferred import Promise, Slot, Work, copies, frames_of, is_pending, run_of, spans
from .recipe import summed
from .registry import is_axis, is_plain, kept, rule


def _per_channel(x: Tensor, other: Any) -> Tensor | None:
    """`other`, if it has one value for each channel of `x`, or for each channel of each sample."""
    if not is_plain(other) or other.dtype != x.dtype or other.device != x.device or other.ndim > x.ndim:
        return None
    batch, channels, *sides = (1,) * (x.ndim - other.ndim) + tuple(other.shape)
    fits = batch in (1, x.shape[0]) and channels == x.shape[1] and math.prod(sides) == 1
    return kept(other, channels) if fits else None


# Operators that change nothing


@rule(F.dropout)
def _dropout(work: Work, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
    return None if training and p else x


@rule(Tensor.to, Tensor.type_as)
def _to(work: Work, x: Tensor, target: Any) -> Tensor | None:
    if isinstance(target, Promise):
        return (x.value() if isinstance(x, Promise) else x).to(target.device, target.dtype)
    return x if isinstance(x, Promise) and isinstance(target, torch.device) and target == x.device else None


@rule(Tensor.clone, torch.clone)
def _clone(work: Work, x: Tensor) -> Tensor | None:
    return work.defer(x, x.shape, work.snapshot(x)) if is_pending(x) else None


# Norms


@rule(F.group_norm)
def _group_norm(
    work: Work, x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor | None:
    if not work.is_picture(x) or x.shape[1] % num_groups or not all(v is None or is_plain(v) for v in (weight, bias)):
        return None
    if is_pending(x) and len(list(spans(work.slots(x)))) > 1:
        work.settle(x, work.slots(x))
    fields = {"groups": num_groups, "eps": eps, "gain": kept(weight, x.shape[1]), "offset": kept(bias, x.shape[1])}
    return work.apply(x, lambda recipe: recipe.then(norm="group", **fields))


@rule(F.normalize)
def _normalize(work: Work, x: Tensor, p: float = 2, dim: Any = 1, eps: float = 1e-12, out: Any = None) -> Tensor | None:
    if not work.is_picture(x) or p != 2 or not is_axis(x, dim, 1) or out is not None:
        return None
    return work.apply(x, lambda recipe: recipe.then(norm="l2", eps=eps))


class _Statistic(Promise):
    """A step towards the `sqrt(mean(x ** 2) + eps)` of an RMS norm that is written out."""

    step: str
    eps: float
    source: Tensor
    slots: list[Slot]  # of the source, as it was
    borrowed: Tensor | None  # the source's memory, unless it was pending
    compute: Callable[[], Tensor]
    result: Tensor | None = None

    def value(self) -> Tensor:
        if self.result is None:
            self.result, self.step = self.compute(), "computed"
        return self.result

    def then(self, step: str, operator: Callable[[Tensor], Tensor], eps: float = 0.0) -> "_Statistic":
        after, compute = _Statistic.like(self, (self.shape[0], 1, *self.shape[2:])), self.compute
        vars(after).update(vars(self), step=step, eps=self.eps + eps, compute=lambda: operator(compute()))
        return after

    def is_of(self, work: Work, x: Any) -> bool:
        """Whether it was taken of `x`, which has not changed since."""
        if x is not self.source or is_pending(x) != (self.borrowed is None):
            return False
        if self.borrowed is not None:
            return self.slots[0].frame.buffer.tensor is self.borrowed  # a write would have replaced it by a copy
        pairs = zip(work.slots(x), self.slots, strict=True)
        return all(now.frame is then.frame and now.recipe is then.recipe for now, then in pairs)


def _is_at(x: Any, step: str) -> bool:
    return type(x) is _Statistic and x.step == step


@rule(Tensor.__pow__, Tensor.pow, torch.pow, Tensor.square, torch.square)
def _square(work: Work, x: Tensor, exponent: Any = 2) -> Tensor | None:
    if not work.is_picture(x) or type(exponent) not in (int, float) or exponent != 2:
        return None
    square, slots = _Statistic.like(x, x.shape), work.snapshot(x)
    square.step, square.eps, square.source, square.slots = "square", 0.0, x, slots
    square.borrowed = None if is_pending(x) else slots[0].frame.buffer.tensor
    square.compute = lambda: work.defer(x, x.shape, copies(slots)).value().square()
    return square


@rule(Tensor.mean, torch.mean)
def _mean(work: Work, x: Any, dim: Any = None, keepdim: bool = False) -> Tensor | None:
    fits = _is_at(x, "square") and keepdim and is_axis(x, dim, 1)
    return x.then("mean", lambda value: value.mean(1, keepdim=True)) if fits else None


@rule(Tensor.sqrt, torch.sqrt)
def _sqrt(work: Work, x: Any) -> Tensor | None:
    return x.then("root", torch.sqrt) if _is_at(x, "mean") else None


@rule(Tensor.div, Tensor.__truediv__, torch.div)
def _divide(work: Work, x: Tensor, other: Any) -> Tensor | None:
    if not _is_at(other, "root") or not other.is_of(work, x):
        return None
    return work.apply(x, lambda recipe: recipe.then(norm="rms", eps=other.eps))


# Arithmetic


@rule(F.silu)
def _silu(work: Work, x: Tensor, inplace: bool = False) -> Tensor | None:
    return work.apply(x, lambda recipe: recipe.then(silu=True), inplace) if is_pending(x) else None


def _multiplied(work: Work, x: Tensor, other: Any, in_place: bool) -> Tensor | None:
    if not is_pending(x):
        return None
    if type(other) in (int, float):
        return work.apply(x, lambda recipe: recipe.then(factor=float(other)), in_place)
    vector = _per_channel(x, other)
    return None if vector is None else work.apply(x, lambda recipe: recipe.times(vector), in_place)


@rule(Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul)
def _multiply(work: Work, x: Tensor, other: Any) -> Tensor | None:
    return _multiplied(work, other, x, False) if is_pending(other) else _multiplied(work, x, other, False)


@rule(Tensor.mul_, Tensor.__imul__)
def _multiply_in_place(work: Work, x: Tensor, other: Any) -> Tensor | None:
    return _multiplied(work, x, other, True)


def _sum(work: Work, x: Tensor, other: Tensor) -> Tensor:
    """A residual connection, which is computed at once, with the biases of both sides."""
    sides = work.slots(x), work.slots(other)
    for side, slots in zip((x, other), sides, strict=True):
        if not all(slot.recipe.has_room_for("norm") for slot in slots):
            work.settle(side, slots)
    out = work.empty(x, len(sides[0]))
    for start, stop in spans(*sides):
        first, second = (run_of(slots, start, stop) for slots in sides)
        ops = conv.PixelOps(summed(first.recipe.ops.bias, second.recipe.ops.bias), second.x)
        work.launch(conv.pixel_pass, first.x, ops, frames_of(out, start, stop - start))
        work.counts["pixel passes"] += 1
    return out


def _added(work: Work, x: Any, other: Any, in_place: bool) -> Tensor | None:
    if not is_pending(x):
        return None
    if type(other) in (int, float):
        return _clone(work, x) if other == 0 and not in_place else None
    if work.is_picture(other) and other.shape == x.shape and other.dtype == x.dtype:
        total = _sum(work, x, other)
        if in_place:
            work.point(x.slots, total)
            return x
        return work.defer(x, x.shape, [Slot(frame) for frame in work.memory.own(total)])
    vector = _per_channel(x, other)
    return None if vector is None else work.apply(x, lambda recipe: recipe.plus(vector), in_place)


@rule(Tensor.add, Tensor.__add__, Tensor.__radd__, torch.add)
def _add(work: Work, x: Any, other: Any) -> Tensor | None:
    if _is_at(x, "mean") and type(other) is float and other >= 0:
        return x.then("mean", lambda value: value + other, other)
    return _added(work, x, other, False) if is_pending(x) else _added(work, other, x, False)


@rule(Tensor.add_, Tensor.__iadd__)
def _add_in_place(work: Work, x: Tensor, other: Any) -> Tensor | None:
    return _added(work, x, other, True)
