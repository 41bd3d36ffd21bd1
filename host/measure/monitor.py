"""Timing each sampling run of an accelerated model, and showing the result on its Accelerate node."""

import re
import time
from collections.abc import Sequence
from statistics import median
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import WrappersMP

from ...quant.formats import AS_SAVED
from ...units import duration
from ..model.warnings import warnings_of
from ..protocols import Executor, Patcher
from ..ui.screen import show_text

KEY, ACCELERATE_KEY = "octavo_monitor", "octavo_accelerate"
_CALLBACK_ARGUMENT = 5  # of the host's outer_sample
_COUNTS = re.compile(r"(?<=: fused) \(.*\)$")  # of a block's prologues and the like, which only Report gives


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

    def __init__(self, node: str | None) -> None:
        self.node = node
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
        result = executor(*args, **kwargs)
        seconds = stopwatch.seconds()
        self.seconds = seconds or self.seconds
        if self.node is not None and seconds:
            warnings = [f"Warning: {warning}" for warning in warnings_of(patcher)]
            lines = (_COUNTS.sub("", line) for line in acceleration(patcher))
            show_text(self.node, "\n".join([*warnings, *lines]))
        return result


def accelerate_and_monitor(
    parent: Patcher, fuse_blocks: bool, attention: str, node: str | None, precision: str = AS_SAVED
) -> Patcher:
    """What the Accelerate node with this id returns."""
    from ..accelerate import accelerate  # it imports the host's model code, which must not stop the other nodes

    patcher = accelerate(parent, fuse_blocks, attention, precision)
    patcher.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, _Monitor(node))
    return patcher


def acceleration(patcher: Patcher) -> list[str]:
    """Lines on the latest sampling run: the time a step, and what Accelerate did. Empty if it is not on the model."""
    if not patcher.get_wrappers(WrappersMP.APPLY_MODEL, ACCELERATE_KEY):
        return []
    from ..accelerate import layer_status, status

    lines = [*layer_status(patcher), *status(patcher)]
    monitor = next(iter(patcher.get_wrappers(WrappersMP.OUTER_SAMPLE, KEY)), None)
    if monitor is None:
        return lines
    return [_timing(monitor.seconds), *lines] if monitor.seconds else ["No sampler has run this model yet."]
