"""A per-thread log of kernel launches, for `runtime/replay.py`. Apart from `launch.py`, so that it needs no Triton."""

import threading
from typing import Any

LaunchRecord = tuple[Any, tuple[int, int], tuple]
"""A compiled kernel, its grid and its arguments."""


class _Recording(threading.local):
    launches: list[LaunchRecord] | None = None
    """While this is a list, each launch of the thread is appended to it."""


recording = _Recording()
