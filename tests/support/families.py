"""A small real model of each leading family, and its inputs."""

import functools

import torch

from .models import random_models  # isort: skip  (starts ComfyUI, and puts the benchmarks on the path)

from families import FAMILIES

NAMES = tuple(FAMILIES)


@functools.cache
def _weights(name):
    family = FAMILIES[name]
    return random_models.random_weights(family.outline(family.small), torch.bfloat16)


def state_dict(name, dtype=torch.bfloat16):
    """As a file holds it. The stock loader detects it, unless the family is marked `undetected`."""
    return {key: tensor.to(dtype, copy=True) for key, tensor in _weights(name).items()}


def load(name, dtype=torch.float32, weights=None):
    family = FAMILIES[name]
    return family.load(family.small, weights or state_dict(name), dtype)


def sample(name, patcher, steps=1, cfg=2.0, batch=1, tokens=None, mask=None, **extras):
    """`extras` go into the positive conditioning. `mask` is the denoising mask, as in image-to-video."""
    family = FAMILIES[name]
    positive = family.conditioning(family.small, tokens)
    positive[0][1].update(extras)
    return random_models.sample(patcher, family.latent(family.small, batch), positive, steps, cfg, mask=mask)
