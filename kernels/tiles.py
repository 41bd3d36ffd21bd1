"""Which tile a GEMM takes: by rule, from a table for each architecture, and never by timing a user's call."""

import functools
from typing import NamedTuple

import torch

from . import hardware
from .hardware import Card


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    kernel: str = "pointer"
    resident: int = 1  # persistent programs on each processor (TMA)
    parts: int = 1  # pieces that the output tile is stored in (TMA)
    flatten: bool = True
    split: int = 1  # pieces that K is cut into (pointers)
    band: int = 8  # rows of tiles that are walked together

    def shared_bytes(self, out_bytes: int) -> int:
        """An upper bound for one program."""
        staging = self.m * self.n // self.parts * out_bytes + 2048 if self.tma else 0
        return self.stages * (self.m + self.n) * self.k + staging


_HOPPER = {
    Tile(128, 256, 128, 8, 4, kernel="tma", parts=2): 1.0,
    Tile(128, 128, 128, 4, 3, kernel="tma", resident=2, parts=2): 0.93,
}
_GLUON = {Tile(128, 256, 128, 4, 4, "hopper"): 1.0, Tile(128, 128, 128, 4, 6, "hopper"): 0.85}
_POINTERS = {Tile(128, 128, 64, 4, 4): 1.0}


def bucket(rows: int) -> int:
    step = max(64, 1 << max(0, (rows - 1).bit_length() - 4))
    return -(-rows // step) * step


@functools.lru_cache(maxsize=4096)
def choose_tile(device: torch.device, kernel: str, m: int, n: int, k: int, out_bytes: int) -> Tile:
    card = hardware.card_of(device)
    table = (
        _GLUON
        if kernel == "hopper" and out_bytes == 2
        else _HOPPER
        if kernel != "pointer" and card.has_tma and out_bytes == 2
        else _POINTERS
    )
    return min(table, key=lambda t: -(-(-(-bucket(m) // t.m) * -(-n // t.n)) // card.processors) * t.m * t.n / table[t])


@functools.lru_cache(maxsize=4096)
def choose_weight_only_tile(device: torch.device, m: int, n: int, low_rank: bool) -> Tile:
    return Tile(16, 64, 128, 4, 4) if m <= 16 else Tile(128, 128, 64, 4, 3)
