"""Comparing our blocks with ComfyUI's, once for each kind, on a real call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.allocation import lasting_allocations
from ...runtime.accuracy import require_close
from ..compat import decoders

_TOLERANCE = 0.08  # of what a block adds. Rounding makes about 0.01 in bfloat16, and 0.03 with int8 activations.


def require_same_block(x: Tensor, ours: Tensor, theirs: Tensor) -> None:
    """Raise if two results for the input x differ. The input itself passes through any block, so it does not count."""
    x, truth = x.float().reshape(ours.shape), theirs.float().reshape(ours.shape)
    added, rounding = (truth - x).norm(), 2 * torch.finfo(ours.dtype).eps * truth.norm()
    if not truth.isfinite().all():
        raise RuntimeError("ComfyUI's own result is not finite, so ours cannot be checked")
    require_close(ours.float() - x, truth - x, _TOLERANCE + float(rounding / added.clamp(min=1e-30)))


def require_same_result(ours: Tensor, theirs: Tensor) -> None:
    require_close(ours.flatten(), theirs.flatten(), _TOLERANCE)


def with_block_results(layers: Sequence[nn.Module], x: Tensor, run: Callable[[], Any]) -> tuple[Any, list[Tensor]]:
    """What `run` returns, and a copy of what each block returned meanwhile, which is like x."""
    with lasting_allocations():  # beforehand, since ComfyUI's planner lets no tensor of a block outlive it
        copies = [torch.full_like(x, torch.nan) for _ in layers]

    def keep(copy: Tensor, _layer: nn.Module, _inputs: Any, output: tuple) -> None:
        copy.copy_(output[0])

    hooks = [layer.register_forward_hook(partial(keep, copy)) for layer, copy in zip(layers, copies, strict=True)]
    try:
        with decoders.without_its_graphs(layers):
            return run(), copies
    finally:
        for hook in hooks:
            hook.remove()
