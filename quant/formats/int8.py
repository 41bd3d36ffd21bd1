"""int8, with one scale a row or a tensor, rotated by ConvRot or not."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...kernels.availability import quantizer_ops
from ...kernels.encoding import rotate
from ...kernels.operands import SMALLEST_AMAX
from .base import Format, Weight, round_randomly

LARGEST_GROUP = 256


@dataclass(frozen=True)
class Int8(Format):
    """The scale is float32, [N, 1] or []."""

    group: int = 0  # 0, or a power of 4 up to LARGEST_GROUP that divides K
    per_tensor: bool = False

    disk_name = "int8_tensorwise"
    code_dtype = torch.int8
    disk_dtype = torch.int8

    @classmethod
    def rotated(cls, in_features: int) -> "Int8":
        """With the largest useful group that divides the layer's width, or none."""
        return cls(next((group for group in (LARGEST_GROUP, 64, 16) if in_features % group == 0), 0))

    @property
    def precision(self) -> str:
        return "int8" if self.group else "int8_per_tensor" if self.per_tensor else "int8_per_row"

    @property
    def rotation(self) -> int:
        return self.group

    @property
    def backends(self) -> tuple[str, ...]:
        return ("triton_int8_hopper", "triton_int8_tma", "triton_int8", "kitchen_int8", "torch_int8")

    def quantize(self, weight: Tensor, seed: int | None = None) -> Weight:
        if seed is not None:
            values = rotate(weight, self.group)
            amax = values.abs().amax() if self.per_tensor else values.abs().amax(1, keepdim=True)
            scale = amax.clamp(min=SMALLEST_AMAX) / 127
            codes = round_randomly(values / scale, 1, seed).clamp(-127, 127).to(torch.int8)
        elif self.per_tensor:
            values = rotate(weight, self.group) if self.group else weight
            codes, scale = quantizer_ops(weight.device).quantize_tensor(values)
        else:
            codes, scale = quantizer_ops(weight.device).quantize_rows(weight, torch.int8, self.group)
            scale = scale[:, None]
        return Weight(self, codes, scale, (weight.shape[0], weight.shape[1]))

    def dequantize(self, codes: Tensor, scale: Tensor) -> Tensor:
        return rotate(codes.float() * scale, self.group)

    def metadata(self) -> dict[str, Any]:
        return {**super().metadata(), **({"convrot": True, "convrot_groupsize": self.group} if self.group else {})}
