"""A quantized Linear with its prologue and epilogue, replaced by a `FusedLinear`.

The prologue is the element-wise work and norm before it, which its quantizer does. The epilogue is the gate and the
residual after it, which its GEMM does.
"""

import contextlib
from functools import partial
from typing import Any

from ...kernels.operands import Epilogue, Prologue
from ..graph import Linear, Op, View
from ..run.linear_step import FusedLinear
from .dataflow import Grid, Split, Term, Value
from .matcher import ON_ROWS, Matcher, is_dense
from .replacement import Match, NoMatch, Replacement, in_segments, require

_MOST_GEMMS = 6  # for one output; with more segments, one GEMM and a pass for the gates cost less


def is_quantized(op: Op) -> bool:
    return isinstance(op.target, Linear) and op.target.quantized


def _side_by_side(matcher: Matcher, value: Value, now: int) -> Match[tuple[View, Prologue]]:
    """`cat((head, ops(x)), -1)`, as where one Linear takes both the attention's and the MLP's result."""
    writer = matcher.flow.last_writer(value)
    parts = [] if writer is None else matcher.flow.writes[writer]
    is_cat = len(parts) == 2 and all(part.expression and part.expression.name == "copy" for part in parts)
    require(is_cat, "it is not two matrices joined")
    grid, (seam, rest) = value.grid, (part.view.shape[-1] for part in parts)
    require(is_dense(grid.columns) and seam + rest == len(grid.columns), "they are not joined side by side")
    head = matcher.rows(value._replace(grid=grid._replace(columns=grid.columns[:seam])), now)
    body = matcher.rows(value._replace(grid=Grid(grid.buffer, grid.rows + seam, grid.columns[:rest])), now)
    require(not head.work[1].ops and head.absorbed and body.absorbed, "the first is not simply copied")
    x, prologue = body.work
    work = x, prologue._replace(head=head.work[0])  # type: ignore[arg-type]
    return Match(work, head.reads + body.reads, head.absorbed | body.absorbed, body.stop)


def _prologue(matcher: Matcher, value: Value, now: int) -> Match[tuple[View, Prologue]]:
    with contextlib.suppress(NoMatch):
        return _side_by_side(matcher, value, now)
    return matcher.rows(value, now)


def _fused_linear(matcher: Matcher, index: int, now: int, outputs: list[tuple[slice, Epilogue]]) -> Replacement:
    """The Linear recorded at `index`, with its prologue. It runs at `now`, which is later if it has an epilogue."""
    op = matcher.graph.ops[index]
    require(op.args[0].numel, "its input is empty")
    grid = Grid.of(op.args[0])
    segments = in_segments(len(grid.rows), lambda rows: _prologue(matcher, Value(grid.take(rows), index), now))
    inputs = [(rows, match.work) for rows, match in segments]
    step = FusedLinear(op.target.part, inputs, outputs, op.written[0], matcher.graph.device)
    return Replacement([step], linear=index).including("prologue", segments)


def linear(matcher: Matcher, index: int) -> Replacement | None:
    """`linear(ops(x))`."""
    return _fused_linear(matcher, index, index, []) if is_quantized(matcher.graph.ops[index]) else None


def _epilogue(matcher: Matcher, term: Term, out: Grid, now: int) -> Match[tuple[int, slice, Epilogue]]:
    """One segment: the Linear's index, the rows of its output, and the epilogue."""
    chain = matcher.chains(term, ON_ROWS)[0]
    writer = matcher.flow.last_writer(chain.root)
    if writer is None or not is_quantized(matcher.graph.ops[writer]):
        raise NoMatch("its main input is not from a quantized Linear")
    match = matcher.row_ops(chain, now, frozenset({"copy"}))
    y, (ops, _) = match.work
    width, names = matcher.graph.ops[writer].written[0].shape[-1], [op.name for op in ops]
    operands: list[Any] = [op.operand for op in ops]
    if names not in (["mul"], ["add"], ["mul", "add"]):
        raise NoMatch(f"a GEMM does mul and then add, not {' '.join(names) or 'a copy'}")
    require(y.shape[1] == y.stride[0] == width and y.offset % width == 0, "it takes only some of the Linear's columns")
    are_plain = all(op.operand is not None and not op.through and op.operand.shape[1] == width for op in ops)
    require(are_plain, "its gate or residual is not a stored tensor of the Linear's width")
    gate = residual = None
    if names[0] == "mul":
        if operands[0].shape[0] > 1:  # a GEMM takes one gate, so each group of rows gets a launch
            raise Split(ops[0].period)
        gate = operands[0].laid_out((width,), (1,))
    if names[-1] == "add":
        residual = operands[-1]
    target = matcher.matrix(out)
    are_alike = all(view.dtype == y.dtype and view.shape == y.shape for view in (target, residual or target))
    require(are_alike, "its residual or output has another dtype or shape than the Linear's")
    rows = slice(y.offset // width, y.offset // width + y.shape[0])
    return Match((writer, rows, Epilogue(gate=gate, out=target, residual=residual)), match.reads[1:], match.absorbed)


def epilogue(matcher: Matcher, index: int) -> Replacement | None:
    """`linear(ops(x)) * gate + residual`, matched at its last operator."""
    out = matcher.elementwise_output(index)
    if out is None:
        return None
    segments = matcher.on_output(index, out, partial(_epilogue, matcher, now=index), most=_MOST_GEMMS)
    linears = {match.work[0] for _, match in segments}
    require(len(linears) == 1, "its rows come from several Linears")
    outputs = [match.work[1:] for _, match in segments]
    return _fused_linear(matcher, linears.pop(), index, outputs).including("epilogue", segments)
