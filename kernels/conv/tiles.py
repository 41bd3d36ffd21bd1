"""The int8 convolution's tiles, and the choice among them."""

from typing import NamedTuple

from ..encoding import round_up
from ..hardware import Gpu


class Tile(NamedTuple):
    """A kernel and its launch configuration. A program computes m pixels of n output channels."""

    kernel: str  # "hopper" or "portable"
    m: int
    n: int
    part: int  # the channels are multiplied in parts of this width, and a narrower rest
    k: int  # the most input channels in a step
    warps: int
    stages: int

    @property
    def name(self) -> str:
        """The tile's key in saved files, so it must not change."""
        return f"{self.kernel} {self.m}x{self.n}x{self.k}, {self.warps} warps, {self.stages} stages"


# By width. The portable ones fit an RTX GPU's 99 KiB. The larger of them are for a GPU whose L2 is the limit.
_HOPPER = {
    192: [Tile("hopper", 128, 192, 128, 128, 4, 4)],
    160: [Tile("hopper", 128, 160, 128, 128, 4, 5)],
    128: [Tile("hopper", 192, 128, 128, 128, 4, 5)],
    96: [Tile("hopper", 192, 96, 64, 128, 4, 5)],
}
_PORTABLE = {
    128: [
        Tile("portable", 64, 128, 128, 128, 4, 3),
        Tile("portable", 128, 128, 64, 64, 4, 4),
        Tile("portable", 256, 128, 32, 128, 8, 3),
    ],
    96: [Tile("portable", 128, 96, 32, 128, 4, 3)],
    64: [Tile("portable", 128, 64, 64, 160, 4, 2), Tile("portable", 128, 64, 64, 128, 4, 3)],
    32: [Tile("portable", 128, 32, 32, 128, 4, 3)],
}
_AMD = {64: [Tile("portable", 64, 64, 64, 64, 4, 2)], 32: [Tile("portable", 128, 32, 32, 64, 4, 2)]}
# Roughly each width's throughput on Hopper, and on it as an RTX GPU.
_SPEEDS = {192: 0.98, 160: 0.9, 128: 1.0, 96: 0.88, 64: 0.85, 32: 0.45}


def candidates(gpu: Gpu, kernel: str, outputs: int) -> list[Tile]:
    """The kernel's tiles of the width that suits so many output channels. The first is the default."""
    table = _HOPPER if kernel == "hopper" else _AMD if gpu.arch.startswith("gfx") else _PORTABLE
    return table[min(table, key=lambda width: round_up(outputs, width) / _SPEEDS[width])]
