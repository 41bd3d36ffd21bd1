"""The stand-in for a value that is not in the cache key."""

import dis
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from ..graph import Given

OnUse = Callable[["Unread", Any, tuple, dict[str, Any]], Any]
"""Takes the stand-in, and its use as a function with its arguments. It returns the result, or raises `Abort`."""

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_OPERATORS = ("eq", "ne", "lt", "le", "gt", "ge", "contains", "setitem", "index", "neg", "invert")


class Abort(BaseException):
    """Ends a recording. The block's own `except Exception` must not catch it."""


class Unread:
    """It can be passed on, and any other use of it is reported. The functions below reach its state."""

    def __init__(self, on_use: OnUse, source: Given | None) -> None:
        object.__setattr__(self, "on_use", on_use)
        set_source(self, source)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return use(self, self, *args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name == "__torch_function__":
            return functools.partial(Unread.__torch_function__, self)
        found = use(self, _attribute, self, name)
        if not found:
            raise AttributeError(name)
        return found[0]

    def __torch_function__(self, function: Any, _: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        return use(self, function, *args, **kwargs or {})

    def __getitem__(self, key: Any) -> Any:
        return use(self, operator.getitem, self, key)

    def __iter__(self) -> Iterator[Any]:
        return iter(use(self, tuple, self))

    def __hash__(self) -> int:
        """Reads the caller's bytecode, so that `index in {}` does not put the block index in the cache key."""
        return 0 if _is_testing_an_empty_dict(sys._getframe(1)) else use(self, hash, self)


def use(unread: Unread, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return object.__getattribute__(unread, "on_use")(unread, function, args, kwargs)


def source_of(unread: Unread) -> Given | None:
    """Where a replay finds the real value."""
    return object.__getattribute__(unread, "source")


def set_source(unread: Unread, source: Given | None) -> None:
    object.__setattr__(unread, "source", source)


def _attribute(value: Any, name: str) -> tuple:
    """The attribute in a tuple, which is empty if there is none."""
    try:
        return (getattr(value, name),)
    except AttributeError:
        return ()


def _report(name: str, function: Callable[..., Any], order: int = 1) -> None:
    """Make a special method a use of `function`. With an `order` of -1 its operands are swapped."""
    setattr(Unread, f"__{name}__", lambda *args: use(args[0], function, *args[::order]))


for _builtin in (setattr, bool, len, int, float, str, repr, format, abs):
    _report(_builtin.__name__, _builtin)
for _name in (*_OPERATORS, *_ARITHMETIC, *(f"i{name}" for name in _ARITHMETIC)):
    _report(_name, getattr(operator, f"__{_name}__"))
for _name in _ARITHMETIC:
    _report(f"r{_name}", getattr(operator, f"__{_name}__"), -1)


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
