"""A block's arguments as a cache key, and stand-ins to record it with.

A key holds only what the block can depend on. A dict entry or an attribute stays out of it until a recording has
tried to use it, so that a new seed, sigma or block number does not look like a new kind of call.
"""

import dis
import enum
import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CellType, CodeType, FrameType, FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..graph import Given, Part

_FLAGS = frozenset({type(None), bool, torch.dtype})  # compared with `is`, which a stand-in cannot notice
ATOMS = _FLAGS | {int, float, str, torch.device, torch.Size}


@dataclass
class Vocabulary:
    """What recordings have been seen to read. It only grows."""

    keys: set[Hashable] = field(default_factory=set)  # of dicts
    attributes: set[str] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self.keys) + len(self.attributes)


class Abort(BaseException):
    """Ends a recording. The block's own `except Exception` must not catch it."""


class Unread:
    """Stands for a value that is not in the key. It can be passed on, and any other use of it is reported."""

    def __init__(self, report: Callable[[], NoReturn], source: Given | None) -> None:
        object.__setattr__(self, "state", (report, source))

    def _use(self, *_: Any, **__: Any) -> NoReturn:
        object.__getattribute__(self, "state")[0]()
        raise Abort

    def __getitem__(self, key: Any) -> "Unread":
        return Unread(object.__getattribute__(self, "state")[0], None)

    def __hash__(self) -> int:
        """Blocks look their own number up in tables of patches. If the table is empty, the number does not matter."""
        return 0 if _is_testing_an_empty_dict(sys._getframe(1)) else Unread._use(self)


_USES = "getattribute setattr call bool eq ne lt le gt ge len iter contains setitem index int float neg str repr"
_USES += " format add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod rmod pow rpow"
for _use in _USES.split():
    setattr(Unread, f"__{_use}__", Unread._use)


@functools.cache
def _containers_tested(code: CodeType) -> dict[int, str]:
    """For each `... in variable` in some code, the variable, by the offset of the instruction."""
    return {
        test.offset: load.argval[-1] if isinstance(load.argval, tuple) else load.argval
        for load, test in itertools.pairwise(dis.get_instructions(code))
        if test.opname == "CONTAINS_OP" and load.opname.startswith("LOAD_FAST") and not test.is_jump_target
    }


def _is_testing_an_empty_dict(frame: FrameType) -> bool:
    container = frame.f_locals.get(_containers_tested(frame.f_code).get(frame.f_lasti, ""))
    return type(container) is dict and not container


@functools.cache
def _slots(kind: Any) -> tuple[str, ...]:
    return tuple(name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__")


def _attributes(value: Any) -> dict[str, Any]:
    found = {name: getattr(value, name) for name in _slots(value.__class__) if hasattr(value, name)}
    return {**found, **getattr(value, "__dict__", {})}


def contents(container: Any) -> list[Any]:
    """What a list, dict, closure cell or object holds directly."""
    if isinstance(container, list):
        return list(container)
    if isinstance(container, CellType):
        return [container.cell_contents]
    entries = container if isinstance(container, dict) else _attributes(container)
    return [*entries, *entries.values()]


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
        if kind is Tensor or kind is nn.Parameter:
            return ("tensor", value.shape, value.stride(), value.dtype, value.device)
        if kind is dict:
            return ("dict", *self._entries(value, self._vocabulary.keys))
        if kind is list:
            return ("list", *map(self._describe, value))
        return self._describe_rare(value, kind)

    def _describe_rare(self, value: Any, kind: type) -> Hashable:
        if id(value) in self._parts:
            return ("part", self._parts[id(value)])
        if isinstance(value, type | enum.Enum):
            return ("constant", value)
        if kind is slice:
            return ("slice", *map(self._describe, (value.start, value.stop, value.step)))
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ("named tuple", kind, *map(self._describe, value))
        if kind is MethodType:
            return ("method", value.__func__, self._describe(value.__self__))
        if kind in (FunctionType, BuiltinFunctionType):
            home = value.__module__ or ""
            if home.startswith("torch"):
                return ("constant", value)
            if kind is FunctionType and home.startswith(self._prefix):
                cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
                defaults = (value.__defaults__, tuple((value.__kwdefaults__ or {}).items()))
                return ("function", value.__code__, self._describe(cells), self._describe(defaults))
        elif kind.__module__.startswith(self._prefix) and not isinstance(value, nn.Module | Tensor | dict | list):
            return ("object", kind, *self._entries(_attributes(value), self._vocabulary.attributes))
        return ("opaque", kind)

    def _entries(self, entries: dict[Any, Any], read: set[Any]) -> list[tuple]:
        """(name, description) for those that are read, and (name,) for the rest."""
        return [
            (name, self._describe(value)) if name in read or type(value) in _FLAGS else (name,)
            for name, value in entries.items()
        ]


class StandIns:
    """Builds arguments of the same description, with tensors that hold no data. The real ones are never touched."""

    def __init__(
        self,
        arguments: Arguments,
        vocabulary: Vocabulary,
        parts: Sequence[nn.Module],
        make_tensor: Callable[[int, Tensor], Tensor],
    ) -> None:
        self._real, self._vocabulary, self._parts, self._make_tensor = arguments.values, vocabulary, parts, make_tensor
        self._built: list[Any] = []  # by slot
        self.containers: list[Any] = []  # all that the block could change
        self.learned = False  # whether the block used something that the vocabulary lacked, and now has
        self.unknown: type | None = None  # the type of a value that the block used, and that no key can describe
        self.value = self._build(arguments.key)
        self._origins = {id(built): slot for slot, built in enumerate(self._built)}
        self._real = []  # the stand-ins form cycles, which would keep the real tensors in VRAM until a collection

    def unread(self, name: Any, read: set[Any], source: Given | None = None) -> Unread:
        def report() -> NoReturn:
            read.add(name)
            self.learned = True
            raise Abort

        return Unread(report, source)

    def origin(self, value: Any) -> Given | Part | None:
        """Where a replay finds the real value that this one stands for."""
        if type(value) is Unread:
            return object.__getattribute__(value, "state")[1]
        if isinstance(value, nn.Module):
            return next((Part(index) for index, part in enumerate(self._parts) if part is value), None)
        return Given(self._origins[id(value)]) if id(value) in self._origins else None

    def _opaque(self, kind: type, slot: int) -> Unread:
        def report() -> NoReturn:
            self.unknown = kind
            raise Abort

        return Unread(report, Given(slot))

    def _build(self, description: Any) -> Any:
        if type(description) is not tuple:
            return description
        tag, *rest = description
        if tag == "tuple":
            return tuple(map(self._build, rest))
        if tag == "same":
            return self._built[rest[0]]
        slot = len(self._built)
        if tag in ("list", "dict", "object"):  # registered while empty, since they may hold themselves
            container = [] if tag == "list" else {} if tag == "dict" else object.__new__(rest.pop(0))
            self._built.append(container)
            self.containers.append(container)
            self._fill(container, rest, slot)
        else:
            self._built.append(self._opaque(type(self._real[slot]), slot))
            if tag != "opaque":
                self._built[slot] = self._build_value(tag, rest, slot)
        return self._built[slot]

    def _fill(self, container: Any, entries: list[Any], slot: int) -> None:
        if isinstance(container, list):
            container.extend(map(self._build, entries))
            return
        for name, *description in entries:
            if isinstance(container, dict):
                unread = self.unread(name, self._vocabulary.keys, Given(slot, name))
                container[name] = self._build(description[0]) if description else unread
            else:
                unread = self.unread(name, self._vocabulary.attributes)
                object.__setattr__(container, name, self._build(description[0]) if description else unread)

    def _build_value(self, tag: str, rest: list[Any], slot: int) -> Any:
        match tag:
            case "tensor":
                return self._make_tensor(slot, self._real[slot])
            case "part":
                return self._parts[rest[0]]
            case "constant":
                return rest[0]
            case "slice":
                return slice(*map(self._build, rest))
            case "named tuple":
                return rest[0](*map(self._build, rest[1:]))
            case "method":
                return MethodType(rest[0], self._build(rest[1]))
        cells = tuple(map(CellType, self._build(rest[1])))
        defaults, keyword_defaults = self._build(rest[2])
        self.containers += cells
        function = FunctionType(rest[0], self._real[slot].__globals__, None, defaults, cells)
        function.__kwdefaults__ = dict(keyword_defaults)
        return function
