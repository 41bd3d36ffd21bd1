"""Language models as text encoders: their blocks without Python between the kernels.

ComfyUI keeps the loop over tokens, the cache, the embedding, the head and the sampling.
"""

import functools
from collections.abc import Iterator
from typing import Any

from comfy.patcher_extension import PatcherInjection
from comfy.text_encoders.llama import BaseGenerate
from torch import nn

from ...fusion.trace.shadow import is_own_method
from ...system.availability import runs_triton
from ..protocols import Patcher
from .generation import generate
from .modules import is_known_decoder, why_no_token_pass
from .prompt import encode

_KEY = "octavo_text"
GENERATES = "Generate Text: accelerated, while the weights fit in VRAM"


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
        if isinstance(owner, BaseGenerate):  # other models have a `generate` with a loop of their own
            yield owner, "generate", generate


def _inject(patcher: Patcher) -> None:
    for module, name, function in _replacements(patcher.model):
        if is_own_method(module, name):  # another node's stays
            vars(module)[name] = functools.partial(function, module)


def _eject(patcher: Patcher) -> None:
    for module, name, function in _replacements(patcher.model):
        if getattr(vars(module).get(name), "func", None) is function:
            del vars(module)[name]


def accelerate_decoders(patcher: Patcher) -> list[str]:
    """Have ComfyUI put our passes on the model's decoders while this patcher, or a clone of it, is loaded.

    Returns a line for each that can generate text.
    """
    owners, device = list(_owners(patcher.model)), patcher.load_device
    if not owners or (device.type != "cpu" and not runs_triton(device)):
        return []
    patcher.set_injections(_KEY, [PatcherInjection(_inject, _eject)])
    generators = (owner.model for owner in owners if isinstance(owner, BaseGenerate))
    reasons = (why_no_token_pass(decoder) for decoder in generators if decoder.norm)  # one without has been cut short
    return [f"Generate Text: layer by layer, because {why}" if why else GENERATES for why in reasons]
