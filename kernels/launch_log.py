"""What `runtime/` may ask of a thread's launches. Apart from `launch.py`, so that it needs no Triton."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

LaunchRecord = tuple[Any, tuple[int, int], tuple]
"""A compiled kernel, its grid and its arguments."""
Compiles = dict[Hashable, Callable[[], None]]
"""For each variant of a kernel, the function that compiles it."""


class _LaunchLog(threading.local):
    launches: list[LaunchRecord] | None = None
    """While this is a list, each launch is appended to it."""
    compiles: Compiles | None = None
    """While this is a dict, no launch runs. Each adds its compile instead."""


launch_log = _LaunchLog()

unfinished: dict[Hashable, Future[None]] = {}
"""The compiles that are queued or running on other threads, by variant."""


def wait_for(variant: Hashable) -> None:
    """Wait for a compile that has started, or drop one that has not. The caller's launch repeats a failed one."""
    future = unfinished.get(variant)
    if future is not None and not future.cancel():
        future.exception()
