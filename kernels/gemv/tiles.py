"""Choose how the GEMV's work is dealt to programs and threads: the tile with the fewest instructions that fits.

It depends only on a GPU's registers, of which every NVIDIA GPU has 64 K on an SM. It aims at enough loads in flight for
Hopper's memory, which is several times what an RTX card needs for each SM.
"""

import functools
from itertools import product
from typing import NamedTuple

from ..gguf_types import BLOCK_TYPES
from ..hardware import Gpu
from ..operands import StoredWeight

_SLOWDOWN = {16: 1.0, 12: 1.1, 8: 1.45}  # by the warps on an SM
_ENOUGH_BYTES = 32 << 10  # in flight on an SM
_TYPICAL_ROWS = 32  # of the weight, for each SM
_GGUF_WORDS = {"Q2_K": 7, "Q3_K": 15, "Q4_K": 12, "Q5_K": 20, "Q6_K": 14, "Q5_0": 8}
"""What a run loads, for the types where that is well over its codes and two words."""


class Tile(NamedTuple):
    """A program multiplies `rows` rows of the weight at each step. A thread takes `run` columns of each span."""

    rows: int
    run: int
    warps: int
    resident: int  # programs that share an SM

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def registers(self) -> int:
        """The most that a thread may use."""
        return min(255, (1 << 16) // (self.threads * self.resident) // 8 * 8)

    def spans(self, width: int) -> int:
        return -(-width // (self.threads * self.run))


class _Problem(NamedTuple):
    layout: str
    bits: int
    width: int
    is_float: bool
    is_rotated: bool
    rank: int

    def runs(self) -> tuple[int, ...]:
        if self.layout in BLOCK_TYPES:
            return (16,) if self.bits == 8 else (32,)
        if self.bits >= 8:  # the rotation leaves eight adjacent values in each thread
            return (8,) if self.is_rotated or self.bits == 16 else (16,)
        return (32, 16) if self.width % 32 == 0 else (16,)

    def registers(self, tile: Tile) -> int:
        """About what a thread needs: for its activations, and for two steps' weights."""
        spans, ranks = tile.spans(self.width), -(-self.rank // tile.threads)
        scales = 2 if self.layout in BLOCK_TYPES else 0 if self.layout == "plain" else 1
        step = tile.rows * (spans * _GGUF_WORDS.get(self.layout, -(-tile.run * self.bits // 32) + scales) + ranks)
        activations = spans * (tile.run if self.is_float else tile.run // 2 + 1 + tile.run // 16)
        addresses = (30 if self.layout == "plain" else 36) + (2 if self.width % (tile.threads * tile.run) else 0)
        # Before there is a second step, the prologue holds an operand beside floats, or floats in place of mantissas.
        extra = activations // 2 if self.is_float else spans * tile.run - activations if self.is_rotated else 0
        return addresses + tile.rows + 2 * ranks + activations + step + max(step, extra)

    def cost(self, tile: Tile) -> float:
        """Roughly the instructions of one SM. Each of its programs prepares the whole input."""
        spans, threads = tile.spans(self.width), tile.threads * tile.resident
        for_each_row = tile.threads * (spans * (2 * tile.run + 6) + 11 + 25 / tile.rows)
        preparing = threads * (spans * tile.run * (14 if self.is_rotated else 8) + 100)
        in_flight = tile.resident * tile.rows * self.width * self.bits // 8
        exposed = 0.25 if self.layout in ("w4a8", "w6a8") else 1.0  # their long arithmetic hides most of the waits
        waiting = _SLOWDOWN[threads // 32] ** exposed * max(1.0, _ENOUGH_BYTES / in_flight) ** 0.5
        waiting *= 1.1 if tile.resident == 1 else 1.0  # its warps all wait at the same time
        return (_TYPICAL_ROWS * for_each_row + preparing) * waiting


@functools.cache
def _best(problem: _Problem, most_rows: int) -> Tile:
    choices = product((1, 2, 4)[: most_rows.bit_length()], problem.runs(), (1, 2, 4, 8, 16), _SLOWDOWN)
    tiles = [Tile(rows, run, warps, total // warps) for rows, run, warps, total in choices if total % warps == 0]
    return min(tiles, key=lambda tile: (max(0, problem.registers(tile) - tile.registers), problem.cost(tile)))


def choose_tile(gpu: Gpu, weight: StoredWeight, rank: int) -> Tile:
    """For a weight with a LoRA of this rank, or 0. Without PTX, decoding needs the registers that more rows would."""
    n, k = weight.shape
    problem = _Problem(weight.layout, weight.bits, k, weight.is_float, weight.rotation > 0, rank)
    return _best(problem, min(n, 4 if gpu.sm else 1))
