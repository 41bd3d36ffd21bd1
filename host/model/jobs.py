"""Reading and rounding a model's layers one by one, with room on the GPU, a progress bar and the Cancel button."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import TypeVar

import comfy.model_management
import torch

from ...checkpoint.overlap import in_order
from ..ui.progress import tracked

_Result = TypeVar("_Result")
_WORKING_BYTES = 16  # for each value of the layer being quantized: a few float32 copies
_BYTES_AHEAD = 1 << 30  # of the source, in layers that are being read, rounded or copied back at once


def run_jobs(
    job: Callable[[str], _Result],
    shapes: Mapping[str, tuple[int, ...]],
    device: torch.device,
    source_bytes: Callable[[str], int] | None = None,
) -> dict[str, _Result]:
    """The result for each layer. Given the bytes that each reads, threads work ahead of the one that is awaited."""
    ahead = _BYTES_AHEAD if source_bytes and device.type == "cuda" else 0  # elsewhere it would only cost RAM
    comfy.model_management.free_memory(max(map(math.prod, shapes.values()), default=0) * _WORKING_BYTES + ahead, device)
    if source_bytes is None:
        return {name: job(name) for name in tracked(shapes)}
    with closing(in_order([(source_bytes(name), partial(job, name)) for name in shapes], ahead)) as results:
        return dict(zip(tracked(shapes), results, strict=True))
