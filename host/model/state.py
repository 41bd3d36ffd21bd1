"""What Octavo knows about a model that it made."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ...checkpoint.reader import TensorFile
from ...errors import OctavoError
from .. import compat
from ..protocols import Patcher
from ..targets import DIFFUSION, target_of
from .linear import OctavoLinear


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
    source_bytes: int = 0
    """The model's size in the file that was loaded or, if that cannot be read, in memory before Octavo's nodes."""
    on_trial: frozenset[str] = frozenset()
    """Weight-only layers that may earn int8 activations in each run of Accelerate."""

    @property
    def is_calibrated(self) -> bool:
        return "calibration" in self.notes and self.notes["calibration"].accepted


def state_of(patcher: Patcher) -> ModelState | None:
    return getattr(patcher.model, "octavo_state", None)


def layers_of(patcher: Patcher) -> dict[str, OctavoLinear]:
    return {name: module for name, module in patcher.model.named_modules() if isinstance(module, OctavoLinear)}


def _source_file(patcher: Patcher) -> TensorFile | None:
    """The file that one of ComfyUI's own loaders read."""
    path = compat.source_path(patcher)
    try:
        return TensorFile(path) if path else None
    except OctavoError:  # a pickle, a GGUF, or a file that has gone
        return None


def source_metadata(patcher: Patcher) -> dict[str, str]:
    """The metadata of the file that a model came from. Some families, LTX for one, keep their configuration there."""
    if state := state_of(patcher):
        return state.metadata
    return file.metadata if (file := _source_file(patcher)) else {}


def source_bytes(patcher: Patcher) -> int:
    """See `ModelState.source_bytes`."""
    if state := state_of(patcher):
        return state.source_bytes
    file = _source_file(patcher) if target_of(patcher.model) is DIFFUSION else None
    if file is None:
        return patcher.model_size()
    in_a_checkpoint = [entry for name, entry in file.entries.items() if name.startswith(f"model.{DIFFUSION.prefix}")]
    return sum(entry.nbytes for entry in in_a_checkpoint or file.entries.values())
