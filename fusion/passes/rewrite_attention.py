"""Rewriting an attention call: its queries, keys and values come from our kernel, or from where they were copied."""

import dataclasses
from typing import NamedTuple

from ...kernels.operands import HeadOps
from ..graph import Attention, Op, View, views_in
from ..run.steps import Attend, Pass, Step
from .choice import Replacement, gather, value_of
from .dataflow import Grid, Value
from .patterns import Patterns, in_segments

_ALIGNMENT = 8  # elements; attention kernels read 16 bytes at a time


class _Input(NamedTuple):
    """q, k or v as [batch, tokens, heads, dim], and what makes it."""

    view: View
    choice: Replacement


def _by_token(op: Op) -> list[View]:
    """The call's q, k and v as [batch, tokens, heads, dim]."""
    call, (q, k, _) = op.target, op.args[:3]
    if call.split_input:
        return [view.transposed(1, 2) for view in op.args[:3]]
    key_heads, views = call.heads * k.shape[2] // q.shape[2], []
    for view, heads in zip(op.args[:3], (call.heads, key_heads, key_heads), strict=True):
        dim, step = view.shape[2] // heads, view.stride[2]
        views.append(view.laid_out((*view.shape[:2], heads, dim), (*view.stride[:2], dim * step, step)))
    return views


def _as_called(view: View, call: Attention) -> View:
    """The reverse of `_by_token`, for a view with dense rows."""
    if call.split_input:
        return view.transposed(1, 2)
    return view.laid_out((*view.shape[:2], view.shape[2] * view.shape[3]), (*view.stride[:2], 1))


def _rewrite_input(value: Value, view: View, patterns: Patterns, buffers: list[View]) -> _Input | None:
    (batch, tokens, _, dim), (grid, time) = view.shape, value
    matches = in_segments(len(grid.rows), lambda rows: patterns.heads(Value(grid.take(rows), time), dim, time))
    if matches is None or not all(match.absorbed for _, match in matches):
        return None
    width = len(grid.columns)
    shape, (source, ops) = (batch, tokens, width // dim, dim), matches[0][1].work
    step = source.stride[0]
    only_copied = len(matches) == 1 and ops == HeadOps(dim) and source.dtype == view.dtype
    if only_copied and step and (source.offset | step) % _ALIGNMENT == 0:
        return _Input(source.laid_out(shape, (tokens * step, step, dim, 1)), Replacement([], *gather(matches)))
    out = View.dense(len(buffers), shape, view.dtype)
    buffers.append(out)
    segments = [
        (*match.work, out.laid_out((rows.stop - rows.start, width), (width, 1), rows.start * width))
        for rows, match in matches
    ]
    return _Input(out, Replacement([Pass(segments)], *gather(matches)))


def _assemble(op: Op, values: list[Value], inputs: list[_Input | None], buffers: list[View]) -> Replacement:
    args, steps, reads, absorbed = list(op.args), list[Step](), list[Value](), frozenset[int]()
    for index, entry in enumerate(inputs):
        if entry is None:
            reads.append(values[index])
            continue
        args[index] = _as_called(entry.view, op.target)
        steps += entry.choice.steps
        reads += entry.choice.reads
        absorbed |= entry.choice.absorbed
    reads += [value_of(view, values[0].time) for view in views_in((op.args[3:], op.kwargs)) if view.numel]
    return Replacement([*steps, Attend(op._replace(args=tuple(args)), buffers)], reads, absorbed)


def rewrite_attention(op: Op, time: int, patterns: Patterns, buffers: list[View]) -> Replacement | None:
    """New buffers are appended to `buffers`. Heads that were repeated for grouped-query attention no longer are."""
    if not all(view.numel for view in op.args[:3]):
        return None
    views = _by_token(op)
    values = [Value(Grid.of(view, 2), time) for view in views]

    def rewritten(chosen: list[Value]) -> list[_Input | None]:
        return [_rewrite_input(value, view, patterns, buffers) for value, view in zip(chosen, views, strict=True)]

    (keys, repeat), (data, data_repeat) = (patterns.without_repeats(values[i], views[i].shape[3]) for i in (1, 2))
    if repeat > 1 and repeat == data_repeat and not dict(op.kwargs).get("enable_gqa"):
        inputs = rewritten([values[0], keys, data])
        if inputs[1] and inputs[2]:
            grouped = op._replace(target=dataclasses.replace(op.target, repeat=repeat))
            return _assemble(grouped, values, inputs, buffers)
    return _assemble(op, values, rewritten(values), buffers)
