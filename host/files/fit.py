"""How a file's tensors fit a diffusion model: which places stay empty, and which tensors have no place."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from torch import nn

from ...checkpoint.reader import TensorFile
from ...errors import quoted, warn_once
from ...units import counted
from .. import compat

_WEIGHT_NORM = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
_NEVER_READ = (  # when sampling, so that files may go without
    "y_embedder.y_embedding",  # PixArt's empty caption, for training
    "null_condition_emb",  # ACE-Step's
    "semantic_seg_head.weight",  # SAM 3's
    "semantic_seg_head.bias",
    "num_batches_tracked",
)
_PARTS_NAMED = 3


class Place(NamedTuple):
    """Where a model takes a tensor."""

    shape: tuple[int, ...]
    owner: int  # the same for all the names of a tensor that is shared


def places_in(model: nn.Module) -> dict[str, Place]:
    """Everything that a model loads, by name. ComfyUI's Linears may have no weight until they are given one."""
    places = {}
    module: Any
    for path, module in model.named_modules(remove_duplicate=False):
        own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
        for part in own.keys() - module._non_persistent_buffers_set:
            places[f"{path}.{part}".lstrip(".")] = Place(tuple(own[part].shape), id(own[part]))
        if "weight" not in own and compat.is_managed(module) and hasattr(module, "in_features"):
            places[f"{path}.weight"] = Place((module.out_features, module.in_features), id(module))
    return places


def _older_name(name: str) -> str:
    """torch also loads a normalized weight from the names that it used to have."""
    return next((name.removesuffix(new) + old for new, old in _WEIGHT_NORM.items() if name.endswith(new)), name)


def unfilled(places: dict[str, Place], names: Collection[str]) -> set[str]:
    filled = {place.owner for name, place in places.items() if name in names or _older_name(name) in names}
    return {name for name, place in places.items() if place.owner not in filled and not name.endswith(_NEVER_READ)}


def left_over(places: dict[str, Place], names: Iterable[str]) -> set[str]:
    return set(names) - places.keys() - set(map(_older_name, places))


def modules_around(names: Iterable[str]) -> set[str]:
    """The names of all the modules that hold these tensors, without the outermost."""
    return {name[:end] for name in names for end, letter in enumerate(name) if letter == "."}


def _first_absent(name: str, modules: Collection[str]) -> str:
    """The outermost part of a tensor's name that the model has no module for."""
    words = name.split(".")
    paths = (".".join(words[:count]) for count in range(1, len(words)))
    return next((path for path in paths if path not in modules), name)


def parts_of(names: Iterable[str], modules: Collection[str]) -> list[str]:
    """The whole parts that these unused tensors make up, given the names of the model's modules."""
    return sorted({_first_absent(name, modules) for name in names})


def lost_block(model: nn.Module, unused: Collection[str]) -> str | None:
    """A block that the file skips. ComfyUI counts blocks up to the first gap, and drops those after it."""
    modules = dict(model.named_modules(remove_duplicate=False))
    parts = parts_of(unused, modules)
    for part in parts:
        stack, _, number = part.rpartition(".")
        blocks = modules.get(stack)
        if number.isdecimal() and isinstance(blocks, nn.ModuleList) and f"{stack}.{len(blocks)}" not in parts:
            return f"{stack}.{len(blocks)}"
    return None


def say_unused(file: TensorFile, kind: str, unused: Collection[str], modules: Collection[str]) -> None:
    """Warn of layers that nothing runs. Markers, tables and training state are not worth a word."""
    if layers := [name for name in unused if name.endswith(".weight")]:
        parts = parts_of(layers, modules)
        warn_once(
            f"ComfyUI takes {quoted(file.path.name)} for {kind}, which has no place for "
            f"{counted(len(layers), 'layer')} of it, such as {', '.join(map(quoted, parts[:_PARTS_NAMED]))}. "
            "Whatever those do is lost. If you need it, update ComfyUI or use the nodes published with the file."
        )
