"""Pointing other nodes' patches at a copy of the model that they were made for.

A patch may hold the model's modules: in a closure, a bound method, or an object's attribute. Left so, it would run the
original's weights, without their LoRAs.
"""

import collections
import contextlib
import copy
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ...errors import OctavoError, quoted
from ..protocols import Executor

_PLAIN_HOLDERS = (
    *(dict, list, tuple, set, frozenset, collections.deque),
    *(FunctionType, MethodType, CellType, functools.partial, SimpleNamespace),
)
_NOT_PATCHES = frozenset({*sys.stdlib_module_names, "aiohttp", "server", "execution", "comfy_execution"}) - {"__main__"}
_PACKAGE = __name__.removesuffix(".host.model.rebinding")


def _held_by(value: Any) -> list[Any]:
    """What a part of a patch refers to. Nothing for what belongs to the process, or must not be copied."""
    if isinstance(value, FunctionType):
        return [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, vars(value)]
    if isinstance(value, _PLAIN_HOLDERS):
        return gc.get_referents(value)
    kind = type(value)
    is_foreign = kind.__module__.partition(".")[0] in _NOT_PATCHES or hasattr(kind, "__del__")
    return [] if is_foreign or isinstance(value, type | ModuleType | Tensor) else gc.get_referents(value)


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
            leading = self._explore(value)
            functions = [each for each in leading if isinstance(each, FunctionType)]
            for function in functions:
                self._memo[id(function)] = self._unfilled(function)
            for method in leading:
                if isinstance(method, MethodType):
                    self._memo[id(method)] = self._method(method)
            for cell in leading:
                if isinstance(cell, CellType):
                    self._cell(cell).cell_contents = self._copy(cell.cell_contents)
            for function in functions:
                duplicate = self._memo[id(function)]
                duplicate.__defaults__, duplicate.__kwdefaults__ = map(self._copy, _defaults(function))
                vars(duplicate).update(self._copy(vars(function)))
        return self._copy(value)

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
        except Exception:  # an object may refuse in any way. `ParentGuard` sees to it if it then runs the original.
            self._memo[id(value)] = value
            return value


def _defaults(function: FunctionType) -> tuple[Any, Any]:
    return function.__defaults__, function.__kwdefaults__


def _is_other_code(value: Any) -> bool:
    is_code = callable(value) and not isinstance(value, type | MethodType)
    return is_code and not str(getattr(value, "__module__", "")).startswith(_PACKAGE)


class ParentGuard:
    """An `apply_model` wrapper for what `Rebinder` cannot reach, such as a module in a global variable."""

    def __init__(self, parent: nn.Module) -> None:
        self._parent = weakref.ref(parent)
        named = parent.named_modules()
        self._linears = weakref.WeakValueDictionary({name: m for name, m in named if hasattr(m, "in_features")})

    @staticmethod
    def _refuse(name: str, *args: Any, **kwargs: Any) -> None:
        raise OctavoError(
            f"A node before Octavo's still runs layer {quoted(name)} of the unquantized model, without its LoRAs. "
            "Put Octavo's node straight after the loader, before the nodes that patch the model."
        )

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        states: dict[str, Any] = {name: vars(linear) for name, linear in self._linears.items()}
        replaced = [(name, state, state.get("forward")) for name, state in states.items()]
        for name, state, _ in replaced:
            state["forward"] = functools.partial(self._refuse, name)
        try:
            yield
        finally:
            for _, state, forward in replaced:
                del state["forward"]
                if forward is not None:
                    state["forward"] = forward

    def __call__(self, executor: Executor, *args: Any, **kwargs: Any) -> Any:
        if executor.class_obj is self._parent():  # a guider's second model runs under the first one's wrappers
            return executor(*args, **kwargs)
        with self._refusing():
            return executor(*args, **kwargs)
