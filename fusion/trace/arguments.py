"""A block's arguments as a cache key.

A key holds only what the block can depend on. A dict entry or an attribute stays out of it until a recording has
tried to use it, so that a new seed, sigma or block number does not look like a new kind of call.
"""

import enum
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

_FLAGS = frozenset({type(None), bool, torch.dtype})  # compared with `is`, which a stand-in cannot notice
ATOMS = _FLAGS | {int, float, str, torch.device, torch.Size}


@dataclass
class Vocabulary:
    """What recordings have been seen to read. It only grows."""

    keys: set[Hashable] = field(default_factory=set)  # of dicts, and the cells of closures
    attributes: set[str] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self.keys) + len(self.attributes)


@functools.cache
def _slots(kind: Any) -> tuple[str, ...]:
    return tuple(name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__")


def attributes_of(value: Any) -> dict[str, Any]:
    found = {name: getattr(value, name) for name in _slots(value.__class__) if hasattr(value, name)}
    return {**found, **getattr(value, "__dict__", {})}


def _activation_settings(module: nn.Module) -> list[tuple[str, Any]] | None:
    """The settings of one of torch's activations, such as a ReLU, if they are all that its result depends on."""
    settings = [(name, value) for name, value in vars(module).items() if type(value) in ATOMS]
    others = (value for value in vars(module).values() if type(value) not in ATOMS)
    return settings if all(isinstance(value, dict | set) and not value for value in others) else None


def _closure_values(function: FunctionType) -> Iterator[Any]:
    """None for a variable that has not been set yet, or has been deleted."""
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            yield None


class Arguments:
    """`key` describes the arguments, and `values` has their tensors and containers, in the order of their slots.

    A description is an atom, or a tuple that starts with a tag.
    """

    def __init__(self, arguments: Any, vocabulary: Vocabulary, package: str, parts: Mapping[int, int]) -> None:
        """`package` is the one whose objects and closures may be looked into. `parts` numbers modules by their id."""
        self._vocabulary, self._prefix, self._parts = vocabulary, package + ".", parts
        self.values: list[Any] = []
        self._slots: dict[int, int] = {}
        self.key: Hashable = self._describe(arguments)

    def _describe(self, value: Any) -> Hashable:
        kind = type(value)
        if kind in ATOMS:
            return value
        if kind is tuple:
            return ("tuple", *map(self._describe, value))
        if id(value) in self._slots:
            return ("same", self._slots[id(value)])
        self._slots[id(value)] = len(self.values)
        self.values.append(value)
        return self._describe_contents(value, kind)

    def _describe_contents(self, value: Any, kind: type) -> Hashable:
        if kind is Tensor or kind is nn.Parameter:
            return ("tensor", value.shape, value.stride(), value.dtype, value.device)
        if kind is dict:
            return ("dict", *self._entries(value, self._vocabulary.keys))
        if kind is list:
            return ("list", *map(self._describe_patch if value and callable(value[0]) else self._describe, value))
        return self._describe_rare(value, kind)

    def _describe_patch(self, value: Any) -> Hashable:
        """A list of callables is a list of patches. They are called for real, even those of the host's own nodes."""
        return self._opaque(value) if callable(value) and id(value) not in self._parts else self._describe(value)

    def _opaque(self, value: Any) -> tuple[str, type]:
        self.values.append(value)
        return ("opaque", type(value))

    def _describe_rare(self, value: Any, kind: type) -> Hashable:
        if id(value) in self._parts:
            return ("part", self._parts[id(value)])
        if isinstance(value, type | enum.Enum):
            return ("constant", value)
        if kind is slice:
            return ("slice", *map(self._describe, (value.start, value.stop, value.step)))
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ("named tuple", kind, *map(self._describe, value))
        if kind is MethodType and (value.__module__ or "").startswith((self._prefix, "torch.")):
            return ("method", value.__func__, self._describe(value.__self__))
        if kind in (FunctionType, BuiltinFunctionType):
            if (value.__module__ or "").startswith("torch"):
                return ("constant", value)
            if kind is FunctionType and (home := value.__globals__.get("__name__", "")).startswith(self._prefix):
                defaults = (value.__defaults__, tuple((value.__kwdefaults__ or {}).items()))
                return ("function", value.__code__, home, self._cells(value), self._describe(defaults))
        elif kind.__module__ == nn.ReLU.__module__ and (settings := _activation_settings(value)):
            return ("activation", kind, *settings)
        elif kind.__module__.startswith(self._prefix) and not isinstance(value, nn.Module | Tensor | dict | list):
            if hasattr(kind, "__del__"):  # which would run for a stand-in too
                return ("opaque", kind)
            return ("object", kind, *self._entries(attributes_of(value), self._vocabulary.attributes))
        return ("opaque", kind)

    def _cells(self, function: FunctionType) -> tuple:
        """A closure may hold its block's number, so an integer stays out until it is read."""
        cells: list[Hashable] = []
        for index, value in enumerate(_closure_values(function)):
            name = function.__code__, index
            is_unread = type(value) is int and name not in self._vocabulary.keys
            cells.append(("unread", name) if is_unread else self._describe(value))
        return ("tuple", *cells)

    def closures(self) -> list[tuple[CodeType, tuple[type, ...]]]:
        """Each function among the arguments, with the types of what it holds. These are the same at every size."""
        functions = (value for value in self.values if type(value) is FunctionType)
        return [(function.__code__, tuple(map(type, _closure_values(function)))) for function in functions]

    def _entries(self, entries: dict[Any, Any], read: set[Any]) -> list[tuple]:
        """(name, description) for those that are read, and (name,) for the rest."""
        return [
            (name, self._describe(value)) if name in read or type(value) in _FLAGS else (name,)
            for name, value in entries.items()
        ]


class Outcome(Arguments):
    """The state of a block's call just after a leaf. `values` are the arguments of the next piece.

    The key has two entries: the tensors and containers that the block held, by slot, as the leaf left them; and the
    leaf's result with the tree's variables.
    """

    def __init__(
        self, vocabulary: Vocabulary, package: str, parts: Mapping[int, int], device: torch.device, held: list[Any]
    ) -> None:
        self._vocabulary, self._prefix, self._parts, self._device = vocabulary, package + ".", parts, device
        self.values = held

    def describe(self, changeable: Sequence[int], result: Any, variables: tuple) -> Hashable:
        """`changeable` are the slots of the tensors and containers."""
        self._slots = {id(self.values[slot]): slot for slot in changeable}
        held = tuple([(slot, self._describe_again(self.values[slot])) for slot in changeable])
        self.key = (held, ("tuple", self._describe_result(result), self._describe(variables)))
        return self.key

    def _describe_again(self, value: Any) -> Hashable:
        kind = Tensor if isinstance(value, Tensor) else type(value)
        if kind in (Tensor, dict, list):
            return self._describe_contents(value, kind)
        return ("object", *self._entries(attributes_of(value), self._vocabulary.attributes))

    def _describe_result(self, result: Any) -> Hashable:
        """A dict that a leaf makes is there to be read, so all of it is in the key."""
        if type(result) is not dict or id(result) in self._slots:
            return self._describe(result)
        self._slots[id(result)] = len(self.values)
        self.values.append(result)
        return ("dict", *self._entries(result, set(result)))

    def _describe(self, value: Any) -> Hashable:
        """A stand-in cannot tell devices apart, so a tensor from another one stays real."""
        if type(value) is Tensor and value.device != self._device and id(value) not in self._slots:
            return self._opaque(value)
        return super()._describe(value)
