"""A long call of a block with most of its tokens left out, on which a plan can be checked in little memory."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .graph import Attention
from .run.plan import Plan

_DIVISORS = (8, 2)
"""One token in so many is kept. The first cut can lose whole segments, such as a video after its reference pictures."""


class Cut(NamedTuple):
    """It drops the last tokens of every axis that has one of `lengths`, as a mask's two do. The rest may not fit."""

    lengths: frozenset[int]
    dropped: int

    def _tensor(self, x: Tensor) -> Tensor:
        axes = [axis for axis, size in enumerate(x.shape) if size in self.lengths]
        if not axes:
            return x
        for axis in axes:
            x = x.narrow(axis, 0, x.shape[axis] - self.dropped)
        stored = tuple(slice(None) if stride else slice(1) for stride in x.stride())  # a broadcast mask stays small
        return x[stored].clone().expand(x.shape)

    def of(self, value: Any) -> Any:
        """Arguments in which each tensor with such an axis is a shorter copy."""
        if isinstance(value, Tensor):
            return self._tensor(value)
        if type(value) in (tuple, list):
            return type(value)(map(self.of, value))
        return value

    def of_key(self, description: Any) -> Any:
        """The cache key of such arguments, from the key of the long ones."""
        match description:
            case ("tensor", torch.Size() as shape, stride, dtype, device):
                short = self._tensor(torch.empty_strided(shape, stride, device="meta"))
                return ("tensor", short.shape, short.stride(), dtype, device)
        return tuple(map(self.of_key, description)) if type(description) is tuple else description

    def of_keywords(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {name: self.of(value) for name, value in kwargs.items()}


def cuts(plan: Plan) -> list[Cut]:
    """The ways to try, shortest first. Where attention joins text to the tokens, masks and RoPE have its length."""
    tokens = plan.tokens or 0
    attended = (view for op in plan.graph.ops if isinstance(op.target, Attention) for view in op.args[:2])
    joined = frozenset({tokens, *(view.shape[-2] for view in attended if view.shape[-2] > tokens)})
    return [Cut(joined, tokens - tokens // divisor) for divisor in _DIVISORS]
