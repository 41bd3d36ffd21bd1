"""Comparing a plan with the block that it was recorded from, on a real call's arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..kernels.ram import copy_to_ram
from .graph import views_in
from .plan import Plan

_COMPARED_ROWS = 2048
_NUDGE = 2**-7  # one step of bfloat16
_NOISE_ALLOWED = 1.5


def _sample(tensor: Tensor) -> Tensor:
    """A copy of some rows, evenly spread. It waits in RAM, so that the check needs no more VRAM than the block."""
    rows = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)
    return copy_to_ram(rows[:: -(-len(rows) // _COMPARED_ROWS)])


def _streams(plan: Plan, values: Sequence[Any]) -> list[Tensor]:
    """The inputs that the block passes on: those shaped like a result, or else the largest."""
    inputs = [values[slot] for _, slot in plan.graph.inputs]
    inputs = [x for x in inputs if x.is_floating_point() and x.numel() and x.dim() and 0 not in x.stride()]
    shapes = {view.shape for view in views_in(plan.graph.result)}
    return [x for x in inputs if x.shape in shapes] or sorted(inputs, key=Tensor.numel)[-1:]


def agrees(plan: Plan, values: Sequence[Any], run_block: Callable[[], Any], run_plan: Callable[[], Any]) -> bool:
    """Whether the plan's error is about the change in the block's output when its input moves by one bf16 step.

    That change depends on the format, the dtype and the channel, so it is measured and not assumed. The arguments are
    changed in place for this and then restored, from copies that are kept off the GPU.
    """
    streams = _streams(plan, values)
    written = {id(x): x for x in (*streams, *(values[slot] for slot in plan.changed_slots))}
    originals = [(x, copy_to_ram(x)) for x in written.values()]

    def results(run: Callable[[], Any], nudge: float) -> tuple[list[Tensor], list[Tensor]]:
        try:
            for x in streams if nudge else ():
                signs = torch.randint(2, x.shape[-1:], generator=torch.Generator().manual_seed(0)) * 2.0 - 1
                x.mul_((1 + nudge * signs).to(x.device))
            before = [_sample(x) for x in streams]
            outputs = [*tree_leaves(run()), *(values[slot] for slot in plan.changed_slots)]
            return before, [_sample(x) for x in outputs if isinstance(x, Tensor) and x.numel()]
        finally:
            for x, original in originals:
                x.copy_(original)

    def finite(sample: Tensor) -> Tensor:
        return sample.to(plan.graph.device).float().nan_to_num(0, 0, 0)

    (inputs, expected), (nudged_inputs, nudged) = results(run_block, 0), results(run_block, _NUDGE)
    for samples in zip(expected, nudged, results(run_plan, 0)[1], strict=True):
        truth, other, fused = map(finite, samples)
        # A residual stream carries the nudge straight through, which says nothing about the block's noise.
        pairs = zip(inputs, nudged_inputs, strict=True)
        carried = [finite(after) - finite(x) for x, after in pairs if x.shape == truth.shape]
        noises = [(other - truth - nudge).square().mean(0) for nudge in (truth.new_zeros(()), *carried)]
        noise, error = min(noises, key=Tensor.sum), (fused - truth).square().mean(0)
        rounding = truth.square().mean(0) * torch.finfo(torch.float32).eps
        if not (error / (noise + noise.median() + rounding + 1e-30)).mean() <= _NOISE_ALLOWED:
            return False
    return True
