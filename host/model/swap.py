"""Installing quantized layers: from a model and those layers to a new model. The parent is left as it was."""

from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn

from ...errors import log, warn_once
from ...units import byte_size, counted
from ..protocols import Patcher
from . import gguf_extension
from .copying import copy_model, foreign_weights, hooks_in_the_way, unload, with_patches_of
from .folded import is_patched, warn_if_folded
from .linear import Layer, OctavoLinear, compute_dtype
from .patcher import adopt, adopt_model
from .precompile import precompile_layers
from .state import ModelState, layers_of, source_bytes, source_metadata
from .warnings import keep_warnings


class Base(NamedTuple):
    """A new model, with none of its parent's patches. It does not keep the parent in memory."""

    patcher: Patcher
    copies: dict[int, Any]  # its modules, and its hooks' objects, by the ids of the parent's


def _replacement(model: nn.Module, name: str, layer: Layer) -> OctavoLinear:
    old: Any = model.get_submodule(name)
    bias, dtype = old.bias, compute_dtype(model, old)
    if bias is not None and (bias.itemsize == 1 or gguf_extension.is_gguf_tensor(bias)):
        bias = gguf_extension.readable(bias, dtype).to(dtype)  # or it would be cast at every call
    return OctavoLinear(layer, bias, dtype)


def _deep_clone(base: Patcher, disable_dynamic: bool = False) -> Patcher:
    """For torch.compile, hooks and second GPUs. The parent's own way would load it again, unquantized."""
    unload(base)
    duplicate, _ = copy_model(base, {}, disable_dynamic)
    adopt_model(duplicate)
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


def _say_unchanged(why: str) -> None:
    warn_once(f"no layer was quantized and the model runs as before, because {why}.")


def unchanged(parent: Patcher, why: str) -> Patcher:
    """What a node returns for a model that it cannot quantize: a plain clone, which keeps the warning."""
    _say_unchanged(why)
    return keep_warnings(parent.clone())


def swap_layers(parent: Patcher, layers: dict[str, Layer], state: ModelState, merged: Collection[str] = ()) -> Patcher:
    """A new model with these layers. The parent's weight patches for the `merged` names are already in them.

    A model with `foreign_weights` or `hooks_in_the_way` comes back as a plain clone.
    """
    if why := foreign_weights(parent):
        return unchanged(parent, why)
    if is_patched(parent):
        warn_if_folded(parent)
    unload(parent)
    if why := hooks_in_the_way(parent, layers):
        return unchanged(parent, why)
    return derive(parent, new_base(parent, layers, state), merged)


def base_if_any(parent: Patcher, layers: dict[str, Layer], state: ModelState) -> Base | None:
    """`new_base`, unless there are no layers, or they cannot be put in."""
    if layers and (why := hooks_in_the_way(parent, layers)):
        _say_unchanged(why)
        return None
    return new_base(parent, layers, state) if layers else None


def new_base(parent: Patcher, layers: dict[str, Layer], state: ModelState) -> Base:
    """The model of an unloaded parent, with these layers."""
    base, copies = copy_model(parent, {name: _replacement(parent.model, name, layer) for name, layer in layers.items()})
    state.metadata = state.metadata or source_metadata(parent)
    state.source_bytes = state.source_bytes or source_bytes(parent)
    base.model.octavo_state, base.cached_patcher_init = state, None
    adopt_model(base)
    if not parent.is_clip:  # whose calls have other rows and another dtype
        precompile_layers(layers_of(base).values(), base.load_device)
    log.info("Octavo: %s.", _summary(base))
    return Base(base, copies)


def derive(parent: Patcher, base: Base, merged: Collection[str] = ()) -> Patcher:
    """The new model with the parent's patches, except the weight patches of the `merged` layers."""
    patcher = with_patches_of(parent, *base)
    for name in merged:
        patcher.patches.pop(name + ".weight", None)
    adopt(patcher)
    patcher.cached_patcher_init = (_deep_clone, (base.patcher,))  # on the base, it would be a cycle
    return keep_warnings(patcher)
