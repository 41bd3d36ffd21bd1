"""The table of rules, and what they share.

A rule takes the call's `Work` and its operator's arguments. It returns the result, or None to leave it to torch.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn


class Rule(NamedTuple):
    function: Callable[..., Any]
    most_arguments: float
    keywords: frozenset[str]

    def takes(self, args: tuple, kwargs: dict[str, Any]) -> bool:
        """An option that the rule does not name, such as `out`, leaves the operator to torch."""
        return len(args) <= self.most_arguments and self.keywords.issuperset(kwargs)


RULES: dict[Callable, Rule] = {}


def rule(*operators: Callable) -> Callable[[Callable], Callable]:
    def register(function: Callable) -> Callable:
        spec = inspect.getfullargspec(function)
        entry = Rule(function, math.inf if spec.varargs else len(spec.args) - 1, frozenset(spec.args[1:]))
        RULES.update(dict.fromkeys(operators, entry))
        return function

    return register


def is_plain(value: object) -> bool:
    return type(value) is Tensor or type(value) is nn.Parameter


def is_axis(x: Tensor, dim: Any, axis: int) -> bool:
    dim = dim[0] if isinstance(dim, (list, tuple)) and len(dim) == 1 else dim
    return dim in (axis, axis - x.ndim)


def kept(vector: Tensor | None, channels: int) -> Tensor | None:
    """As [1, C] or [B, C], to be read later. What is not a parameter may be in a buffer for streamed weights."""
    if vector is None:
        return None
    return (vector if type(vector) is nn.Parameter else vector.clone()).reshape(-1, channels)
