"""What the patterns share: walking back from a matrix along a chain of operators, and that chain as row operations.

A match is the longest chain that a kernel can run, in the kernel's own terms, with views in place of tensors.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...kernels.operands import MOST_OPERANDS, NORMS, Prologue, RowOp
from ..graph import Graph, View
from .dataflow import Dataflow, Grid, Split, Term, Value, require_same
from .replacement import Match, NoMatch, Segments, Stop, in_segments, require
from .semantics import ACTIVATIONS, FLOATS, Write

_CHEAP = frozenset({"copy", "mul", "add"})
_UNARY = _CHEAP | ACTIVATIONS
ON_ROWS = _UNARY | {"mul tensors", "add tensors", *NORMS}

NO_RULE = "no rule covers it, with these arguments and dtypes"

_T = TypeVar("_T")
Node = Value | Term


class Link(NamedTuple):
    term: Term
    other: Any  # the node that the chain does not go through, if the term has two arguments


class Chain(NamedTuple):
    """A root value, and the operations on it in the order that they are done. Copies are only in `absorbed`."""

    root: Value
    links: tuple[Link, ...]
    absorbed: frozenset[int]


def is_dense(columns: np.ndarray) -> bool:
    return np.array_equal(columns, np.arange(len(columns)))


def row_step(rows: np.ndarray, period: int = 1) -> int:
    """The stride from each group of `period` rows to the next. Raises `Split` where the rows stop following it."""
    step = int(rows[period] - rows[0]) if len(rows) > period else 0
    if step < 0:
        raise Split(period)
    require_same(rows == rows[0] + np.arange(len(rows)) // period * step)
    return step


def spans_whole_rows(term: Term) -> bool:
    """Whether a term's columns are whole runs of its operator's last axis, which a norm or RoPE works on."""
    rows, columns = term.places.rows, term.places.columns
    if len(columns) % term.width or (rows % term.width).any():
        return False
    runs = columns.reshape(-1, term.width)
    return bool((runs == runs[:, :1] // term.width * term.width + np.arange(term.width)).all())


def _first_value(node: Node) -> Value:
    """The stored value at the end of a node's first arguments."""
    return node if isinstance(node, Value) else _first_value(node.args[0])


def _is_broadcast(grid: Grid) -> bool:
    return any(len(offsets) > 1 and offsets[0] == offsets[1] for offsets in (grid.rows, grid.columns))


class Matcher:
    """One graph, as patterns see it. `now` is always the index of the operator in whose place the kernel would run."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.flow = graph, Dataflow(graph)
        self.buffers: list[Any] = list(graph.buffers)
        """The graph's, and then those that replacements add. One that is no tensor is None."""

    # Chains

    def _obstacle(self, write: Write, names: frozenset[str]) -> str | None:
        """Why a kernel that has only these operations should not compute what an operator writes."""
        if write.expression is None:
            return NO_RULE
        if missing := set(write.expression.names()) - names:
            return f"this kernel has no {', '.join(sorted(missing))}"
        return "its result is stored anyway" if self.flow.must_materialize(write) else None

    def _expand(self, value: Value, names: frozenset[str]) -> Term | None:
        return self.flow.expand(value, lambda write: not self._obstacle(write, names))

    def _activation_rank(self, node: Node) -> tuple[int, int]:
        """Ranks the arguments of a sum or product, to tell the activations from the operand that is applied to them.

        A norm ranks highest, then a combination of tensors, then a stored matrix, then a broadcast vector. The later
        operator breaks a tie.
        """
        if isinstance(node, Term):
            if node.name in NORMS:
                return 3, node.op_index
            ranks = [self._activation_rank(arg) for arg in node.args]
            best = max(ranks)
            return (max(best[0], 2), node.op_index) if len(ranks) > 1 and best[0] >= 0 else best
        sample = node._replace(grid=node.grid.take(slice(2)))
        if _is_broadcast(sample.grid):
            return -1, 0
        try:
            term = self._expand(sample, ON_ROWS)
        except Split:
            term = None
        return (0, self.flow.last_writer(sample) or 0) if term is None else self._activation_rank(term)

    def _main_first(self, args: tuple) -> tuple:
        return args if self._activation_rank(args[0]) >= self._activation_rank(args[1]) else args[::-1]

    def chains(self, node: Node, names: frozenset[str]) -> list[Chain]:
        """Each way to compute a node from a stored value with these operations, longest first."""
        chains, links, absorbed = [], list[Link](), frozenset[int]()
        while True:
            if isinstance(node, Value):
                chains.append(Chain(node, tuple(reversed(links)), absorbed))
                term = self._expand(node, names)
                if term is None:
                    break
                node = term
            absorbed |= {node.op_index}
            if len(node.args) == 2 and f"{node.name} tensors" not in names:
                break
            args = node.args if node.name == "rope" or len(node.args) == 1 else self._main_first(node.args)
            if node.name != "copy":
                links.append(Link(node, args[1] if len(args) > 1 else None))
            node = args[0]
        require(chains, "this kernel does not have its operation")
        return chains[::-1]

    def explain(self, stop: Stop) -> tuple[int, str] | None:
        """The first operator that a match leaves out, and why. None if the match starts at an argument of the block."""
        writer = self.flow.last_writer(stop.root)
        if writer is None:
            return None
        obstacles = filter(None, (self._obstacle(write, stop.names) for write in self.flow.writes[writer]))
        return writer, stop.refusal or next(obstacles, "it writes only some columns, or in another layout")

    def longest(self, node: Node, names: frozenset[str], match: Callable[[Chain], Match[_T]]) -> Match[_T]:
        """The match of the longest chain for which `match` raises no `NoMatch`."""
        refusal = None
        for chain in self.chains(node, names):
            try:
                return dataclasses.replace(match(chain), stop=Stop(chain.root, names, refusal))
            except NoMatch as error:
                refusal = str(error)
        raise NoMatch(refusal)

    def require_readable(self, chain: Chain, now: int) -> None:
        """A chain's root must be floats that will still be there, once the operators that it absorbs are gone."""
        buffer = chain.root.grid.buffer
        require(self.buffers[buffer].dtype in FLOATS and buffer not in self.flow.retyped, "an input is not floats")
        require(self.flow.overwriters(chain.root, now) <= chain.absorbed, "an input is overwritten before its use")

    # Views

    def view(self, grid: Grid, shape: tuple[int, ...], stride: tuple[int, ...]) -> Any:
        return View(grid.buffer, shape, stride, int(grid.rows[0]), self.buffers[grid.buffer].dtype)

    def matrix(self, grid: Grid) -> Any:
        """A grid with dense columns as a view. Raises `Split` if its rows are not evenly spaced."""
        rows, width = len(grid.rows), len(grid.columns)
        return self.view(grid, (rows, width), (row_step(grid.rows) if rows > 1 else width, 1))

    # Row operations

    def _operand(self, name: str, now: int, chain: Chain) -> Match[RowOp]:
        """A product or a sum, from the chain of its other argument."""
        grid = chain.root.grid
        width = int(grid.columns[-1]) + 1
        repeat, rest = divmod(len(grid.columns), width)
        is_even = repeat and not rest and np.array_equal(grid.columns, np.arange(len(grid.columns)) // repeat)
        require(is_even, "an operand's columns are neither adjacent nor evenly repeated")
        self.require_readable(chain, now)
        changes = grid.rows != grid.rows[0]
        period = int(changes.argmax()) if changes.any() else len(grid.rows)
        step, groups = row_step(grid.rows, period), -(-len(grid.rows) // period)
        through = tuple(RowOp(link.term.name, link.term.value) for link in chain.links)
        operand = self.view(grid, (groups, width), (step or width, 1))
        return Match(RowOp(name, 0.0, operand, period if groups > 1 else 1, through), (chain.root,), chain.absorbed)

    def row_ops(self, chain: Chain, now: int, on_operands: frozenset[str] = _UNARY) -> Match[tuple[View, Prologue]]:
        """A chain as a stored matrix and the operations on its rows. Operands may go through `on_operands` first."""
        norms = [link.term for link in chain.links if link.term.name in NORMS]
        columns = chain.root.grid.columns
        require(is_dense(columns), "its input's columns are not adjacent")
        require(len(norms) <= 1, "a kernel does only one norm")
        self.require_readable(chain, now)
        is_whole = all(norm.width == len(columns) and spans_whole_rows(norm) for norm in norms)
        require(is_whole, "the norm is not over exactly one row")
        ops, reads, absorbed = [], [chain.root], chain.absorbed
        for term, other in chain.links:
            if other is None:
                ops.append(RowOp(term.name, term.value))
                continue
            is_small = _is_broadcast(_first_value(other).grid)  # then its activation is left to torch
            names = on_operands & _CHEAP if is_small else on_operands
            operand = self.longest(other, names, partial(self._operand, term.name, now))
            require(len(reads) <= MOST_OPERANDS, f"a kernel reads only {MOST_OPERANDS} operands")
            ops.append(operand.work)
            reads += operand.reads
            absorbed |= operand.absorbed
        return Match((self.matrix(chain.root.grid), Prologue(tuple(ops))), tuple(reads), absorbed)

    def rows(self, node: Node, now: int) -> Match[tuple[View, Prologue]]:
        """The `row_ops` of a node's longest chain."""
        return self.longest(node, ON_ROWS, partial(self.row_ops, now=now))

    # Outputs

    def elementwise_output(self, index: int) -> Grid | None:
        """What an operator writes, if that is one matrix with adjacent columns and a rule describes it."""
        writes = self.flow.writes[index]
        if len(writes) != 1 or writes[0].expression is None:
            return None
        out = writes[0].view
        return Grid.of(out) if out.numel and out.stride[-1:] == (1,) else None

    def on_output(self, index: int, out: Grid, match: Callable[[Term, Grid], Match[Any]], **limit: int) -> Segments:
        """Match how each segment of an operator's output is computed. `match` also gets that segment."""

        def segment(rows: slice) -> Match[Any]:
            part = out.take(rows)
            term = self.flow.expand(Value(part, index + 1), lambda _: True)
            if term is None:
                raise NoMatch("its output's layout cannot be followed")
            found = match(term, part)
            changed = (value for value in found.reads if index in self.flow.overwriters(value, index + 1))
            require(all(value.grid.same_as(part) for value in changed), "it writes over other rows of its own input")
            return found

        return in_segments(len(out.rows), segment, **limit)
