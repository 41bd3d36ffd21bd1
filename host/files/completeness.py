"""Refusing a diffusion model's file that lacks what the model needs, or what makes it the model that it is."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import comfy.model_detection
import comfy.ops
import torch
from torch import nn

from ...checkpoint.kinds import is_recognized
from ...checkpoint.model import ModelFile
from ...errors import quoted, warn_once
from ..targets import DIFFUSION
from .fit import left_over, lost_block, places_in, say_unused, unfilled
from .markers import State, other_readings, surroundings, with_marker
from .needs import needs

REMEDY = (
    "Get a complete file of the model. "
    "If ComfyUI's own loader draws good pictures with it, use that and then OctavoQuantizeModel."
)
_LEAVES_NO_TRACE = {  # by family: every file has it, and without it ComfyUI builds a model that has no place for it
    "SD3": "pos_embed",
    "HunyuanVideo15": "cond_type_embedding.weight",
}


class _Reading(NamedTuple):
    """How the file would fit the model that ComfyUI would take it for, if it had one tensor more."""

    unused: int
    missing: set[str]
    marker: str

    @property
    def misfits(self) -> int:
        return self.unused + len(self.missing)

    @property
    def lacks_only_the_markers_module(self) -> bool:
        module = self.marker.rpartition(".")[0]
        return all(name.startswith(f"{module}.") for name in self.missing)


def _readings(model: ModelFile, state: State, worth_building: Callable[[str, State], bool]) -> Iterator[_Reading]:
    detect = partial(comfy.model_detection.detect_unet_config, key_prefix="", metadata=model.file.metadata)
    for marker, settings in other_readings(state, detect):
        if not worth_building(marker, settings):
            continue
        marked = with_marker(state, marker)
        try:
            config = comfy.model_detection.model_config_from_unet_config(settings, marked)
            config.set_inference_dtype(torch.float16, None)
            config.custom_operations = comfy.ops.mixed_precision_ops()
            with torch.device("meta"):
                places = places_in(DIFFUSION.network(config.get_model(marked, "")))
            names = config.process_unet_state_dict(marked)
        except Exception:  # no model has these settings
            continue
        yield _Reading(len(left_over(places, names)), unfilled(places, names), marker)


def refuse_if_nearly_known(model: ModelFile, state: State) -> None:
    """For a file in which ComfyUI finds no model: name the one tensor that keeps it from being a whole one."""
    if model.float_only or not is_recognized(model.file.entries):
        return
    for reading in _readings(model, state, lambda *_: True):
        if not reading.misfits:
            raise model.file.error_for(reading.marker, "is missing, and ComfyUI knows the model by it", REMEDY)


def _refuse_a_lost_variant(model: ModelFile, config: Any, state: State, unused: int) -> None:
    """Refuse a file that, with one tensor more, ComfyUI would take for a model that it fits better."""

    def is_near(marker: str, settings: State) -> bool:
        shared = sum(config.unet_config.get(key) == value for key, value in settings.items())
        return 2 * shared > len(settings) or any(name.startswith(surroundings(marker)) for name in state)

    whole = (reading for reading in _readings(model, state, is_near) if reading.lacks_only_the_markers_module)
    best = min(whole, key=lambda reading: reading.misfits, default=None)
    if best and best.misfits < unused:
        cause = "is missing, so ComfyUI would take the file for another model, and ignore parts of it"
        raise model.file.error_for(best.marker, cause, REMEDY)


def check_complete(
    model: ModelFile, config: Any, state: State, skeleton: nn.Module, build: Callable[[], nn.Module]
) -> set[str]:
    """Return the missing parameters that the model may never use, and warn of layers that go unused.

    `state` stands in for the file's tensors, and `build` made `skeleton`.
    """
    family, places, names = type(config).__name__, places_in(skeleton), config.process_unet_state_dict(dict(state))
    unused = left_over(places, names)
    if unused:
        _refuse_a_lost_variant(model, config, state, len(unused))
    missing, gaps, unknown = needs(unfilled(places, names), places, skeleton, build)
    if missing:
        cause = f"is missing ({len(missing)} in all), so the model would run on whatever its memory held"
        raise model.file.error_for(min(missing), cause, REMEDY)
    if (name := _LEAVES_NO_TRACE.get(family)) and name not in names:
        raise model.file.error_for(name, f"is missing, and every {family} model has it", REMEDY)
    if block := lost_block(skeleton, unused):
        raise model.file.error_for(block, "is missing, so ComfyUI would drop the blocks after it", REMEDY)
    say_unused(model.file, family, unused, dict(skeleton.named_modules(remove_duplicate=False)))
    if unknown:
        warn_once(
            f"{quoted(model.file.path.name)} lacks {quoted(min(unknown))}, and nothing shows whether the model "
            "computes it. If the pictures are wrong, get a complete file of the model."
        )
    return gaps
