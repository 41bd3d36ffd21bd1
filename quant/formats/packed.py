"""The base of formats that no GEMM reads directly: they stay packed in memory, and are unpacked to int8."""

from abc import abstractmethod
from dataclasses import dataclass
from types import ModuleType

import torch

from ...kernels.operands import ScaleKind
from .base import Format, Weight
from .int8 import Int8


@dataclass(frozen=True)
class Packed(Format):
    """Each call unpacks the weight to int8 [N, K] with a scale a row, in a temporary that the GEMM then reads.

    The codes are the packed bytes, as int8 [N, bytes a row]. The layout of the scale is each format's own.
    """

    code_dtype = torch.int8
    disk_dtype = torch.int8
    is_packed = True

    @property
    def scale_kind(self) -> ScaleKind:
        return "row"

    @property
    def backends(self) -> tuple[str, ...]:
        return Int8().backends

    @abstractmethod
    def unpack(self, weight: Weight, ops: ModuleType) -> Weight:
        """The weight in `Int8(self.rotation)`, with the same smoothing."""
