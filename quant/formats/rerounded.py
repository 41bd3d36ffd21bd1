"""Float formats of 8 and 4 bits on the int8 kernels. The stored bytes stay, and each call rounds them to int8."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

from ...kernels.encoding import decode, encode_e4m3, unswizzle
from ...kernels.operands import E4M3, NVFP4_BLOCK, NVFP4_HEADER, ScaleKind, StoredWeight, WeightScale
from ...system.availability import quantizer_ops
from .base import Format, Weight
from .fp8 import Fp8
from .int8 import Int8
from .mxfp8 import MxFp8
from .packed import Packed

Source = Literal["fp8", "fp8_per_row", "fp8_e5m2", "mxfp8", "nvfp4"]

_SCALE_KINDS: dict[Source, ScaleKind] = {
    "fp8": "tensor",
    "fp8_per_row": "row",
    "fp8_e5m2": "tensor",
    "mxfp8": "mx",
    "nvfp4": "nvfp4",
}
_NOISE_DB = {"fp8_e5m2": -25.6, "nvfp4": -20.4}  # of rounding a Gaussian weight


@dataclass(frozen=True)
class Rerounded(Packed):
    """The codes are the stored bytes as uint8, and the scale is laid out as `WeightScale` says.

    Calls with float activations use the stored values, which are not rotated.
    """

    source: Source
    group: int  # of the int8 weight

    disk_name = "rerounded"
    is_read_only = True
    unpacks_exactly = False

    @classmethod
    def of(cls, source: Source, codes: Tensor, scale: Tensor) -> Weight:
        """A weight over these very codes, which must have no padding."""
        width = WeightScale(scale, _SCALE_KINDS[source]).width(codes)
        return Weight(cls(source, Int8.rotated(width).group), codes.view(torch.uint8), scale, (len(codes), width))

    @classmethod
    def of_weight(cls, weight: Weight) -> Weight | None:
        """The same values from an fp8 or MXFP8 weight. None for any other, or one with padding."""
        if not isinstance(weight.format, Fp8 | MxFp8) or weight.codes.shape != weight.shape:
            return None
        source: Any = weight.format.precision
        return cls.of(source, weight.codes, weight.scale)._replace(smooth=weight.smooth)

    @classmethod
    def of_nvfp4(cls, codes: Tensor, block_scales: Tensor, scale: Tensor) -> Weight:
        """From ComfyUI's tensors, whose block scales are swizzled. The scales are copied, since a weight has one."""
        blocks = unswizzle(block_scales.view(E4M3))[: len(codes), : 2 * codes.shape[1] // NVFP4_BLOCK]
        scales = blocks.new_zeros(NVFP4_HEADER + blocks.numel())
        scales[:4].view(torch.float32).copy_(scale.flatten())
        scales[NVFP4_HEADER:].view(blocks.shape).copy_(blocks)
        return cls.of("nvfp4", codes, scales)

    @property
    def precision(self) -> str:
        return f"{self.source} as int8"

    @property
    def bits(self) -> int:
        return 4 if self.source == "nvfp4" else 8

    @property
    def scale_kind(self) -> ScaleKind:
        return _SCALE_KINDS[self.source]

    @property
    def rotation(self) -> int:
        return self.group

    @property
    def weight_only_rotation(self) -> int:
        return 0

    def _stored(self, codes: Tensor, scale: Tensor) -> tuple[Tensor, WeightScale]:
        codes = codes.view(torch.float8_e5m2) if self.source == "fp8_e5m2" else codes
        return codes, WeightScale(scale, self.scale_kind)

    def quantize(self, weight: Tensor, seed: int | None = None) -> Weight:
        """The result is int8."""
        return Int8(self.group).quantize(weight, seed)

    def example(self, like: Tensor) -> Weight:
        if self.source == "nvfp4":
            pairs = (len(like), like.shape[1] // 2)
            codes = torch.randint(256, pairs, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
            blocks = encode_e4m3(torch.ones(like.numel() // NVFP4_BLOCK))
            header = (like.std().float().cpu() / 3).repeat(NVFP4_HEADER // 4).view(torch.uint8)
            return self.of("nvfp4", codes, torch.cat((header, blocks))).to(like.device)
        stored = (MxFp8() if self.source == "mxfp8" else Fp8(self.source == "fp8_per_row")).quantize(like)
        codes = decode(stored.codes).to(torch.float8_e5m2) if self.source == "fp8_e5m2" else stored.codes
        return self.of(self.source, codes, stored.scale)

    def dequantize(self, codes: Tensor, scale: Tensor) -> Tensor:
        return self.decode(codes, scale, torch.float32)

    def decode(self, codes: Tensor, scale: Tensor, dtype: torch.dtype, ops: ModuleType | None = None) -> Tensor:
        return (ops or quantizer_ops(codes.device)).decode_floats(*self._stored(codes, scale), dtype)

    def unpack(self, weight: Weight, ops: ModuleType) -> Weight:
        codes, scale = ops.unpack_floats(*self._stored(weight.codes, weight.scale), self.group)
        return weight._replace(format=Int8(self.group), codes=codes, scale=scale[:, None])

    def weight_only_operands(self, weight: Weight, ops: ModuleType) -> tuple[Tensor, WeightScale]:
        return self._stored(weight.codes, weight.scale)

    def stored(self, weight: Weight) -> StoredWeight:
        return StoredWeight.of(*self._stored(weight.codes, weight.scale))

    def estimated_error(self, weight: Weight) -> float:
        """The stored format's own, which is ten times that of int8 or more."""
        return 10 ** (_NOISE_DB[self.source] / 10) if self.source in _NOISE_DB else super().estimated_error(weight)

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], one_scale: bool) -> Format | None:
        return None
