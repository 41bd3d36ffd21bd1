"""Consecutive steps that only launch our kernels, replayed as one call where Python would otherwise set the pace."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from ...runtime.replay import ReplayCache
from ...system.device import device_state
from ..host import Borrowed
from .linear_step import FusedLinear, kind_of
from .steps import Allocate, Fetch, Frame, Pass, Step

Scheduled = tuple[Step, list[int]]
"""A step, and the buffers that it is the last to use."""

_MOST_MULTIPLICATIONS = 64e9  # a tenth of a millisecond on an H100. With more, the GPU hides Python's time.
_MOST_BYTES = 160 << 20  # a replay holds all of a group's buffers and temporaries at once


class LaunchGroup(Step):
    """It borrows all of its Linears' weights at every call, and replays launches only for the addresses that they have.

    So no change of a LoRA, and no move of a weight, can leave it with a stale pointer.
    """

    def __init__(self, steps: Sequence[Scheduled], buffers: Sequence[Any]) -> None:
        self.steps = steps
        self.linears = [step for step, _ in steps if isinstance(step, FusedLinear)]
        self.uses = list(dict.fromkeys(buffer for step, _ in steps for buffer in step.uses))
        self.unused = [buffer for _, unused in steps for buffer in unused]
        made = {buffer for step, _ in steps for buffer in (step.uses if isinstance(step, Allocate) else step.creates)}
        made |= {step.shared for step in self.linears if step.shared is not None}
        self.creates = sorted(made.difference(self.unused))
        self._given = [buffer for buffer in self.uses if buffer not in made]
        views = filter(None, (buffers[buffer] for buffer in self.uses))
        codes = sum(step.result.rows * step.in_features for step in self.linears)
        self.nbytes = codes + sum(view.numel * view.dtype.itemsize for view in views)
        """What a replay holds at once, apart from unpacked weights."""
        self._parts = [step.part for step in self.linears]
        self._generation: object = None
        self._replays: dict[Hashable, ReplayCache | None] = {}  # None where a replay would hold too much

    def _run_steps(self, frame: Frame, layers: list[Borrowed]) -> list[Tensor]:
        """The first Linears take `layers`, and each gives its layer back and removes it. The rest borrow their own."""
        for step, unused in self.steps:
            if isinstance(step, FusedLinear) and layers:
                step.run_with(frame, layers.pop(0))
            else:
                step(frame)
            for buffer in unused:
                frame.buffers[buffer] = None
        return [frame.buffers[buffer] for buffer in self.creates]

    def _replay(self, frame: Frame, layers: list[Borrowed]) -> None:
        generation = device_state(self.linears[0].device).generation
        if generation is not self._generation:
            self._generation, self._replays = generation, {}
        key = (*map(kind_of, layers), *map(frame.smoothing.get, self._parts))
        if key not in self._replays:
            unpacked = sum(math.prod(layer.weight.shape) for layer in layers if layer.weight.format.is_packed)
            self._replays[key] = ReplayCache(use_graphs=True) if self.nbytes + unpacked <= _MOST_BYTES else None
        replays = self._replays[key]
        if replays is None:
            self._run_steps(frame, layers)
            return
        operands = [frame.buffers[buffer] for buffer in self._given]
        for layer in layers:
            weight = layer.weight
            operands += (weight.codes, weight.scale, weight.smooth, layer.bias, *(layer.lora or ()))
        results = replays.run(operands, lambda: self._run_steps(frame, layers))
        for buffer, result in zip(self.creates, results, strict=True):
            frame.buffers[buffer] = result

    def __call__(self, frame: Frame) -> None:
        layers: list[Borrowed] = []
        try:
            for step in self.linears:
                layers.append(step.borrow(frame))
                # The next fetch may overwrite a layer that is not resident, and a replay would skip a trial.
                if not layers[-1].is_resident or layers[-1].trial is not None:
                    self._run_steps(frame, layers)
                    return
            self._replay(frame, layers)
        finally:
            for layer in layers:
                layer.give_back()


def _is_worthwhile(group: LaunchGroup, steps: Sequence[Scheduled]) -> bool:
    """Whether it is small, has several launches to save, and shares no activations with the other `steps`."""
    inside = {id(step) for step, _ in group.steps}
    shared = {step.shared for step in group.linears}
    if any(shared.intersection(step.uses) for step, _ in steps if id(step) not in inside):
        return False
    launching = sum(not isinstance(step, Allocate) for step, _ in group.steps)
    multiplications = sum(step.result.numel * step.in_features for step in group.linears)
    is_small = multiplications <= _MOST_MULTIPLICATIONS and group.nbytes <= _MOST_BYTES
    return bool(group.linears) and launching > 1 and is_small


def in_groups(steps: Sequence[Scheduled], buffers: Sequence[Any]) -> list[Scheduled]:
    """The same work, with a `LaunchGroup` for each run of steps that gains from one. `buffers` are a `Schedule`'s."""
    grouped: list[Scheduled] = []
    for is_ours, entries in itertools.groupby(
        steps, lambda entry: type(entry[0]) in (FusedLinear, Pass, Allocate, Fetch)
    ):
        run = list(entries)
        if is_ours:
            fetches = [entry for entry in run if isinstance(entry[0], Fetch)]  # they depend on no other step
            group = LaunchGroup([entry for entry in run if entry not in fetches], buffers)
            if _is_worthwhile(group, steps):
                run = [*fetches, (group, group.unused)]
        grouped += run
    return grouped
