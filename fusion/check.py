"""Comparing a plan with the block that it was recorded from, on a real call's arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..system.ram import copy_to_ram
from .graph import Failed, views_in
from .run.plan import Plan

_COMPARED_ROWS = 2048
_NUDGE = 2**-7  # one step of bfloat16
_NOISE_ALLOWED = 1.5


class _Sample(NamedTuple):
    """What is compared of a tensor. It waits in RAM, so that the check needs no more VRAM than the block."""

    rows: Tensor  # some, evenly spread
    is_finite: Tensor  # for every row, since one NaN spoils the picture


def _sample(tensor: Tensor) -> _Sample:
    rows = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)
    if rows.is_floating_point():
        is_finite = (rows.amax(1).isfinite() & rows.amin(1).isfinite()).cpu()
    else:
        is_finite = torch.ones(len(rows), dtype=torch.bool)
    return _Sample(copy_to_ram(rows[:: -(-len(rows) // _COMPARED_ROWS)]), is_finite)


def _is_finite_alike(truth: _Sample, fused: _Sample) -> bool:
    """Whether NaNs and infinities are where the block has them, as in padding or a mask, and nowhere else.

    Raises `Failed` if the block's own spoil the comparison: the call's values are at fault then, and not the plan.
    """
    if truth.is_finite.all():
        return bool(fused.is_finite.all())
    expected, found = (sample.rows.float().where(~sample.rows.isfinite(), 0) for sample in (truth, fused))
    is_alike = torch.equal(truth.is_finite, fused.is_finite) and torch.allclose(found, expected, equal_nan=True)
    if not is_alike or expected.isnan().float().mean() > 0.5 or not truth.rows.isfinite().any():
        raise Failed("ComfyUI's own result is not finite, so the fused one cannot be checked")
    return True


def _streams(plan: Plan, values: Sequence[Any], is_piece: bool) -> list[Tensor]:
    """The inputs that the block passes on: those shaped like a result, or else the largest. Of a piece, all."""
    inputs = [values[slot] for _, slot in plan.graph.inputs]
    inputs = [x for x in inputs if x.is_floating_point() and x.numel() and x.dim() and 0 not in x.stride()]
    shapes = {view.shape for view in views_in(plan.graph.result)}
    return [x for x in inputs if is_piece or x.shape in shapes] or sorted(inputs, key=Tensor.numel)[-1:]


def agrees(
    plan: Plan, values: Sequence[Any], run_block: Callable[[], Any], run_plan: Callable[[], Any], is_piece: bool = False
) -> bool:
    """Whether the plan's error is about the change in the block's output when its input moves by one bf16 step.

    That change depends on the format, the dtype and the channel, so it is measured and not assumed. The arguments are
    changed in place for this and then restored, from copies that are kept off the GPU.
    """
    streams = _streams(plan, values, is_piece)
    written = {id(x): x for x in (*streams, *(values[slot] for slot in plan.changed_slots))}
    originals = [(x, copy_to_ram(x)) for x in written.values()]

    def results(run: Callable[[], Any], nudge: float) -> tuple[list[_Sample], list[_Sample]]:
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

    def finite(sample: _Sample) -> Tensor:
        return sample.rows.to(plan.graph.device).float().nan_to_num(0, 0, 0)

    (inputs, expected), (nudged_inputs, nudged) = results(run_block, 0), results(run_block, _NUDGE)
    for samples in zip(expected, nudged, results(run_plan, 0)[1], strict=True):
        if not _is_finite_alike(samples[0], samples[2]):
            return False
        truth, other, fused = map(finite, samples)
        other = other.where(samples[1].rows.isfinite().to(other.device), truth)  # an overflow is no measure of noise
        # A residual stream carries the nudge straight through, which says nothing about the block's noise.
        pairs = zip(inputs, nudged_inputs, strict=True)
        carried = [finite(after) - finite(x) for x, after in pairs if x.rows.shape == truth.shape]
        noises = [(other - truth - nudge).square().mean(0) for nudge in (truth.new_zeros(()), *carried)]
        noise, error = min(noises, key=Tensor.sum), (fused - truth).square().mean(0)
        rounding = truth.square().mean(0) * torch.finfo(torch.float32).eps
        if not (error / (noise + noise.median() + rounding + 1e-30)).mean() <= _NOISE_ALLOWED:
            return False
    return True
