"""How the GEMV's work is dealt to programs and threads."""

from typing import NamedTuple

from ..hardware import Gpu


class Tile(NamedTuple):
    """A program multiplies `rows` rows of the weight at each step. A thread takes `run` adjacent columns at a time."""

    rows: int
    run: int
    warps: int
    resident: int  # programs that share an SM
    ahead: int = 0  # steps whose weights are asked into L2 early
    bulk: bool = False
    starts_early: bool = False

    def chunks(self, width: int) -> int:
        """The runs that each thread takes of a row."""
        return -(-width // (32 * self.warps * self.run))


def choose_tile(gpu: Gpu, bits: int, n: int, k: int) -> Tile:
    run = 32 if bits < 8 and k % 32 == 0 else 16
    warps = 1
    while warps < 16 and k > warps * 32 * 48:
        warps *= 2
    return Tile(min(4 if gpu.sm else 1, 1 << (n.bit_length() - 1)), run, warps, 16 // warps)
