"""All that this process remembers about one device: what failed, what passed, and what was chosen and recorded."""

import functools
import weakref
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

import torch

from ..fallback import Failures


class DeviceState:
    """The tables are filled by `runtime/`, whose types they hold."""

    def __init__(self) -> None:
        self.failures = Failures(self.forget_choices)
        self._checked: set[tuple[str, Hashable]] = set()
        self.advised_int8 = False
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        """The launches that hold a CUDA graph."""
        self.refused_graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        """Those that were refused one, and ask again in the next run."""
        self.precompiled: dict[Hashable, dict[Hashable, Any]] = {}
        """For each kind of weight, the calls whose kernels were queued, by variant. They hold only placeholders."""
        self.forget_choices()

    def forget_choices(self) -> None:
        """Drop all that depends on `failures`."""
        self.quantizer_ops: ModuleType | None = None
        self.picks: dict[Hashable, Any] = {}
        """The back end of each format, with 8-bit activations and weight-only."""
        self.tiles_raced: set[Hashable] = set()
        """The formats for which that race is not due."""
        self.winners: dict[tuple[Hashable, str], str] = {}
        """The back end that won, by format and race."""
        self.attentions: dict[Hashable, Any] = {}
        """The outcome of each race for 8-bit attention."""
        self.replays: dict[Hashable, Any] = {}
        self.generation = object()
        """A caller that keeps a back end must ask again when this changes."""

    def has_passed(self, name: str, variant: Hashable) -> bool:
        return (name, variant) in self._checked

    def check_once(self, name: str, variant: Hashable, check: Callable[[], None]) -> None:
        """Call `check`, which raises if a kernel is unfit, unless it has passed for this variant."""
        if (name, variant) not in self._checked:
            check()
            self._checked.add((name, variant))

    def distrust(self, name: str) -> None:
        """After a back end has failed: choose again, and check it again when it comes back."""
        self._checked = {key for key in self._checked if key[0] != name}
        self.forget_choices()


@functools.cache
def device_state(device: torch.device) -> DeviceState:
    return DeviceState()
