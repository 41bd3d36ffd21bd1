"""ComfyUI's allocation planner, which has a "malloc graph" of comfy-aimdo's for each sampling thread (0.42)."""

import contextlib
import functools
import sys
import threading
from typing import Any

import torch

from ...kernels import allocation


def _malloc_graph() -> Any:
    return getattr(sys.modules.get("comfy.model_prefetch"), "MALLOC_GRAPHS", {}).get(threading.get_ident())


@functools.cache
def _unused_stream() -> torch.cuda.Stream:
    """torch hands out each of its streams more than once. ComfyUI asks for none of this priority."""
    return torch.cuda.Stream(priority=-1)


class _Planner(allocation.Planner):
    def bypassed(self) -> contextlib.AbstractContextManager[object]:
        """The planner's pause is one boolean that cannot be read, so ending ours would end the model's own.

        It plans only one stream's allocations, so it is pointed at a stream that has none.
        """
        graph = _malloc_graph()
        if getattr(graph, "_comfy_active", False) and hasattr(graph, "use_stream"):
            return graph.use_stream(_unused_stream())
        kitchen = sys.modules.get("comfy_kitchen.allocation")  # it has the pause of any planner that we do not know
        return kitchen.allocation_context() if kitchen else contextlib.nullcontext()

    def held_bytes(self, device: torch.device) -> int:
        graph = _malloc_graph()
        stream = getattr(graph, "_stream", None)
        return getattr(graph, "physical_bytes", 0) if stream is not None and stream.device == device else 0


allocation.planner = _Planner()
