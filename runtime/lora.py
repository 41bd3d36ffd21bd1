"""A low-rank branch beside a quantized weight: how a LoRA is added without touching the stored values."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.encoding import rotate
from ..kernels.operands import RANK_STEP, SMALLEST_AMAX
from ..quant.formats import Weight


class LoraBranch(NamedTuple):
    """Adds `up @ down` to a weight. `down` is smoothed and rotated as the weight is, so it reads the same codes."""

    down: Tensor  # [rank, K]
    up: Tensor  # [N, rank]

    @classmethod
    def beside(cls, weight: Weight, up: Tensor, down: Tensor) -> LoraBranch:
        """From plain float32 factors, on their device: in 16 bits on a GPU."""
        if weight.smooth is not None:
            down = down / weight.smooth.to(down.device)
        down, padding = rotate(down, weight.format.rotation), -len(down) % RANK_STEP
        size = down.abs().amax(1).clamp(min=SMALLEST_AMAX)  # goes to `up`, so that `down` fits float16
        down, up = F.pad(down / size[:, None], (0, 0, 0, padding)), F.pad(up * size, (0, padding)).contiguous()
        return cls(down.half(), up.bfloat16()) if down.is_cuda else cls(down, up)

    def plain_down(self, weight: Weight) -> Tensor:
        """`down` for an input that is neither smoothed nor rotated, in float32."""
        down = rotate(self.down, weight.format.rotation)
        return down if weight.smooth is None else down * weight.smooth

    def to(self, device: torch.device) -> LoraBranch:
        return self if self.down.device == device else LoraBranch(self.down.to(device), self.up.to(device))

    @property
    def nbytes(self) -> int:
        return self.down.nbytes + self.up.nbytes
