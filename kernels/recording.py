"""Where a caller can ask to be told of each kernel launch. It needs no Triton, unlike the launching itself."""

import threading
from typing import Any

LaunchRecord = tuple[Any, tuple[int, int], tuple]
"""A compiled kernel, its grid and its arguments."""


class _Recording(threading.local):
    launches: list[LaunchRecord] | None = None
    """While this is a list, each launch of the thread is appended to it."""


recording = _Recording()
