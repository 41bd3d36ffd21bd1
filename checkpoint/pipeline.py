"""What becomes of each stored layer. The loaders and `octavo convert` both go through here."""

import math
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch
from torch import Tensor

from ..errors import log, warn_once
from ..quant.formats import AS_SAVED, Format, Weight, can_stay, quantize_smoothed
from ..quant.plan import KEEP_FLOAT, LEFT_IN_FLOAT, Choice, Options, leave_floats, plan_layers
from ..quant.recipe import FLOAT, Recipe, is_calibrated_file
from ..units import counted
from .layer_metadata import METADATA_PART, metadata_tensor
from .reader import CPU
from .stored import Foreign, Stored

_ONE_AT_A_TIME = threading.Lock()  # Triton compiles on a kernel's first launch, and the temporaries are large


class Action(Enum):
    COPY = auto()  # the `weight` tensor, as it is
    DECODE = auto()  # to float
    KEEP = auto()  # the stored values, for our kernels
    HAND_OVER = auto()  # the stored values, for ComfyUI's
    QUANTIZE = auto()


class Destination(Enum):
    """What the layers are for."""

    MEMORY = auto()  # where a packed layer is never widened
    FILE = auto()
    STOCK_FILE = auto()  # one that stock ComfyUI reads


@dataclass(frozen=True)
class LayerJob:
    """One layer's way from a file."""

    stored: Stored
    action: Action
    format: Format | None = None
    weight_only: bool = False
    smooth: Tensor | None = None
    reason: str = ""  # why it does not run on our kernels
    float_by_request: bool = False

    @property
    def working_bytes(self) -> int:
        """The size of the values that `run` reads or decodes."""
        in_float = self.stored.rounded and self.action in (Action.DECODE, Action.QUANTIZE)
        return 4 * math.prod(self.stored.shape) if in_float else self.stored.nbytes

    def run(self, device: torch.device, float_dtype: torch.dtype) -> Weight | dict[str, Tensor]:
        """Compute on `device`. The result is on the CPU: a Weight, or tensors by what follows the layer's name."""
        if self.action is Action.COPY:
            return {"weight": self.stored.share("weight")}
        if self.action is Action.DECODE:
            return {"weight": self.stored.values(CPU).to(float_dtype)}
        if self.action is Action.HAND_OVER:
            return self.stored.for_host()
        if self.action is Action.KEEP:
            return self.stored.weight(CPU)
        assert self.format is not None, "a step that quantizes has a format"
        values = None if self.stored.rounded else self.stored.values(device)
        with _ONE_AT_A_TIME:
            weight = quantize_smoothed(
                self.format, self.stored.values(device) if values is None else values, self.smooth
            )
        del values
        return weight.to(CPU)


def on_disk(weight: Weight, weight_only: bool) -> dict[str, Tensor]:
    """A Weight's tensors and metadata, by what follows the layer's name."""
    return {**weight.tensors(), METADATA_PART: metadata_tensor(weight.metadata(weight_only))}


def _as_float(stored: Stored, reason: str) -> LayerJob:
    if isinstance(stored, Foreign):
        return LayerJob(stored, Action.HAND_OVER, reason=f"{stored.label} is left to ComfyUI")
    return LayerJob(stored, Action.COPY if stored.plain else Action.DECODE, reason=reason)


def _step(
    stored: Stored, choice: Choice, as_saved: bool, smooth: Tensor | None, options: Options, destination: Destination
) -> LayerJob:
    if isinstance(stored, Foreign) or (choice.format is None and (stored.plain or stored.padded)):
        return _as_float(stored, choice.reason)
    if as_saved and not stored.rounded:
        return _as_float(stored, "saved as float")
    held = stored.format
    unchanged = as_saved or choice.format is None
    if held and destination is not Destination.MEMORY:
        is_widened = held.is_packed and choice.format and not unchanged and held.bits < choice.format.bits
        misread = destination is Destination.STOCK_FILE and (stored.smooth_part or not held.stock)
        held = None if held.is_read_only or is_widened or misread else held
    if held and (unchanged or (choice.format and can_stay(held, choice.format) and smooth is None)):
        return LayerJob(stored, Action.KEEP, held, stored.weight_only or choice.weight_only or options.weight_only)
    if unchanged and stored.host_metadata:
        return LayerJob(stored, Action.HAND_OVER, reason=f"{stored.label} is left to ComfyUI")
    if choice.format is None:
        return _as_float(stored, choice.reason)
    return LayerJob(
        stored, Action.QUANTIZE, choice.format, choice.weight_only or (as_saved and stored.weight_only), smooth
    )


def plan_steps(
    layers: Mapping[str, Stored],
    linears: Mapping[str, tuple[int, int]],
    options: Options,
    recipe: Recipe | None = None,
    destination: Destination = Destination.MEMORY,
) -> dict[str, LayerJob]:
    """A step for each layer. `linears` are those that may be quantized."""
    choices = recipe.plan(linears, options) if recipe else plan_layers(linears, options)
    entries, smoothing = (recipe.layers, recipe.smoothing) if recipe else ({}, {})
    calibrated = any(is_calibrated_file(stored.file.metadata) for stored in layers.values())
    if options.precision != AS_SAVED:
        rounded = {name for name, stored in layers.items() if stored.rounded}
        for file in dict.fromkeys(stored.file for stored in layers.values()):  # each has a publisher of its own
            own = {name: choice for name, choice in choices.items() if layers[name].file is file}
            choices |= leave_floats(own, rounded, entries, calibrated)
    if destination is Destination.STOCK_FILE and smoothing:
        warn_once("the recipe's smoothing is left out, because stock ComfyUI cannot read it.")
        smoothing = {}
    steps = {}
    for name, stored in layers.items():
        choice = choices.get(name, Choice(None, reason="not a Linear"))
        by_recipe = name in entries and entries[name].precision == FLOAT
        wants_float = by_recipe or choice.reason in (KEEP_FLOAT, LEFT_IN_FLOAT)
        if wants_float or name not in choices:
            steps[name] = replace(_as_float(stored, choice.reason), float_by_request=wants_float)
        else:
            as_saved = options.precision == AS_SAVED and name not in entries
            steps[name] = _step(stored, choice, as_saved, smoothing.get(name), options, destination)
    _say_what_changes(steps, options, calibrated)
    return steps


def _say_what_changes(steps: Mapping[str, LayerJob], options: Options, calibrated: bool) -> None:
    def changes_by(action: Action) -> str:
        changes = Counter(
            step.stored.label + (f" to {step.format.precision}" if step.format else "")
            for step in steps.values()
            if step.action is action and step.stored.rounded
        )
        return ", ".join(f"{counted(count, 'layer')} of {change}" for change, count in changes.items())

    if twice := changes_by(Action.QUANTIZE):
        why = "They cannot be kept as stored. " if options.precision == AS_SAVED else ""
        can_keep = calibrated and options.precision != AS_SAVED
        better = "precision as_saved keeps the file's calibration" if can_keep else "the float original would do better"
        warn_once(f"converting {twice}. {why}They are rounded twice; {better}.")
    if decoded := changes_by(Action.DECODE):
        log.info("Octavo: turning %s back to float.", decoded)
    if handed := changes_by(Action.HAND_OVER):
        log.info("Octavo: leaving %s untouched, for ComfyUI's own kernels.", handed)
    for stored in (step.stored for step in steps.values() if isinstance(step.stored, Foreign)):
        warn_once(f"Octavo does not convert this file's {stored.label} layers, so they are left to ComfyUI.")
