"""Timing each sampling run of an accelerated model, and showing the result on its Accelerate node."""

import time
from collections.abc import Sequence
from statistics import median
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import WrappersMP

from ...errors import collect_warnings
from ...quant.formats import AS_SAVED
from ...units import duration
from ..model.state import state_of
from ..model.swap import own_warnings
from ..protocols import Executor, Patcher
from .screen import show_text, show_warning

KEY, ACCELERATE_KEY = "octavo_monitor", "octavo_accelerate"
_CALLBACK_ARGUMENT = 5  # of the host's outer_sample


def _timing(seconds: Sequence[float]) -> str:
    if len(seconds) < 2:
        return f"{duration(sum(seconds))} for the only step, with loading and warm-up"
    later = seconds[1:]
    return f"{duration(median(later))} a step (median of {len(later)}; the first took {duration(seconds[0])})"


class _Stopwatch:
    """Times laps of a device's work. On CUDA it uses events: waiting for each step would leave the GPU idle while
    Python starts the next.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[Any] = []  # each lap's start, then its end

    def mark(self) -> None:
        if self._device.type == "cuda":
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record(torch.cuda.current_stream(self._device))
        else:
            comfy.model_management.synchronize()
            self._marks.append(time.perf_counter())

    def seconds(self) -> list[float]:
        """The length of each finished lap."""
        laps = zip(self._marks[::2], self._marks[1::2], strict=False)
        if self._device.type != "cuda":
            return [end - start for start, end in laps]
        self._marks[-1].synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in laps]


class _Monitor:
    """An `outer_sample` wrapper."""

    def __init__(self, node: str | None, warnings: list[str]) -> None:
        self.node = node
        self.warnings = warnings  # given when the model was accelerated
        self.run_warnings: list[str] = []
        self.seconds: list[float] = []  # of each step of the latest run, without its preview

    def __call__(self, executor: Executor, *args: Any, **kwargs: Any) -> Any:
        by_position = len(args) > _CALLBACK_ARGUMENT  # as ComfyUI passes it; another node's wrapper may name it
        callback = args[_CALLBACK_ARGUMENT] if by_position else kwargs.get("callback")
        patcher = executor.class_obj.model_patcher
        stopwatch = _Stopwatch(patcher.load_device)

        def timed(*step: Any) -> None:
            stopwatch.mark()
            if callback:
                callback(*step)
            stopwatch.mark()

        if by_position:
            args = (*args[:_CALLBACK_ARGUMENT], timed, *args[_CALLBACK_ARGUMENT + 1 :])
        else:
            kwargs["callback"] = timed
        stopwatch.mark()
        with collect_warnings() as self.run_warnings:
            result = executor(*args, **kwargs)
        seconds = stopwatch.seconds()
        self.seconds = seconds or self.seconds
        for warning in self.warnings:
            show_warning(warning)
        if self.node is not None and seconds:
            warnings = [f"Warning: {warning}" for warning in warnings_of(patcher)]
            show_text(self.node, "\n".join([*acceleration(patcher), *warnings]))
        return result


def accelerate_and_monitor(
    parent: Patcher, fuse_blocks: bool, attention: str, node: str | None, precision: str = AS_SAVED
) -> Patcher:
    """What the Accelerate node with this id returns."""
    from ..accelerate import accelerate  # it imports the host's model code, which must not stop the other nodes

    with collect_warnings() as warnings:
        patcher = accelerate(parent, fuse_blocks, attention, precision)
    patcher.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, _Monitor(node, warnings))
    return patcher


def _monitor_of(patcher: Patcher) -> _Monitor | None:
    return next(iter(patcher.get_wrappers(WrappersMP.OUTER_SAMPLE, KEY)), None)


def acceleration(patcher: Patcher) -> list[str]:
    """Lines on the latest sampling run: the time a step, and what Accelerate did. Empty if it is not on the model."""
    if not patcher.get_wrappers(WrappersMP.APPLY_MODEL, ACCELERATE_KEY):
        return []
    from ..accelerate import layer_status, status

    lines = [*layer_status(patcher), *status(patcher)]
    if (monitor := _monitor_of(patcher)) is None:
        return lines
    return [_timing(monitor.seconds), *lines] if monitor.seconds else ["No sampler has run this model yet."]


def warnings_of(patcher: Patcher) -> list[str]:
    """The warnings from making this model, and from its latest sampling run."""
    sources: list[Any] = [source for source in (state_of(patcher), _monitor_of(patcher)) if source]
    given = (text for source in sources for text in (*source.warnings, *source.run_warnings))
    return list(dict.fromkeys([*own_warnings(patcher), *given]))
