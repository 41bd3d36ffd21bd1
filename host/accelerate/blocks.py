"""Running each of a model's blocks fused, where that is possible."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import comfy.ops
from torch import nn

from ...errors import warn_once
from ...fusion.fuser import Fuser
from ...fusion.graph import Unavoidable, Unsupported
from ...fusion.run.piecewise import Pieces
from ...fusion.run.plan import Plan
from ...fusion.trace.shadow import EntryPoint, is_own_method
from ...quant.blocks import parts_of
from .comfy_host import ComfyHost

_MEMORY_PATCHES = {
    re.compile(r"ffnChunkPatch\.", re.IGNORECASE): "Chunk FeedForward",
    re.compile(r"^minimax_(attn|block)_lowmem_forward$"): "Low VRAM Attention",
}
"""KJNodes' nodes that do what our chunks do, by the qualified name of the `forward` that they put in place."""

fuser = Fuser(ComfyHost())
"""One for the process, so that a change of LoRA or a second model of a family records and checks nothing again."""


@functools.cache
def _other_entry_points(kind: type) -> tuple[str, ...]:
    """A block's methods such as `forward_gen`, which the model calls because the block's other methods do not."""
    methods = {name: getattr(kind, name) for name in dir(kind) if not hasattr(nn.Module, name) or name == "forward"}
    named = {name: method.__code__.co_names for name, method in methods.items() if hasattr(method, "__code__")}
    called = {name for caller, names in named.items() for name in names if name != caller}
    return tuple(name for name in named if name.startswith("forward_") and name not in called)


def _warn_of_memory_patches(block: nn.Module, patch: Callable[..., Any] | None) -> None:
    for forward in filter(None, (patch, *(vars(part).get("forward") for part in block.modules()))):
        for pattern, node in _MEMORY_PATCHES.items():
            if pattern.search(getattr(forward, "__qualname__", "")):
                warn_once(
                    f"you can remove KJNodes' {node} node. What it replaces is not fused, "
                    "and Accelerate itself runs a long video in chunks when VRAM is short."
                )


class Runner(Protocol):
    def run(self, module: nn.Module, patch: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for a module's `forward`. `patch` is the one that stood in before, if any did."""


class _Diverted(functools.partial):
    """The `forward` that `fusing` puts in place. Its last argument is the one that stood in before."""


def runs_only_ours(forward: object) -> bool:
    """Whether it is a `forward` from `fusing`, with no other party's under it."""
    return type(forward) is _Diverted and (forward.args[-1] is None or runs_only_ours(forward.args[-1]))


@contextlib.contextmanager
def fusing(blocks: Iterable[tuple[Runner, nn.Module]]) -> Iterator[None]:
    """Send these modules' calls to their runners, and leave the modules as they were afterwards."""
    replaced = []
    try:
        for block, module in blocks:
            state, patch = vars(module), None if is_own_method(module, "forward") else module.forward
            replaced.append((state, "forward", state.get("forward")))
            state["forward"] = _Diverted(block.run, module, patch)
            kind: type = type(module)
            for name in _other_entry_points(kind):
                if patch is None and isinstance(block, Block) and is_own_method(module, name):
                    replaced.append((state, name, state.get(name)))
                    state[name] = EntryPoint(block.run_method, name, module, None)
        yield
    finally:
        for state, name, previous in reversed(replaced):
            state.pop(name, None)
            if previous is not None:
                state[name] = previous


class Block:
    """Runs one block, and remembers how that went. If it cannot be fused whole, its parts are tried."""

    def __init__(self, is_part: bool = False) -> None:
        self._is_part = is_part
        self._outcome: Plan | Pieces | str | None = None  # the plan, or why there is none
        self._fused = False
        self._parts: dict[str, Block] | None = None

    @property
    def has_run(self) -> bool:
        return self._outcome is not None

    @property
    def status(self) -> str:
        if not self.has_run:
            return "not run yet"
        if isinstance(self._outcome, Plan | Pieces):
            return f"fused ({self._outcome.counts})"
        parts = ", ".join(self._fused_parts(""))
        return f"{self._outcome}; fused by themselves: {parts}" if parts else str(self._outcome)

    def _fused_parts(self, prefix: str) -> Iterator[str]:
        for name, part in (self._parts or {}).items():
            yield from [prefix + name] if part._fused else part._fused_parts(f"{prefix}{name}.")

    def _mark_unfused(self) -> None:
        self._fused = False
        for part in (self._parts or {}).values():
            part._mark_unfused()

    def _step_back(self, module: nn.Module, reason: Unsupported) -> None:
        self._mark_unfused()
        self._outcome = f"not fused, because {reason}"
        if not self._is_part and not isinstance(reason, Unavoidable):
            warn_once(
                f"some {type(module).__name__} blocks run unfused, because {reason}. "
                "For full speed, take out the node that causes it. If none does, please report it."
            )

    def run_method(
        self, method: str, module: nn.Module, patch: Callable[..., Any] | None, /, *args: Any, **kwargs: Any
    ) -> Any:
        """`patch` is another node's `forward` for the module, if there is one."""
        if self._outcome is None:
            _warn_of_memory_patches(module, patch)
        try:
            if patch is not None:
                raise Unsupported("another node has replaced its forward")
            plan, run = fuser.prepare(module, args, kwargs, method)
        except Unsupported as reason:
            self._step_back(module, reason)
        else:
            comfy.ops.run_every_op()
            self._fused, self._outcome = True, plan
            return run()
        if self._parts is None:
            self._parts = {name: Block(True) for name in parts_of(module)}
        with fusing((part, module._modules[name]) for name, part in self._parts.items() if name in module._modules):  # type: ignore[misc]
            return patch(*args, **kwargs) if patch else getattr(type(module), method)(module, *args, **kwargs)

    run = functools.partialmethod(run_method, "forward")
