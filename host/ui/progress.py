"""ComfyUI's progress bar and its Cancel button, for our loops."""

from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

import comfy.model_management
import comfy.utils

_Item = TypeVar("_Item")
_TICKS = 1000


def tracked(items: Collection[_Item]) -> Iterator[_Item]:
    """Yield each item, move the bar, and raise if the user has interrupted the run."""
    bar = comfy.utils.ProgressBar(len(items))
    for item in items:
        comfy.model_management.throw_exception_if_processing_interrupted()
        yield item
        bar.update(1)


def share_reporter() -> Callable[[float], None]:
    """A function that moves the bar to a share from 0 to 1, and raises if the user has interrupted the run."""
    bar = comfy.utils.ProgressBar(_TICKS)

    def report(done: float) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(round(done * _TICKS))

    return report
