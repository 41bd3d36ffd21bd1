"""Which of the tensors that a file lacks its diffusion model needs, may need, or computes for itself."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...errors import is_out_of_memory
from ...quant.blocks import position
from .fit import modules_around

_TRAINED = ("weight", "bias")
_STATISTICS = ("running_mean", "running_var")
_MAKERS_OF_NOISE = (torch.empty, torch.rand, torch.randn)
_WRITERS = (Tensor.copy_, Tensor.fill_, Tensor.zero_, Tensor.__setitem__)


class Needs(NamedTuple):
    """Missing tensors. Those that the model computes, as it does tables of frequencies, are in none of these."""

    certain: set[str]
    if_used: set[str]  # parameters outside the blocks, which may be optional or never run
    unknown: set[str]  # buffers, of a model that could not be built a second time


class _NoiseOnMeta(TorchFunctionMode):
    """Inside it, unset and random tensors are on the meta device, and so is all that is computed from them."""

    def __init__(self) -> None:
        super().__init__()
        self.written: list[torch.UntypedStorage] = []  # the unset tensors that were then given known values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _MAKERS_OF_NOISE:
            return func(*args, **{**kwargs, "device": "meta"})
        if func is Tensor.to and args[0].is_meta:
            return args[0]
        if func in _WRITERS and args[0].is_meta and not any(getattr(value, "is_meta", False) for value in args[1:]):
            self.written.append(args[0].untyped_storage())
        return func(*args, **kwargs)


def _part(name: str) -> str:
    return name.rpartition(".")[2]


def _is_untrained(tensor: Tensor) -> bool:
    """Zeros and ones are where training starts."""
    return bool((tensor == 0).all() or (tensor == 1).all())


def _is_computed(name: str, buffer: Tensor, written: list[torch.UntypedStorage]) -> bool:
    if buffer.is_meta:
        return _part(name) not in _TRAINED and any(buffer.untyped_storage() is storage for storage in written)
    return not (_part(name) in _TRAINED and _is_untrained(buffer))  # as of a frozen batch norm


def _by_first_values(parameters: set[str], buffers: set[str], build: Callable[[], nn.Module]) -> Needs:
    """Build the model again, to see what it starts these tensors with."""
    try:
        with _NoiseOnMeta() as mode:
            model = build()
    except Exception as error:  # as when it mixes noise with known values
        if is_out_of_memory(error):
            raise
        return Needs(set(), parameters, buffers)
    tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    noise = {name for name in parameters if tensors[name].is_meta}
    noise |= {name for name in buffers if not _is_computed(name, tensors[name], mode.written)}
    return Needs(noise, {name for name in parameters - noise if _is_untrained(tensors[name])}, set())


def needs(missing: set[str], places: Collection[str], skeleton: nn.Module, build: Callable[[], nn.Module]) -> Needs:
    """`places` is all that the model loads, and `build` made `skeleton`."""
    buffers = missing & dict(skeleton.named_buffers(remove_duplicate=False)).keys()
    parameters, present = missing - buffers, modules_around(set(places) - missing) | {""}
    trained = {name for name in parameters if _part(name) in _TRAINED}
    certain = {name for name in trained if name.rpartition(".")[0] in present}  # the file has part of the module
    certain |= set(filter(position, parameters)) | {name for name in buffers if _part(name) in _STATISTICS}
    if certain or missing == trained:  # which spares building the model again
        return Needs(certain, trained - certain, set())
    found = _by_first_values(parameters - trained, buffers, build)
    return found._replace(if_used=found.if_used | trained)
