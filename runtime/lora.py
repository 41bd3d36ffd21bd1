"""A LoRA kept as two factors beside a quantized weight, so that adding it leaves the stored codes untouched."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.encoding import rotate
from ..kernels.operands import RANK_STEP, SMALLEST_AMAX
from ..quant.formats import Weight


class Lora(NamedTuple):
    """Adds `up @ down` to a weight [N, K].

    `down` is smoothed and rotated as the weight is, so it multiplies the same quantized activations.
    """

    down: Tensor  # [rank, K]
    up: Tensor  # [N, rank]

    @classmethod
    def beside(cls, weight: Weight, up: Tensor, down: Tensor) -> Lora:
        """Prepare plain float32 factors, up [N, rank] and down [rank, K], for use with `weight`.

        The rank is zero-padded to a multiple of `RANK_STEP`. The factors stay on their device: on a GPU `down` becomes
        float16 and `up` bfloat16, and elsewhere both stay float32.
        """
        if weight.smooth is not None:
            down = down / weight.smooth.to(down.device)
        down = rotate(down, weight.format.rotation)
        # Move each rank's magnitude from `down` to `up`, so that `down` fits float16.
        amax = down.abs().amax(1).clamp(min=SMALLEST_AMAX)
        padding = -len(down) % RANK_STEP
        down = F.pad(down / amax[:, None], (0, 0, 0, padding))
        up = F.pad(up * amax, (0, padding)).contiguous()
        return cls(down.half(), up.bfloat16()) if down.is_cuda else cls(down, up)

    def plain_down(self, weight: Weight) -> Tensor:
        """`down` for an input that is neither smoothed nor rotated, in float32."""
        down = rotate(self.down, weight.format.rotation)
        return down if weight.smooth is None else down * weight.smooth

    def to(self, device: torch.device) -> Lora:
        return self if self.down.device == device else Lora(self.down.to(device), self.up.to(device))

    @property
    def nbytes(self) -> int:
        return self.down.nbytes + self.up.nbytes
