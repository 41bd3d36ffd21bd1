"""Allocate long-lived tensors outside the allocation planner of newer ComfyUI releases.

The planner expects whatever a block allocates to be freed within that block. Caches, workspaces and other lasting
tensors must be hidden from it.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch

_local = threading.local()


class Planner:
    """This thread's planner. This class stands for none, and a host that may have one sets `planner` to its own."""

    def bypassed(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def held_bytes(self, device: torch.device) -> int:
        return 0


planner = Planner()


@contextlib.contextmanager
def lasting_allocations() -> Iterator[None]:
    """Inside, the planner sees no allocation. It can be nested."""
    if getattr(_local, "is_bypassed", False):
        yield
        return
    _local.is_bypassed = True
    try:
        with planner.bypassed():
            yield
    finally:
        _local.is_bypassed = False
