"""Pointing other nodes' patches at a copy of the model that they were made for.

A patch may hold the model's modules: in a closure, a bound method, or an object's attribute. Left so, it would run the
original's weights, without their LoRAs.
"""

import collections
import copy
import functools
import gc
import sys
import weakref
from collections.abc import Callable
from types import (
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from comfy.model_patcher import ModelPatcher
from torch import Tensor

_PLAIN_HOLDERS = (
    *(dict, list, tuple, set, frozenset, collections.deque),
    *(FunctionType, MethodType, CellType, functools.partial, SimpleNamespace),
)
_NOT_PATCHES = frozenset({*sys.stdlib_module_names, "aiohttp", "server", "execution", "comfy_execution"}) - {"__main__"}
_PACKAGE = __name__.removesuffix(".host.model.rebinding")


def _members(kind: type) -> dict[str, Any]:
    """What a class's body defined."""
    made_by_python = (GetSetDescriptorType, MemberDescriptorType)
    return {name: member for name, member in vars(kind).items() if not isinstance(member, made_by_python)}


def _held_by(value: Any) -> list[Any]:
    """What a part of a patch refers to. Nothing for what belongs to the process, or must not be copied."""
    if isinstance(value, FunctionType):
        return [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, vars(value)]
    if isinstance(value, _PLAIN_HOLDERS):
        return gc.get_referents(value)
    if type(value) is weakref.ref:
        return [value()]
    if isinstance(value, type):  # one that a node defined as it ran has closures for methods
        return list(_members(value).values()) if "<locals>" in value.__qualname__ else []
    kind = type(value)
    is_foreign = kind.__module__.partition(".")[0] in _NOT_PATCHES or hasattr(kind, "__del__")
    return [] if is_foreign or isinstance(value, ModuleType | Tensor) else gc.get_referents(value)


class Rebinder:
    """Copies just those objects that lead to the original model. All else, such as a patch's cache, is shared."""

    def __init__(self, copies: dict[int, Any], twin_of: Callable[[Any], Any] | None = None) -> None:
        """`copies` has the modules' copies, by the originals' ids. `twin_of` gives a patcher of the copy for one of
        the original.
        """
        self._copies, self._twin_of = copies, twin_of
        self._memo: dict[int, Any] = dict(copies)
        self._seen: dict[int, Any] = {}
        self.met_other_code = False
        """Whether any value had another node's function or callable object in it."""

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._memo:
            self._copy_atoms(self._explore(value))
        return self._copy(value)

    def copies(self) -> dict[int, Any]:
        """All that has been copied, by the originals' ids. Those hold only while the originals are as they are now."""
        copied = {key: self._memo[key] for key, value in self._seen.items() if self._memo.get(key, value) is not value}
        return self._copies | copied

    def _copy_atoms(self, leading: list[Any]) -> None:
        """Copy what `copy.deepcopy` would share. Each is made before it is filled, since it may refer to itself."""

        def of_kind(kind: type) -> list[Any]:
            return [each for each in leading if isinstance(each, kind)]

        for function in of_kind(FunctionType):
            self._memo[id(function)] = self._unfilled(function)
        for kind in of_kind(type):
            members = {name: self._memo.get(id(member), member) for name, member in _members(kind).items()}
            self._memo[id(kind)] = type(kind)(kind.__name__, kind.__bases__, members)
        for reference in of_kind(weakref.ref):
            if id(reference()) in self._copies:
                self._memo[id(reference)] = weakref.ref(self._copies[id(reference())])
        for method in of_kind(MethodType):
            self._memo[id(method)] = self._method(method)
        for cell in of_kind(CellType):
            self._cell(cell).cell_contents = self._copy(cell.cell_contents)
        for function in of_kind(FunctionType):
            duplicate = self._memo[id(function)]
            duplicate.__defaults__ = self._copy(function.__defaults__)
            duplicate.__kwdefaults__ = self._copy(function.__kwdefaults__)
            vars(duplicate).update(self._copy(vars(function)))

    def _explore(self, root: Any) -> list[Any]:
        """The new objects under `root` that lead to the original. Each of the others is noted as its own copy."""
        found, holders, ends, waiting = {}, collections.defaultdict(list), [], [root]
        while waiting:
            value = waiting.pop()
            if id(value) in found:
                continue
            if isinstance(value, ModelPatcher) and id(value) not in self._memo:
                has_twin = self._twin_of is not None and id(value.model) in self._copies
                self._memo[id(value)] = self._twin_of(value) if self._twin_of and has_twin else value
            if id(value) in self._memo or id(value) in self._seen:
                ends += [id(value)] if self._memo.get(id(value)) is not value else []
                continue
            found[id(value)] = value
            self.met_other_code |= _is_other_code(value)
            for part in _held_by(value):
                holders[id(part)].append(id(value))
                waiting.append(part)
        leading: set[int] = set()
        while ends:
            new = set(holders[ends.pop()]) - leading
            leading |= new
            ends += new
        self._seen |= found  # which also keeps their ids from being used again
        self._memo |= {key: value for key, value in found.items() if key not in leading}
        return [value for key, value in found.items() if key in leading]

    def _cell(self, cell: CellType) -> CellType:
        return self._memo.setdefault(id(cell), CellType())

    def _unfilled(self, function: FunctionType) -> FunctionType:
        """A copy whose own cells are still empty, since they may refer to the function itself."""
        cells = tuple(map(self._cell, function.__closure__ or ()))
        duplicate = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
        duplicate.__qualname__, duplicate.__module__ = function.__qualname__, function.__module__
        return duplicate

    def _method(self, method: MethodType) -> Any:
        """A Linear that was replaced has another class, whose method of that name is the one to call."""
        owner, name = self._copy(method.__self__), getattr(method, "__name__", "")
        is_the_classes = getattr(type(method.__self__), name, None) is method.__func__
        function = getattr(type(owner), name, method.__func__) if is_the_classes else self._copy(method.__func__)
        return MethodType(function, owner)

    def _copy(self, value: Any) -> Any:
        try:
            return copy.deepcopy(value, self._memo)
        except Exception:  # an object may refuse in any way. `parent_guard` notices if it then uses the original.
            self._memo[id(value)] = value
            return value


def _is_other_code(value: Any) -> bool:
    is_code = callable(value) and not isinstance(value, type | MethodType)
    return is_code and not str(getattr(value, "__module__", "")).startswith(_PACKAGE)
