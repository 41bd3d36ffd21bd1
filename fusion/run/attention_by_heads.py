"""Attention in the memory of q, k and v: a few heads at a time, each result written over its queries."""

import dataclasses
from typing import Any

from ...kernels.operands import Prologue
from ..graph import Op, View, views_in
from .steps import Attend, Frame, Pass, Step

_GROUPS = 8


class AttendByHeads(Attend):
    """Heads are independent, so the result is the same. q's buffer must be dense, and needed by nothing else."""

    def __call__(self, frame: Frame) -> None:
        call, (q, k, v) = self.call, (get(frame) for get in self._qkv)
        args, kwargs = self._args(frame), self._kwargs(frame)
        axis = 1 if call.split_input else 2
        key_heads = call.heads * k.shape[axis] // q.shape[axis]
        groups = max(count for count in range(1, _GROUPS + 1) if key_heads % count == 0)
        arguments = frame.host.with_heads(call, [q, k, v], args, kwargs, call.heads // groups)
        if arguments is None:
            del q, k, v
            return super().__call__(frame)
        part = dataclasses.replace(call, heads=call.heads // groups)
        out = frame.buffers[self.op.args[0].buffer].view(self.out.shape)
        for target, *qkv in zip(out.chunk(groups, 2), *(x.chunk(groups, axis) for x in (q, k, v)), strict=True):
            target.copy_(frame.host.attend(part, qkv, *arguments))
        frame.buffers[self.out.buffer] = out


def _by_token(view: View, op: Op) -> View:
    """q, k or v as [batch, tokens, ...]."""
    return view.transposed(1, 2) if op.target.split_input else view


def _own_values(op: Op, buffers: list[Any]) -> tuple[Op, list[Step]]:
    """Copy v out of a wider buffer, such as a fused q, k and v, which would otherwise stay whole for its sake."""
    v = _by_token(op.args[2], op)
    (batch, tokens, *row), step = v.shape, v.stride[1]
    width = v.numel // (batch * tokens)
    is_matrix = v.stride[2:] == View.dense(0, tuple(row), v.dtype).stride and (
        batch == 1 or v.stride[0] == tokens * step
    )
    if not is_matrix or buffers[v.buffer].numel <= v.numel or v.buffer in (op.args[0].buffer, op.args[1].buffer):
        return op, []
    own = View.dense(len(buffers), v.shape, v.dtype)
    buffers.append(own)
    shape = (batch * tokens, width)
    copy = Pass([(v.laid_out(shape, (step, 1)), Prologue(), own.laid_out(shape, (width, 1)))])
    return op._replace(args=(*op.args[:2], _by_token(own, op), *op.args[3:])), [copy]


def lean_attention(step: Attend, buffers: list[Any], needed_later: set[int]) -> list[Step]:
    """Steps that give the same result in less memory. New buffers are appended to `buffers`."""
    op, copies = (step.op, []) if step.op.args[2].buffer in needed_later else _own_values(step.op, buffers)
    q, out = _by_token(op.args[0], op), step.out
    others = {view.buffer for view in views_in((op.args[1:], op.kwargs))}
    is_alone = q.is_dense and buffers[q.buffer].is_dense and buffers[q.buffer].numel == q.numel
    has_room = not op.target.split_output and out.is_dense and (out.numel, out.dtype) == (q.numel, q.dtype)
    in_place = is_alone and has_room and q.buffer not in others | needed_later
    return [*copies, (AttendByHeads if in_place else Attend)(op, buffers)]
