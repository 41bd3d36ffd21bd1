"""Matching what feeds a matrix onto our kernels: a prologue, a GEMM's epilogue, or the pass over queries and keys.

Each matcher walks back from the matrix as far as operators are known, and keeps the longest chain that its kernel can
run. The result is the kernel's own description of the work, with views in place of tensors.

A prologue is the element-wise work and norm before a Linear, which its quantizer does. An epilogue is the gate and the
residual after it, which its GEMM does. A segment is a run of rows that one launch covers, such as a batch entry.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ...kernels.operands import MOST_OPERANDS, NORMS, Epilogue, HeadOps, Prologue, RowOp
from ..graph import Linear, View
from .dataflow import Dataflow, Grid, Split, Term, Value, require_same
from .semantics import FLOATS, Write

_CHEAP = frozenset({"copy", "mul", "add"})
_UNARY = _CHEAP | {"gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "relu", "clamp", "finite"}
_ON_ROWS = _UNARY | {"mul tensors", "add tensors", *NORMS}
_ON_HEADS = frozenset({"copy", "mul tensors", "rms_norm", "rope tensors"})
_MOST_SEGMENTS = 64

_T = TypeVar("_T")
Node = Value | Term


@dataclass(frozen=True)
class Match(Generic[_T]):
    """A kernel's arguments, the stored values that it reads, and the recorded operators that it makes unnecessary."""

    work: _T
    reads: tuple[Value, ...]
    absorbed: frozenset[int]


class _Link(NamedTuple):
    term: Term
    other: Node | None  # the argument that the chain does not go through


class _Chain(NamedTuple):
    """A root value, and the operations on it in the order that they are done. Copies are only in `absorbed`."""

    root: Value
    links: tuple[_Link, ...]
    absorbed: frozenset[int]


def in_segments(
    rows: int, match: Callable[[slice], _T | None], most: int = _MOST_SEGMENTS
) -> list[tuple[slice, _T]] | None:
    """Match all the rows, in as few runs as `Split` allows. None if a run has no match, or there are too many."""
    pending, found = [slice(0, rows)], list[tuple[slice, _T]]()
    while pending and len(pending) + len(found) <= most:
        span = pending.pop()
        try:
            matched = match(span)
        except Split as split:
            pending += [slice(span.start + split.at, span.stop), slice(span.start, span.start + split.at)]
            continue
        if matched is None:
            return None
        found.append((span, matched))
    return None if pending else found


def _is_dense(columns: np.ndarray) -> bool:
    return np.array_equal(columns, np.arange(len(columns)))


def _row_step(rows: np.ndarray, period: int = 1) -> int:
    """The stride from each group of `period` rows to the next. Raises `Split` where the rows stop following it."""
    step = int(rows[period] - rows[0]) if len(rows) > period else 0
    if step < 0:
        raise Split(period)
    require_same(rows == rows[0] + np.arange(len(rows)) // period * step)
    return step


def _spans_whole_rows(term: Term) -> bool:
    """Whether a term's columns are whole runs of its operator's last axis, which a norm or RoPE works on."""
    rows, columns = term.places.rows, term.places.columns
    if len(columns) % term.width or (rows % term.width).any():
        return False
    runs = columns.reshape(-1, term.width)
    return bool((runs == runs[:, :1] // term.width * term.width + np.arange(term.width)).all())


def _leaf(node: Node) -> Value:
    """The stored value at the end of a node's first arguments."""
    return node if isinstance(node, Value) else _leaf(node.args[0])


def _is_broadcast(grid: Grid) -> bool:
    return any(len(offsets) > 1 and offsets[0] == offsets[1] for offsets in (grid.rows, grid.columns))


class Patterns:
    """The matchers for one graph. `now` is always the time at which the fused kernel would run."""

    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow

    # Walking back

    def _expand(self, value: Value, names: frozenset[str]) -> Term | None:
        """How a value was computed, if only from these operations and it need not be stored anyway."""

        def wanted(write: Write) -> bool:
            return names.issuperset(write.expression.names()) and not self.flow.is_stream(write)  # type: ignore[union-attr]

        return self.flow.expand(value, wanted)

    def _promise(self, node: Node) -> tuple[int, int]:
        """Ranks the arguments of a sum or product, to tell the activations from the operand that is applied to them.

        A norm ranks highest, then a combination of tensors, then a stored matrix, then a broadcast vector. The later
        operator breaks a tie.
        """
        if isinstance(node, Term):
            if node.name in NORMS:
                return 3, node.time
            promises = [self._promise(arg) for arg in node.args]
            best = max(promises)
            return (max(best[0], 2), node.time) if len(promises) > 1 and best[0] >= 0 else best
        sample = node._replace(grid=node.grid.take(slice(2)))
        if _is_broadcast(sample.grid):
            return -1, 0
        try:
            term = self._expand(sample, _ON_ROWS)
        except Split:
            term = None
        return (0, self.flow.last_writer(sample) or 0) if term is None else self._promise(term)

    def _chains(self, node: Node, names: frozenset[str]) -> list[_Chain]:
        """Each way to compute a node from a stored value, longest first."""
        chains, links, absorbed = [], list[_Link](), frozenset[int]()
        while True:
            if isinstance(node, Value):
                chains.append(_Chain(node, tuple(reversed(links)), absorbed))
                term = self._expand(node, names)
                if term is None:
                    break
                node = term
            absorbed |= {node.time}
            if len(node.args) == 2 and f"{node.name} tensors" not in names:
                break
            args = node.args if node.name == "rope" or len(node.args) == 1 else self._main_first(node.args)
            if node.name != "copy":
                links.append(_Link(node, args[1] if len(args) > 1 else None))
            node = args[0]
        return chains[::-1]

    def _main_first(self, args: tuple) -> tuple:
        return args if self._promise(args[0]) >= self._promise(args[1]) else args[::-1]

    def _usable(self, chain: _Chain, now: int) -> bool:
        """Whether a chain's root is floats that will still be there, once the operators that it absorbs are gone."""
        buffer = chain.root.grid.buffer
        floats = self.flow.graph.buffers[buffer].dtype in FLOATS and buffer not in self.flow.retyped
        return floats and self.flow.overwriters(chain.root, now) <= chain.absorbed

    def _view(self, grid: Grid, shape: tuple[int, ...], stride: tuple[int, ...]) -> Any:
        return View(grid.buffer, shape, stride, int(grid.rows[0]), self.flow.graph.buffers[grid.buffer].dtype)

    def matrix(self, grid: Grid) -> Any:
        """A grid with dense columns as a view. Raises `Split` if its rows are not evenly spaced."""
        rows, width = len(grid.rows), len(grid.columns)
        return self._view(grid, (rows, width), (_row_step(grid.rows) if rows > 1 else width, 1))

    # Prologues and row passes

    def _operand(self, name: str, node: Node, now: int, names: frozenset[str]) -> Match[RowOp] | None:
        """The other argument of a product or a sum. An activation of a few values is left to torch."""
        for chain in self._chains(node, names & _CHEAP if _is_broadcast(_leaf(node).grid) else names):
            grid = chain.root.grid
            width = int(grid.columns[-1]) + 1
            repeat = len(grid.columns) // width
            if not repeat or not np.array_equal(grid.columns, np.arange(len(grid.columns)) // repeat):
                continue
            if len(grid.columns) % width or not self._usable(chain, now):
                continue
            changes = grid.rows != grid.rows[0]
            period = int(changes.argmax()) if changes.any() else len(grid.rows)
            step, groups = _row_step(grid.rows, period), -(-len(grid.rows) // period)
            through = tuple(RowOp(link.term.name, link.term.value) for link in chain.links)
            operand = self._view(grid, (groups, width), (step or width, 1))
            return Match(RowOp(name, 0.0, operand, period if groups > 1 else 1, through), (chain.root,), chain.absorbed)
        return None

    def _row_ops(self, chain: _Chain, now: int, operand_names: frozenset[str]) -> Match[tuple[View, Prologue]] | None:
        """A chain as a prologue, if the kernel can run it: dense columns, and at most one norm, over whole rows."""
        norms = [link.term for link in chain.links if link.term.name in NORMS]
        columns = chain.root.grid.columns
        if not _is_dense(columns) or len(norms) > 1 or not self._usable(chain, now):
            return None
        if any(norm.width != len(columns) or not _spans_whole_rows(norm) for norm in norms):
            return None
        ops, reads, absorbed = [], [chain.root], chain.absorbed
        for term, other in chain.links:
            if other is None:
                ops.append(RowOp(term.name, term.value))
                continue
            operand = self._operand(term.name, other, now, operand_names)
            if operand is None or len(reads) > MOST_OPERANDS:
                return None
            ops.append(operand.work)
            reads += operand.reads
            absorbed |= operand.absorbed
        return Match((self.matrix(chain.root.grid), Prologue(tuple(ops))), tuple(reads), absorbed)

    def rows(self, node: Node, now: int) -> Match[tuple[View, Prologue]] | None:
        """A matrix as a stored one and the operations on its rows."""
        matches = (self._row_ops(chain, now, _UNARY) for chain in self._chains(node, _ON_ROWS))
        return next(filter(None, matches), None)

    def prologue(self, value: Value, now: int) -> Match[tuple[View, Prologue]] | None:
        """As `rows`, and also for two matrices that were joined side by side."""
        writer = self.flow.last_writer(value)
        parts = [] if writer is None else self.flow.writes[writer]
        if len(parts) != 2 or any(part.expression is None or part.expression.name != "copy" for part in parts):
            return self.rows(value, now)
        grid, seam = value.grid, parts[0].view.shape[-1]
        if not _is_dense(grid.columns) or seam + parts[1].view.shape[-1] != len(grid.columns):
            return self.rows(value, now)
        head = self.rows(value._replace(grid=grid._replace(columns=grid.columns[:seam])), now)
        body = self.rows(value._replace(grid=Grid(grid.buffer, grid.rows + seam, grid.columns[:-seam])), now)
        if head is None or body is None or head.work[1].ops or not (head.absorbed and body.absorbed):
            return self.rows(value, now)
        x, prologue = body.work
        return Match((x, prologue._replace(head=head.work[0])), head.reads + body.reads, head.absorbed | body.absorbed)  # type: ignore[arg-type]

    # Epilogues

    def epilogue(self, term: Term, out: Grid, now: int) -> Match[tuple[int, slice, Epilogue]] | None:
        """`out = linear * gate + residual`: the Linear's time, the rows of its output, and the epilogue."""
        chains = self._chains(term, _ON_ROWS)
        writer = self.flow.last_writer(chains[0].root) if chains else None
        if writer is None:
            return None
        linear = self.flow.graph.ops[writer]
        if not isinstance(linear.target, Linear) or not linear.target.quantized:
            return None
        match = self._row_ops(chains[0], now, frozenset({"copy"}))
        if match is None:
            return None
        y, (ops, _) = match.work
        width, names = linear.written[0].shape[-1], [op.name for op in ops]
        whole_rows = y.shape[1] == y.stride[0] == width and y.offset % width == 0
        plain_operands = all(op.operand is not None and not op.through and op.operand.shape[1] == width for op in ops)
        if names not in (["mul"], ["add"], ["mul", "add"]) or not whole_rows or not plain_operands:
            return None
        gate = residual = None
        operands: list[Any] = [op.operand for op in ops]
        if names[0] == "mul":
            if operands[0].shape[0] > 1:  # a GEMM takes one gate, so each group of rows gets a launch
                raise Split(ops[0].period)
            gate = operands[0].laid_out((width,), (1,))
        if names[-1] == "add":
            residual = operands[-1]
        target = self.matrix(out)
        if any(view.dtype != y.dtype or view.shape != y.shape for view in (target, residual or target)):
            return None
        rows = slice(y.offset // width, y.offset // width + y.shape[0])
        epilogue = Epilogue(gate=gate, out=target, residual=residual)
        return Match((writer, rows, epilogue), match.reads[1:], match.absorbed)

    # Queries, keys and values

    def without_repeats(self, value: Value, dim: int) -> tuple[Value, int]:
        """Keys or values with each run of identical adjacent heads cut to one, and the length of those runs."""
        heads = value.grid.columns.reshape(-1, dim)

        def run_length(rows: slice) -> int:
            source = self._chains(value._replace(grid=value.grid.take(rows)), frozenset({"copy"}))[0].root
            columns = source.grid.columns.reshape(-1, dim)
            length = int((columns[:, 0] == 0).sum())
            even = len(columns) % length == 0 and np.array_equal(columns, columns[::length].repeat(length, 0))
            return length if even else 1

        lengths = {length for _, length in in_segments(len(value.grid.rows), run_length) or ()}
        length = lengths.pop() if len(lengths) == 1 else 1
        return value._replace(grid=value.grid._replace(columns=heads[::length].ravel())), length

    def _gain(self, node: Node, dim: int, now: int) -> Match[tuple[Any, float]] | None:
        """An RMS norm's weight, for one head or for all, and a constant that is added to it, as in `1 + weight`."""
        for chain in self._chains(node, frozenset({"copy", "add"})):
            _, rows, columns = grid = chain.root.grid
            width = int(columns.max()) + 1
            tiled = width in (dim, len(columns)) and np.array_equal(columns, np.arange(len(columns)) % width)
            if tiled and (rows == rows[0]).all() and self._usable(chain, now):
                offset = sum(link.term.value for link in chain.links)
                return Match((self._view(grid, (width,), (1,)), offset), (chain.root,), chain.absorbed)
        return None

    def _rope(self, link: _Link, dim: int) -> Match[Any] | None:
        """RoPE's rotation matrices, as a view [tokens, heads or 1, pairs, 2, 2]."""
        table: Any = link.other
        rows, starts = table.grid.rows, table.grid.columns[::dim]
        pairs, stride, _ = link.term.value
        step = int(starts[1]) if len(starts) > 1 else 0
        if link.term.width != dim or not _spans_whole_rows(link.term):
            return None
        if not np.array_equal(starts, np.arange(len(starts)) * step):
            return None
        shape = (len(rows), len(starts) if step else 1, pairs, 2, 2)
        matrices = self._view(table.grid, shape, (_row_step(rows), step, *stride))
        return Match(matrices, (Value(Grid.of(matrices, 4), table.time),), frozenset())

    def _head_ops(self, chain: _Chain, dim: int, now: int) -> Match[tuple[View, HeadOps]] | None:
        """A chain as `norm_rope` runs it: an RMS norm, its weight, and RoPE, each optional but in that order."""
        links, columns = list(chain.links), chain.root.grid.columns
        if not _is_dense(columns) or not self._usable(chain, now):
            return None
        ops, parts = HeadOps(dim), list[Match[Any]]()
        if links and links[0].term.name == "rms_norm":
            norm = links.pop(0).term
            if norm.width not in (dim, len(columns)) or not _spans_whole_rows(norm):
                return None
            ops = ops._replace(norm_width=norm.width, eps=norm.value)
        if links and links[0].term.name == "mul" and links[0].other is not None:
            gain = self._gain(links.pop(0).other, dim, now)  # type: ignore[arg-type]
            if gain is None:
                return None
            parts.append(gain)
            ops = ops._replace(gain=gain.work[0], gain_offset=gain.work[1])
        if links and links[0].term.name == "rope":
            split_half = links[0].term.value.split_half
            rope = self._rope(links.pop(0), dim)
            if rope is None:
                return None
            parts.append(rope)
            ops = ops._replace(rope=rope.work, split_half=split_half)
        if links:
            return None
        reads = (chain.root, *(value for part in parts for value in part.reads))
        absorbed = chain.absorbed.union(*(part.absorbed for part in parts))
        return Match((self.matrix(chain.root.grid), ops), reads, absorbed)

    def heads(self, value: Value, dim: int, now: int) -> Match[tuple[View, HeadOps]] | None:
        """Queries, keys or values [tokens, heads * dim] as a stored matrix, and the norm and RoPE on it."""
        return next(filter(None, (self._head_ops(chain, dim, now) for chain in self._chains(value, _ON_HEADS))), None)
