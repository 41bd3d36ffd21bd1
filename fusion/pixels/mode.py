"""Sending each of a network's operators to its rule, or to torch with its operands computed."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ..graph import Unsupported
from . import arithmetic, convolution, geometry  # noqa: F401  (they fill RULES)
from .deferred import Promise, Work, is_pending
from .registry import RULES

_METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "requires_grad")]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.element_size, Tensor.is_floating_point, Tensor.__len__]
)
_IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "matmul")}
_EXPORTS = {"data_ptr", "untyped_storage", "storage", "numpy", "__array__", "__dlpack__"}  # anything may then write


@functools.lru_cache(4096)
def _writes(func: Callable) -> slice:
    """The arguments that an operator may write to."""
    name = getattr(func, "__name__", "")
    if isinstance(func, torch._ops.OpOverloadPacket):
        return slice(None if any(_writes(getattr(func, each)).stop is None for each in func.overloads()) else 0)
    if isinstance(func, torch._ops.OpOverload):
        return slice(None if func._schema.is_mutable else 0)
    is_in_place = name in _IN_PLACE or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    return slice(1 if is_in_place or name in _EXPORTS else 0)


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


class Deferring(TorchFunctionMode):
    """Inside, on this thread, pictures on the work's device are deferred."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            return func(*args, **kwargs)
        rule = RULES.get(func)
        if rule is not None and rule.takes(args, kwargs):
            result = rule.function(self._work, *args, **kwargs)
            if result is not None:
                return result
        return self._as_written(func, args, kwargs)

    def _as_written(self, func: Callable, given: tuple, options: dict[str, Any]) -> Any:
        if given and isinstance(given[0], Promise) and getattr(func, "__name__", "") == "__set__":
            raise Unsupported("it sets a picture's attribute, such as its data")
        args = self._computed(given, func)
        kwargs = {name: self._computed(value, func) for name, value in options.items()}
        writes = slice(1) if kwargs.get("inplace") else _writes(func)
        if writes.stop == 0 and "out" not in kwargs:
            return func(*args, **kwargs)
        by_name = list(kwargs.values()) if writes.stop is None or not args else kwargs.get("out")
        for target in _leaves([args[writes], by_name]):
            if type(target) is Tensor:
                self._work.memory.before_write(target)
        if not given or not isinstance(given[0], Promise):
            return func(*args, **kwargs)
        layout = args[0].shape, args[0].stride(), args[0].data_ptr()
        result = func(*args, **kwargs)
        if layout != (args[0].shape, args[0].stride(), args[0].data_ptr()):
            raise Unsupported(f"it changes a picture's shape in place, with {func.__name__}")
        return result

    def _computed(self, value: Any, func: Callable) -> Any:
        if type(value) in (list, tuple):
            return type(value)([item if type(item) is int else self._computed(item, func) for item in value])
        if not isinstance(value, Promise):
            return value
        if is_pending(value):
            self._work.left_to_torch[getattr(func, "__name__", "")] += 1
        return value.value()


def run_deferred(work: Work, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)` with its operators deferred, and its results computed."""
    with Deferring(work):
        result = function(*args, **kwargs)
    return tree_map_only(Promise, lambda promise: promise.value(), result)
