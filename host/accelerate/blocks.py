"""Finding a model's blocks, and running each of them fused where that is possible."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import comfy.ops
from torch import nn

from ...errors import warn_once
from ...fusion.fuser import Fuser
from ...fusion.graph import Unsupported
from ...fusion.run.plan import Plan
from ...fusion.trace.shadow import is_own_method
from .comfy_host import ComfyHost

_HOST = ComfyHost()
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_FEWEST_LINEARS = 2

fuser = Fuser(_HOST)
"""One for the process, so that a change of LoRA or a second model of a family records and checks nothing again."""


def _linears(module: nn.Module) -> int:
    return sum(map(_HOST.is_linear, module.modules()))


class Runner(Protocol):
    def run(self, module: nn.Module, patch: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for a module's `forward`. `patch` is the one that stood in before, if any did."""


@contextlib.contextmanager
def fusing(blocks: Iterable[tuple[Runner, nn.Module]]) -> Iterator[None]:
    """Send these modules' calls to their runners, and leave the modules as they were afterwards."""
    replaced = []
    try:
        for block, module in blocks:
            state, patch = vars(module), None if is_own_method(module, "forward") else module.forward
            replaced.append((state, state.get("forward")))
            state["forward"] = functools.partial(block.run, module, patch)
        yield
    finally:
        for state, previous in reversed(replaced):
            state.pop("forward", None)
            if previous is not None:
                state["forward"] = previous


class Block:
    """Runs one block, and remembers how that went. If it cannot be fused whole, its parts are tried."""

    def __init__(self, is_part: bool = False) -> None:
        self._is_part = is_part
        self._outcome: Plan | str | None = None  # the plan, or why there is none
        self._fused = False
        self._parts: dict[str, Block] | None = None

    @property
    def has_run(self) -> bool:
        return self._outcome is not None

    @property
    def status(self) -> str:
        if not self.has_run:
            return "not run yet"
        if isinstance(self._outcome, Plan):
            return f"fused ({self._outcome.counts})"
        parts = [name for name, part in (self._parts or {}).items() if part._fused]
        return f"{self._outcome}; fused by themselves: {', '.join(parts)}" if parts else str(self._outcome)

    def step_back(self, module: nn.Module, reason: str) -> None:
        self._fused, self._outcome = False, f"not fused, because {reason}"
        for part in (self._parts or {}).values():
            part._fused = False
        if not self._is_part:
            warn_once(f"some {type(module).__name__} blocks run unfused, because {reason}.")

    def run(self, module: nn.Module, patch: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
        """`patch` is another node's `forward` for the module, if there is one."""
        try:
            if patch is not None:
                raise Unsupported("another node has replaced its forward")
            plan, run = fuser.prepare(module, args, kwargs)
        except Unsupported as reason:
            self.step_back(module, str(reason))
        else:
            comfy.ops.run_every_op()
            self._fused, self._outcome = True, plan
            return run()
        if self._parts is None:
            children = [(name, child) for name, child in module.named_children() if type(child) not in _CONTAINERS[:2]]
            self._parts = {name: Block(True) for name, child in children if _linears(child) >= _FEWEST_LINEARS}
        with fusing((part, module._modules[name]) for name, part in self._parts.items() if name in module._modules):  # type: ignore[misc]
            return patch(*args, **kwargs) if patch else type(module).forward(module, *args, **kwargs)
