"""How long each node of each run took. ComfyUI itself keeps only the total."""

import asyncio
import contextlib
import time
from typing import Any

import comfy.model_management
from comfy_execution.progress import ProgressHandler, add_progress_handler, get_progress_state

from .fingerprints import fingerprints

_NAME = "octavo"
_KEPT = 256  # runs


class Clock(ProgressHandler):
    """Of one run. ComfyUI tells it when each node starts and finishes."""

    def __init__(self, prompt: Any) -> None:
        super().__init__(_NAME)
        self.seconds: dict[str, float] = {}  # by node. One that expands has the time of all that it makes.
        self.fingerprints: dict[str, Any] = {}  # by node, as they were when the first node started
        self.began_unloaded = not any(comfy.model_management.loaded_models())
        self._prompt = prompt
        self._lap: tuple[str, float] | None = None

    def start_handler(self, node_id: str, *_: Any, **__: Any) -> None:
        self.finish_handler()  # a node that waits for others starts again later
        if not self.seconds:
            self.fingerprints = fingerprints(self._prompt.get_original_prompt())
        self._lap = self._prompt.get_real_node_id(node_id), time.perf_counter()

    def finish_handler(self, *_: Any, **__: Any) -> None:
        if self._lap:
            node, start = self._lap
            self.seconds[node] = self.seconds.get(node, 0) + time.perf_counter() - start
        self._lap = None

    def reset(self) -> None:
        """The next run is starting, and will have no handlers. The next clock joins it when it first waits, which is
        before its first node.
        """
        self._prompt = None
        with contextlib.suppress(RuntimeError):  # there is no loop, so this is no run
            asyncio.get_running_loop().call_soon(_time_this_run)


clocks: dict[str, Clock] = {}
"""By prompt id, in the order of the runs."""


def _time_this_run() -> None:
    state = get_progress_state()
    clocks.pop(state.prompt_id, None)  # a client may use an id again
    add_progress_handler(clocks.setdefault(state.prompt_id, Clock(state.dynprompt)))
    if len(clocks) > _KEPT:
        del clocks[next(iter(clocks))]


def time_the_next_runs() -> None:
    """ComfyUI tells extensions of a run's start only by resetting the handlers of the one before."""
    add_progress_handler(Clock(get_progress_state().dynprompt))
