"""Calibrating a ComfyUI model: it runs under the host's own sampler, however the host has loaded it."""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import comfy.model_management
import torch

from ...calibration import Calibration, Run, Settings, calibrate
from ...calibration.mixing import MEASURED_AT
from ...checkpoint.layer import Layer
from ...errors import OctavoError, collect_warnings, log, quoted, warn_once
from ...quant.plan import Choice, Options
from ...quant.recipe import FLOAT, LayerRecipe, Recipe
from ...units import counted
from ..model.copying import foreign_weights, hooks_in_the_way, unload
from ..model.outline import linears
from ..model.quantize import plan_modules, source_after
from ..model.state import ModelState, source_metadata, state_of
from ..model.swap import swap_layers
from ..model.takeover import take_over
from ..protocols import Conditioning, Patcher
from ..targets import short_name
from ..ui.progress import share_reporter
from .denoising import CACHES, Denoiser, Scene, while_loaded, without_wrappers
from .monitor import ACCELERATE_KEY
from .size import size_limit
from .source import kept_exactly, quantized_layers, remedy_for, running_in_float, subject_of

CALIBRATION_STEPS = 8
PROMOTED = "promoted to float by calibration"

_HELD_OUT_STEPS = 4
_SEEDS = (0x0C7A70, 0x0C7A71)  # of the noise that is fitted on, and of the noise that checks the fit
_SPARE_BYTES = 8 << 30  # of free device memory, beyond what we would keep there
# Wrappers under which a Linear's `forward` may not run.
_SKIPS_LAYERS = (ACCELERATE_KEY, "torch.compile", *CACHES)
# The option of ComfyUI's own node, without which Qwen-Image 2.1's blocks see the prompt only in the first run.
_NO_PREFIX_CACHE = {"qwen_image21_cache": {"device": "off"}}


def _runner(model: Patcher) -> Patcher:
    """A clone whose Linears all run, and compute only what their weights say. The result keeps what is taken off."""
    runner = without_wrappers(model, _SKIPS_LAYERS)
    runner.remove_injections("bypass_lora")
    runner.remove_additional_models("multigpu")
    runner.model_options.setdefault("transformer_options", {}).update(_NO_PREFIX_CACHE)
    return runner


def _runs(denoiser: Denoiser, steps: int, seed: int) -> list[Run]:
    """Each step of a trajectory, with the blocks that run before the first, such as Flux 3's text blocks."""

    def whole(step: Run) -> torch.Tensor:
        denoiser.encode_conditioning()
        return step()

    return [functools.partial(whole, step) for step in denoiser.trajectory(steps, seed)]


def _without_hooks(conditioning: Conditioning) -> Conditioning:
    """A hook's LoRA is patched into the weights while they run, and would be quantized into them for good."""
    return [
        [tensor, {key: value for key, value in extras.items() if key != "hooks"}] for tensor, extras in conditioning
    ]


def _plan(model: Patcher, options: Options) -> tuple[dict[str, Choice], dict[str, tuple[int, int]], set[str]]:
    """A choice for each Linear, the shapes of those to quantize, and which of the model's already are quantized."""
    if why := foreign_weights(model):
        raise OctavoError(f"The model cannot be calibrated, because {why}. Load a bf16 or fp16 safetensors file.")
    modules = linears(model)
    rounded = quantized_layers(model)
    shapes = {name: (module.out_features, module.in_features) for name, module in modules.items()}
    plan = plan_modules(model, options)
    if not any(choice.format for choice in plan.values()):
        raise OctavoError(
            "No layer of this model is left to quantize, so there is nothing to calibrate. See keep_float."
        )
    planned = {name: shape for name, shape in shapes.items() if plan[name].format}
    unload(model)
    if why := hooks_in_the_way(model, planned):
        raise OctavoError(f"The model cannot be calibrated, because {why}.")
    return plan, planned, rounded


def _recipe(
    result: Calibration, shapes: Mapping[str, tuple[int, int]], precision: str | None, kept: Collection[str]
) -> Recipe:
    """Without a `precision`, each layer has its own. The `kept` layers have 8 bits, and in float would take more."""
    entries = {name: LayerRecipe(FLOAT, False, shape) for name, shape in shapes.items()}
    entries |= {name: LayerRecipe("int8", True, shapes[name]) for name in kept}
    for name, (weight, weight_only) in result.layers.items():
        own = weight.format.precision if weight.format.is_packed else "int8"
        entries[name] = LayerRecipe(precision or own, weight_only, shapes[name])
    smoothing = {short_name(name): layer.weight.smooth for name, layer in result.layers.items()}
    return Recipe(
        {short_name(name): entry for name, entry in entries.items()},
        {name: factors.cpu() for name, factors in smoothing.items() if factors is not None},
    )


def _tell(result: Calibration) -> None:
    if result.accepted:
        log.info("Octavo: calibrated to %.1f dB on fresh noise, from %.1f dB.", result.snr, result.plain_snr)
    else:
        warn_once(f"calibration did not beat plain quantization ({result.snr:.1f} dB), so that is kept.")
    if idle := [name for name in result.layers if name not in result.layer_snr]:
        warn_once(
            f"{counted(len(idle), 'layer')}, such as {quoted(short_name(idle[0]))}, did not run with this "
            "conditioning, and got no calibration."
        )


@torch.no_grad()
@collect_warnings()
def calibrate_model(
    model: Patcher,
    positive: Conditioning,
    negative: Conditioning,
    latent: Mapping[str, Any],
    options: Options = Options(),  # noqa: B008 (frozen)
    settings: Settings = Settings(),  # noqa: B008
    steps: int = CALIBRATION_STEPS,
    cfg: float = 1.0,
    size_gb: float = 0.0,
) -> Patcher:
    """A new, quantized model, fitted to this conditioning. LoRAs that are on `model` are merged.

    With a `size_gb`, widths are mixed so that the model's file fits it, whatever precision `options` has.
    """
    if steps < 1 or not math.isfinite(cfg):
        raise OctavoError(f"Cannot calibrate with {steps} steps at cfg {cfg}. Give at least 1 step and a finite cfg.")
    if not 0 <= size_gb < math.inf:
        raise OctavoError(f"Cannot fit size_gb {size_gb}. Give the size in GB, or 0 to go by precision.")
    plan, planned, rounded = _plan(model, replace(options, precision=MEASURED_AT) if size_gb else options)
    size = size_limit(model, planned, size_gb) if size_gb else None
    if rounded:
        warn_once(
            "the model was already quantized, so it is rounded twice. Calibration's SNR is against that model. "
            + remedy_for(model, min(rounded))
        )
    # ComfyUI runs some of its own int8 layers, such as Wan's and MiniMax H3's down projections, around `forward`.
    runner = _runner(take_over(model) if rounded else model)

    def work(denoiser: Denoiser) -> Calibration:
        needed = sum(map(math.prod, planned.values())) + settings.memory + _SPARE_BYTES
        roomy = comfy.model_management.get_free_memory(denoiser.device) > needed
        store = denoiser.device if roomy else torch.device("cpu")
        subject = subject_of(runner)
        with running_in_float(subject, rounded & planned.keys()):
            fit_on, held_out = _runs(denoiser, steps, _SEEDS[0]), _runs(denoiser, _HELD_OUT_STEPS, _SEEDS[1])
            return calibrate(subject, plan, fit_on, held_out, settings, store, share_reporter(), size)

    scene = Scene(_without_hooks(positive), _without_hooks(negative), latent, cfg)
    result = while_loaded(runner, scene, steps, _SEEDS[0], work)
    _tell(result)
    layers = {name: Layer(weight.to(model.offload_device), only) for name, (weight, only) in result.layers.items()}
    kept = kept_exactly(model, (rounded & planned.keys()) - layers.keys())
    recipe = _recipe(result, planned, None if size else options.precision, kept)
    notes = {"calibration": result._replace(layers={}), "recipe": recipe}
    ours = layers | kept
    reasons = {name: choice.reason or PROMOTED for name, choice in plan.items() if name not in ours}
    state = ModelState(source_after(model, merged=layers), source_metadata(model), reasons, notes)
    return swap_layers(model, ours, state, merged=layers)


def recipe_of(calibrated: Patcher) -> Recipe:
    """The plan of a model that `calibrate_model` returned."""
    return (state_of(calibrated) or ModelState()).notes["recipe"]
