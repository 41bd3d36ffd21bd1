"""Noticing other nodes' code inside a model, and any change that they make to it between two steps."""

import functools
import itertools
import operator
import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from ...fusion.trace.shadow import is_every_module_hooked, is_own_method
from .. import compat
from .blocks import runs_only_ours

_TRUSTED = {"comfy", "comfy_kitchen", "comfy_aimdo", "torch", "einops", "typing_extensions", *sys.stdlib_module_names}
_TRUSTED |= {"xformers", "sageattention", "sageattn3", "flash_attn"}  # ComfyUI imports them, used or not
_OURS = __name__.rpartition(".host.")[0] + "."
_METHODS = {*compat.FORWARDS, "_conv_forward", "_call_impl", "_compiled_call_impl"}
_SETTINGS = {bool, int, float, str, tuple, type(None)}


def _home(value: Any) -> str:
    """The module that a callable's code is in. `functools.wraps` does not hide it."""
    while isinstance(value, functools.partial) or hasattr(type(value), "__func__"):
        value = value.func if isinstance(value, functools.partial) else value.__func__
    if hasattr(type(value), "__globals__"):
        return value.__globals__.get("__name__") or "builtins"
    return value.__module__ if isinstance(value, type) else type(value).__module__


def _is_trusted(value: Any) -> bool:
    home = _home(value)
    return home.partition(".")[0] in _TRUSTED or home.startswith(_OURS)


def is_hooked(modules: Iterable[nn.Module]) -> bool:
    """Whether another party has hooked any of these modules, or replaced a method of one that computes."""
    if is_every_module_hooked():
        return True
    for module in modules:
        state = module.__dict__
        if state["_forward_hooks"] or state["_forward_pre_hooks"]:
            return True
        for name in state.keys() & _METHODS:
            if not (runs_only_ours(state[name]) or is_own_method(module, name)):
                return True
    return False


class Watch:
    """A module as it was when this was made: its parts, their settings, and the code of their classes and files."""

    def __init__(self, root: nn.Module) -> None:
        self.modules = list(root.modules())
        self.choosers = list(filter(compat.can_choose_attention, self.modules))
        classes = {base for kind in set(map(type, self.modules)) for base in kind.__mro__}
        files = {kind.__module__ for kind in classes if kind.__module__.startswith("comfy.")}
        self._owners = [vars(owner) for owner in (*classes, *map(sys.modules.get, files), nn.functional)]
        self._children = [module._modules for module in self.modules]
        settings = [
            (vars(module), name)
            for module in self.modules
            for name, value in vars(module).items()
            if type(value) in _SETTINGS and not compat.is_load_state(module, name)
        ]
        self._states, self._names = zip(*settings, strict=True)
        self._seen = self._contents()
        self._has_foreign_code = not all(map(_is_trusted, (*classes, *self._code())))

    def _code(self) -> list[Any]:
        return [*filter(callable, itertools.chain.from_iterable(owner.values() for owner in self._owners))]

    def _contents(self) -> list[Any]:
        """It is asked at every step, so its loops run in C."""
        children = itertools.chain.from_iterable(map(dict.values, self._children))
        return [*self._code(), *children, *map(type, self.modules), *map(dict.get, self._states, self._names)]

    def is_current(self) -> bool:
        contents = self._contents()
        return len(contents) == len(self._seen) and all(map(operator.is_, contents, self._seen))

    def is_patched(self) -> bool:
        """Whether a call of the module would run another party's code."""
        return self._has_foreign_code or is_hooked(self.modules)


class Watches:
    def __init__(self) -> None:
        self._latest: dict[nn.Module, Watch] = {}

    def of(self, root: nn.Module) -> Watch:
        """The same watch as last time, unless the module has changed."""
        if root not in self._latest or not self._latest[root].is_current():
            self._latest[root] = Watch(root)
        return self._latest[root]
