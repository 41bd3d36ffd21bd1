"""What the rewriter decides for one operator."""

from typing import Any, NamedTuple

from ..graph import View
from ..run.steps import Step
from .dataflow import Grid, Value
from .patterns import Match


class Replacement(NamedTuple):
    """What runs at one operator's time."""

    steps: list[Step]
    reads: list[Value]
    absorbed: frozenset[int] = frozenset()  # the operators whose work it does
    linear: int | None = None  # the time of the quantized Linear whose work it does


def gather(matches: list[tuple[slice, Match[Any]]]) -> tuple[list[Value], frozenset[int]]:
    """All that some segments' matches read, and all that they absorb."""
    reads = [value for _, match in matches for value in match.reads]
    return reads, frozenset[int]().union(*(match.absorbed for _, match in matches))


def value_of(view: View, time: int) -> Value:
    """What a view holds just before a time."""
    return Value(Grid.of(view if view.shape else view.laid_out((1,), (1,))), time)
