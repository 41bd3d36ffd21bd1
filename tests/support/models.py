"""Small models of real families, which the stock loaders detect, and the real sampler."""

import functools
import sys
from pathlib import Path

import torch

from . import comfy  # noqa: F401  (starts ComfyUI)

sys.path.append(str(Path(__file__).resolve().parents[2] / "benchmarks"))

import random_models
from random_models import with_lora

__all__ = ["FAMILIES", "conditioning", "load", "lora", "random_models", "sample", "state_dict", "with_lora"]

_BUILDERS = {
    "flux": lambda: random_models.flux(256, 1, 2, 256),
    "flux2": lambda: random_models.flux2(256, 1, 2, 256),
    "wan": lambda: random_models.wan(256, 512, 2),
    "sd3": lambda: random_models.sd3(4),
    "sd15": random_models.sd15,
}
FAMILIES = tuple(_BUILDERS)


@functools.cache
def _weights(family, seed):
    return random_models.random_weights(_BUILDERS[family](), torch.bfloat16, seed=seed)


def state_dict(family="flux", dtype=torch.bfloat16, seed=0):
    return {name: tensor.to(dtype, copy=True) for name, tensor in _weights(family, seed).items()}


def load(family="flux", dtype=torch.float32, seed=0):
    return random_models.load(state_dict(family, seed=seed), dtype)


def conditioning(patcher):
    return random_models.conditioning(patcher, 24)


def sample(patcher, steps=2, cfg=1.0, batch=1, side=12, positive=None, seed=0):
    latent = random_models.empty_latent(patcher, side, batch)
    return random_models.sample(patcher, latent, positive or conditioning(patcher), steps, cfg, seed)


def lora(patcher, share=0.05, rank=8, seed=0):
    """A LoRA file's tensors, for `with_lora`."""
    return random_models.random_lora(patcher, share, rank, seed)
