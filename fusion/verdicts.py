"""Which plans may be used: each kind is checked at its first use, and the verdict is kept.

It is not kept on disk, because another extension can change what a block computes.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..errors import first_line, is_out_of_memory
from ..fallback import Failures
from ..kernels.allocation import lasting_allocations
from ..runtime.dispatch import FEW_ROWS
from . import check
from .graph import Failed, Linear, Unavoidable, Unsupported
from .host import Host
from .run.plan import Plan
from .trace.shadow import Tree

SHARES_MEMORY = "it writes to an argument that shares its memory with another"


def _has_few_rows(plan: Plan) -> bool:
    """Then the check's measure of each channel's noise is so rough that a sound plan may fail."""
    rows = [op.args[0].rows for op in plan.graph.ops if isinstance(op.target, Linear)]
    return bool(rows) and max(rows) <= FEW_ROWS


class Verdicts:
    """Plans of one structure share a verdict.

    A plan that agreed in one format is only compiled for another: the rewriting is the same for all, and
    `runtime/check.py` checks each format's kernels.
    """

    def __init__(self, host: Host, failures: Failures) -> None:
        """A check that raises goes into `failures`, to be tried again later."""
        self._host, self._failures = host, failures
        self._known: dict[tuple, bool] = {}
        self._agreed: set[tuple] = set()

    def require(
        self,
        tree: Tree,
        modules: tuple[nn.Module, ...],
        plan: Plan,
        values: list[Any],
        unfused: Callable[[], Any],
        is_shortened: bool,
        is_piece: bool = False,
    ) -> None:
        """Raise if a plan must not be used, from running it beside `unfused`."""
        weights = [self._host.stored_weight(modules[index]) for index in tree.quantized]
        rewriting = (type(modules[0]), plan.structure, tuple(weight and weight.shape for weight in weights))
        key: tuple = (rewriting, tuple(weight and weight.format for weight in weights))
        if key in self._failures:
            raise Unsupported(self._failures[key])
        if is_new := key not in self._known:
            if plan.shares_memory(values):
                raise Failed(SHARES_MEMORY)
            try:
                with lasting_allocations(), self._host.without_side_effects(modules, values):
                    plan.precompile(self._host, modules)
                    self._known[key] = rewriting in self._agreed or check.agrees(
                        plan, values, unfused, lambda: plan.run(self._host, modules, tree.smoothing, values), is_piece
                    )
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                reason = str(error) if isinstance(error, Failed) else f"its fused form failed ({first_line(error)})"
                if not is_shortened:
                    self._failures.add(key, reason)
                raise Unsupported(reason) from error
        if not self._known[key] and is_new and _has_few_rows(plan):
            del self._known[key]
            raise Unavoidable("it has too few tokens for its fused form to be checked")
        if not self._known[key]:
            raise Unsupported("its fused result differs from ComfyUI's")
        self._agreed.add(rewriting)
