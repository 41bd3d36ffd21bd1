"""Several element-wise operators that no Linear takes in, replaced by one `Pass` over their rows."""

import dataclasses
from typing import Any

from ...runtime.dispatch import FEW_ROWS
from ..run.steps import Pass
from .dataflow import Grid, Term
from .matcher import Matcher
from .replacement import Match, Replacement, require

_WORTH_A_LAUNCH = 1 << 21  # elements


def row_pass(matcher: Matcher, index: int) -> Replacement | None:
    """`out = ops(x)`, matched at its last operator."""
    out = matcher.elementwise_output(index)
    if out is None or matcher.buffers[out.buffer].rows <= FEW_ROWS:  # too few to be worth a compile
        return None

    def segment(term: Term, part: Grid) -> Match[Any]:
        found: Match[Any] = matcher.rows(term, index)
        return dataclasses.replace(found, work=(*found.work, matcher.matrix(part)))

    segments = matcher.on_output(index, out, segment)
    replacement = Replacement([Pass([match.work for _, match in segments])]).including("input", segments)
    is_gated_add = all([op.name for op in match.work[1].ops] == ["mul", "add"] for _, match in segments)
    # torch does not vectorize a broadcast gate, so that one operator takes it half as long again as it takes us.
    require(len(replacement.absorbed) > 1 or is_gated_add, "one operator alone gains nothing")
    is_large = matcher.buffers[out.buffer].numel >= len(segments) * _WORTH_A_LAUNCH
    require(is_large or len(segments) <= len(replacement.absorbed), "it would take more launches than torch does")
    return replacement
