"""GGUF's block types. Octavo runs them as a file holds them, but neither makes nor saves them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...kernels.gguf_types import BLOCK_TYPES, IQ4_LEVELS
from ...kernels.operands import StoredWeight
from ...kernels.reference import torch_ops
from ...kernels.reference.gguf_torch import steps_and_offsets
from ...system.availability import quantizer_ops
from .base import Format, Weight
from .int8 import Int8
from .packed import Packed

_SAMPLED_BLOCKS = 1 << 14


@dataclass(frozen=True)
class Gguf(Packed):
    """The codes are the file's blocks, which hold their own scales. The weight's scale is a float32 1."""

    type_name: str  # a key of BLOCK_TYPES
    width: int  # of the layer's input

    disk_name = "gguf"
    is_read_only = True
    unpacks_exactly = False
    has_weight_only_kernel = False

    @property
    def precision(self) -> str:
        return self.type_name

    @property
    def bits(self) -> int:
        return BLOCK_TYPES[self.type_name].bits

    @property
    def rotation(self) -> int:
        """That of the int8 weight that it is unpacked to. The file's values are not rotated."""
        return self._int8.rotation

    @property
    def _int8(self) -> Int8:
        return Int8.rotated(self.width)

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether each row is whole blocks. The rows of a tensor that was reshaped to be quantized may not be."""
        return shape[1] % BLOCK_TYPES[self.type_name].values == 0

    def quantize(self, weight: Tensor, seed: int | None = None) -> Weight:
        """The result is int8."""
        return self._int8.quantize(weight, seed)

    def example(self, like: Tensor) -> Weight:
        """Random blocks."""
        kind, generator = BLOCK_TYPES[self.type_name], torch.Generator().manual_seed(0)
        blocks = torch.randint(256, (like.numel() // kind.values, kind.nbytes), generator=generator, dtype=torch.uint8)
        places = [offset // 2 for offset in (kind.scale_offset, kind.minimum_offset) if offset is not None]
        blocks.view(torch.float16)[:, places] = 1
        size = torch_ops.decode_gguf(blocks, self.type_name, kind.values, torch.float32).square().mean().sqrt()
        signs = torch.randint(2, (len(blocks), 1), generator=generator) * 2 - 1
        blocks.view(torch.float16)[:, places] = (signs * float(like.std()) / size).half()
        return Weight(self, blocks.view(torch.int8), torch.ones(()), (like.shape[0], like.shape[1])).to(like.device)

    def dequantize(self, codes: Tensor, scale: Tensor) -> Tensor:
        return self.decode(codes, scale, torch.float32, torch_ops)

    def decode(self, codes: Tensor, scale: Tensor, dtype: torch.dtype, ops: ModuleType | None = None) -> Tensor:
        return (ops or quantizer_ops(codes.device)).decode_gguf(codes, self.type_name, self.width, dtype)

    def unpack(self, weight: Weight, ops: ModuleType) -> Weight:
        codes, scale = ops.unpack_gguf(weight.codes, self.type_name, self.width, self.rotation)
        return weight._replace(format=self._int8, codes=codes, scale=scale[:, None])

    def stored(self, weight: Weight) -> StoredWeight:
        return StoredWeight(self.type_name, weight.codes, weight.shape)

    def estimated_error(self, weight: Weight) -> float:
        """Rounding to a step leaves a twelfth of its square. It is estimated from an even sample of the blocks."""
        kind = BLOCK_TYPES[self.type_name]
        blocks = weight.codes.view(torch.uint8).view(-1, kind.nbytes)
        blocks = blocks[:: max(1, len(blocks) // _SAMPLED_BLOCKS)].contiguous()
        steps = steps_and_offsets(blocks, kind)[0]
        if kind.uses_levels:
            steps = steps * (IQ4_LEVELS[-1] - IQ4_LEVELS[0]) / (len(IQ4_LEVELS) - 1)
        signal = torch_ops.decode_gguf(blocks, self.type_name, kind.values, torch.float32).square().mean()
        return float(steps.square().mean() / 12 / signal) if signal else 0.0

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], one_scale: bool) -> Format | None:
        return None
