"""How a file's tensors fit a diffusion model: which the model needs and lacks, and which it has no place for."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...checkpoint.reader import TensorFile
from ...errors import quoted, warn_once
from ...units import counted
from .. import compat

_IN_A_BLOCK = re.compile(r"\.\d+\.")
_WEIGHT_NORM = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
_NEVER_READ = (  # when sampling, so that files may go without
    "y_embedder.y_embedding",  # PixArt's empty caption, for training
    "null_condition_emb",  # ACE-Step's
    "semantic_seg_head.weight",  # SAM 3's
    "semantic_seg_head.bias",
    "num_batches_tracked",
)
_MAKERS_OF_NOISE = (torch.empty, torch.rand, torch.randn)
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


class _NoiseOnMeta(TorchFunctionMode):
    """Inside it, unset and random tensors are on the meta device, and so is all that is computed from them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _MAKERS_OF_NOISE:
            return func(*args, **{**kwargs, "device": "meta"})
        if func is Tensor.to and args[0].is_meta:
            return args[0]
        return func(*args, **kwargs)


def _is_a_constant(name: str, tensor: Tensor) -> bool:
    """Zeros and ones in a parameter, and a batch norm's statistics, are only where training starts."""
    if tensor.is_meta or name.endswith(("running_mean", "running_var")):
        return False
    is_untrained = bool((tensor == 0).all() or (tensor == 1).all()) or _IN_A_BLOCK.search(name)
    return not (isinstance(tensor, nn.Parameter) and is_untrained)


def needed(missing: set[str], build: Callable[[], nn.Module]) -> set[str]:
    """Those of the missing tensors that the model does not compute for itself, as it does tables of frequencies."""
    if trained := {name for name in missing if name.endswith(("weight", "bias"))}:
        return trained  # which is reason enough, and spares building the model again
    if not missing:
        return missing
    with _NoiseOnMeta():
        model = build()
    tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    return {name for name in missing if not _is_a_constant(name, tensors[name])}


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
