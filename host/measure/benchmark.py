"""Timing the same sampling steps in stock ComfyUI and in Octavo, on the user's own model and GPU."""

import gc
import platform
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from statistics import fmean, median
from typing import NamedTuple

import comfy.model_management
import torch
from torch import Tensor

from ... import __version__
from ...errors import OctavoError, collect_warnings
from ...runtime.accuracy import relative_error
from ...system.vram import vram
from ...units import byte_size, decibels, duration, in_words
from .. import compat
from ..model.copying import foreign_weights
from ..model.linear import is_quantized
from ..model.outline import linears
from ..model.state import layers_of, state_of
from ..model.warnings import warnings_of
from ..protocols import Patcher
from ..ui.progress import share_reporter
from .denoising import CACHES, Denoiser, Scene, while_loaded, without_wrappers

TIMED_STEPS = 4

_WARM_UP = 3  # untimed steps, for loading, compiling and Accelerate's first checks
_SEED = 0x0C7A72
_NOISE = 1.03  # a smaller ratio is within what two runs of one model differ by


class Timing(NamedTuple):
    """One contender's run."""

    seconds: list[float]  # of each timed step
    warm_up: float  # seconds of loading and of the untimed steps
    weights: int  # bytes
    vram: int | None  # the most bytes that a timed step held on the GPU; None on other devices

    @property
    def step(self) -> float:
        return median(self.seconds)


@dataclass(frozen=True)
class Benchmark:
    stock: Timing
    octavo: Timing
    snr: float  # of Octavo's steps against stock's, on the same inputs
    setup: list[str]  # what ran, and on what
    status: list[str]  # what Accelerate did
    warnings: list[str]
    same_model: bool = True  # False if the two sides have other layers, and not only other precisions

    @property
    def ratio(self) -> float:
        return self.stock.step / self.octavo.step

    @property
    def is_faster(self) -> bool:
        return self.ratio >= _NOISE and self.octavo.step < min(self.stock.seconds)

    def verdict(self) -> str:
        if not self.same_model:
            return f"Two different models: model is {self.ratio:.2f}x as fast as stock_model"
        if self.is_faster:
            return f"Octavo is {self.ratio:.2f}x as fast as ComfyUI here"
        if self.ratio <= 1 / _NOISE:
            return f"Octavo is not faster here: a step takes {1 / self.ratio - 1:.0%} longer"
        return "Octavo is not faster here: the difference is within the noise"

    def loss(self) -> str:
        if self.snr == float("inf"):
            return "Loss: none, the outputs are identical"
        return (
            f"Loss: {self.snr:.1f} dB SNR against ComfyUI's output, which is {in_words(self.snr)} (30 or more is good)"
        )

    def text(self) -> str:
        def line(name: str, run: Timing) -> str:
            spread = f"{duration(min(run.seconds))} to {duration(max(run.seconds))}"
            vram = "not measured" if run.vram is None else byte_size(run.vram)
            return (
                f"{name}: {duration(run.step)} a step ({spread}), VRAM {vram}, weights {byte_size(run.weights)}, "
                f"loading and warm-up {duration(run.warm_up)}"
            )

        results = [self.verdict(), line("ComfyUI", self.stock), line("Octavo", self.octavo), self.loss()]
        return "\n".join([*results, *(f"Warning: {text}" for text in self.warnings), "", *self.setup, *self.status])


def _weights_in_place(model: Patcher) -> int:
    """The bytes of a model that are on its device already. With --highvram, unloading leaves them there."""
    return sum(tensor.nbytes for tensor in model.model.state_dict().values() if tensor.device == model.load_device)


class _VramMeter:
    """Counts a model, and what this process allocates from now on. The driver's figure moves with other programs."""

    def __init__(self, model: Patcher) -> None:
        self.device, self.on_gpu = model.load_device, model.load_device.type == "cuda"
        self.idle = torch.cuda.memory_allocated(self.device) - _weights_in_place(model) if self.on_gpu else 0

    def reset_peak(self) -> None:
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats(self.device)

    def peak(self) -> int | None:
        if not self.on_gpu:
            return None
        return max(0, vram(self.device).peak - self.idle) + compat.dynamic_vram_bytes(self.device)


def _empty_the_gpu() -> None:
    """Free what earlier work left there, which would count for or against the next contender."""
    for loaded in filter(None, comfy.model_management.loaded_models()):
        compat.restore_buffers(loaded)
    comfy.model_management.unload_all_models()
    comfy.model_management.reset_cast_buffers()
    gc.collect()
    comfy.model_management.soft_empty_cache()


class _Race:
    """The first contender samples. The next is given the same inputs, so that their outputs can be compared."""

    def __init__(self, scene: Scene, steps: int) -> None:
        self.scene, self.steps = scene, steps
        self.inputs: list[tuple[Tensor, ...]] = []
        self.progress, self.calls = share_reporter(), 0

    def _call(self, step: Callable[[], Tensor]) -> tuple[Tensor, float]:
        self.progress(self.calls / (2 * (_WARM_UP + self.steps)))
        self.calls += 1
        comfy.model_management.synchronize()
        start = time.perf_counter()
        output = step()
        comfy.model_management.synchronize()
        seconds = time.perf_counter() - start
        return output.cpu(), seconds

    def run(self, model: Patcher) -> tuple[Timing, list[Tensor]]:
        _empty_the_gpu()
        vram, start = _VramMeter(model), time.perf_counter()

        def work(denoiser: Denoiser) -> tuple[Timing, list[Tensor]]:
            def step(inputs: tuple[Tensor, ...]) -> tuple[Tensor, float]:
                x, sigma = (tensor.to(denoiser.device) for tensor in inputs)
                return self._call(lambda: denoiser.slope(x, sigma))

            calls = denoiser.trajectory(self.steps, _SEED)
            inputs = (tuple(tensor.cpu() for tensor in call.args) for call in calls)
            first = self.inputs[0] if self.inputs else next(inputs)
            for _ in range(_WARM_UP):
                step(first)
            warm_up = time.perf_counter() - start
            self.inputs = self.inputs or [first, *inputs]
            vram.reset_peak()
            outputs, seconds = zip(*map(step, self.inputs), strict=True)
            return Timing(list(seconds), warm_up, model.model_size(), vram.peak()), list(outputs)

        return while_loaded(without_wrappers(model, CACHES), self.scene, self.steps, _SEED, work)


def _is_quantized(model: Patcher) -> bool:
    """Whether the model holds 8-bit or narrower Linears."""
    return any(is_quantized(module) or module.weight.element_size() == 1 for module in linears(model).values())


def _is_same_model(one: Patcher, other: Patcher) -> bool:
    """Whether they have the same Linears, as far as can be told. Another extension's layers may be laid out anew."""

    def shapes(model: Patcher) -> dict[str, tuple[int, int]]:
        return {name: (module.out_features, module.in_features) for name, module in linears(model).items()}

    return bool(foreign_weights(one) or foreign_weights(other)) or shapes(one) == shapes(other)


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _setup(model: Patcher, scene: Scene, steps: int) -> list[str]:
    samples = scene.latent["samples"]
    shapes = " + ".join(
        "x".join(map(str, part.shape)) for part in (samples.unbind() if samples.is_nested else [samples])
    )
    triton = getattr(sys.modules.get("triton"), "__version__", "not in use")
    comfyui = getattr(sys.modules.get("comfyui_version"), "__version__", "of unknown version")
    formats = sorted({module.layer().weight.format.precision for module in layers_of(model).values()})
    patched = f", {len(model.patches)} weights with a LoRA or patch" if model.patches else ""
    return [
        f"Model: {type(model.model).__name__}, latent {shapes}, cfg {scene.cfg:g}{patched}",
        f"Octavo runs {len(layers_of(model))} of {len(linears(model))} Linears ({', '.join(formats) or 'none'})",
        f"Method: the median of {steps} steps on the same inputs, after {_WARM_UP} untimed. No text encoder or VAE",
        f"Device: {comfy.model_management.get_torch_device_name(model.load_device)}, {platform.system()}",
        f"Versions: Octavo {__version__}, ComfyUI {comfyui}, torch {torch.__version__}, Triton {triton}, "
        + _version("comfy-kitchen"),
    ]


@torch.no_grad()
def benchmark(stock: Patcher, model: Patcher, scene: Scene, steps: int = TIMED_STEPS) -> Benchmark:
    """Time both. A `model` that has passed none of Octavo's nodes gets what "Accelerate this workflow" would add."""
    # It imports the host's model code, which must not stop the other nodes.
    from ..accelerate import accelerate, layer_status, status

    if state_of(stock) or status(stock):
        raise OctavoError(
            "The model to compare with has passed one of Octavo's nodes. "
            "Connect ComfyUI's own loader, with the same LoRAs, to stock_model."
        )
    runs_octavo = bool(layers_of(model) or status(model))
    if not runs_octavo and (state_of(model) or warnings_of(model)):
        raise OctavoError(
            "Octavo quantized no layer of this model and does not accelerate it, so there is nothing to compare. "
            "Put Accelerate (Octavo) before Benchmark, or change precision or keep_float."
        )
    if type(stock.model.latent_format) is not type(model.model.latent_format):
        raise OctavoError(
            f"stock_model is a {type(stock.model).__name__} model and model a {type(model.model).__name__} one, with "
            "different latents. Connect another file of the same model to stock_model, or leave it empty."
        )
    was_quantized, race = _is_quantized(stock), _Race(scene, steps)
    with collect_warnings() as warnings:
        theirs, truths = race.run(stock)
        if not all(bool(truth.isfinite().all()) for truth in truths):
            raise OctavoError("ComfyUI's own output is not finite. Check that the model samples without Octavo.")
        if runs_octavo:
            made, octavo = "the model as connected", model
        else:
            made, octavo = "Accelerate at int8, with 8-bit attention", accelerate(model, True, "8-bit", "int8")
        ours, outputs = race.run(octavo)
    race.progress(1.0)
    weights = "the file's quantized weights" if was_quantized else "float weights (an int8 file may be quicker there)"
    setup = [f"ComfyUI: {weights}, with your flags and attention. Octavo: {made}", *_setup(octavo, scene, steps)]
    snr = decibels(fmean(map(relative_error, outputs, truths)))
    warnings = list(dict.fromkeys([*warnings_of(octavo), *warnings]))
    lines = [*layer_status(octavo), *status(octavo)]
    return Benchmark(theirs, ours, snr, setup, lines, warnings, _is_same_model(stock, model))
