"""How the GEMV's work is dealt to programs and threads."""

from typing import NamedTuple

from ..gguf_types import BLOCK_TYPES
from ..hardware import Gpu
from ..operands import StoredWeight


class Tile(NamedTuple):
    """A program multiplies `rows` rows of the weight at each step. A thread takes `run` adjacent columns at a time."""

    rows: int
    run: int
    warps: int
    resident: int  # programs that share an SM
    starts_early: int = 0

    def spans(self, width: int) -> int:
        """The runs that each thread takes of a row."""
        return -(-width // (32 * self.warps * self.run))


def choose_tile(gpu: Gpu, weight: StoredWeight) -> Tile:
    (n, k), bits = weight.shape, weight.bits
    run = 8 if weight.layout == "plain" and weight.rotation else 32 if bits < 8 and k % 32 == 0 else 16
    warps = 1
    while warps < 16 and k > warps * 32 * 48:
        warps *= 2
    rows = 1 if not gpu.sm or n < 4 else 4 if k <= warps * 32 * 32 and weight.layout not in BLOCK_TYPES else 2
    return Tile(rows, run, warps, max(1, 12 // warps))
