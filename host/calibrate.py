"""Calibrating a ComfyUI model: the float model runs under the host's own sampler, however the host has loaded it."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import comfy.model_management
import comfy.sample
import comfy.samplers
import comfy.utils
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ..errors import OctavoError, log, quoted, warn_once
from ..quant.calibration import Calibration, Run, Settings, Subject, calibrate
from ..quant.plan import Choice, Options, plan_layers
from ..quant.recipe import FLOAT, Entry, Recipe
from .adapters import merge
from .linear import Layer
from .quantize import float_weight, linears, parent_source, short_name
from .state import ModelState, source_metadata, state_of
from .swap import swap_layers

STEPS = 8
PROMOTED = "promoted to float by calibration"

_HELD_OUT_STEPS = 4
_SEEDS = (0x0C7A70, 0x0C7A71)  # of the noise that is fitted on, and of the noise that checks the fit
_SPARE_BYTES = 8 << 30  # of free device memory, beyond what we would keep there
_TICKS = 1000
# Wrappers under which a Linear's `forward` may not run.
_SKIPS_LAYERS = ("octavo_accelerate", "torch.compile", "easycache", "lazycache")


def _runner(model: Any) -> Any:
    """A clone whose Linears all run, and compute only what their weights say. The result keeps what is taken off."""
    runner = model.clone()
    for kind in list(runner.wrappers):
        for key in _SKIPS_LAYERS:
            runner.remove_wrappers_with_key(kind, key)
    runner.remove_injections("bypass_lora")
    runner.remove_additional_models("multigpu")
    return runner


def _without_hooks(conditioning: Any) -> Any:
    """A hook's LoRA is patched into the weights while they run, and would be quantized into them for good."""
    return [
        [tensor, {key: value for key, value in extras.items() if key != "hooks"}] for tensor, extras in conditioning
    ]


def _subject(runner: Any) -> Subject:
    modules, device = linears(runner), runner.load_device

    @functools.cache
    def bias(name: str) -> Tensor | None:
        key = name + ".bias"
        values = runner.backup[key].weight if key in runner.backup else modules[name].bias
        return None if values is None else merge(name, values.to(device), runner.patches.get(key, ()))

    return Subject(modules, lambda name: float_weight(runner, name, device), bias)


def _trajectory(denoiser: Any, extra_args: Any, sampling: Any, steps: int, seed: int) -> list[Run]:
    """Sample with Euler's method, and return a way to repeat each step. A step's output is its slope."""

    def slope(x: Tensor, sigma: Tensor) -> Tensor:
        return (x - denoiser(x, sigma * x.new_ones(len(x)), **extra_args)) / sigma

    latent = denoiser.latent_image
    sigmas = comfy.samplers.calculate_sigmas(sampling, "beta", steps).to(latent.device)
    noise = torch.randn(latent.shape, generator=torch.Generator().manual_seed(seed)).to(latent)
    x = sampling.noise_scaling(sigmas[0], noise, latent, True)
    runs: list[Run] = [functools.partial(slope, x, sigmas[0])]
    for step in range(1, len(sigmas) - 1):
        comfy.model_management.throw_exception_if_processing_interrupted()
        x = x + runs[-1]() * (sigmas[step] - sigmas[step - 1])
        runs.append(functools.partial(slope, x, sigmas[step]))
    return runs


def _progress() -> Callable[[float], None]:
    bar = comfy.utils.ProgressBar(_TICKS)

    def report(done: float) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(round(done * _TICKS))

    return report


def _plan(model: Any, options: Options) -> tuple[dict[str, Choice], dict[str, tuple[int, int]]]:
    modules = linears(model)
    for name, module in modules.items():
        if isinstance(module.weight, QuantizedTensor):
            raise OctavoError(
                f"Calibration needs a float model, and layer {quoted(short_name(name))} is already quantized. "
                "Load a bf16 or fp16 file with ComfyUI's own loader."
            )
    shapes = {name: (module.out_features, module.in_features) for name, module in modules.items()}
    plan = plan_layers({short_name(name): shape for name, shape in shapes.items()}, options)
    if not any(choice.format for choice in plan.values()):
        raise OctavoError(
            "No layer of this model is left to quantize, so there is nothing to calibrate. See keep_float."
        )
    return {name: plan[short_name(name)] for name in modules}, shapes


def _recipe(result: Calibration, shapes: Mapping[str, tuple[int, int]], precision: str) -> Recipe:
    entries = {name: Entry(FLOAT, False, shape) for name, shape in shapes.items()}
    entries.update({name: Entry(precision, layer.weight_only, shapes[name]) for name, layer in result.layers.items()})
    smoothing = {short_name(name): layer.weight.smooth for name, layer in result.layers.items()}
    return Recipe(
        {short_name(name): entry for name, entry in entries.items()},
        {name: factors.cpu() for name, factors in smoothing.items() if factors is not None},
    )


def _tell(result: Calibration) -> None:
    if result.accepted:
        log.info("Octavo: calibrated to %.1f dB on fresh noise, from %.1f dB.", result.snr, result.plain_snr)
    else:
        log.warning("Octavo: calibration did not beat plain quantization (%.1f dB), so that is kept.", result.snr)
    if idle := [name for name in result.layers if name not in result.layer_snr]:
        warn_once(
            f"{len(idle)} layers, such as {quoted(short_name(idle[0]))}, did not run with this conditioning, "
            "so they are quantized without calibration."
        )


@torch.no_grad()
def calibrate_model(
    model: Any,
    positive: Any,
    negative: Any,
    latent: Mapping[str, Any],
    options: Options = Options(),  # noqa: B008 (frozen)
    settings: Settings = Settings(),  # noqa: B008
    steps: int = STEPS,
    cfg: float = 1.0,
) -> Any:
    """A new, quantized model, fitted to this conditioning. LoRAs that are on `model` are merged."""
    if steps < 1 or not math.isfinite(cfg):
        raise OctavoError(f"Cannot calibrate with {steps} steps at cfg {cfg}. Give at least 1 step and a finite cfg.")
    plan, shapes = _plan(model, options)
    planned = {name: shape for name, shape in shapes.items() if plan[name].format}
    runner, progress = _runner(model), _progress()
    results = []

    def while_loaded(denoiser: Any, x: Tensor, sigmas: Tensor, extra_args: Any, **_: Any) -> Tensor:
        sampling = runner.get_model_object("model_sampling")
        fit_on = _trajectory(denoiser, extra_args, sampling, steps, _SEEDS[0])
        held_out = _trajectory(denoiser, extra_args, sampling, _HELD_OUT_STEPS, _SEEDS[1])
        needed = sum(map(math.prod, planned.values())) + settings.memory + _SPARE_BYTES
        roomy = comfy.model_management.get_free_memory(x.device) > needed
        store = x.device if roomy else torch.device("cpu")
        results.append(calibrate(_subject(runner), plan, fit_on, held_out, settings, store, progress))
        return x

    ratios = {key: latent[key] for key in ("downscale_ratio_spacial", "downscale_ratio_temporal") if key in latent}
    samples = comfy.sample.fix_empty_latent_channels(runner, latent["samples"], **ratios)
    sigmas = comfy.samplers.calculate_sigmas(runner.get_model_object("model_sampling"), "beta", steps)
    noise, sampler = comfy.sample.prepare_noise(samples, _SEEDS[0]), comfy.samplers.KSAMPLER(while_loaded)
    conditioning = _without_hooks(positive), _without_hooks(negative)
    comfy.sample.sample_custom(runner, noise, cfg, sampler, sigmas, *conditioning, samples, seed=_SEEDS[0])

    result = results.pop()
    _tell(result)
    notes = {"calibration": result._replace(layers={}), "recipe": _recipe(result, planned, options.precision)}
    layers = {name: Layer(weight.to(model.offload_device), only) for name, (weight, only) in result.layers.items()}
    reasons = {name: choice.reason or PROMOTED for name, choice in plan.items() if name not in layers}
    state = ModelState(parent_source(model), source_metadata(model), reasons, notes)
    return swap_layers(model, layers, state, merged=layers)


def recipe_of(calibrated: Any) -> Recipe:
    """The plan of a model that `calibrate_model` returned."""
    return (state_of(calibrated) or ModelState()).notes["recipe"]
