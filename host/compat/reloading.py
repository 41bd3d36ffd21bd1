"""Dynamic VRAM loads a model again for every prompt and every sampler, which takes about as long as a fast step does.

Most of that goes to sizing up the layers, and to copying each small weight to the GPU, where it already is.
"""

import contextlib
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from comfy.patcher_extension import CallbacksMP
from torch import nn

from ..replacing import replacing
from . import keys_of_entry

_LAST = "octavo_last_load"  # on the patcher, so that each clone's first load is a whole one

_Entry = tuple[Any, ...]
"""Of ComfyUI's list of layers to load. It ends in a layer's name, the layer, and the names of its parameters."""


def _contents(model: nn.Module) -> Iterator[tuple[object, Hashable]]:
    """Each module, and each parameter with the memory that it is in."""
    for module in model.modules():
        yield module, None
        for weight in module._parameters.values():
            if weight is not None:
                yield weight, (weight.device, weight.dtype, type(weight) is nn.Parameter and weight.data_ptr())


def _settings(patcher: Any) -> Hashable:
    return patcher.patches_uuid, frozenset(patcher.patches), patcher.load_device, torch.is_inference_mode_enabled()


class _Load(NamedTuple):
    """A finished load. It keeps no weight in memory."""

    settings: Hashable
    layers: list[_Entry]
    contents: list[tuple[weakref.ref, Hashable]]

    def is_current(self, patcher: Any) -> bool:
        """It cannot see a write to a weight in place, which lasts without dynamic VRAM too."""
        contents = list(_contents(patcher.model))
        if self.settings != _settings(patcher) or len(contents) != len(self.contents):
            return False
        pairs = zip(self.contents, contents, strict=True)
        return all(then() is now and old_place == place for (then, old_place), (now, place) in pairs)


def _can_stay(patcher: Any, entry: _Entry) -> bool:
    """Whether ComfyUI has put plain copies of all the layer's weights on the GPU. A streamed weight has no backup."""
    return all(key in patcher.backup and key not in patcher.patches for key in keys_of_entry(entry))


def _noting_layers(patcher: Any, layers: list[_Entry]) -> contextlib.AbstractContextManager[None]:
    """Around a whole load. ComfyUI's own entries hold the parameters, which may be a whole model of merged weights."""
    host_lister = patcher._load_list

    def lister(*args: Any, **kwargs: Any) -> list[_Entry]:
        entries = host_lister(*args, **kwargs)
        layers[:] = [(*start, tuple(parameters)) for *start, parameters in entries]
        return entries

    return replacing(patcher, "_load_list", lister)


@contextlib.contextmanager
def _leaving_small_weights(patcher: Any, layers: list[_Entry]) -> Iterator[None]:
    """Around a repeated load. ComfyUI is shown neither those layers nor their backups, which it would put back."""
    staying: list[_Entry] = []
    others: list[_Entry] = []
    for entry in layers:
        (staying if _can_stay(patcher, entry) else others).append(entry)
    backups = {key: patcher.backup.pop(key) for entry in staying for key in keys_of_entry(entry)}
    try:
        with replacing(patcher, "_load_list", lambda *_, **__: list(others)):
            yield
    finally:
        patcher.backup.update(backups)
    weights = (getattr(layer, name) for *_, layer, names in staying for name in names)
    patcher.model.model_loaded_weight_memory += sum(weight.numel() * weight.element_size() for weight in weights)


@contextlib.contextmanager
def without_repeated_work(patcher: Any) -> Iterator[None]:
    """Around a patcher's `load`. If the model is as that patcher's last load left it, ComfyUI prepares only the layers
    that are streamed or patched (0.30).

    Another node's callback, or its own list of layers, may rely on fresh weights. With either, every load is whole.
    """
    last = vars(patcher).pop(_LAST, None)
    if not patcher.is_dynamic() or patcher.get_all_callbacks(CallbacksMP.ON_LOAD) or "_load_list" in vars(patcher):
        yield
        return
    is_repeated = last is not None and last.is_current(patcher)
    layers = last.layers if is_repeated else []
    around_load = _leaving_small_weights if is_repeated else _noting_layers
    with around_load(patcher, layers):
        yield
    contents = [(weakref.ref(each), place) for each, place in _contents(patcher.model)]
    vars(patcher)[_LAST] = _Load(_settings(patcher), layers, contents)
