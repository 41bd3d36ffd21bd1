"""How much of a block is fused, as the report says it."""

from typing import NamedTuple

from ...runtime.dispatch import FEW_ROWS
from ...units import counted
from ..graph import Attention, Linear, Parameter
from ..run.steps import Pass
from .linear import is_quantized
from .rewrite import Rewrite


class Counts(NamedTuple):
    """What a plan fuses. Work on a few rows, such as a block's modulation, is not counted."""

    prologues: int
    possible_prologues: int  # quantized Linears whose input the block computes only for them
    epilogues: int
    passes: int
    left: int  # torch operators on large tensors
    patched: int = 0  # quantized Linears that run their own `forward`
    failed: int = 0  # passes whose kernel failed

    def __str__(self) -> str:
        parts = {
            f"{self.prologues} of {counted(self.possible_prologues, 'prologue')}": self.possible_prologues,
            counted(self.epilogues, "epilogue"): self.epilogues,
            counted(self.passes, "other pass", "other passes"): self.passes,
            f"{counted(self.left, 'operator')} left to torch": self.left,
            f"{counted(self.patched, 'Linear')} unfused under a patch": self.patched,
            f"{counted(self.failed, 'pass', 'passes')} in torch after a kernel failed": self.failed,
        }
        return ", ".join(text for text, count in parts.items() if count) or "nothing to merge"


def _prologue_source(rewrite: Rewrite, index: int, by_torch: set[int]) -> int | None:
    """The operator that computes a Linear's input, unless that input is a residual stream, which is stored anyway."""
    flow, x = rewrite.flow, rewrite.graph.ops[index].args[0]
    writers = [writer for writer in flow.writers_of(x.buffer) if writer < index and writer in by_torch]
    if not writers or any(flow.must_materialize(write) for write in flow.writes[max(writers)]):
        return None
    return max(writers)


def count(rewrite: Rewrite) -> Counts:
    ops, chosen = rewrite.graph.ops, rewrite.replacements
    large = {index for index, op in enumerate(ops) if any(view.rows > FEW_ROWS for view in op.written)}
    by_torch = {index for index in large if not isinstance(ops[index].target, Linear | Attention | Parameter)}
    by_linear = {found.linear: found for found in chosen.values() if found.linear in large}
    possible = fused = 0
    for index in large.intersection([*chosen, *by_linear]):
        if is_quantized(ops[index]) and (source := _prologue_source(rewrite, index, by_torch)) is not None:
            possible += 1
            fused += index in by_linear and source in by_linear[index].absorbed
    epilogues = len({found.linear for index, found in chosen.items() if found.linear in large - {index}})
    passes = sum(isinstance(step, Pass) for step in rewrite.steps)
    left = sum(chosen[index].pattern is None for index in by_torch & chosen.keys())
    patched = sum(isinstance(ops[index].target, Linear) and ops[index].target.is_patched for index in large)
    return Counts(fused, possible, epilogues, passes, left, patched)
