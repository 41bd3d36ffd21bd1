"""ComfyUI's progress bar and its Cancel button, for our loops."""

from collections.abc import Collection, Iterator
from typing import TypeVar

import comfy.model_management
import comfy.utils

_Item = TypeVar("_Item")


def tracked(items: Collection[_Item]) -> Iterator[_Item]:
    """Yield each item, move the bar, and raise if the user has interrupted the run."""
    bar = comfy.utils.ProgressBar(len(items))
    for item in items:
        comfy.model_management.throw_exception_if_processing_interrupted()
        yield item
        bar.update(1)
