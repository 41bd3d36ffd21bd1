"""What every format offers, and the value that holds a quantized weight."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ...kernels.encoding import decode, rotate
from ...kernels.operands import ScaleKind, StoredWeight, WeightScale
from ...system.availability import quantizer_ops
from ...system.ram import copy_with_room

NEEDS_OCTAVO = "octavo_"
"""Starts the format name of a layer that stock ComfyUI would misread, so that it refuses the file instead."""


@dataclass(frozen=True)
class Format(ABC):
    """One way to store a Linear's weight: its quantizer, its reference, its on-disk form and the back ends that run it.

    The defaults suit 8-bit codes [N, K] with a float32 scale, [] or [N, 1]. Fields are JSON scalars or tuples of them.
    """

    disk_name: ClassVar[str]
    """The name in a layer's metadata, which is ComfyUI's where ComfyUI has the format."""
    code_dtype: ClassVar[torch.dtype]
    """The dtype of its codes in memory: int8, or uint8 for e4m3."""
    disk_dtype: ClassVar[torch.dtype]
    side_multiple: ClassVar[int] = 1
    """Codes are padded to a multiple of this, in both directions."""
    is_packed: ClassVar[bool] = False
    """Whether `unpack` has work to do."""
    unpacks_exactly: ClassVar[bool] = True
    """Whether `unpack` loses nothing. If not, weight-only calls do without it."""
    has_weight_only_kernel: ClassVar[bool] = True
    """Whether `weight_only_operands` is exact. If not, weight-only calls use `decode`."""
    is_read_only: ClassVar[bool] = False
    """Whether Octavo has no quantizer and no file form for it. Its `quantize` then gives another format."""
    gains_from_smoothing: ClassVar[bool] = False
    """A float format rounds the same at any scale, so smoothing gains it nothing."""
    stock_scales_input: ClassVar[bool] = False
    """Whether stock ComfyUI's kernel uses the file's `input_scale`, which a converted file must then keep."""
    stock_support: ClassVar[str] = ""
    """For a format that only some releases of ComfyUI know: which do, in words."""
    scale_parts: ClassVar[tuple[str, ...]] = ("weight_scale",)
    """The names that `tensors` may give its scales."""

    # What it is

    @classmethod
    def precisions(cls) -> dict[str, Callable[[int], Format]]:
        """The precisions that it offers users, each as a function of a layer's input width."""
        return {}

    @property
    @abstractmethod
    def precision(self) -> str:
        """The name that users know it by."""

    @property
    def bits(self) -> int:
        """The width of a code, without its share of the scales."""
        return 8

    @property
    @abstractmethod
    def scale_kind(self) -> ScaleKind:
        """What one scale covers."""

    @property
    def rotation(self) -> int:
        """The size of the groups of input channels that ConvRot rotates in weights and activations, or 0."""
        return 0

    @property
    def weight_only_rotation(self) -> int:
        """The same for the activations that multiply `weight_only_operands`."""
        return self.rotation

    @property
    @abstractmethod
    def backends(self) -> tuple[str, ...]:
        """The back ends that run it with quantized activations, best first: keys of `runtime.backends.BACKENDS`."""

    @property
    def weight_only_reason(self) -> str | None:
        """Why this weight may run weight-only even on a GPU with 8-bit tensor cores, or None."""
        return None

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether a weight of this shape needs no padding."""
        return not (shape[0] % self.side_multiple or shape[1] % self.side_multiple)

    # Its arithmetic

    @abstractmethod
    def quantize(self, weight: Tensor, seed: int | None = None) -> Weight:
        """Quantize a float [N, K] matrix on its device: to nearest, or stochastically if there is a seed."""

    def example(self, like: Tensor) -> Weight:
        """A weight in this format with the shape and about the size of a float [N, K] matrix, to try kernels on."""
        return self.quantize(like)

    def encode(self, values: Tensor) -> Tensor:
        """The nearest codes to float32 values that are already divided by their scales. Packed formats lack it."""
        raise NotImplementedError

    def dequantize(self, codes: Tensor, scale: Tensor) -> Tensor:
        """The float32 matrix that the codes stand for, rotated back, in the codes' shape."""
        return rotate(decode(codes) * scale, self.rotation)

    def decode(self, codes: Tensor, scale: Tensor, dtype: torch.dtype, ops: ModuleType | None = None) -> Tensor:
        """As `dequantize`, in `dtype` and with no float32 copy.

        `ops` is `triton_ops` or `torch_ops`; by default, the better one for the device.
        """
        ops = ops or quantizer_ops(codes.device)
        return ops.dequantize_rows(codes, WeightScale(scale, self.scale_kind), dtype, self.rotation)

    def unpack(self, weight: Weight, ops: ModuleType) -> Weight:
        """The weight as the GEMMs take it, a byte to a code. `ops` is `triton_ops` or `torch_ops`."""
        return weight

    def operands(self, weight: Weight, ops: ModuleType) -> tuple[Tensor, WeightScale]:
        """The codes, without padding, and the scales that a GEMM multiplies by 8-bit activations."""
        format, codes, scale, shape, _ = self.unpack(weight, ops)
        return codes if codes.shape == shape else codes[: shape[0], : shape[1]], WeightScale(scale, format.scale_kind)

    def weight_only_operands(self, weight: Weight, ops: ModuleType) -> tuple[Tensor, WeightScale]:
        """The same for float activations."""
        return self.operands(weight, ops)

    def stored(self, weight: Weight) -> StoredWeight | None:
        """Views of the weight for the GEMV, or None if that cannot read this format."""
        if self.is_packed:
            return None
        stored = StoredWeight.of(weight.codes, WeightScale(weight.scale, self.scale_kind))
        return stored._replace(shape=weight.shape, rotation=self.rotation)

    def scales(self, weight: Weight, rows: slice = slice(None)) -> Tensor:
        """Some rows' float32 scales: [rows, 1], or [rows, blocks] where each covers an equal run of columns."""
        return weight.scale.reshape(-1, 1).expand(weight.shape[0], 1)[rows]

    def estimated_error(self, weight: Weight) -> float:
        """The power of the rounding error over the weight's, from the codes alone. This is for e4m3 codes.

        Rounding to a step leaves a twelfth of its square, and e4m3's step is an eighth of the value's power of two.
        """
        values = decode(weight.codes)
        steps = torch.exp2(values.abs().log2().floor().clamp(min=-6) - 3)
        signal = values.square().sum()
        return float(steps.square().sum() / 12 / signal) if signal else 0.0

    def for_device(self, weight: Weight, device: torch.device) -> Weight:
        """A weight from a file, in the form that runs best on a device. It stays where it is."""
        return weight

    # Its stored form

    @property
    def stock(self) -> bool:
        """Whether stock ComfyUI reads it correctly."""
        return not self.is_read_only

    def metadata(self) -> dict[str, Any]:
        """Its part of the layer's `comfy_quant` JSON."""
        return {"format": self.disk_name}

    def tensors(self, weight: Weight) -> dict[str, Tensor]:
        """A weight's codes and scales as a file holds them, by the name that follows the layer's."""
        return {"weight": weight.codes.view(self.disk_dtype), "weight_scale": weight.scale}

    @classmethod
    @abstractmethod
    def from_metadata(cls, metadata: Mapping[str, Any], one_scale: bool) -> Format | None:
        """The format of a stored layer, or None if our kernels cannot run that variant."""

    def adopt(self, codes: Tensor, scale: Tensor, shape: tuple[int, int]) -> Weight:
        """A weight from the tensors of a file or of ComfyUI's own layer, sharing their memory."""
        scale = scale.float().reshape(() if self.scale_kind == "tensor" else (-1, 1))
        return Weight(self, codes.view(self.code_dtype), scale, shape)

    def with_row_scales(self) -> Format:
        """The format that holds the same values with scales for each row, so that rows can be moved about."""
        return self

    def join_rows(self, pieces: Sequence[tuple[Weight, slice]]) -> Weight:
        """Some rows of each of several weights, as one. If this format has one scale, the pieces must share it."""
        codes = torch.cat([weight.codes[rows] for weight, rows in pieces])
        scale = torch.cat([weight.format.scales(weight, rows) for weight, rows in pieces])
        scale = scale[0, 0].clone() if self.scale_kind == "tensor" else scale
        return Weight(self, codes, scale, (len(codes), pieces[0][0].shape[1]))


class Weight(NamedTuple):
    """A quantized weight: codes and scales in a format, and perhaps smoothing factors."""

    format: Format
    codes: Tensor  # [N, K], perhaps padded or packed
    scale: Tensor  # laid out as `format.scale_kind` says
    shape: tuple[int, int]  # (N, K) without padding
    smooth: Tensor | None = None  # [K]: the input is multiplied by it, and the codes hold weight / smooth

    def dequantize(self) -> Tensor:
        """The float32 weight that a plain Linear would need to do the same."""
        values = self.format.dequantize(self.codes, self.scale)[: self.shape[0], : self.shape[1]]
        return values if self.smooth is None else values * self.smooth

    def to(self, device: torch.device | str) -> Weight:
        """From a GPU to RAM, the codes get room for the rest of the layer, so that ComfyUI can stream it from there.

        Codes that are on the heap stay there: moved to a map, they would leave a hole of their size.
        """
        smooth = None if self.smooth is None else self.smooth.to(device)
        if torch.device(device).type == "cpu" and not self.codes.is_cpu:
            bias_bytes = self.shape[0] * torch.float32.itemsize
            codes = copy_with_room(self.codes, (self.scale.nbytes, 0 if smooth is None else smooth.nbytes, bias_bytes))
        else:
            codes = self.codes.to(device)
        return self._replace(codes=codes, scale=self.scale.to(device), smooth=smooth)

    @property
    def stock(self) -> bool:
        """Whether stock ComfyUI reads its on-disk form correctly. If not, its metadata makes stock refuse it."""
        return self.format.stock and self.smooth is None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.codes, self.scale, self.smooth) if tensor is not None)

    def tensors(self) -> dict[str, Tensor]:
        """Its on-disk tensors, by the name that follows the layer's."""
        tensors = self.format.tensors(self)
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
