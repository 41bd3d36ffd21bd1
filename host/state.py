"""What Octavo knows about a model that it made."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..checkpoint.reader import TensorFile
from ..errors import OctavoError
from .linear import OctavoLinear

DIFFUSION_MODEL = "diffusion_model."
"""Starts the name of each layer of a diffusion model."""


@dataclass
class ModelState:
    """Layers are named by their path under `patcher.model`."""

    source: Callable[[str], Tensor | None] = lambda name: None
    """The float weight that a layer was made from, if it can still be read."""
    metadata: dict[str, str] = field(default_factory=dict)
    """Of the file that the model came from."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why a Linear was left as it was."""
    notes: dict[str, Any] = field(default_factory=dict)
    """The recipe and the measurements, if the model was calibrated."""
    warnings: list[str] = field(default_factory=list)
    """Given while the model was made, and while the models that it came from were."""
    run_warnings: list[str] = field(default_factory=list)
    """Given during its latest sampling run."""


def state_of(patcher: Any) -> ModelState | None:
    return getattr(patcher.model, "octavo_state", None)


def layers_of(patcher: Any) -> dict[str, OctavoLinear]:
    return {name: module for name, module in patcher.model.named_modules() if isinstance(module, OctavoLinear)}


def source_metadata(patcher: Any) -> dict[str, str]:
    """The metadata of the file that a model came from. Some families, LTX for one, keep their configuration there."""
    if state := state_of(patcher):
        return state.metadata
    arguments = (getattr(patcher, "cached_patcher_init", None) or (None, ()))[1]  # how a stock loader would load again
    try:
        return TensorFile(arguments[0]).metadata if arguments and isinstance(arguments[0], str) else {}
    except OctavoError:  # a pickle, a GGUF, or a file that has gone
        return {}
