"""Merging weight patches into a float weight."""

from collections.abc import Sequence

import comfy.lora
import torch
from torch import Tensor

from ...checkpoint.stored import is_finite
from ...errors import OctavoError, quoted
from ...quant.formats import Weight
from .. import compat
from ..protocols import WeightPatch


def check_finite(name: str, *tensors: Tensor) -> None:
    """Refuse a patched weight, or a patch's factors, with NaN or infinity: rounding would hide them in the codes."""
    if not all(map(is_finite, tensors)):
        raise OctavoError(
            f"Layer {quoted(name)} holds NaN or infinity. A LoRA or a merge on it is damaged or too strong, "
            "or else the model file is damaged. Take the LoRAs off one by one to find which."
        )


def merge(name: str, weight: Tensor, patches: Sequence[WeightPatch], bare: Weight | None = None) -> Tensor:
    """A float weight with patches merged, in float32 if there are any. The weight itself is not changed.

    A model that serves as a LoRA adds its difference from the layer's `bare` weight, which by default is `weight`.
    """
    if not patches:
        return weight
    key, original = name + ".weight", weight
    if bare is not None and any(map(compat.is_model_as_lora, patches)):
        original = bare.to(weight.device).dequantize()
    values = weight.to(torch.float32, copy=True)
    merged = comfy.lora.calculate_weight(patches, values, key, original_weights={key: [(original, None)]})
    if merged.shape != weight.shape:
        raise OctavoError(
            f"A patch resizes layer {quoted(name)} to {tuple(merged.shape)}, which a quantized layer cannot follow. "
            "Name the layer in keep_float."
        )
    check_finite(name, merged)
    return merged
