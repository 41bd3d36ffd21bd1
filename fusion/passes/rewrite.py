"""Choosing what runs for each operator of a graph.

The graph is walked from its result back to its inputs. Each operator that is still needed gets our kernel if a pattern
matches, and stays as recorded if none does. Either way it names the values that it reads, which makes their writers
needed in turn. So the operators that a kernel absorbed drop out, unless something else needs them too.
"""

from functools import partial
from typing import Any

from ...runtime.dispatch import FEW_ROWS
from ..graph import Attention, Graph, Linear, Op, Parameter, View, views_in
from ..run.linear_step import FusedLinear
from ..run.steps import Attend, Fetch, Pass, Recorded, Step
from .choice import Replacement, gather, value_of
from .dataflow import Dataflow, Grid, Value
from .patterns import Match, Patterns, in_segments
from .rewrite_attention import rewrite_attention

_MOST_GEMMS = 6  # for one output; with more segments, one GEMM and a pass for the gates cost less


class Rewriter:
    """Picks fused kernels for one graph. `choose` gives the result."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.flow = graph, Dataflow(graph)
        self._patterns = Patterns(self.flow)
        self.buffers = list(graph.buffers)  # and then those that our kernels add
        self._as_recorded: set[int] = set()  # operators whose match turned out to be unsafe or wasteful

    def choose(self) -> dict[int, Replacement]:
        """A choice for each operator that is needed, by its time."""
        while True:
            choices = self._walk_back()
            unsafe = {time for time, choice in choices.items() if self._conflicts(time, choice, choices)}
            if not unsafe:
                return dict(sorted(choices.items()))
            self._as_recorded |= unsafe

    def _conflicts(self, time: int, choice: Replacement, choices: dict[int, Replacement]) -> bool:
        """Whether a value that it reads is overwritten first, or it repeats a Linear that runs anyway."""
        overwritten = any(self.flow.overwriters(value, time) & choices.keys() for value in choice.reads)
        return overwritten or (choice.linear != time and choice.linear in choices)

    def _walk_back(self) -> dict[int, Replacement]:
        ops, inputs = self.graph.ops, {buffer for buffer, _ in self.graph.inputs}
        needed = {time for time, op in enumerate(ops) if self._has_effects(op, inputs)}
        for view in views_in(self.graph.result):
            needed.update(self._sources(view, len(ops)))
        choices = {}
        for time in reversed(range(len(ops))):
            if time not in needed:
                continue
            choice = None if time in self._as_recorded else self._fused(time)
            if choice is None:
                choice = Replacement([self._recorded(ops[time])], [])
                for view in views_in((ops[time].args, ops[time].kwargs)):
                    needed.update(self._sources(view, time))
            needed.update(source for value in choice.reads for source in self.flow.sources(value))
            choices[time] = choice
        return choices

    def _sources(self, view: View, time: int) -> list[int]:
        """The operators before `time` that may have written a view's content."""
        writers = [writer for writer in self.flow.writers_of(view.buffer) if writer < time]
        return writers if len(writers) < 2 or not view.numel else list(self.flow.sources(value_of(view, time)))

    def _has_effects(self, op: Op, inputs: set[int]) -> bool:
        """Whether it must run even if its result is unused: it changes an argument, or another node may watch it."""
        watched = isinstance(op.target, Attention) or (isinstance(op.target, Linear) and not op.target.quantized)
        return watched or any(view.buffer in inputs for view in op.mutated)

    def _recorded(self, op: Op) -> Step:
        if isinstance(op.target, Attention):
            return Attend(op, self.buffers)
        if isinstance(op.target, Parameter):
            return Fetch(op, self.graph.device)
        return Recorded(op, self.buffers)

    def _fused(self, time: int) -> Replacement | None:
        """Our kernel for one operator and what feeds it, if a pattern matches."""
        target = self.graph.ops[time].target
        if isinstance(target, Attention):
            return rewrite_attention(self.graph.ops[time], time, self._patterns, self.buffers)
        if isinstance(target, Linear):
            return self._linear(time, time, []) if target.quantized else None
        writes = self.flow.writes[time]
        if len(writes) != 1 or writes[0].expression is None:
            return None
        out = writes[0].view
        if not out.numel or out.stride[-1:] != (1,):
            return None
        grid = Grid.of(out)
        large = self.graph.buffers[out.buffer].rows > FEW_ROWS  # else a pass is not worth compiling
        return self._epilogue(time, grid) or (self._row_pass(time, grid) if large else None)

    def _linear(self, time: int, now: int, outputs: list[tuple[slice, Any]]) -> Replacement | None:
        """The Linear recorded at `time`, with its prologue. It runs at `now`, which is later if it has an epilogue."""
        op = self.graph.ops[time]
        if not op.args[0].numel:
            return None
        grid = Grid.of(op.args[0])
        matches = in_segments(len(grid.rows), lambda rows: self._patterns.prologue(Value(grid.take(rows), time), now))
        if matches is None:
            return None
        inputs = [(rows, match.work) for rows, match in matches]
        step = FusedLinear(op.target.part, inputs, outputs, op.written[0], self.graph.device)
        return Replacement([step], *gather(matches), time)

    def _on_output(self, time: int, out: Grid, match: Any, **limit: int) -> list[tuple[slice, Match[Any]]] | None:
        """Match an operator's output. A kernel may read from there only the very elements that it writes."""

        def safely(rows: slice) -> Match[Any] | None:
            part = out.take(rows)
            term = self.flow.expand(Value(part, time + 1), lambda _: True)
            found = None if term is None else match(term, part)
            reads = () if found is None else found.reads
            changed = [value for value in reads if time in self.flow.overwriters(value, time + 1)]
            return found if all(value.grid.same_as(part) for value in changed) else None

        return in_segments(len(out.rows), safely, **limit)

    def _epilogue(self, time: int, out: Grid) -> Replacement | None:
        """An element-wise operator as the epilogue of the one Linear that feeds it."""
        matches = self._on_output(time, out, partial(self._patterns.epilogue, now=time), most=_MOST_GEMMS)
        if matches is None or len(linears := {match.work[0] for _, match in matches}) != 1:
            return None
        choice = self._linear(linears.pop(), time, [match.work[1:] for _, match in matches])
        if choice is None:
            return None
        reads, absorbed = gather(matches)
        return choice._replace(reads=choice.reads + reads, absorbed=choice.absorbed | absorbed)

    def _row_pass(self, time: int, out: Grid) -> Replacement | None:
        """Several element-wise operators that touch no quantized Linear, as one kernel."""

        def match(term: Any, part: Grid) -> Match[Any] | None:
            found = self._patterns.rows(term, time)
            return found and Match((*found.work, self._patterns.matrix(part)), found.reads, found.absorbed)

        matches = self._on_output(time, out, match)
        if matches is None:
            return None
        reads, absorbed = gather(matches)
        return Replacement([Pass([match.work for _, match in matches])], reads, absorbed) if len(absorbed) > 1 else None
