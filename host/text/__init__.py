"""Language models as text encoders: their blocks without Python between the kernels.

ComfyUI keeps the loop over tokens, the cache, the embedding, the head and the sampling.
"""

import functools
from collections.abc import Iterator
from typing import Any

from comfy.patcher_extension import PatcherInjection
from torch import nn

from ...system.availability import runs_triton
from ..protocols import Patcher
from .generation import generate
from .modules import is_known_decoder
from .prompt import encode

_KEY = "octavo_text"


def _owners(model: nn.Module) -> Iterator[Any]:
    """The modules whose `model` is a decoder that we know. ComfyUI asks at each prompt, so blocks are not searched."""
    if is_known_decoder(model._modules.get("model")):
        yield model
    elif not isinstance(model, nn.ModuleList):
        for child in model.children():
            yield from _owners(child)


def _replacements(model: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    for owner in _owners(model):
        yield owner.model, "forward", encode
        if hasattr(owner, "generate"):
            yield owner, "generate", generate


def _inject(patcher: Patcher) -> None:
    for module, name, function in _replacements(patcher.model):
        vars(module).setdefault(name, functools.partial(function, module))  # another node's stays


def _eject(patcher: Patcher) -> None:
    for module, name, function in _replacements(patcher.model):
        if getattr(vars(module).get(name), "func", None) is function:
            del vars(module)[name]


def accelerate_decoders(patcher: Patcher) -> bool:
    """Have ComfyUI put our passes on the model's decoders while this patcher, or a clone of it, is loaded.

    Returns whether one of them can generate text.
    """
    owners, device = list(_owners(patcher.model)), patcher.load_device
    if not owners or (device.type != "cpu" and not runs_triton(device)):
        return False
    patcher.set_injections(_KEY, [PatcherInjection(_inject, _eject)])
    return any(hasattr(owner, "generate") for owner in owners)
