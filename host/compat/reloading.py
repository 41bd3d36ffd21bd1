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

from .dynamic_vram import is_streamed

_LAST = "octavo_last_load"  # on the patcher, so that each clone's first load is a whole one


def _parts(model: nn.Module) -> list[tuple[object, torch.device | None]]:
    """Each module, and each parameter with its device."""
    found: list[tuple[object, torch.device | None]] = []
    for module in model.modules():
        found.append((module, None))
        found += [(part, part.device) for part in module._parameters.values() if part is not None]
    return found


def _settings(patcher: Any) -> Hashable:
    return patcher.patches_uuid, len(patcher.patches), patcher.load_device


class _Load(NamedTuple):
    """A finished load."""

    settings: Hashable
    layers: list[Any]  # ComfyUI's list. An entry ends in a layer's name, the layer, and its parameters by name.
    parts: list[tuple[weakref.ref, torch.device | None]]  # as it left them. An unload must be able to free them.

    def is_current(self, patcher: Any) -> bool:
        parts = _parts(patcher.model)
        if self.settings != _settings(patcher) or len(parts) != len(self.parts):
            return False
        pairs = zip(self.parts, parts, strict=True)
        return all(was() is part and was_on == device for (was, was_on), (part, device) in pairs)


def _keys(entry: Any) -> list[str]:
    *_, name, _module, parameters = entry
    return [f"{name}.{part}" for part in parameters]


def _can_stay(patcher: Any, entry: Any) -> bool:
    """Whether ComfyUI has put plain copies of all the layer's weights on the GPU. It keeps a backup of each."""
    is_copied = all(key in patcher.backup and key not in patcher.patches for key in _keys(entry))
    return is_copied and not is_streamed(entry[-2])


@contextlib.contextmanager
def _listing(patcher: Any, lister: Any) -> Iterator[None]:
    patcher._load_list = lister
    try:
        yield
    finally:
        del patcher._load_list


@contextlib.contextmanager
def _noting_layers(patcher: Any) -> Iterator[list[Any]]:
    layers: list[Any] = []
    host_lister = patcher._load_list

    def lister(*args: Any, **kwargs: Any) -> list[Any]:
        layers[:] = host_lister(*args, **kwargs)
        return list(layers)

    with _listing(patcher, lister):
        yield layers


@contextlib.contextmanager
def _leaving_small_weights(patcher: Any, layers: list[Any]) -> Iterator[list[Any]]:
    """ComfyUI is shown neither those layers nor their backups, which it would put back first."""
    staying: list[Any] = []
    others: list[Any] = []
    for entry in layers:
        (staying if _can_stay(patcher, entry) else others).append(entry)
    backups = {key: patcher.backup.pop(key) for entry in staying for key in _keys(entry)}
    try:
        with _listing(patcher, lambda *_, **__: list(others)):
            yield layers
    finally:
        patcher.backup.update(backups)
    weights = (getattr(module, part) for *_, module, parameters in staying for part in parameters)
    patcher.model.model_loaded_weight_memory += sum(weight.numel() * weight.element_size() for weight in weights)


@contextlib.contextmanager
def without_repeated_work(patcher: Any) -> Iterator[None]:
    """Around a patcher's `load`. If the model is as that patcher's last load left it, ComfyUI prepares only the layers
    that are streamed or patched (0.30).

    Another node's callback may rely on fresh weights, so with one every load is whole.
    """
    last = vars(patcher).pop(_LAST, None)
    if not patcher.is_dynamic() or patcher.get_all_callbacks(CallbacksMP.ON_LOAD):
        yield
        return
    is_repeated = last is not None and last.is_current(patcher)
    with _leaving_small_weights(patcher, last.layers) if is_repeated else _noting_layers(patcher) as layers:
        yield
    parts = [(weakref.ref(part), device) for part, device in _parts(patcher.model)]
    vars(patcher)[_LAST] = _Load(_settings(patcher), layers, parts)
