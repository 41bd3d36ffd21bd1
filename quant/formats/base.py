"""What every format offers, and the value that holds a quantized weight."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

NEEDS_OCTAVO = "octavo_"
"""Starts the format name of a layer that stock ComfyUI would misread, so that it refuses the file instead."""


@dataclass(frozen=True)
class Format(ABC):
    """One way to store a Linear's weight in eight bits. It owns its quantizer, reference and on-disk form."""

    disk_name: ClassVar[str]
    """ComfyUI's name for it."""
    code_dtype: ClassVar[torch.dtype]
    """The dtype of its codes in memory: int8, or uint8 for e4m3."""
    disk_dtype: ClassVar[torch.dtype]

    @property
    @abstractmethod
    def precision(self) -> str:
        """The name that users know it by."""

    @property
    def rotation(self) -> int:
        """The ConvRot group of weights and activations, or 0."""
        return 0

    @property
    def stock(self) -> bool:
        """Whether stock ComfyUI reads it correctly."""
        return True

    @property
    @abstractmethod
    def backends(self) -> tuple[str, ...]:
        """The back ends that run it with quantized activations, best first (see `quant.backends`)."""

    @abstractmethod
    def quantize(self, weight: Tensor, seed: int | None = None) -> Weight:
        """Quantize a float [N, K] matrix on its device: to nearest, or stochastically if there is a seed."""

    @abstractmethod
    def dequantize(self, codes: Tensor, scale: Tensor) -> Tensor:
        """The float32 matrix that the codes stand for, rotated back, in the codes' shape."""

    def metadata(self) -> dict[str, Any]:
        """Its part of the layer's `comfy_quant` JSON."""
        return {"format": self.disk_name}


class Weight(NamedTuple):
    """A quantized weight."""

    format: Format
    codes: Tensor  # [N, K], perhaps padded
    scale: Tensor
    shape: tuple[int, int]  # (N, K) without padding
    smooth: Tensor | None = None  # [K]: the input is multiplied by it, and the codes hold weight / smooth

    def dequantize(self) -> Tensor:
        """The float32 weight that a plain Linear would need to do the same."""
        values = self.format.dequantize(self.codes, self.scale)[: self.shape[0], : self.shape[1]]
        return values if self.smooth is None else values * self.smooth

    def to(self, device: torch.device | str) -> Weight:
        smooth = None if self.smooth is None else self.smooth.to(device)
        return self._replace(codes=self.codes.to(device), scale=self.scale.to(device), smooth=smooth)

    @property
    def stock(self) -> bool:
        """Whether stock ComfyUI reads its on-disk form correctly. If not, the tag makes stock refuse it."""
        return self.format.stock and self.smooth is None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.codes, self.scale, self.smooth) if tensor is not None)

    def tensors(self) -> dict[str, Tensor]:
        """Its on-disk tensors, by the name that follows the layer's."""
        tensors = {"weight": self.codes.view(self.format.disk_dtype), "weight_scale": self.scale}
        return tensors if self.smooth is None else {**tensors, "weight_smooth": self.smooth}

    def metadata(self, weight_only: bool = False) -> dict[str, Any]:
        """The layer's `comfy_quant` JSON."""
        metadata = self.format.metadata()
        if not self.stock:
            metadata["format"] = NEEDS_OCTAVO + metadata["format"]
        return {**metadata, "full_precision_matrix_mult": True} if weight_only else metadata


def quantize_smoothed(format: Format, weight: Tensor, smooth: Tensor | None, seed: int | None = None) -> Weight:
    """Quantize for an input that will be multiplied by `smooth`."""
    if smooth is None:
        return format.quantize(weight, seed)
    smooth = smooth.to(weight.device)
    return format.quantize(weight.float() / smooth, seed)._replace(smooth=smooth)


def round_randomly(values: Tensor, step: Tensor | float, seed: int) -> Tensor:
    """Round to a multiple of `step`, up or down by chance, so that the mean is the value."""
    noise = torch.rand(values.shape, generator=torch.Generator().manual_seed(seed)).to(values.device)
    return (values / step + noise).floor() * step
