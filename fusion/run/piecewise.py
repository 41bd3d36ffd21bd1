"""Running a block as a chain of pieces, with a real call of a leaf between each and the next."""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from ...units import counted
from ..graph import Collection, Given, Graph, Leaf
from ..passes.counts import Counts
from ..trace.shadow import Start
from .plan import Plan, Schedule
from .steps import Frame, as_recorded, getter


class LeafCall:
    """A `Leaf`, ready to run."""

    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf
        self._passed, self._call = getter(leaf.passed, ()), getter(leaf.call, ())
        self._made = [getter(container, ()) for container in leaf.made]

    def held(self, frame: Frame, computed: tuple) -> list[Any]:
        """All that the block holds at the leaf, from the values and the result of the piece before it."""
        frame.values = held = [*computed, *self._passed(frame)]
        for make in self._made:
            held.append(make(frame))
        return held

    def __call__(self, frame: Frame) -> Any:
        function: Callable[..., Any]
        function, args, kwargs = self._call(frame)
        return function(*args, **kwargs)


def _given_slots(value: Any) -> Iterator[int]:
    if isinstance(value, Given):
        yield value.slot
    elif isinstance(value, tuple | Collection):
        for item in value.items if isinstance(value, Collection) else value:
            yield from _given_slots(item)


class Piece:
    """The work from a block's start or a leaf, up to the next leaf or the block's end."""

    def __init__(self, graph: Graph, leaf: Leaf | None, starts: tuple[Start, ...]) -> None:
        self.graph, self.starts, self.call = graph, starts, leaf and LeafCall(leaf)
        self.plan: Plan | str = "it has not been checked"  # or why it runs as recorded
        self.following: dict[Hashable, Piece] = {}  # by the tree's signature and the leaf's outcome

    @functools.cached_property
    def _slots(self) -> set[int]:
        given = self.graph.ops, self.graph.result, self.call and self.call.leaf.passed
        return {*_given_slots(given), *(slot for _, slot in self.graph.inputs)}

    def needed(self, values: list[Any]) -> list[Any]:
        """The values without those that it does not use, such as a leaf's arguments, so that they can be freed."""
        slots = self._slots
        return [value if slot in slots else None for slot, value in enumerate(values)]

    @functools.cached_property
    def as_recorded(self) -> Schedule:
        """Its operators one by one, in place of the block's code, which cannot start or stop at a leaf.

        It is what the plan is checked against, and what runs where the plan must not.
        """
        graph = self.graph
        steps = (as_recorded(op, graph.buffers, graph.device) for op in graph.ops)
        return Schedule(graph, list(steps), list(graph.buffers))


class Pieces(list[Plan | str]):
    """For each piece that one call of a block went through, its plan, or why it ran as recorded."""

    @property
    def counts(self) -> str:
        """As `Plan.counts`, for all of them together."""
        counts = [plan.counts for plan in self if isinstance(plan, Plan)]
        parts = [str(Counts(*map(sum, zip(*counts, strict=True))))] if counts else []
        parts.append(f"around {counted(max(len(self) - 1, 0), 'call')} of other nodes' code")
        if reasons := [reason for reason in self if isinstance(reason, str)]:
            parts.append(f"{counted(len(reasons), 'piece')} unfused because {reasons[0]}")
        return ", ".join(parts)
