"""How much VRAM activations can have, and how much they took."""

from typing import NamedTuple

import torch

from ..kernels import allocation


class Vram(NamedTuple):
    """In bytes. ComfyUI's allocation planner keeps pages outside torch's pool, and reuses them for every block."""

    free: int
    """The driver's, torch's cache and the planner's pages, of which it does not tell how many are in use."""
    peak: int
    """The most that torch has had allocated since its peak was reset, and the planner's pages."""


def vram(device: torch.device) -> Vram:
    """Of a CUDA device. Call it on the sampler's thread and during its run, which is as long as a planner lives."""
    stats = torch.cuda.memory_stats(device)
    cached = stats.get("reserved_bytes.all.current", 0) - stats.get("allocated_bytes.all.current", 0)
    planned = allocation.planner.held_bytes(device)
    return Vram(
        torch.cuda.mem_get_info(device)[0] + cached + planned, stats.get("allocated_bytes.all.peak", 0) + planned
    )
