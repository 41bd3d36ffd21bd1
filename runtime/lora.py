"""A LoRA kept as two factors beside a quantized weight, so that adding it leaves the stored codes untouched."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.allocation import lasting_allocations
from ..kernels.encoding import rotate, round_up
from ..kernels.operands import INT8_RANK_STEP, RANK_STEP, SMALLEST_AMAX
from ..quant.formats import Weight

_SMALLEST_UP_SCALE = 1e-20  # the GEMMs divide by it


@functools.lru_cache(maxsize=8)
def _mixing(size: int, device: torch.device) -> Tensor:
    """The Hartley transform: an orthogonal matrix of any size, whose entries are all about as large."""
    with lasting_allocations():
        steps = torch.arange(size, dtype=torch.float64)
        angles = torch.outer(steps, steps) * (2 * math.pi / size)
        return ((angles.cos() + angles.sin()) / math.sqrt(size)).float().to(device)


def _mixed(up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
    """Factors of the same product, padded to `INT8_RANK_STEP`, in which every rank is about as large as any other.

    A trained LoRA has a few strong ranks, and a stack has strong and weak LoRAs. Rounding would lose the weak ones.
    """
    up_sizes, down_sizes = up.norm(dim=0).clamp(min=SMALLEST_AMAX), down.norm(dim=1).clamp(min=SMALLEST_AMAX)
    balance = up_sizes.sqrt() / down_sizes.sqrt()
    mixing = _mixing(round_up(len(down), INT8_RANK_STEP), down.device)[:, : len(down)]
    return up @ (mixing / balance).T, (mixing * balance) @ down


class Lora(NamedTuple):
    """Adds `(up * up_scale[:, None]) @ down` to a weight [N, K]. The factors are floats, or both int8 with `up_scale`.

    `down` is smoothed and rotated as the weight is, so it multiplies the same quantized activations.
    """

    down: Tensor  # [rank, K]
    up: Tensor  # [N, rank]
    up_scale: Tensor | None = None  # float32 [N]

    @classmethod
    def beside(cls, weight: Weight, up: Tensor, down: Tensor, weight_only: bool = False) -> Lora:
        """Prepare plain float32 factors, up [N, rank] and down [rank, K], for use with `weight`.

        Beside a layer that multiplies in int8, a rank above `RANK_STEP` becomes int8 too, with an error of about -38 dB
        of the LoRA's own effect. Other factors are zero-padded to a multiple of `RANK_STEP`: on a GPU `down` becomes
        float16 and `up` bfloat16, and elsewhere both stay float32. The factors stay on their device.
        """
        if weight.smooth is not None:
            down = down / weight.smooth.to(down.device)
        down = rotate(down, weight.format.rotation)
        is_int8 = len(down) > RANK_STEP and weight.format.code_dtype == torch.int8 and not weight_only
        if is_int8:
            up, down = _mixed(up, down)
        # Move each rank's magnitude from `down` to `up`, so that `down` needs no scale and fits float16.
        amax = down.abs().amax(1).clamp(min=SMALLEST_AMAX)
        up, down = up * amax, down / amax[:, None]
        if is_int8:
            scale = (up.abs().amax(1) / 127**2).clamp(min=_SMALLEST_UP_SCALE)
            return cls((down * 127).round().to(torch.int8), (up / (scale * 127)[:, None]).round().to(torch.int8), scale)
        padding = -len(down) % RANK_STEP
        down, up = F.pad(down, (0, 0, 0, padding)), F.pad(up, (0, padding)).contiguous()
        return cls(down.half(), up.bfloat16()) if down.is_cuda else cls(down, up)

    def plain(self, weight: Weight) -> tuple[Tensor, Tensor]:
        """`up` and `down` in float32, for an input that is neither smoothed nor rotated. `down` is about 1 at most."""
        up, down = self.up.float(), rotate(self.down, weight.format.rotation)
        if self.up_scale is not None:
            up, down = up * (self.up_scale * 127)[:, None], down / 127
        return up, down if weight.smooth is None else down * weight.smooth.to(down.device)

    @property
    def tensors(self) -> list[Tensor]:
        return [part for part in self if part is not None]

    def to(self, device: torch.device, non_blocking: bool = False) -> Lora:
        if self.down.device == device:
            return self
        return Lora(*(part.to(device, non_blocking=non_blocking) for part in self.tensors))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.tensors)
