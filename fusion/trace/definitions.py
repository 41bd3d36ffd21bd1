"""Noticing that code which a recording ran has since been replaced."""

import operator
import sys
from collections.abc import Hashable, Iterable
from types import CodeType, ModuleType
from typing import Any


class Definitions:
    """The functions, methods and settings that recorded code names. If one is replaced, the recordings are void."""

    def __init__(self, forwards: Iterable[str]) -> None:
        """`forwards` are watched on every class, since a quantized Linear's code is not run for a recording."""
        self._forwards = frozenset(forwards)
        self._found: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._seen: set[Hashable] = set()
        self._owners: tuple[Any, ...] = ()
        self._names: tuple[str, ...] = ()
        self._values: tuple[Any, ...] = ()

    def _look_up(self, owner: Any, names: Iterable[str], visited: set[int]) -> None:
        visited.add(id(owner))
        for name in names:
            value = vars(owner).get(name) if isinstance(owner, ModuleType) else getattr(owner, name, None)
            if value is not None and value is getattr(owner, name):  # a class method is bound afresh each time
                self._found.setdefault((id(owner), name), (owner, name, value))
                if isinstance(value, ModuleType) and id(value) not in visited:
                    self._look_up(value, names, visited)

    def add(self, code: dict[CodeType, str], classes: Iterable[type]) -> None:
        for function in code.keys() - self._seen:
            self._look_up(sys.modules[code[function]], function.co_names, set())
        names = frozenset(name for function in code for name in function.co_names) | self._forwards
        kinds = {(kind, names) for kind in classes}
        for kind, _ in kinds - self._seen:
            self._look_up(kind, names, set())
        self._seen.update(code, kinds)
        if len(self._found) > len(self._names):
            self._owners, self._names, self._values = zip(*self._found.values(), strict=True)

    def unchanged(self) -> bool:
        try:
            return all(map(operator.is_, map(getattr, self._owners, self._names), self._values))
        except AttributeError:
            return False
