"""A block's graph, its plan, and why each match failed, as text. With OCTAVO_EXPLAIN=1 it goes to the log.

- `Graph` has the recorded operators. `#3` is an operator, by its index, `b3` is a buffer, and
  `b3<shape by strides from offset>` is a view of it.
- `Passes` says how many changes each pass made, and how often each pattern matched.
- `Plan` has the steps that run, each with the operators that it absorbs and the one that stopped it.

In `[mul(gelu)] linear b [gate, residual]`, the brackets hold the Linear's prologue and its epilogue. `mul(gelu)`
multiplies by a tensor that goes through GELU first. `2x[...]` is two launches, on different rows. A `pass` is one of
our kernels without a Linear, and an operator under its own name is left to torch.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from ..errors import log
from ..kernels.operands import Epilogue, HeadOps, Prologue, RowOp
from ..runtime.dispatch import FEW_ROWS
from .graph import Attention, Collection, Given, Graph, Linear, Op, Parameter, View
from .passes.counts import count
from .passes.matcher import NO_RULE
from .passes.replacement import Stop
from .passes.rewrite import PATTERNS, run_passes
from .run.linear_step import FusedLinear
from .run.steps import Attend, Fetch, Pass, Step

_refusals: set[tuple[type, str]] = set()


def _row_op(op: RowOp) -> str:
    if op.operand is None:
        return f"{op.name} {op.value:g}" if op.name in ("mul", "add") else op.name
    return f"{op.name}({', '.join(map(_row_op, op.through))})" if op.through else op.name


def _work(work: Prologue | HeadOps | Epilogue) -> str:
    """What a kernel does, without its sizes."""
    parts: list[tuple[str, object]]
    match work:
        case Prologue():
            parts = [*((_row_op(op), True) for op in work.ops), ("cat", work.head)]
        case HeadOps():
            parts = [("rms_norm", work.norm_width), ("weight", work.gain), ("rope", work.rope)]
        case Epilogue():
            parts = [("gate", work.gate), ("residual", work.residual)]
    return ", ".join(name for name, is_done in parts if is_done) or "copy"


def _segments(works: Iterable[Any]) -> str:
    counts = Counter(map(_work, works))
    return " ".join(f"[{work}]" if times == 1 else f"{times}x[{work}]" for work, times in counts.items())


class Dump:
    """It rewrites the graph again, so that a plan need keep nothing for its sake."""

    def __init__(self, block: nn.Module, graph: Graph) -> None:
        self._title, self._paths = type(block).__name__, [path for path, _ in block.named_modules()]
        self._graph, self._rewrite = graph, run_passes(graph)

    # The graph

    def _name(self, op: Op) -> str:
        match op.target:
            case Linear(part, quantized):
                return f"{'linear' if quantized else 'unfused linear'} {self._paths[part]}"
            case Parameter(part, name):
                return f"fetch {'.'.join(filter(None, (self._paths[part], name)))}"
            case Attention(repeat=repeat):
                return "attention" if repeat == 1 else "grouped attention"
        return str(getattr(op.target, "overloadpacket", type(op.target).__name__.lower()))

    def _value(self, value: Any) -> str:
        match value:
            case View() if value == self._graph.buffers[value.buffer]:
                return f"b{value.buffer}"
            case View():
                return f"b{value.buffer}<{list(value.shape)} by {list(value.stride)} from {value.offset}>"
            case Given(slot):
                return f"argument {slot}"
            case Collection(_, items) | tuple(items):
                return f"({', '.join(map(self._value, items))})"
        return repr(value)

    def _declared(self, view: View) -> str:
        return f"{self._value(view)} {str(view.dtype).removeprefix('torch.')}{list(view.shape)}"

    def graph(self) -> Iterator[str]:
        graph = self._graph
        yield f"arguments {', '.join(self._declared(graph.buffers[buffer]) for buffer, _ in graph.inputs)}"
        for index, op in enumerate(graph.ops):
            arguments = [*map(self._value, op.args), *(f"{key}={self._value(value)}" for key, value in op.kwargs)]
            yield f"#{index} {self._name(op)}({', '.join(arguments)}) -> {', '.join(map(self._declared, op.written))}"
        yield f"return {self._value(graph.result)}"

    # The plan

    def _step(self, step: Step, index: int) -> str:
        match step:
            case FusedLinear():
                prologue = _segments(work for _, (_, work) in step.inputs)
                epilogue = _segments(work for _, work in step.outputs)
                before = "" if prologue == "[copy]" else prologue
                shared = "" if step.shared is None else "(shared input)"
                return " ".join(filter(None, (before, f"linear {self._paths[step.part]}", epilogue, shared)))
            case Pass():
                return f"pass {_segments(work for _, work, _ in step.segments)}"
            case Attend():
                return self._name(step.op)
        is_matched = self._rewrite.replacements[index].pattern is not None
        return type(step).__name__ if is_matched else self._name(self._graph.ops[index])

    def outline(self) -> Iterator[str]:
        """The steps that work on more than a few rows, without sizes."""
        for index, replacement in self._rewrite.replacements.items():
            if any(view.rows > FEW_ROWS for view in self._graph.ops[index].written):
                yield from (self._step(step, index) for step in replacement.steps if not isinstance(step, Fetch))

    def _operator(self, index: int) -> str:
        return f"#{index} {self._name(self._graph.ops[index])}"

    def _stop(self, part: str, stop: Stop) -> str:
        explained = self._rewrite.matcher.explain(stop)
        if explained is None:
            return f"{part} starts at an argument of the block"
        index, reason = explained
        is_expected = isinstance(self._graph.ops[index].target, Linear | Attention)
        return f"{part} starts after {self._operator(index)}{'' if is_expected else f': {reason}'}"

    def _without_epilogue(self, linear: int) -> Iterator[str]:
        """What became of each operator that reads a Linear's output."""
        rewrite, buffer = self._rewrite, self._graph.ops[linear].written[0].buffer
        if buffer in rewrite.flow.visible:
            yield "no epilogue: the block returns its output"
        for reader in sorted(rewrite.flow.readers[buffer]):
            owners = (index for index, found in rewrite.replacements.items() if reader in found.absorbed)
            owner = reader if reader in rewrite.replacements else next(owners, reader)
            reason = rewrite.misses[owner].get("epilogue") or rewrite.misses[reader].get("epilogue")
            if owner in rewrite.replacements and rewrite.replacements[owner].pattern == "epilogue":
                reason = "another Linear takes it in"
            within = "" if owner == reader else f", which is part of #{owner}"
            yield f"no epilogue: {self._operator(reader)} reads it{within}{f': {reason}' if reason else ''}"

    def _notes(self, index: int) -> Iterator[str]:
        rewrite = self._rewrite
        replacement, op = rewrite.replacements[index], self._graph.ops[index]
        if others := {*replacement.absorbed, replacement.linear} - {index, None}:
            yield "absorbs " + " ".join(f"#{other}" for other in range(index) if other in others)
        yield from (self._stop(part, stop) for part, stop in replacement.stops)
        if replacement.linear == index:
            yield from self._without_epilogue(index)
        if replacement.pattern is not None:
            return
        yield from (f"no {pattern}: {reason}" for pattern, reason in rewrite.misses[index].items())
        if hasattr(op.target, "overloadpacket") and rewrite.matcher.elementwise_output(index) is None:
            has_rule = any(write.expression for write in rewrite.flow.writes[index])
            yield "its output is not one matrix with adjacent columns" if has_rule else NO_RULE

    def plan(self) -> Iterator[str]:
        for index, replacement in self._rewrite.replacements.items():
            yield f"#{index} {'; '.join(self._step(step, index) for step in replacement.steps)}"
            yield from (f"    {note}" for note in dict.fromkeys(self._notes(index)))

    def passes(self) -> Iterator[str]:
        rewrite = self._rewrite
        matches = Counter(replacement.pattern for replacement in rewrite.replacements.values())
        yield ", ".join(f"{name} {changes}" for name, changes in rewrite.changes.items())
        yield "patterns: " + ", ".join(f"{pattern.__name__} {matches[pattern.__name__]}" for pattern in PATTERNS)

    def __str__(self) -> str:
        lines = [f"{self._title}: {count(self._rewrite)}"]
        for title, section in (("Graph", self.graph()), ("Passes", self.passes()), ("Plan", self.plan())):
            lines += [title, *(f"  {line}" for line in section)]
        return "\n".join(lines)


def _is_asked_for() -> bool:
    return os.environ.get("OCTAVO_EXPLAIN", "0") not in ("", "0")


def explain_plan(block: nn.Module, graph: Graph) -> None:
    """For each new plan."""
    if _is_asked_for():
        log.info("Octavo: %s", Dump(block, graph))


def explain_deferral(network: nn.Module, counts: Mapping[str, int], left_to_torch: Mapping[str, int]) -> None:
    """For each new kind of call of a convolutional network, as counted on its check's small picture."""
    if _is_asked_for():
        done, left = (", ".join(f"{n} {name}" for name, n in table.items()) for table in (counts, left_to_torch))
        log.info("Octavo: %s runs as %s. Computed early for: %s.", type(network).__name__, done, left or "nothing")


def explain_refusal(block: nn.Module, reason: str) -> None:
    """It is said once for each class of block and reason."""
    if _is_asked_for() and (type(block), reason) not in _refusals:
        _refusals.add((type(block), reason))
        log.info("Octavo: %s runs unfused, because %s.", type(block).__name__, reason)
