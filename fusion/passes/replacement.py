"""What a pattern gives: a replacement for an operator, or the reason why there is none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from ..run.steps import Step
from .dataflow import Split, Value

_MOST_SEGMENTS = 64

_T = TypeVar("_T")


class NoMatch(Exception):
    """A kernel cannot do this work. The message says why, in a dump."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NoMatch(otherwise)


class Stop(NamedTuple):
    """Where a match reaches no further back. Only a dump asks why, of `Matcher.explain`."""

    root: Value
    names: frozenset[str]  # the kernel's operations
    refusal: str | None  # of the next longer chain, if there is one


@dataclass(frozen=True)
class Match(Generic[_T]):
    """A kernel's arguments, the stored values that it reads, and the recorded operators that it makes unnecessary."""

    work: _T
    reads: tuple[Value, ...]
    absorbed: frozenset[int]
    stop: Stop | None = None


Segments = list[tuple[slice, Match[Any]]]
"""A match for each segment: a run of rows that one launch covers, such as a batch entry."""


def in_segments(rows: int, match: Callable[[slice], _T], most: int = _MOST_SEGMENTS) -> list[tuple[slice, _T]]:
    """Match all the rows, in as few segments as `Split` allows."""
    pending, found = [slice(0, rows)], list[tuple[slice, _T]]()
    while pending:
        require(len(pending) + len(found) <= most, f"its rows fall into more than {most} segments")
        span = pending.pop()
        try:
            found.append((span, match(span)))
        except Split as split:
            pending += [slice(span.start + split.at, span.stop), slice(span.start, span.start + split.at)]
    return found


class Replacement(NamedTuple):
    """What runs in one operator's place."""

    steps: Sequence[Step] = ()
    reads: tuple[Value, ...] = ()  # if none are given, the operator's own inputs
    absorbed: frozenset[int] = frozenset()  # the operators whose work it does
    linear: int | None = None  # the quantized Linear whose work it does
    stops: tuple[tuple[str, Stop], ...] = ()  # each with the part that it ends, such as "prologue"
    pattern: str | None = None  # its name in `PATTERNS`; None for an operator that runs as recorded

    def including(self, part: str, segments: Segments) -> "Replacement":
        """With all that these matches read and absorb."""
        matches = [match for _, match in segments]
        return self._replace(
            reads=(*self.reads, *(value for match in matches for value in match.reads)),
            absorbed=self.absorbed.union(*(match.absorbed for match in matches)),
            stops=(*self.stops, *((part, match.stop) for match in matches if match.stop)),
        )

    def then(self, other: "Replacement") -> "Replacement":
        """Both, one after the other."""
        return other._replace(
            steps=[*self.steps, *other.steps],
            reads=self.reads + other.reads,
            absorbed=self.absorbed | other.absorbed,
            stops=self.stops + other.stops,
        )
