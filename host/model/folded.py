"""Warning of LoRAs and merges on a file that an earlier Octavo saved with smoothing folded into its weights.

Folding rescaled the channels between two layers, and the file does not hold the factors. Whatever was made for the
original channels no longer fits.
"""

from collections.abc import Mapping
from typing import Any

from comfy.controlnet import ControlLora

from ...errors import collect_warnings, warn_once
from ...quant.recipe import FOLDED
from ..protocols import Patcher
from .companions import controls
from .state import source_metadata

REMEDY = "Calibrate again from the original model, and save that: the new file takes LoRAs and merges."


def is_folded(patcher: Patcher) -> bool:
    return FOLDED in source_metadata(patcher)


def is_patched(patcher: Patcher) -> bool:
    """Whether it carries a LoRA or a merge, as patches, hooks, a bypass LoRA or weight wrappers."""
    return any((patcher.patches, patcher.hook_patches, patcher.injections, patcher.weight_wrapper_patches))


def has_control_lora(conds: Mapping[str, Any]) -> bool:
    """A Control-LoRA is added to a copy of the model's own weights."""
    return any(isinstance(control, ControlLora) for control in controls(conds))


@collect_warnings()  # so that it is logged each time in ComfyUI's own nodes too
def warn_if_folded(patcher: Patcher) -> None:
    """Call it when a model's weights are combined with others."""
    if is_folded(patcher):
        warn_once(
            "an earlier Octavo saved this model's file with smoothing folded into it, so LoRAs and merges come out "
            f"wrong. {REMEDY}"
        )
