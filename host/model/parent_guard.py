"""Stopping a run in which a patch still uses the model that ours was made from.

That is for what `rebinding` cannot reach, such as a module in a global variable. The picture would otherwise come from
the parent's weights without their LoRAs, or lack a hook that was put on the parent.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

from comfy.patcher_extension import WrappersMP
from torch import nn

from ...errors import OctavoError, quoted
from ...fusion.trace.shadow import replaced_methods
from ..protocols import Executor, Patcher
from .refusals import Refusal

_KEY = "octavo_parent"


def _refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise OctavoError(
        f"A node before Octavo's still uses {quoted(name)} of the unquantized model, so its picture would be wrong. "
        "Put Octavo's node straight after the loader, before the nodes that patch the model."
    )


def hooks_on(model: nn.Module) -> set[tuple[str, int]]:
    """Other nodes' hooks, and their replacements for methods such as `forward_orig`, each with its module's name."""
    found: set[tuple[str, int]] = set()
    for name, module in model.named_modules():
        replaced = (vars(module)[method] for method in replaced_methods(module) if "forward" in method)
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values(), *replaced)
        found.update((name, id(hook)) for hook in hooks if not isinstance(hook, Refusal))
    return found


class _Guard:
    def __init__(self, parent: nn.Module) -> None:
        self._parent = weakref.ref(parent)
        named = parent.named_modules()
        self._linears = weakref.WeakValueDictionary({name: m for name, m in named if hasattr(m, "in_features")})
        self._hooks_before: set[tuple[str, int]] | None = None  # until the run's first step
        self._lock, self._callers, self._traps = threading.Lock(), 0, contextlib.ExitStack()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Guard":
        """Some samplers copy their options, with the wrappers in them."""
        return self

    def sample(self, executor: Executor, *args: Any, **kwargs: Any) -> Any:
        """An `outer_sample` wrapper, outside all others."""
        parent = self._parent()
        self._hooks_before = None if parent is None else hooks_on(parent)
        return executor(*args, **kwargs)

    @contextlib.contextmanager
    def _trapped(self) -> Iterator[None]:
        """A patch may have saved a Linear's `forward`, but even that fetches the weight through `weight_function`."""
        traps = [(linear.__dict__, functools.partial(_refuse, name)) for name, linear in self._linears.items()]
        before = [(state.get("forward"), "weight_function" in state) for state, _ in traps]
        for state, trap in traps:
            state["forward"] = trap
            state.setdefault("weight_function", []).append(trap)
        try:
            yield
        finally:
            for (state, trap), (forward, had_functions) in zip(traps, before, strict=True):
                del state["forward"]
                if forward is not None:
                    state["forward"] = forward
                if trap in state["weight_function"]:  # ComfyUI may have offloaded the parent meanwhile
                    state["weight_function"].remove(trap)
                if not (had_functions or state["weight_function"]):
                    del state["weight_function"]

    @contextlib.contextmanager
    def _refusing_calls(self) -> Iterator[None]:
        """Each of several GPUs calls from its own thread. The first sets the traps, and the last removes them."""
        with self._lock:
            if not self._callers:
                self._traps.enter_context(self._trapped())
            self._callers += 1
        try:
            yield
        finally:
            with self._lock:
                self._callers -= 1
                if not self._callers:
                    self._traps.close()

    def __call__(self, executor: Executor, *args: Any, **kwargs: Any) -> Any:
        """An `apply_model` wrapper, inside those that came before our node."""
        parent, before = self._parent(), self._hooks_before
        self._hooks_before = None
        if parent is None or getattr(parent, "current_patcher", None) is not None:  # a guider's second model may be it
            return executor(*args, **kwargs)
        if before is not None and (added := hooks_on(parent) - before):
            _refuse(min(added)[0])
        with self._refusing_calls():
            return executor(*args, **kwargs)


def guard_against(parent: nn.Module, child: Patcher) -> None:
    guard, key = _Guard(parent), f"{_KEY}_{id(parent)}"
    child.add_wrapper_with_key(WrappersMP.APPLY_MODEL, key, guard)
    child.wrappers[WrappersMP.OUTER_SAMPLE] = {key: [guard.sample], **child.wrappers.get(WrappersMP.OUTER_SAMPLE, {})}
