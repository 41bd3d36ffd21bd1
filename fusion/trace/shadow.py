"""A block's module tree: what about it a recording depends on, and its shadow, a weightless copy to record with."""

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..graph import Leaf
from ..host import Host
from .arguments import ATOMS, Vocabulary

_TORCH_STATE = frozenset(vars(nn.Module())) - {"training"}
_SHAPE_AND_DTYPE = operator.attrgetter("shape", "dtype")

_Entry = tuple[dict[str, Any], str]


def _is_constant(value: Any) -> bool:
    return type(value) in ATOMS or (type(value) is tuple and all(map(_is_constant, value)))


@functools.cache
def _class_methods(kind: Any) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if callable(getattr(kind, name, None))) | {"_compiled_call_impl"}


def _methods(module: Any) -> frozenset[str]:
    return _class_methods(module.__class__)


class EntryPoint(functools.partial):
    """What the host puts in place of a block's method, such as `forward_gen`, to fuse it. It is no patch."""


def is_every_module_hooked() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def is_own_method(module: nn.Module, name: str) -> bool:
    """Whether an attribute is absent or the class's method, which is what removing a patch leaves behind."""
    value = vars(module).get(name)
    return (
        value is None
        or type(value) is EntryPoint
        or (
            getattr(value, "__self__", None) is module
            and getattr(value, "__func__", None) is getattr(type(module), name, None)
        )
    )


def replaced_methods(module: nn.Module) -> list[str]:
    return sorted(name for name in vars(module).keys() & _methods(module) if not is_own_method(module, name))


def _is_patched(module: nn.Module) -> bool:
    return bool(_leaf_methods(module))


def _leaf_methods(module: nn.Module) -> tuple[str, ...]:
    """The methods whose calls run another party's code. Hooks run in `_call_impl`."""
    hooked = ["_call_impl"] if module._forward_hooks or module._forward_pre_hooks else []
    return (*hooked, *replaced_methods(module))


def named_tensors(module: nn.Module) -> dict[str, Any]:
    return {**module._parameters, **module._buffers}


class _Snapshot:
    """Notices a change in some dicts and lists, in a few loops that run in C: it is asked at every call of a block."""

    def __init__(
        self, entries: list[_Entry], tensors: list[_Entry], states: list[dict[str, Any]], sized: list[Any]
    ) -> None:
        """It watches the values of `entries`, the shapes and dtypes of `tensors`, the keys of `states`, and the lengths
        of `sized`. It holds no tensor, since offloading replaces those.
        """
        self._dicts, self._names = zip(*entries, strict=True)
        self._values = list(map(dict.get, self._dicts, self._names))
        self._owners, self._tensors = [owner for owner, _ in tensors], [name for _, name in tensors]
        self._states, self._sized = states, [*states, *filter(None, sized)]
        self._empty = [container for container in sized if not container]  # most are, and are quicker to test
        self._outline = self._current_outline()

    def _current_outline(self) -> list[Any]:
        """A new key is a dict's last, so the length and the last key show whether any came or went."""
        layouts = map(_SHAPE_AND_DTYPE, map(dict.get, self._owners, self._tensors))
        return [*map(len, self._sized), *map(next, map(reversed, self._states)), *layouts]

    def holds(self) -> bool:
        same_values = all(map(operator.is_, map(dict.get, self._dicts, self._names), self._values))
        try:
            return same_values and not any(self._empty) and self._current_outline() == self._outline
        except AttributeError:  # a tensor has gone
            return False


class Tree:
    """One block's modules. Blocks with equal signatures do the same on the same arguments, and share a recording.

    It does not hold the block itself, so that it can be cached against a weak reference to it.
    """

    def __init__(self, block: nn.Module, vocabulary: Vocabulary, host: Host) -> None:
        self.paths, modules = zip(*block.named_modules(), strict=True)
        self.descendants: tuple[nn.Module, ...] = modules[1:]
        self.numbers = {id(module): index for index, module in enumerate(modules)}
        self.quantized = {
            index: host.is_quantized(module) and not _is_patched(module)
            for index, module in enumerate(modules)
            if host.is_linear(module)
        }
        """For each Linear, whether our kernels take the place of its `forward`. Any other is simply called."""
        self.patched_linears = frozenset(
            index for index, ours in self.quantized.items() if not ours and host.stored_weight(modules[index])
        )
        others = (index for index in range(1, len(modules)) if index not in self.quantized)
        self.leaves = tuple((self.paths[index], name) for index in others for name in _leaf_methods(modules[index]))
        """By the part's path, each method of a part, other than a Linear, that another party has hooked or replaced."""
        self.patched = next((name for name in replaced_methods(block) if name != "forward"), None)
        """One of the block's own methods that another party has replaced."""
        self.constants: list[list[str]] = []  # for each module, the attributes that its shadow copies
        self.variables: list[tuple[int, str]] = []  # attributes that are described afresh at each call
        self.smoothing = self._number_smoothing(modules, host)

        self._entries: list[_Entry] = []
        self._tensors: list[_Entry] = []
        descriptions = (self._describe(index, module, vocabulary, host) for index, module in enumerate(modules))
        linears = tuple(self.quantized.items()), self.patched_linears
        self.signature: Hashable = (tuple(descriptions), linears, self.leaves, self.patched)
        sized = [hooks for module in self.descendants for hooks in (module._forward_hooks, module._forward_pre_hooks)]
        watched = (module for index, module in enumerate(modules) if index not in self.quantized)
        sized += [parts for module in watched for parts in (module._modules, module._parameters, module._buffers)]
        for index in self.quantized:
            state = vars(modules[index])
            self._entries += [(state, name) for name in host.patch_lists]
            sized += [state[name] for name in host.patch_lists if name in state]
        self._snapshot = _Snapshot(self._entries, self._tensors, list(map(vars, self.descendants)), sized)
        self._own = self._own_state(block)
        self._classes, self._known = list(map(type, modules)), len(vocabulary.attributes)

    def is_current(self, block: nn.Module, vocabulary: Vocabulary) -> bool:
        """Whether all that is said here still holds."""
        same_classes = [type(block), *map(type, self.descendants)] == self._classes
        known = len(vocabulary.attributes) == self._known
        return same_classes and known and self._snapshot.holds() and self._own_state(block) == self._own

    def _own_state(self, block: nn.Module) -> tuple:
        """A summary of the block's own attributes, which in the snapshot would keep the block alive."""
        state = vars(block)
        replaced = self._own_methods and [not is_own_method(block, name) for name in self._own_methods]
        return len(state), next(reversed(state)), [*map(state.get, self._own_constants)], replaced

    def _describe(self, index: int, module: nn.Module, vocabulary: Vocabulary, host: Host) -> tuple:
        """One module's part of the signature. It also notes what `is_current` must watch of that module."""
        state, methods = vars(module), _methods(module)
        attributes = state.keys() - _TORCH_STATE - methods
        self.constants.append([name for name in attributes if _is_constant(state[name])])
        read = attributes & vocabulary.attributes
        if host.manages(module):  # anything but its settings is the state of its loading
            read = read.intersection(self.constants[-1]) - host.stand_in_attributes(lambda _, tensor: tensor).keys()
        fixed, variables = sorted(read.intersection(self.constants[-1])), sorted(read.difference(self.constants[-1]))
        self.variables += [(index, name) for name in variables]
        if index:
            self._entries += [(state, name) for name in (*fixed, *(methods & state.keys()))]
        else:  # the block's own `forward` is the caller's to look at
            self._own_constants, self._own_methods = fixed, methods & state.keys() - {"forward"}
        self._entries += [(module._modules, name) for name in module._modules]
        self._watch_tensors(index, module)
        children = tuple((name, self.numbers.get(id(child))) for name, child in module._modules.items())
        tensors = tuple((name, t is None or (t.shape, t.dtype)) for name, t in named_tensors(module).items())
        return type(module), children, tensors, tuple((name, state[name]) for name in fixed), tuple(variables)

    def _watch_tensors(self, index: int, module: nn.Module) -> None:
        """A patch may give a norm a weight, take it away, or reshape it. Linears read theirs afresh at every call."""
        for owner in (module._parameters, module._buffers):
            self._entries += [(owner, name) for name, tensor in owner.items() if tensor is None]
            if index not in self.quantized:
                self._tensors += [(owner, name) for name, tensor in owner.items() if tensor is not None]

    def _number_smoothing(self, modules: tuple[nn.Module, ...], host: Host) -> dict[int, int]:
        """Map each smoothed Linear's index to that of the first Linear with an equal smoothing vector."""
        weights = {index: host.stored_weight(modules[index]) for index in self.quantized}
        vectors = {i: w.smooth.cpu() for i, w in weights.items() if w is not None and w.smooth is not None}
        return {
            index: next(first for first, other in vectors.items() if torch.equal(other, vector))
            for index, vector in vectors.items()
        }


class Start(NamedTuple):
    """What a piece starts from: the block's arguments, or the outcome of a leaf."""

    key: Hashable
    variables: Sequence[tuple[int, str]]  # `Tree.variables`, whose values are in the key
    leaves: Sequence[tuple[str, str]]  # `Tree.leaves`, which a leaf may change, as a hook that removes itself does
    after: Leaf | None = None


def shadow_tree(tree: Tree, modules: tuple[nn.Module, ...]) -> list[nn.Module]:
    """Modules of the same classes and constants, joined in the same way. They have no tensors or other attributes."""
    shadows = [object.__new__(type(module)) for module in modules]
    for shadow, module, constants in zip(shadows, modules, tree.constants, strict=True):
        nn.Module.__init__(shadow)
        vars(shadow).update({name: vars(module)[name] for name in constants})
        for name, child in module._modules.items():
            shadow._modules[name] = None if child is None else shadows[tree.numbers[id(child)]]
    return shadows


def other_attributes(module: nn.Module, shadow: nn.Module) -> list[str]:
    """The names of a module's attributes that its shadow lacks."""
    return [name for name in vars(module) if name not in vars(shadow) and name not in _methods(module)]
