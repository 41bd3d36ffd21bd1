"""From a model and quantized layers to a new model. The parent is left as it was."""

from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from ...errors import collected_warnings, log, warn_once
from ...units import byte_size, counted
from .. import compat
from ..protocols import Patcher
from .copying import copy_patcher, foreign_weights, unload
from .folded import is_patched, warn_if_folded
from .linear import COMPUTE_DTYPES, Layer, OctavoLinear
from .patcher import adopt
from .rehearsal import rehearse_layers
from .state import ModelState, layers_of, source_bytes, source_metadata, state_of

_UNCHANGED = "octavo_unchanged"


def _replacement(model: nn.Module, name: str, layer: Layer) -> OctavoLinear:
    old: Any = model.get_submodule(name)
    dtypes = (
        getattr(model, "manual_cast_dtype", None),
        compat.declared_dtype(old, "weight"),
        old.weight.dtype,
    )
    dtype = next((dtype for dtype in dtypes if dtype in COMPUTE_DTYPES), torch.bfloat16)
    is_fp8 = old.bias is not None and old.bias.element_size() == 1  # it would be cast at every call
    return OctavoLinear(layer, old.bias.to(dtype) if is_fp8 else old.bias, dtype)


def _deep_clone(base: Patcher, disable_dynamic: bool = False) -> Patcher:
    """For torch.compile, hooks and second GPUs. The parent's own way would load it again, unquantized."""
    unload(base)
    duplicate = copy_patcher(base, {}, disable_dynamic)
    adopt(duplicate)
    return duplicate


def _summary(patcher: Patcher) -> str:
    modules = layers_of(patcher).values()
    if not modules:
        return "no layer of this model could be quantized, so it runs as before"
    weights = [module.layer().weight for module in modules]
    counts = Counter(weight.format.precision for weight in weights)
    before, after = source_bytes(patcher), patcher.model_size()
    paths = dict.fromkeys(module.path(patcher.load_device) for module in modules)
    layers = " and ".join(f"{counted(count, 'layer')} in {precision}" for precision, count in counts.items())
    return f"{layers}, {byte_size(before)} as loaded -> {byte_size(after)}, on {'; '.join(paths)}"


def unchanged(parent: Patcher, why: str) -> Patcher:
    """What a node returns for a model that it cannot quantize: a plain clone, which keeps the warning."""
    warning, clone = f"no layer was quantized and the model runs as before, because {why}.", parent.clone()
    warn_once(warning)
    clone.attachments[_UNCHANGED] = [warning]  # not on the model, which the parent shares
    return clone


def unchanged_warnings(patcher: Patcher) -> list[str]:
    """The warning of `unchanged`, if the patcher or one that it was cloned from came from there."""
    return patcher.attachments.get(_UNCHANGED, [])


def fill_placeholders(parent: Patcher, layers: dict[str, Layer], state: ModelState) -> Patcher:
    """`swap_layers` for a loader. With --highvram, offloading the parent would give its placeholders real VRAM."""
    offload_device, parent.offload_device = parent.offload_device, torch.device("cpu")
    unload(parent)
    parent.offload_device = offload_device
    return _with_layers(parent, layers, state, ())


def swap_layers(parent: Patcher, layers: dict[str, Layer], state: ModelState, merged: Collection[str] = ()) -> Patcher:
    """A new model with these layers. The parent's weight patches for the `merged` names are already in them.

    A model with `foreign_weights` comes back as a plain clone.
    """
    if why := foreign_weights(parent):
        return unchanged(parent, why)
    if is_patched(parent):
        warn_if_folded(parent)
    unload(parent)
    return _with_layers(parent, layers, state, merged)


def _with_layers(parent: Patcher, layers: dict[str, Layer], state: ModelState, merged: Collection[str]) -> Patcher:
    base = copy_patcher(parent, {name: _replacement(parent.model, name, layer) for name, layer in layers.items()})
    for name in merged:
        base.patches.pop(name + ".weight", None)
    state.metadata = state.metadata or source_metadata(parent)
    state.source_bytes = state.source_bytes or source_bytes(parent)
    inherited = (state_of(parent) or state).warnings
    state.warnings = list(dict.fromkeys([*inherited, *collected_warnings()]))
    base.model.octavo_state, base.cached_patcher_init = state, None
    adopt(base)
    rehearse_layers(layers_of(base).values(), base.load_device)
    log.info("Octavo: %s.", _summary(base))
    patcher = base.clone()  # the base cannot hold its own factory: a cycle would keep the model in memory
    patcher.cached_patcher_init = (_deep_clone, (base,))
    return patcher
