"""An attention call whose q, k and v come from a `Pass` that does norm and RoPE, or from where they were copied."""

import contextlib
import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from ...kernels.operands import HeadOps
from ..graph import Attention, Op, View, views_in
from ..run.steps import Attend, Pass
from .dataflow import Grid, Value
from .matcher import Chain, Link, Matcher, is_dense, row_step, spans_whole_rows
from .replacement import Match, NoMatch, Replacement, Stop, in_segments, require

_ON_HEADS = frozenset({"copy", "mul tensors", "rms_norm", "rope tensors"})
_ALIGNMENT = 8  # elements; attention kernels read 16 bytes at a time


# The pattern


def _gain(matcher: Matcher, dim: int, now: int, chain: Chain) -> Match[tuple[Any, float]]:
    """An RMS norm's weight, for one head or for all, and a constant that is added to it, as in `1 + weight`."""
    _, rows, columns = grid = chain.root.grid
    width = int(columns.max()) + 1
    is_tiled = width in (dim, len(columns)) and np.array_equal(columns, np.arange(len(columns)) % width)
    require(is_tiled and (rows == rows[0]).all(), "the factor is not one weight for all tokens")
    matcher.require_readable(chain, now)
    offset = sum(link.term.value for link in chain.links)
    return Match((matcher.view(grid, (width,), (1,)), offset), (chain.root,), chain.absorbed)


def _rope(matcher: Matcher, link: Link, dim: int) -> Match[Any]:
    """RoPE's rotation matrices, as a view [tokens, heads or 1, pairs, 2, 2]."""
    table, (pairs, stride, _) = link.other, link.term.value
    rows, starts = table.grid.rows, table.grid.columns[::dim]
    step = int(starts[1]) if len(starts) > 1 else 0
    require(link.term.width == dim and spans_whole_rows(link.term), "RoPE is not over whole heads")
    require(np.array_equal(starts, np.arange(len(starts)) * step), "RoPE's table is uneven from head to head")
    shape = (len(rows), len(starts) if step else 1, pairs, 2, 2)
    matrices = matcher.view(table.grid, shape, (row_step(rows), step, *stride))
    return Match(matrices, (Value(Grid.of(matrices, 4), table.op_index),), frozenset())


def _heads_in(matcher: Matcher, grid: Grid, dim: int) -> tuple[View, int]:
    """The matrix that holds a grid's heads, and `HeadOps.step`."""
    if is_dense(grid.columns):
        return matcher.matrix(grid), 0
    heads = grid.columns.reshape(-1, dim)
    step = int(heads[1, 0]) if len(heads) > 1 else 0
    is_even = step > dim and np.array_equal(heads, np.arange(len(heads))[:, None] * step + np.arange(dim))
    require(is_even, "its input's columns are not adjacent")
    return matcher.matrix(grid._replace(columns=np.arange(heads[-1, -1] + 1))), step


def _head_ops(matcher: Matcher, dim: int, now: int, chain: Chain) -> Match[tuple[View, HeadOps]]:
    """A chain as `norm_rope` runs it: an RMS norm, its weight, and RoPE, each optional but in that order."""
    links, columns = list(chain.links), chain.root.grid.columns
    source, step = _heads_in(matcher, chain.root.grid, dim)
    matcher.require_readable(chain, now)
    ops, parts = HeadOps(dim, step=step), list[Match[Any]]()
    if links and links[0].term.name == "rms_norm":
        norm = links.pop(0).term
        require(norm.width in (dim, len(columns)) and spans_whole_rows(norm), "the norm is not over a head or a row")
        ops = ops._replace(norm_width=norm.width, eps=norm.value)
    if links and links[0].term.name == "mul" and links[0].other is not None:
        names = frozenset({"copy", "add"})
        parts.append(gain := matcher.longest(links.pop(0).other, names, functools.partial(_gain, matcher, dim, now)))
        ops = ops._replace(gain=gain.work[0], gain_offset=gain.work[1])
    if links and links[0].term.name == "rope":
        link = links.pop(0)
        parts.append(rope := _rope(matcher, link, dim))
        ops = ops._replace(rope=rope.work, split_half=link.term.value.split_half)
    require(not links, "the kernel does one norm, one weight and one RoPE, in that order")
    reads = (chain.root, *(value for part in parts for value in part.reads))
    absorbed = chain.absorbed.union(*(part.absorbed for part in parts))
    return Match((source, ops), reads, absorbed)


def _rotated_in_place(matcher: Matcher, dim: int, value: Value) -> Match[tuple[View, HeadOps]]:
    """`x[..., :n] = rope(x[..., :n])`, after all else that `_head_ops` takes."""
    (grid, now), writer = value, matcher.flow.last_writer(value)
    width = dim if writer is None else matcher.flow.writes[writer][0].view.shape[-1]
    require(width < dim, "it is not written in parts")
    front, back = (grid._replace(columns=part.ravel()) for part in np.hsplit(grid.columns.reshape(-1, dim), [width]))
    chains = matcher.chains(Value(front, now), frozenset({"copy", "rope tensors"}))
    turns = [chain for chain in chains if len(chain.links) == 1 and chain.root.grid.same_as(front)]
    require(turns, "the start of each head is not rotated in place")
    (_, before), (link,), absorbed = turns[0]
    require(not matcher.flow.overwriters(Value(back, before), now), "the rest of each head changes too")
    found = matcher.longest(Value(grid, before), _ON_HEADS, functools.partial(_head_ops, matcher, dim, now))
    (source, ops), rope = found.work, _rope(matcher, link, width)
    require(ops.rope is None, "the kernel does one RoPE")
    work = source, ops._replace(rope=rope.work, split_half=link.term.value.split_half)
    return Match(work, found.reads + rope.reads, found.absorbed | absorbed, found.stop)


def _on_heads(matcher: Matcher, dim: int, value: Value) -> Match[tuple[View, HeadOps]]:
    with contextlib.suppress(NoMatch):
        return _rotated_in_place(matcher, dim, value)
    return matcher.longest(value, _ON_HEADS, functools.partial(_head_ops, matcher, dim, value.op_index))


def _without_repeats(matcher: Matcher, value: Value, dim: int) -> tuple[Value, int]:
    """Keys or values with each run of identical adjacent heads cut to one, and the length of those runs."""

    def run_length(rows: slice) -> int:
        source = matcher.chains(value._replace(grid=value.grid.take(rows)), frozenset({"copy"}))[0].root
        columns = source.grid.columns.reshape(-1, dim)
        length = int((columns[:, 0] == 0).sum())
        even = len(columns) % length == 0 and np.array_equal(columns, columns[::length].repeat(length, 0))
        return length if even else 1

    try:
        lengths = {length for _, length in in_segments(len(value.grid.rows), run_length)}
    except NoMatch:
        return value, 1
    length = lengths.pop() if len(lengths) == 1 else 1
    columns = value.grid.columns.reshape(-1, dim)[::length].ravel()
    return value._replace(grid=value.grid._replace(columns=columns)), length


# Its replacement


class _Input(NamedTuple):
    """q, k or v, and what makes it."""

    view: View | None  # [batch, tokens, heads, dim]; None if it stays as recorded
    replacement: Replacement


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


def _input(matcher: Matcher, name: str, value: Value, view: View) -> _Input:
    (batch, tokens, _, dim), (grid, now) = view.shape, value
    try:
        segments = in_segments(len(grid.rows), lambda rows: _on_heads(matcher, dim, Value(grid.take(rows), now)))
    except NoMatch as error:
        return _Input(None, Replacement(reads=(value,), stops=((name, Stop(value, _ON_HEADS, str(error))),)))
    found = Replacement().including(name, segments)
    if not all(match.absorbed for _, match in segments):
        return _Input(None, Replacement(reads=(value,), stops=found.stops))
    width = len(grid.columns)
    shape, (source, ops) = (batch, tokens, width // dim, dim), segments[0][1].work
    step = source.stride[0]
    only_copied = len(segments) == 1 and ops == HeadOps(dim) and source.dtype == view.dtype
    if only_copied and step and (source.offset | step) % _ALIGNMENT == 0:
        return _Input(source.laid_out(shape, (tokens * step, step, dim, 1)), found)
    out = View.dense(len(matcher.buffers), shape, view.dtype)
    matcher.buffers.append(out)
    launches = [
        (*match.work, out.laid_out((rows.stop - rows.start, width), (width, 1), rows.start * width))
        for rows, match in segments
    ]
    return _Input(out, found._replace(steps=[Pass(launches)]))


def _call(matcher: Matcher, op: Op, index: int, inputs: list[_Input]) -> Replacement:
    qkv = (_as_called(view, op.target) if view else old for (view, _), old in zip(inputs, op.args, strict=False))
    reads = tuple(Value.of(view, index) for view in views_in((op.args[3:], op.kwargs)) if view.numel)
    call = Replacement([Attend(op._replace(args=(*qkv, *op.args[3:])), matcher.buffers)], reads)
    return functools.reduce(Replacement.then, [*(made for _, made in inputs), call])


def attention(matcher: Matcher, index: int) -> Replacement | None:
    """`attention(rope(rms_norm(q) * weight), ...)`. Heads that were repeated for grouped queries no longer are."""
    op = matcher.graph.ops[index]
    if not isinstance(op.target, Attention):
        return None
    require(all(view.numel for view in op.args[:3]), "an input is empty")
    views = _by_token(op)
    values = [Value(Grid.of(view, 2), index) for view in views]

    def inputs(*qkv: Value) -> list[_Input]:
        return [_input(matcher, *entry) for entry in zip("qkv", qkv, views, strict=True)]

    (k, repeat), (v, v_repeat) = (_without_repeats(matcher, values[i], views[i].shape[3]) for i in (1, 2))
    if repeat > 1 and repeat == v_repeat and not dict(op.kwargs).get("enable_gqa"):
        grouped = inputs(values[0], k, v)
        if grouped[1].view and grouped[2].view:
            return _call(matcher, op._replace(target=dataclasses.replace(op.target, repeat=repeat)), index, grouped)
    return _call(matcher, op, index, inputs(*values))
