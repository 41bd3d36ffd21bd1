"""A low-rank branch beside a quantized weight: how a LoRA is added without touching the stored values."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.encoding import rotate
from ..kernels.operands import RANK_STEP
from .formats import Weight


class Branch(NamedTuple):
    """Adds `up @ down` to a weight. `down` is smoothed and rotated as the weight is, so it reads the same codes."""

    down: Tensor  # [rank, K]
    up: Tensor  # [N, rank]

    @classmethod
    def beside(cls, weight: Weight, up: Tensor, down: Tensor, dtype: torch.dtype) -> Branch:
        """From plain factors, on their device."""
        if weight.smooth is not None:
            down = down / weight.smooth.to(down.device)
        padding = -len(down) % RANK_STEP
        down = F.pad(rotate(down, weight.format.rotation), (0, 0, 0, padding))
        return cls(down.to(dtype), F.pad(up, (0, padding)).to(dtype).contiguous())

    def plain_down(self, weight: Weight) -> Tensor:
        """`down` for an input that is neither smoothed nor rotated, in float32."""
        down = rotate(self.down, weight.format.rotation)
        return down if weight.smooth is None else down * weight.smooth

    def to(self, device: torch.device) -> Branch:
        return self if self.down.device == device else Branch(self.down.to(device), self.up.to(device))

    @property
    def nbytes(self) -> int:
        return self.down.nbytes + self.up.nbytes
