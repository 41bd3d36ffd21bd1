"""Following a matrix of values back to the operator that wrote them, through any views, slices and in-place writes.

A matrix is a grid of addresses: an array of row offsets plus an array of column offsets. Tracing it through an
operator is integer arithmetic on those two arrays, so a batch, a frame, a segment or a head needs no case of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..graph import Graph, Linear, View, views_in
from .semantics import Expression, Write, writes_of

Offsets = NDArray[np.int64]


class Split(Exception):
    """The rows before `at` and those from it on must be looked at separately."""

    def __init__(self, at: int) -> None:
        self.at = at


def require_same(flags: NDArray[np.bool_]) -> None:
    """Raise `Split` at the first row whose flag differs from the first row's."""
    if (changes := flags != flags[0]).any():
        raise Split(int(changes.argmax()))


def _offsets(shape: tuple[int, ...], stride: tuple[int, ...]) -> Offsets:
    offsets = np.zeros(1, np.int64)
    for size, step in zip(shape, stride, strict=True):
        offsets = (offsets[:, None] + np.arange(size) * step).ravel()
    return offsets


def _divmod(offsets: Offsets, base: int) -> tuple[Offsets, Offsets]:
    quotient = offsets // base  # several times as fast as numpy's divmod
    return quotient, offsets - quotient * base


class Grid(NamedTuple):
    """Element (r, c) of the matrix is element `rows[r] + columns[c]` of the buffer."""

    buffer: int
    rows: Offsets
    columns: Offsets

    @classmethod
    def of(cls, view: View, column_axes: int = 1) -> "Grid":
        rows = _offsets(view.shape[:-column_axes], view.stride[:-column_axes]) + view.offset
        return cls(view.buffer, rows, _offsets(view.shape[-column_axes:], view.stride[-column_axes:]))

    def take(self, rows: slice) -> "Grid":
        return self._replace(rows=self.rows[rows])

    def same_as(self, other: "Grid") -> bool:
        return self.buffer == other.buffer and all(map(np.array_equal, self[1:], other[1:]))


class _Coordinates:
    """Where the elements of a grid lie along the axes of a view of the same buffer.

    An address is written as digits, with the view's strides as place values. That needs each stride to divide the
    next larger one, and no carry when a row's digits are added to a column's. Otherwise `known` is false.
    """

    def __init__(self, grid: Grid, view: View) -> None:
        self.known = False
        self.inside = np.ones(len(grid.rows), bool)  # rows that lie wholly in the view
        self.outside = np.zeros(len(grid.rows), bool)  # rows that lie wholly apart from it
        self._indices: dict[int, tuple[Offsets, Offsets]] = {}
        # From the smallest stride up, peel one digit off each address, and compare it with the view's extent.
        axes = sorted((axis for axis, size in enumerate(view.shape) if size > 1), key=view.stride.__getitem__)
        places = [(axis, view.stride[axis], view.shape[axis]) for axis in axes]
        if not places or places[0][1] != 1:
            places.insert(0, (-1, 1, 1))
        rows, columns, offset = grid.rows, grid.columns, view.offset
        for (axis, stride, size), above in zip(places, [*places[1:], None], strict=True):
            if above is None:
                row_digit, column_digit, first = rows, columns, offset
            else:
                if stride == 0 or above[1] == 0 or above[1] % stride:
                    return
                base = above[1] // stride
                (rows, row_digit), (columns, column_digit) = _divmod(rows, base), _divmod(columns, base)
                offset, first = divmod(offset, base)
                if row_digit.max() + column_digit.max() >= base or first + size > base:
                    return
            index = row_digit - first
            low, high = index + column_digit.min(), index + column_digit.max()
            self.inside &= (low >= 0) & (high < size)
            self.outside |= (high < 0) | (low >= size)
            self._indices[axis] = index, column_digit
        self._indices.pop(-1, None)
        self._grid, self.known = grid, True

    def within(self, operand: View) -> Grid:
        """The same positions in another view of that shape."""
        rows, columns = np.full_like(self._grid.rows, operand.offset), np.zeros_like(self._grid.columns)
        for axis, (row_index, column_index) in self._indices.items():
            if stride := operand.stride[axis]:
                rows += row_index * stride
                columns += column_index * stride
        return Grid(operand.buffer, rows + columns[0], columns - columns[0])


class Value(NamedTuple):
    """What a grid holds just before the operator at `op_index` runs."""

    grid: Grid
    op_index: int

    @classmethod
    def of(cls, view: View, index: int) -> "Value":
        return cls(Grid.of(view if view.shape else view.laid_out((1,), (1,))), index)


class Term(NamedTuple):
    """An `Expression` for some rows of an operator's output."""

    name: str
    args: tuple  # of values and terms
    value: Any
    op_index: int
    places: Grid  # the elements' places in that output, were it dense
    width: int  # of that output's last axis


class Dataflow:
    """Who writes and who reads each buffer of a graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.writes = [writes_of(op, graph.buffers) for op in graph.ops]
        self._writers: dict[int, list[tuple[int, Write]]] = defaultdict(list)
        self.readers: dict[int, set[int]] = defaultdict(set)
        self.retyped: set[int] = set()  # buffers that are also used with another dtype, so that offsets do not compare
        for index, op in enumerate(graph.ops):
            for write in self.writes[index]:
                if write.view.numel:
                    self._writers[write.view.buffer].append((index, write))
            for view in views_in((op.args, op.kwargs)):
                self.readers[view.buffer].add(index)
        for view in views_in((graph.result, [(op.args, op.kwargs) for op in graph.ops])):
            if view.dtype != graph.buffers[view.buffer].dtype:
                self.retyped.add(view.buffer)
        self._arguments = {buffer for buffer, _ in graph.inputs}
        self.visible = {view.buffer for view in views_in(graph.result)} | self._arguments
        returned = self.sources_of_views(graph.result, len(graph.ops))
        self._returned = {id(write) for index in returned for write in self.writes[index]}  # and not overwritten

    def _overlapping(self, grid: Grid, start: int, stop: int) -> Iterator[tuple[int, Write, _Coordinates]]:
        """The writes of a range of operators that may touch a grid, latest first."""
        for index, write in reversed(self._writers[grid.buffer]):
            if start <= index < stop:
                where = _Coordinates(grid, write.view)
                where.known &= grid.buffer not in self.retyped
                if not (where.known and where.outside.all()):
                    yield index, write, where

    def writers_of(self, buffer: int) -> list[int]:
        """The operators that write any part of a buffer."""
        return [index for index, _ in self._writers[buffer]]

    def last_writer(self, value: Value) -> int | None:
        return next(self.sources(value), None)

    def sources(self, value: Value) -> Iterator[int]:
        """The operators that may have written what a value holds."""
        writers = self._writers[value.grid.buffer]
        if len(writers) == 1:
            yield from (index for index, _ in writers if index < value.op_index)
            return
        covered = np.zeros(len(value.grid.rows), bool)
        for index, _, where in self._overlapping(value.grid, 0, value.op_index):
            if not (where.known and (covered | where.outside).all()):  # or later writes have replaced all of it
                yield index
            if where.known and np.logical_or(covered, where.inside, out=covered).all():
                return

    def sources_of_views(self, views: Any, index: int) -> set[int]:
        """The operators before `index` that may have written what the views in a nest hold."""
        found: set[int] = set()
        for view in views_in(views):
            writers = [writer for writer in self.writers_of(view.buffer) if writer < index]
            found.update(writers if len(writers) < 2 or not view.numel else self.sources(Value.of(view, index)))
        return found

    def overwriters(self, value: Value, until: int) -> set[int]:
        """The operators that may change a value before the operator `until` runs."""
        return {index for index, _, _ in self._overlapping(value.grid, value.op_index, until)}

    def must_materialize(self, write: Write) -> bool:
        """Whether a result must be stored anyway, so that computing it again in its readers would gain nothing."""
        readers = [self.graph.ops[index].target for index in self.readers[write.view.buffer]]
        shared = len(readers) > 1 and not all(isinstance(target, Linear) for target in readers)
        is_visible = write.view.buffer in self._arguments or id(write) in self._returned
        return is_visible or (shared and _adds_whole_tensors(write.expression))

    def expand(self, value: Value, wanted: Callable[[Write], bool]) -> Term | None:
        """How a value was computed, if that is known and `wanted`. Raises `Split` if its rows differ in that."""
        if not any(write.expression and wanted(write) for _, write in self._writers[value.grid.buffer]):
            return None
        for index, write, where in self._overlapping(value.grid, 0, value.op_index):
            if not where.known or write.expression is None or not wanted(write):
                return None
            if not (where.inside | where.outside).all():
                return None
            require_same(where.inside)
            places = where.within(View.dense(-1, write.view.shape, write.view.dtype))
            return _term(write.expression, where, index, places, write.view.shape[-1] if write.view.shape else 1)
        return None


def _term(node: Any, where: _Coordinates, index: int, places: Grid, width: int) -> Any:
    if isinstance(node, View):
        return Value(where.within(node), index)
    args = tuple(_term(arg, where, index, places, width) for arg in node.args)
    return Term(node.name, args, node.value, index, places, width)


def _adds_whole_tensors(expression: Expression | None) -> bool:
    if expression is None or expression.name != "add" or len(expression.args) != 2:
        return False
    views = [arg for arg in expression.args if isinstance(arg, View)]
    return all(stride or size == 1 for view in views for size, stride in zip(view.shape, view.stride, strict=True))
