"""MXFP8: e4m3 with a power-of-two scale for each 32 values.

Only Blackwell multiplies it natively. But e4m3 has exponent bits to spare, so a row's blocks can be shifted to
share the largest of their scales. Such a *folded* weight is still valid MXFP8, and our fused GEMMs take it as
row-scaled fp8, from Ada on.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.encoding import MX_BLOCK, decode, e8m0_value, encode_e4m3, swizzle, unswizzle
from ...kernels.hardware import gpu_of
from ...kernels.operands import E4M3, ScaleKind
from ...system.availability import quantizer_ops
from .base import Format, Weight
from .fp8 import TRITON_BACKENDS, round_to_e4m3

# Folding may add this share of any column of blocks' power: -50 dB, where the format's own error is -31 dB.
# By column, because an input channel with small weights may be one with large activations.
_FOLD_LOSS = 1e-5
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class MxFp8(Format):
    """Codes are padded to 32 x 32. The scale is swizzled uint8, [N up to 128, K / 32 up to 4]."""

    folded: bool = False

    disk_name = "mxfp8"
    code_dtype = E4M3
    disk_dtype = torch.float8_e4m3fn
    side_multiple = MX_BLOCK

    @classmethod
    def precisions(cls) -> dict[str, Callable[[int], Format]]:
        return {"mxfp8": lambda _: cls()}

    @property
    def scale_kind(self) -> ScaleKind:
        return "mx"

    @property
    def weight_only_reason(self) -> str | None:
        return None if self.folded else "this layer's MXFP8 scales do not fold to one a row"

    @property
    def precision(self) -> str:
        return "mxfp8"

    @property
    def backends(self) -> tuple[str, ...]:
        return (*TRITON_BACKENDS, "scaled_mm_blocks", "scaled_mm_rows") if self.folded else ("scaled_mm_blocks",)

    def quantize(self, weight: Tensor, seed: int | None = None) -> Weight:
        """The result is folded if that loses next to nothing, whatever this object says."""
        codes, scale = quantizer_ops(weight.device).quantize_mx(weight)
        if seed is not None:
            values = F.pad(weight.float(), (0, codes.shape[1] - weight.shape[1], 0, len(codes) - len(weight)))
            inverse = e8m0_value(254 - _exponents(codes, scale))
            codes = round_to_e4m3(values * inverse.repeat_interleave(MX_BLOCK, 1), seed)
        return fold(Weight(MxFp8(), codes, scale, (weight.shape[0], weight.shape[1])))

    def encode(self, values: Tensor) -> Tensor:
        return encode_e4m3(values)

    def dequantize(self, codes: Tensor, scale: Tensor) -> Tensor:
        return self.decode(codes, scale, torch.float32)

    def decode(self, codes: Tensor, scale: Tensor, dtype: torch.dtype, ops: ModuleType | None = None) -> Tensor:
        return (ops or quantizer_ops(codes.device)).dequantize_mx(codes, scale, dtype)

    def scales(self, weight: Weight, rows: slice = slice(None)) -> Tensor:
        exponents = _exponents(weight.codes, weight.scale)[: weight.shape[0]][rows]
        return e8m0_value(exponents[:, :1] if self.folded else exponents)

    def for_device(self, weight: Weight, device: torch.device) -> Weight:
        """Our fp8 GEMMs take it only if folded. On a device that cannot run them, its values stay exact."""
        return fold(weight.to(device), exact=not gpu_of(device).has_e4m3).to(weight.codes.device)

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], one_scale: bool) -> Format | None:
        return cls()

    def adopt(self, codes: Tensor, scale: Tensor, shape: tuple[int, int]) -> Weight:
        """It is folded if that changes no value, which takes a copy of the codes."""
        return fold(Weight(self, codes.view(E4M3), scale.view(torch.uint8), shape), exact=True)

    def join_rows(self, pieces: Sequence[tuple[Weight, slice]]) -> Weight:
        codes = torch.cat([weight.codes[rows] for weight, rows in pieces])
        scale = swizzle(torch.cat([unswizzle(weight.scale)[rows] for weight, rows in pieces]))
        return Weight(self, codes, scale, (len(codes), pieces[0][0].shape[1]))


def _exponents(codes: Tensor, scale: Tensor) -> Tensor:
    return unswizzle(scale)[: len(codes), : codes.shape[1] // MX_BLOCK]


def fold(weight: Weight, exact: bool = False) -> Weight:
    """Give each row one scale, unless that would lose more than _FOLD_LOSS or, with `exact`, change any value."""
    exponents = _exponents(weight.codes, weight.scale)
    top = exponents.amax(1, keepdim=True)
    if bool((exponents == top).all()):
        return weight._replace(format=MxFp8(folded=True))
    codes = torch.empty_like(weight.codes)
    lost, power = torch.zeros(2, exponents.shape[1], device=codes.device)
    for start in range(0, len(codes), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        shift = e8m0_value((127 + exponents[rows].int() - top[rows].int()).clamp(min=0))
        wanted = decode(weight.codes[rows]).unflatten(1, (-1, MX_BLOCK)) * shift[..., None]
        codes[rows] = encode_e4m3(wanted).flatten(1)
        lost += (decode(codes[rows]).view_as(wanted) - wanted).square().sum((0, 2))
        power += wanted.square().sum((0, 2))
    if bool((lost > power * (0 if exact else _FOLD_LOSS)).any()):
        return weight._replace(format=MxFp8())
    return weight._replace(format=MxFp8(folded=True), codes=codes, scale=swizzle(top.expand_as(exponents).contiguous()))
