"""Whether Triton can be used on a device, and the quantizers to use there."""

import functools
from types import ModuleType

import torch

from ..errors import warn_once
from ..kernels import torch_ops
from ..kernels.hardware import Card, card_of


@functools.cache
def triton_ops() -> ModuleType:
    from ..kernels import triton_ops

    return triton_ops


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:200]}"


def triton_refusal(card: Card) -> str | None:
    """Why our Triton kernels must not be launched on this card, if there is a reason."""
    if not card.is_gpu:
        return f"Triton does not run on {card.arch}"
    if not card.has_int8_dot:
        return f"Triton has no working int8 dot on {card.arch}"
    try:
        triton_ops()
    except Exception as error:  # a broken install raises all kinds
        return f"Triton cannot be imported ({first_line(error)})"
    return None


def hopper_refusal(card: Card) -> str | None:
    """As `triton_refusal`, for the kernel that is written for one architecture in Triton's Gluon dialect."""
    return triton_refusal(card) if card.sm == 90 else f"{card.arch} is not Hopper"


@functools.cache
def quantizer_ops(device: torch.device) -> ModuleType:
    """`triton_ops` where its quantizers launch and agree with torch's; `torch_ops` anywhere else."""
    if triton_refusal(card_of(device)):
        return torch_ops
    x = torch.randn(32, 256, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    try:
        ours, theirs = (ops.quantize_rows(x, torch.int8, 256)[0].int() for ops in (triton_ops(), torch_ops))
        problem = "they gave a wrong result" if (ours - theirs).abs().max() > 1 else None
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Windows without Python's headers, for one, fails at the first launch
        problem = first_line(error)
    if problem is None:
        return triton_ops()
    warn_once(f"quantizing with torch, not Triton's kernels: {problem}. Run `octavo doctor` for the remedy.")
    return torch_ops
