"""One pass over a matrix, on our kernel or, if that fails, in torch."""

from collections.abc import Callable, Hashable
from types import ModuleType

from torch import Tensor

from ..kernels.operands import HeadOps, Prologue
from ..kernels.reference import torch_ops
from ..system.device import device_state


def kernel_for(ops: ModuleType, work: Prologue | HeadOps) -> Callable[..., Tensor]:
    return ops.norm_rope if isinstance(work, HeadOps) else ops.transform_rows


def run_pass(ops: ModuleType, kind: Hashable, x: Tensor, work: Prologue | HeadOps, out: Tensor) -> bool:
    """Fill `out`, and say whether `ops` did it. Passes of one `kind` run the same kernel, and fail together.

    A kernel that fails to compile or to launch has written nothing, so `out` may be `x`.
    """

    def run(module: ModuleType) -> bool:
        kernel_for(module, work)(x, work, out)
        return module is ops

    warning = "a fused pass runs in torch, because its kernel failed"
    return device_state(x.device).failures.attempt(kind, lambda: run(ops), lambda: run(torch_ops), warning)
