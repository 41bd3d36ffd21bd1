"""Calling a model one step at a time, loaded and conditioned by ComfyUI's own sampler."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import comfy.model_management
import comfy.sample
import comfy.samplers
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from .. import compat
from ..protocols import Conditioning, Patcher
from . import monitor

CACHES = ("easycache", "lazycache")
"""The keys of wrappers that skip steps."""

_T = TypeVar("_T")


class Scene(NamedTuple):
    """What a KSampler is given, apart from the model."""

    positive: Conditioning
    negative: Conditioning
    latent: Mapping[str, Any]
    cfg: float = 1.0


def without_wrappers(model: Patcher, keys: tuple[str, ...]) -> Patcher:
    """A clone without these wrappers, whose runs do not show on an Accelerate node."""
    clone = model.clone()
    clone.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, monitor.KEY)
    for kind in list(clone.wrappers):
        for key in keys:
            clone.remove_wrappers_with_key(kind, key)
    return clone


@dataclass(frozen=True)
class Denoiser:
    """A loaded model with its conditioning."""

    model: Any  # what a k-diffusion sampler is given to call
    extra_args: Mapping[str, Any]
    sampling: Any
    latent_shapes: list[torch.Size]  # of each stream, such as video and audio

    @property
    def device(self) -> torch.device:
        return self.model.latent_image.device

    def encode_conditioning(self) -> None:
        """Repeat what ComfyUI does to the conditioning before the first step, in which some models run blocks."""
        guider, seed = self.model.inner_model, self.extra_args["seed"]
        encode, latent = guider.inner_model.extra_conds, self.model.latent_image
        given = {"latent_image": latent, "denoise_mask": None, "seed": seed, "latent_shapes": self.latent_shapes}
        for name, conds in guider.conds.items():
            comfy.samplers.encode_model_conds(encode, conds, self.model.noise, self.device, name, **given)

    def slope(self, x: Tensor, sigma: Tensor) -> Tensor:
        """One step's output: the direction in which Euler's method moves."""
        return (x - self.model(x, sigma * x.new_ones(len(x)), **self.extra_args)) / sigma

    def trajectory(self, steps: int, seed: int) -> Iterator[functools.partial[Tensor]]:
        """Sample with Euler's method, and yield each step as a call of `slope` that can be repeated."""
        latent = self.model.latent_image
        sigmas = comfy.samplers.calculate_sigmas(self.sampling, "beta", steps).to(latent.device)
        noise = torch.randn(latent.shape, generator=torch.Generator().manual_seed(seed)).to(latent)
        x = self.sampling.noise_scaling(sigmas[0], noise, latent, True)
        for step in range(len(sigmas) - 1):
            comfy.model_management.throw_exception_if_processing_interrupted()
            if step:
                x = x + self.slope(x, sigmas[step - 1]) * (sigmas[step] - sigmas[step - 1])
            yield functools.partial(self.slope, x, sigmas[step])


def while_loaded(model: Patcher, scene: Scene, steps: int, seed: int, work: Callable[[Denoiser], _T]) -> _T:
    """Have ComfyUI prepare to sample for `steps` steps, and do `work` in place of the sampler."""
    sampling = model.get_model_object("model_sampling")
    results: list[_T] = []

    def sampler(denoiser: Any, x: Tensor, sigmas: Tensor, extra_args: Any, **_: Any) -> Tensor:
        shapes = [stream.shape for stream in (samples.unbind() if samples.is_nested else [samples])]
        results.append(work(Denoiser(denoiser, extra_args, sampling, shapes)))
        return x

    latent = scene.latent
    ratios = {key: latent[key] for key in ("downscale_ratio_spacial", "downscale_ratio_temporal") if key in latent}
    samples = comfy.sample.fix_empty_latent_channels(model, latent["samples"], **ratios)
    noise, sigmas = comfy.sample.prepare_noise(samples, seed), comfy.samplers.calculate_sigmas(sampling, "beta", steps)
    schedule = scene.cfg, comfy.samplers.KSAMPLER(sampler), sigmas
    compat.restore_buffers(model)
    try:
        comfy.sample.sample_custom(model, noise, *schedule, scene.positive, scene.negative, samples, seed=seed)
    finally:
        compat.restore_buffers(model)
    return results.pop()
