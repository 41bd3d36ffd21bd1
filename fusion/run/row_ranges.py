"""Steps that treat each token alone, restricted to a range of their rows."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...kernels.operands import Epilogue, HeadOps, Prologue, RowOp
from ..graph import View
from .linear_step import FusedLinear
from .steps import Pass, Step

Relocate = Callable[[View], View]


class Access(NamedTuple):
    """A view that a step reads or writes."""

    view: View
    first_row: int | None  # the step's row that the view's first row belongs to; None if its rows are not the step's
    is_write: bool = False

    def stays_in_its_rows(self, buffer: View, rows: int) -> bool:
        """Whether, with the buffer taken as a dense matrix of `rows` rows, the step's row r touches only row r."""
        view, (width, rest) = self.view, divmod(buffer.numel, rows)
        if self.first_row is None or rest or view.dtype != buffer.dtype or not buffer.is_dense:
            return False
        column = view.offset - self.first_row * width
        extent = 1 + sum((size - 1) * step for size, step in zip(view.shape[1:], view.stride[1:], strict=True))
        return (view.shape[0] == 1 or view.stride[0] == width) and 0 <= column <= width - extent


def as_matrix(view: View) -> View:
    """A dense view as [rows, last axis]."""
    return view.laid_out((view.rows, view.shape[-1]), (view.shape[-1], 1))


def _take(view: Any, start: int, stop: int) -> Any:
    return view and view.laid_out((stop - start, *view.shape[1:]), view.stride, start * view.stride[0])


def _row_operands(ops: tuple[RowOp, ...]) -> Iterator[tuple[Any, int]]:
    """Each operand, with the number of rows that one of its own rows serves; 0 for all."""
    for op in ops:
        operand: Any = op.operand
        if operand is not None:
            yield operand, op.period if operand.shape[0] > 1 else 0


def _reads(x: View, work: Any, first: int) -> Iterator[Access]:
    yield Access(x, first)
    if isinstance(work, HeadOps):
        views: list[tuple[Any, int | None]] = [(work.gain, None), (work.rope, first)]
    else:
        views = [(work.head, first), *((view, first if rows == 1 else None) for view, rows in _row_operands(work.ops))]
    yield from (Access(view, row) for view, row in views if view is not None)


def _outputs(step: FusedLinear) -> list[tuple[slice, Any]]:
    result: Any = as_matrix(step.result)
    return step.outputs or [(slice(0, step.result.rows), Epilogue(out=result))]


def _first_row(out: View) -> int:
    return out.offset // out.stride[0]


def token_count(step: Step, buffers: list[Any]) -> int | None:
    """The number of rows of a step that can run on a range of them; None for any other step."""
    if type(step) is FusedLinear:
        return step.result.rows if step.outputs or step.result.is_dense else None
    if type(step) is Pass:
        outs = [out for _, _, out in step.segments]
        counts = {buffers[out.buffer].numel // out.stride[0] if out.stride[0] else None for out in outs}
        return counts.pop() if len(counts) == 1 else None
    return None


def accesses(step: Step) -> Iterator[Access]:
    """All that a step with a `token_count` reads and writes."""
    if isinstance(step, Pass):
        for x, work, out in step.segments:
            yield from _reads(x, work, _first_row(out))
            yield Access(out, _first_row(out), is_write=True)
        return
    assert isinstance(step, FusedLinear), "no other step has a token count"
    for rows, (x, prologue) in step.inputs:
        yield from _reads(x, prologue, rows.start)
    for rows, epilogue in _outputs(step):
        yield Access(epilogue.out, rows.start, is_write=True)
        views = (epilogue.residual, rows.start), (epilogue.gate, None)
        yield from (Access(view, row) for view, row in views if view is not None)


def _op_range(op: RowOp, start: int, stop: int) -> RowOp:
    operand: Any = op.operand
    if operand is None or operand.shape[0] == 1:
        return op
    return op._replace(operand=_take(operand, start // op.period, -(-stop // op.period)))


def _pieces(work: Any, start: int, stop: int) -> Iterator[tuple[int, int, Any]]:
    """A prologue or `HeadOps` for a segment's rows `start` to `stop`, in as few pieces as the kernels allow.

    A kernel counts an operand's groups from its own first row, so a piece that starts inside a group ends with it.
    """
    while start < stop:
        if isinstance(work, HeadOps):
            yield start, stop, work._replace(rope=_take(work.rope, start, stop))
            return
        periods = [period for _, period in _row_operands(work.ops) if period and start % period]
        end = min([stop, *(start - start % period + period for period in periods)])
        yield start, end, Prologue(tuple(_op_range(op, start, end) for op in work.ops), _take(work.head, start, end))
        start = end


def _relocated(work: Any, relocate: Relocate) -> Any:
    if isinstance(work, View):
        return relocate(work)
    if not isinstance(work, tuple):
        return work
    parts = [_relocated(part, relocate) for part in work]
    return work._make(parts) if hasattr(work, "_make") else tuple(parts)


def _within(first: int, count: int, rows: range) -> tuple[int, int]:
    """The part of a segment that lies in `rows`, counted from the segment's first row. It may be empty."""
    return max(rows.start - first, 0), min(rows.stop - first, count)


def pass_on(step: Pass, rows: range, relocate: Relocate) -> Pass | None:
    """The step for these rows alone, with each view put through `relocate`; None if it has no work there."""
    segments = [
        _relocated((_take(x, start, stop), piece, _take(out, start, stop)), relocate)
        for x, work, out in step.segments
        for start, stop, piece in _pieces(work, *_within(_first_row(out), out.shape[0], rows))
    ]
    return Pass(segments) if segments else None


def linear_on(step: FusedLinear, rows: range, relocate: Relocate) -> FusedLinear | None:
    """As `pass_on`. The new step always has an epilogue that says where its output goes."""
    inputs, outputs = [], []
    for segment, (x, prologue) in step.inputs:
        shift = segment.start - rows.start
        for start, stop, piece in _pieces(prologue, *_within(segment.start, x.shape[0], rows)):
            inputs.append((slice(start + shift, stop + shift), _relocated((_take(x, start, stop), piece), relocate)))
    for segment, epilogue in _outputs(step):
        shift, (start, stop) = segment.start - rows.start, _within(segment.start, epilogue.out.shape[0], rows)
        if start < stop:
            out, residual = (_take(view, start, stop) for view in (epilogue.out, epilogue.residual))
            piece = _relocated(epilogue._replace(out=out, residual=residual), relocate)
            outputs.append((slice(start + shift, stop + shift), piece))
    result = View.dense(step.result.buffer, (len(rows), step.result.shape[-1]), step.result.dtype)
    return FusedLinear(step.part, inputs, outputs, result, step.device) if outputs else None
