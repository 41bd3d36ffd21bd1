"""Choose a GEMM's tile by a cost model, from speeds that were measured on this GPU or else from each kernel's table.

Ampere and Ada use the mma.sync kernel, sm_90 the Hopper one, Blackwell the TMA or the mma.sync one, and AMD the
pointer kernel.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from .. import hardware
from ..encoding import round_up
from ..hardware import Gpu

speed_sources: list[Callable[[Gpu], dict[str, float]]] = []
"""Each gives the speeds that were measured on a GPU, by tile name. `runtime/race.py` fills it, best source first."""

_SPLIT_FROM_K = 4096
_SPLIT_UP_TO_ROWS = 128
_LAUNCH_COST = 128 * 256 * 1024  # in one SM's multiplications: about 5 microseconds on an H100


class Tile(NamedTuple):
    """A kernel and its launch configuration. A program computes m x n of the output, k deep at each step."""

    kernel: str  # "hopper", "tma", "mma" or "pointer"; for the weight-only kernel, "weight_only"
    m: int
    n: int
    k: int
    warps: int
    stages: int
    resident: int = 1  # programs that share an SM
    parts: int = 1  # pieces that the output is stored in
    split: int = 1  # split-K: pieces that K is cut into
    band: int = 8  # rows of tiles in one group of the tile order; see `place_tile`

    @property
    def name(self) -> str:
        """The tile's key in saved files, so it must not change."""
        return f"{self.kernel} {self.m}x{self.n}x{self.k}, {self.warps} warps, {self.stages} stages"

    def count_in(self, m: int, n: int) -> int:
        """The number of tiles that cover an m x n output."""
        return -(-m // self.m) * -(-n // self.n)

    def shared_bytes(self, out_bytes: int) -> int:
        """An upper bound on one program's shared memory, for an output of `out_bytes` an element."""
        pipeline = self.stages * (self.m + self.n) * self.k
        if self.kernel in ("pointer", "mma"):  # the output needs no memory of its own
            return pipeline
        output = self.m * self.n // self.parts * out_bytes
        return pipeline + output + 2560 // self.resident


# Each tile's throughput when the GPU is full, relative to the best. `octavo bench --tune` measures these.
# These are from int8 on Hopper, apart from AMD's and the two small TMA tiles, which are estimates.
_HOPPER = {
    Tile("hopper", 128, 256, 128, 4, 4, parts=2, band=16): 1.0,
    Tile("hopper", 128, 128, 128, 4, 6, parts=2): 0.8,
}
_TMA = {
    Tile("tma", 128, 128, 128, 4, 3, resident=2, parts=2): 1.0,
    Tile("tma", 128, 256, 128, 8, 4, parts=2): 0.9,
    Tile("tma", 128, 128, 64, 4, 4, parts=2): 0.85,
    Tile("tma", 64, 128, 128, 4, 3, parts=2): 0.7,
}
_MMA = {  # each keeps eight warps on an SM within an RTX GPU's 99 KiB
    Tile("mma", 128, 256, 64, 8, 4): 1.0,
    Tile("mma", 128, 128, 64, 4, 3, resident=2): 0.96,
    Tile("mma", 64, 128, 128, 4, 2, resident=2): 0.85,
}
_POINTER = {
    Tile("pointer", 128, 128, 128, 4, 3): 1.0,
    Tile("pointer", 128, 128, 64, 4, 4): 0.9,
    Tile("pointer", 128, 256, 64, 8, 4): 0.75,
    Tile("pointer", 64, 128, 64, 4, 4): 0.66,
    Tile("pointer", 64, 64, 128, 4, 3): 0.64,
}
_AMD = {
    Tile("pointer", 128, 128, 64, 8, 2): 1.0,
    Tile("pointer", 64, 64, 64, 4, 2): 0.7,
}


def candidates(gpu: Gpu, kernel: str, out_bytes: int = 2) -> dict[Tile, float]:
    """The tiles that fit this GPU, each with its relative speed, for `kernel` or else the next kernel that it can run.

    The speeds come from the first of `speed_sources` to have measured all the tiles, or else from the table.
    """
    if kernel == "hopper" and gpu.sm == 90 and out_bytes == 2:
        table = _HOPPER
    elif kernel in ("hopper", "tma") and gpu.has_tma:
        table = _TMA
    elif kernel == "mma" and gpu.sm >= 80:
        table = _MMA
    elif gpu.arch.startswith("gfx"):
        table = _AMD
    else:
        table = _POINTER
    fitting = [tile for tile in table if tile.shared_bytes(out_bytes) * tile.resident <= gpu.shared_bytes]
    if gpu.sm // 10 == 10:  # reading the accumulator out of Blackwell's tensor memory takes 16 KiB more
        fitting = [tile for tile in fitting if tile.shared_bytes(out_bytes) + 16384 <= gpu.shared_bytes]
    for measured in (source(gpu) for source in speed_sources):
        if all(tile.name in measured for tile in fitting):
            best = max(measured[tile.name] for tile in fitting)
            return {tile: measured[tile.name] / best for tile in fitting}
    return {tile: table[tile] for tile in fitting}


class Span(NamedTuple):
    """The tile and the output rows of one launch. Only the Hopper kernel can take less than all the rows."""

    tile: Tile
    start: int
    end: int


def choose_tiles(device: torch.device, kernel: str, m: int, n: int, k: int, out_bytes: int) -> tuple[Span, ...]:
    """Plan an m x n x k GEMM as one or two launches that cover its rows.

    Few rows with a long K get split-K. Otherwise the plan with the least estimated time wins, counted in whole waves of
    tiles over the SMs.
    """
    gpu = hardware.gpu_of(device)
    if m <= _SPLIT_UP_TO_ROWS and k >= _SPLIT_FROM_K:
        small = min(candidates(gpu, "pointer"), key=lambda tile: tile.m * tile.n)
        split = min(8, 2 * gpu.sms // small.count_in(m, n))
        if split > 1:  # without split-K, there are too few tiles to use the memory bandwidth
            power_of_two = 1 << (split.bit_length() - 1)
            return (Span(small._replace(split=power_of_two), 0, m),)
    speeds = candidates(gpu, kernel, out_bytes)
    plans: list[tuple[Span, ...]] = [(Span(tile, 0, m),) for tile in speeds]
    if speeds.keys() == _HOPPER.keys():  # whole waves of wide tiles, and narrow ones for what is left
        wide, narrow = _HOPPER
        full_waves = wide.count_in(m, n) // gpu.sms
        tiles_across = wide.count_in(1, n)
        seam = full_waves * gpu.sms // tiles_across * wide.m  # the first row of the narrow tiles
        if 0 < seam < m:
            plans.append((Span(wide, 0, seam), Span(narrow, seam, m)))

    def cost(span: Span) -> float:
        waves = -(-span.tile.count_in(span.end - span.start, n) // gpu.sms)
        return waves * span.tile.m * span.tile.n * k / speeds[span.tile] + _LAUNCH_COST

    return min(plans, key=lambda plan: sum(map(cost, plan)))


def choose_weight_only_tile(device: torch.device, m: int, n: int, is_4bit: bool) -> Tile:
    """The weight-only kernel's tile for an m x n output."""
    gpu = hardware.gpu_of(device)
    is_amd = gpu.arch.startswith("gfx")
    stages = 2 if is_amd else 3
    if m <= 16:
        return Tile("weight_only", 16, 64, 128, 4, stages)
    if round_up(m, 64) * n < gpu.sms * 128 * 128:
        # So few tiles wait for latency, and long steps are over twice as quick. Four bits cost more to decode again.
        return Tile("weight_only", 64 if is_4bit or is_amd else 32, 64, 64 if is_amd else 256, 4, stages)
    if gpu.sm == 90:
        return Tile("weight_only", 256, 128, 64, 8, 4)
    return Tile("weight_only", 128, 128, 64, 4, stages)
