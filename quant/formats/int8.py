"""int8, with one scale a row or a tensor, rotated by ConvRot or not."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...kernels.encoding import rotate
from ...kernels.operands import SMALLEST_AMAX, ScaleKind
from ...system.availability import quantizer_ops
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
    gains_from_smoothing = True

    @classmethod
    def precisions(cls) -> dict[str, Callable[[int], Format]]:
        return {"int8": cls.rotated, "int8_per_row": lambda _: cls(), "int8_per_tensor": lambda _: cls(per_tensor=True)}

    @classmethod
    def rotated(cls, in_features: int) -> "Int8":
        """With the largest useful group that divides the layer's width, or none."""
        return cls(next((group for group in (LARGEST_GROUP, 64, 16) if in_features % group == 0), 0))

    @property
    def precision(self) -> str:
        return "int8" if self.group else "int8_per_tensor" if self.per_tensor else "int8_per_row"

    @property
    def scale_kind(self) -> ScaleKind:
        return "tensor" if self.per_tensor else "row"

    @property
    def rotation(self) -> int:
        return self.group

    @property
    def backends(self) -> tuple[str, ...]:
        return ("triton_int8_hopper", "triton_int8_tma", "triton_int8_mma", "triton_int8", "kitchen_int8", "torch_int8")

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

    def encode(self, values: Tensor) -> Tensor:
        return values.round().clamp_(-127, 127).to(torch.int8)

    def estimated_error(self, weight: Weight) -> float:
        """Rounding to a step leaves a twelfth of its square."""
        steps = self.scales(weight).double().flatten().square()
        signal = (steps * weight.codes.float().square().sum(1)).sum()
        return float(steps.sum() * weight.shape[1] / 12 / signal) if signal else 0.0

    def metadata(self) -> dict[str, Any]:
        return {**super().metadata(), **({"convrot": True, "convrot_groupsize": self.group} if self.group else {})}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], one_scale: bool) -> Format | None:
        group = metadata["convrot_groupsize"] if metadata.get("convrot") else 0
        return cls(group, one_scale) if group <= LARGEST_GROUP else None

    def with_row_scales(self) -> Format:
        return replace(self, per_tensor=False)
