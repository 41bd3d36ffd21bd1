"""ComfyUI's weight patches as low-rank factors, where they are exactly that."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from comfy.weight_adapter import LoHaAdapter, LoKrAdapter, LoRAAdapter
from torch import Tensor

from ...errors import OctavoError, quoted
from .. import compat
from ..protocols import WeightPatch
from .origin import lora_file

_HIGHEST_EXPANDED_RANK = 256  # beyond it a LoHa's or LoKr's factors would cost a sixth of the layer's time


class Factors(NamedTuple):
    """`up @ down`, in float32."""

    up: Tensor
    down: Tensor


def _matrices(device: torch.device, *tensors: Any) -> list[Tensor] | None:
    if not all(isinstance(tensor, Tensor) and tensor.shape[2:].numel() == 1 for tensor in tensors):
        return None
    return [tensor.to(device).float().flatten(1) for tensor in tensors]


def _scaled(up: Tensor, down: Tensor, alpha: float | None, rank: int) -> Factors:
    return Factors(up if alpha is None else up * (alpha / rank), down)


def _lora(weights: Sequence[Any], device: torch.device) -> Factors | None:
    """None unless it is a plain LoRA. One with a middle factor, DoRA's magnitudes or a new shape has to be merged."""
    up, down, alpha, *others = weights
    if any(other is not None for other in others) or not (parts := _matrices(device, up, down)):
        return None
    return _scaled(parts[0], parts[1], alpha, len(down))


def _loha(weights: Sequence[Any], device: torch.device) -> Factors | None:
    """The elementwise product of two low-rank matrices has the product of their ranks."""
    up1, down1, alpha, up2, down2, *others = weights
    if any(other is not None for other in others) or len(down1) * len(down2) > _HIGHEST_EXPANDED_RANK:
        return None
    if not (parts := _matrices(device, up1, down1, up2, down2)):
        return None
    up1, down1, up2, down2 = parts
    return _scaled(
        (up1[:, :, None] * up2[:, None]).flatten(1), (down1[:, None] * down2).flatten(0, 1), alpha, len(down1)
    )


def _lokr(weights: Sequence[Any], device: torch.device) -> Factors | None:
    """kron(w, up @ down) is kron(w, up) @ kron(identity, down)."""
    whole1, whole2, alpha, up1, down1, up2, down2, *others = weights
    if whole2 is not None or any(other is not None for other in others):
        return None
    parts = _matrices(device, up2, down2, *((up1, down1) if whole1 is None else (whole1,)))
    if not parts:
        return None
    up2, down2, first = parts[0], parts[1], parts[2] if whole1 is not None else parts[2] @ parts[3]
    if first.shape[1] * len(down2) > _HIGHEST_EXPANDED_RANK:
        return None
    down = torch.block_diag(*[down2] * first.shape[1])
    return _scaled(torch.kron(first.contiguous(), up2.contiguous()), down, alpha, len(down2))


_EXPANDERS = {LoRAAdapter: _lora, LoHaAdapter: _loha, LoKrAdapter: _lokr}


def _factors(name: str, patch: WeightPatch, shape: tuple[int, int], device: torch.device) -> Factors | None:
    strength, adapter, model_strength, offset, function = patch[:5]
    expand = _EXPANDERS.get(type(adapter))
    factors = expand(adapter.weights, device) if expand and model_strength == 1 and function is None else None
    if factors is None:
        return None
    axis, start, length = offset or (0, 0, shape[0])  # q, k and v come as slices of one layer
    expected = (length, shape[1]) if axis == 0 else (shape[0], length)
    found = (len(factors.up), factors.down.shape[1])
    if compat.picks_its_rows(adapter) and found[0] > expected[0] and found[1] == expected[1]:
        return None
    if found != expected or start + length > shape[axis] or factors.up.shape[1] != len(factors.down):
        file = lora_file(adapter.weights)
        which = f"The LoRA {quoted(file)}" if file else "A LoRA"
        raise OctavoError(
            f"{which} does not fit layer {quoted(name)}: it is {found[0]} x {found[1]}, and the layer is "
            f"{expected[0]} x {expected[1]}. It was made for another model: remove it, or load the model that it "
            "belongs to."
        )
    margins = (start, shape[axis] - start - length)
    if axis == 0:
        return Factors(torch.nn.functional.pad(factors.up * strength, (0, 0, *margins)), factors.down)
    return Factors(factors.up * strength, torch.nn.functional.pad(factors.down, margins))


def split_patches(
    name: str, patches: Sequence[WeightPatch], shape: tuple[int, int], device: torch.device
) -> tuple[list[WeightPatch], Factors | None]:
    """A layer's patches as those that must be merged, in order, and one pair of factors for all that follow them.

    A LoRA that comes before a DoRA or a merge changes what that one sees, so it is merged with it.
    """
    stack: list[Factors] = []
    merged = list(patches)
    while merged and (factors := _factors(name, merged[-1], shape, device)) is not None:
        if merged.pop()[0] != 0:
            stack.append(factors)
    if not stack:
        return merged, None
    return merged, Factors(torch.cat([part.up for part in stack], 1), torch.cat([part.down for part in stack]))
