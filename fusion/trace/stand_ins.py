"""Building, from a cache key, arguments of the same description whose tensors hold no data."""

import operator
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..graph import Given, Part
from .arguments import Vocabulary, attributes_of
from .unread import Abort, Unread, set_source, source_of

META = torch.device("meta")


def contents(container: Any) -> list[Any]:
    """What a list, dict, closure cell or object holds directly."""
    if isinstance(container, list):
        return list(container)
    if isinstance(container, CellType):
        return [container.cell_contents]
    entries = container if isinstance(container, dict) else attributes_of(container)
    return [*entries, *entries.values()]


def _empty(container: Any) -> None:
    if isinstance(container, list | dict):
        container.clear()
    else:
        for name in attributes_of(container):
            object.__delattr__(container, name)


class StandIns:
    """The stand-ins of one recording. The real values are never touched."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        parts: Sequence[nn.Module],
        make_tensor: Callable[..., Tensor],
        call_leaf: Callable[..., Any],
    ) -> None:
        """`make_tensor` takes a slot, and a tensor's shape, strides, dtype and device."""
        self._vocabulary, self._parts, self._make_tensor, self._call_leaf = vocabulary, parts, make_tensor, call_leaf
        self._built: list[Any] = []  # by slot, while a key is being built
        self._origins: dict[int, int] = {}
        self._device: torch.device | None = None  # the real one, from the first `resume` on
        self.objects: dict[int, Any] = {}  # by slot: all but tensors and `Unread`s
        self.containers: list[Any] = []  # the lists, dicts and objects among them
        self.cells: list[CellType] = []
        self.tracked: list[weakref.ref[Any]] = []  # each tensor, and each `Unread` with a source, as they were made
        self.learned = False  # whether the block used something that the vocabulary lacked, and now has
        self.unknown: type | None = None  # the type of a value that the block used, and that no key can describe

    def build(self, description: Hashable) -> Any:
        value = self._build(description)
        self.objects = {slot: x for slot, x in enumerate(self._built) if type(x) not in (Tensor, Unread, type(None))}
        self._origins = {id(value): slot for slot, value in self.objects.items()}
        self._built = []  # so that a tensor lives only as long as the block holds it
        return value

    def resume(self, held: list[Any], key: Any, device: torch.device) -> Any:
        """Bring the stand-ins that the block holds up to an `Outcome`'s key, in place, and build the rest of that."""
        self._built, self.containers, self._device = held, [], device
        for slot, value in enumerate(held):
            if type(value) is Unread:
                set_source(value, Given(slot))
        for slot, (tag, *rest) in key[0]:
            if tag != "tensor":
                self.containers.append(held[slot])
                _empty(held[slot])
                self._fill(held[slot], rest, slot)
            elif held[slot] is not None:
                held[slot].data = self._make_tensor(slot, *rest)
        return self.build(key[1])

    def release(self) -> None:
        """Let go of every stand-in, so that a tensor that is still alive is one that the block has kept."""
        for container in self.containers:
            _empty(container)
        self.objects = {}

    def track(self, value: Any) -> Any:
        self.tracked.append(weakref.ref(value))
        return value

    def unread(self, name: Any, read: set[Any], source: Given | None = None) -> Unread:
        """A dict's entry or an attribute that is not in the key."""

        def on_use(unread: Unread, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
            if source and function is unread and type(name) is not str:  # one of a table of patches, by block
                return self._call_leaf(function, *args, **kwargs)
            if function is operator.getitem and not (source and self._device):
                return self.unread(name, read)
            read.add(name)
            if source and self._device:  # a leaf has run, so it is too late to start again
                return self._call_leaf(function, *args, **kwargs)
            self.learned = True
            raise Abort

        unread = Unread(on_use, source)
        return self.track(unread) if source else unread  # a leaf may add an attribute, which must shift no place

    def _opaque(self, kind: type, slot: int) -> Unread:
        """A value that no key can describe. A call of it is a leaf, and so is any other use once a leaf has run."""

        def on_use(unread: Unread, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
            if function is unread or self._device:
                return self._call_leaf(function, *args, **kwargs)
            self.unknown = kind
            raise Abort

        return self.track(Unread(on_use, Given(slot)))

    def origin(self, value: Any) -> Given | Part | None:
        """Where a replay finds the real value that this one stands for."""
        if type(value) is Unread:
            return source_of(value)
        if id(value) in self._origins:
            return Given(self._origins[id(value)])
        return next((Part(index) for index, part in enumerate(self._parts) if part is value), None)

    def _build(self, description: Any) -> Any:
        if type(description) is not tuple:
            return META if type(description) is torch.device and description == self._device else description
        tag, *rest = description
        if tag == "tuple":
            return tuple(map(self._build, rest))
        if tag == "same":
            return self._built[rest[0]]
        if tag == "unread":
            return self.unread(rest[0], self._vocabulary.keys)
        slot = len(self._built)
        if tag in ("list", "dict", "object"):  # registered while empty, since they may hold themselves
            container = [] if tag == "list" else {} if tag == "dict" else object.__new__(rest.pop(0))
            self._built.append(container)
            self.containers.append(container)
            self._fill(container, rest, slot)
        else:
            self._built.append(self._opaque(rest[0] if tag == "opaque" else object, slot))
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
                return self.track(self._make_tensor(slot, *rest))
            case "part":
                return self._parts[rest[0]]
            case "constant":
                return rest[0]
            case "activation":
                module = object.__new__(rest[0])
                nn.Module.__init__(module)
                vars(module).update(rest[1:])
                return module
            case "slice":
                return slice(*map(self._build, rest))
            case "named tuple":
                return rest[0](*map(self._build, rest[1:]))
            case "method":
                return MethodType(rest[0], self._build(rest[1]))
        cells = tuple(map(CellType, self._build(rest[2])))
        defaults, keyword_defaults = self._build(rest[3])
        self.cells += cells
        function = FunctionType(rest[0], vars(sys.modules[rest[1]]), None, defaults, cells)
        function.__kwdefaults__ = dict(keyword_defaults)
        return function
