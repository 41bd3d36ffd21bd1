"""Allocate long-lived tensors outside the memory planner of newer ComfyUI releases.

The planner expects whatever a block allocates to be freed within that block. Caches, workspaces and other lasting
tensors must be made while it is paused, which comfy-kitchen offers to its callers.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator

_local = threading.local()


@contextlib.contextmanager
def lasting_allocations() -> Iterator[None]:
    """Pause the planner, if there is one. Unlike the planner's own pause, this can be nested."""
    kitchen = sys.modules.get("comfy_kitchen.allocation")
    if kitchen is None or getattr(_local, "paused", False):
        yield
        return
    _local.paused = True
    try:
        with kitchen.allocation_context():
            yield
    finally:
        _local.paused = False
