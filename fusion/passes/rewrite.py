"""The passes and the patterns, in the order that they are tried."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from ..graph import Attention, Graph, Linear, Op
from ..run.linear_step import FusedLinear
from ..run.steps import Step, as_recorded
from .attention import attention
from .linear import epilogue, linear
from .matcher import Matcher
from .replacement import NoMatch, Replacement
from .row_pass import row_pass

Pattern = Callable[[Matcher, int], Replacement | None]
"""For the operator at an index. It returns None if that is not its kind, and raises `NoMatch` if it is but fails."""

PATTERNS: tuple[Pattern, ...] = (attention, linear, epilogue, row_pass)
"""The first that matches replaces an operator."""


class Rewrite:
    """A graph, and what is to run for it."""

    def __init__(self, graph: Graph) -> None:
        self.matcher = Matcher(graph)
        self.graph, self.flow, self.buffers = graph, self.matcher.flow, self.matcher.buffers
        self.replacements: dict[int, Replacement] = {}
        """For each operator that is needed, by its index, in order."""
        self.misses: dict[int, dict[str, str]] = defaultdict(dict)
        """For each operator, why each pattern of its kind failed."""
        self.changes: dict[str, int] = {}
        """How many changes each pass made."""

    @property
    def steps(self) -> list[Step]:
        return [step for replacement in self.replacements.values() for step in replacement.steps]


def _first_match(rewrite: Rewrite, index: int) -> Replacement | None:
    for pattern in PATTERNS:
        try:
            if replacement := pattern(rewrite.matcher, index):
                return replacement._replace(pattern=pattern.__name__)
        except NoMatch as error:
            rewrite.misses[index][pattern.__name__] = str(error)
    return None


def _has_effects(op: Op, inputs: set[int]) -> bool:
    """Whether it must run even if its result is unused: it changes an argument, or another node may watch it."""
    watched = isinstance(op.target, Attention) or (isinstance(op.target, Linear) and not op.target.quantized)
    return watched or any(view.buffer in inputs for view in op.mutated)


def _walk_back(rewrite: Rewrite, undone: set[int]) -> dict[int, Replacement]:
    """From the result to the inputs. What a replacement reads makes the writers of that needed in turn.

    So the operators that a kernel absorbed drop out, unless something else needs them too.
    """
    graph, flow = rewrite.graph, rewrite.flow
    inputs = {buffer for buffer, _ in graph.inputs}
    needed = {index for index, op in enumerate(graph.ops) if _has_effects(op, inputs)}
    needed |= flow.sources_of_views(graph.result, len(graph.ops))
    replacements = {}
    for index, op in reversed(list(enumerate(graph.ops))):
        if index not in needed:
            continue
        replacement = None if index in undone else _first_match(rewrite, index)
        if replacement is None:
            replacement = Replacement([as_recorded(op, rewrite.buffers, graph.device)])
        if not replacement.reads:
            needed |= flow.sources_of_views((op.args, op.kwargs), index)
        needed.update(source for value in replacement.reads for source in flow.sources(value))
        replacements[index] = replacement
    return dict(reversed(replacements.items()))


def _conflict(rewrite: Rewrite, index: int) -> str | None:
    """Why a match is wrong or wasteful, given all the others."""
    chosen = rewrite.replacements
    if any(rewrite.flow.overwriters(value, index) & chosen.keys() for value in chosen[index].reads):
        return "an input is overwritten before its use"
    if chosen[index].linear != index and chosen[index].linear in chosen:
        return "something else needs the Linear's own output"
    return None


def match_patterns(rewrite: Rewrite) -> int:
    """Give each operator that is needed our kernel, or else run it as recorded. Undo the matches that conflict."""
    undone: set[int] = set()
    while True:
        rewrite.replacements = _walk_back(rewrite, undone)
        patterns = {index: found.pattern for index, found in rewrite.replacements.items() if found.pattern}
        conflicts = {index: reason for index in patterns if (reason := _conflict(rewrite, index))}
        if not conflicts:
            return len(patterns)
        for index, reason in conflicts.items():
            rewrite.misses[index][patterns[index]] = reason
        undone.update(conflicts)


def join_epilogues(rewrite: Rewrite) -> int:
    """Make one step of adjacent epilogues on different rows of one Linear, so that its input is quantized once."""
    joined: dict[int, Replacement] = {}
    for index, replacement in rewrite.replacements.items():
        if joined and replacement.linear is not None and replacement.linear == joined[max(joined)].linear:
            replacement = joined.popitem()[1].then(replacement)
            steps: Any = replacement.steps
            first, outputs = steps[0], steps[0].outputs + steps[1].outputs
            step = FusedLinear(first.part, first.inputs, outputs, first.result, first.device)
            replacement = replacement._replace(steps=[step])
        joined[index] = replacement
    count, rewrite.replacements = len(rewrite.replacements) - len(joined), joined
    return count


def share_inputs(rewrite: Rewrite) -> int:
    """Let Linears with the same input quantize it once."""
    siblings: dict[Hashable, list[Any]] = defaultdict(list)
    for replacement in rewrite.replacements.values():
        if replacement.linear is not None:
            x = rewrite.graph.ops[replacement.linear].args[0]
            version = sum(writer < replacement.linear for writer in rewrite.flow.writers_of(x.buffer))
            siblings[x, version] += replacement.steps
    groups = [group for group in siblings.values() if len(group) > 1]
    for group in groups:
        for step in group:
            step.share(len(rewrite.buffers))
        rewrite.buffers.append(None)
    return len(groups)


PASSES: tuple[Callable[[Rewrite], int], ...] = (match_patterns, join_epilogues, share_inputs)
"""Each changes a rewrite's `replacements`, and returns the number of changes."""


def run_passes(graph: Graph) -> Rewrite:
    rewrite = Rewrite(graph)
    for run in PASSES:
        rewrite.changes[run.__name__] = run(rewrite)
    return rewrite
