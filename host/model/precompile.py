"""Start compiling a model's kernels before its first step, from the shapes of its layers."""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ...runtime.compile_queue import is_precompiling, precompiling, start_postponed
from ...runtime.precompile import plain_call, precompile_call, precompile_lora
from ...system.availability import runs_triton
from ..ui.screen import prompt_server
from .linear import OctavoLinear

_LIKELY_ROWS = 4096  # a 1024 x 1024 picture. The rows only choose among a few tiles.
_LONGEST_WAIT = 10  # seconds, for a queue that does not empty


def precompile_layers(modules: Iterable[OctavoLinear], device: torch.device) -> None:
    """The kernels of the layers unfused. A fused block's are precompiled once it has been recorded."""
    if not runs_triton(device):
        return
    seen = set()
    with precompiling():
        for module in modules:
            weight, weight_only = module.layer()
            kind = (weight.format, weight.shape, weight.smooth is None, weight_only, module.bias is None)
            if kind not in seen:
                seen.add(kind)
                call = plain_call(weight, module.bias, _LIKELY_ROWS, module.weight.dtype, device)
                precompile_call(call, weight_only, _LIKELY_ROWS)


def precompile_loras(modules: Iterable[OctavoLinear], device: torch.device) -> None:
    """The kernels, fused or not, that these layers will need once they have a LoRA."""
    with precompiling():
        for module in modules:
            precompile_lora(module.layer().weight, device)
    if not is_precompiling():
        start_postponed()  # they may be among those


def _start_when_idle(queue: Any) -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    while queue.get_tasks_remaining() and time.monotonic() < deadline:
        time.sleep(0.05)
    start_postponed()


@contextlib.contextmanager
def for_later_prompts() -> Iterator[None]:
    """As `precompiling`, but the compiles wait for a server's queue to empty, so as not to delay this result."""
    server = prompt_server()
    with precompiling(postpone=server is not None):
        yield
    if server is not None:
        threading.Thread(target=_start_when_idle, args=(server.prompt_queue,), daemon=True).start()


def precompile_next_prompt(modules: Iterable[OctavoLinear], device: torch.device) -> None:
    """After sampling in a server: the kernels for a LoRA that may be added next."""
    if prompt_server():
        with for_later_prompts():
            precompile_loras(modules, device)
