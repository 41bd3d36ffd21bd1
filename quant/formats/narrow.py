"""w4a8 and w6a8: comfy-kitchen's rotated weights of 4 and 6 bits, with a scale for each group and each row.

In a file, a layer [N, K] has `weight_s_rel`, e4m3 or float32 [N, K / group_size], and `weight_s_channel`, float32 [N].
w4a8 may have a `weight_codebook`, float32 [16]. A code's level is its entry there, or else `code - 8` or `code - 32`.
The rotated weight is `clamp(round(level * s_rel), -127, 127) * s_channel`. In the metadata, `group_size` is 16 if
absent, and `convrot_groupsize` 256. We write groups of 16 with e4m3 scales, and the same codebook for every layer.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ...kernels.encoding import decode, rotate
from ...kernels.operands import SMALLEST_AMAX, StoredWeight
from ...kernels.reference.unpack_narrow import pack_codes
from ...system.availability import quantizer_ops
from .base import Format, Weight
from .int8 import LARGEST_GROUP, Int8
from .narrow_rounding import CODEBOOK, round_by_chance, round_to_nearest
from .packed import Packed

GROUP_SCALES, ROW_SCALES, CODEBOOK_PART = "weight_s_rel", "weight_s_channel", "weight_codebook"

_DEFAULT_GROUP = 16
_ROTATIONS = (4, 16, 64, LARGEST_GROUP)
_E4M3_DTYPES = (torch.float8_e4m3fn, torch.uint8)
_CODEBOOK_BYTES = 16 * 4
_CHUNK, _CPU_CHUNK = 1 << 24, 1 << 19  # values that are rounded at once; on a CPU they should stay in its cache


class Scales(NamedTuple):
    """All that a narrow weight has beside its codes."""

    codebook: Tensor | None  # float32 [16], for 4 bits only
    rows: Tensor  # float32 [N, 1]
    groups: Tensor  # e4m3 bytes or float32, [N, K / group_size]


@dataclass(frozen=True)
class Narrow(Packed):
    """`kernels/reference/unpack_narrow.py` has the codes' layout. The scale is the bytes of `Scales`, in that order.

    The codebook is no field, because a file may have another for each layer, and each format is checked on first use.
    """

    convrot: int = LARGEST_GROUP
    group_size: int = _DEFAULT_GROUP
    float_scales: bool = False  # whether the groups' scales are float32

    width_multiple: ClassVar[int]
    noise: ClassVar[float]
    """The power of its rounding error over a Gaussian weight's. Rotation makes any weight nearly Gaussian."""

    gains_from_smoothing = True
    scale_parts = (GROUP_SCALES, ROW_SCALES, CODEBOOK_PART)

    @classmethod
    def for_width(cls, in_features: int) -> Format:
        """With int8's rotation group. A width that cannot be packed gets int8 itself."""
        int8 = Int8.rotated(in_features)
        return int8 if in_features % cls.width_multiple else cls(int8.rotation)

    @property
    def precision(self) -> str:
        return f"w{self.bits}a8"

    @property
    def rotation(self) -> int:
        return self.convrot

    def nbytes(self, shape: Sequence[int]) -> int:
        """The size of a weight of this shape, without smoothing."""
        row = shape[1] * self.bits // 8 + shape[1] // self.group_size * (4 if self.float_scales else 1) + 4
        return shape[0] * row + _CODEBOOK_BYTES * (self.bits == 4)

    # Its scales

    def split(self, scale: Tensor, rows: int) -> Scales:
        """Views of a weight's `scale`."""
        start = _CODEBOOK_BYTES if self.bits == 4 else 0
        floats, groups = scale[: start + 4 * rows].view(torch.float32), scale[start + 4 * rows :]
        groups = groups.view(torch.float32) if self.float_scales else groups
        return Scales(floats[:16] if start else None, floats[-rows:, None], groups.view(rows, -1))

    def _weight(self, codes: Tensor, scales: Scales) -> Weight:
        scale = torch.cat([part.flatten().view(torch.uint8) for part in scales if part is not None])
        return Weight(self, codes, scale, (len(codes), codes.shape[1] * 8 // self.bits))

    def scales(self, weight: Weight, rows: slice = slice(None)) -> Tensor:
        return self.split(weight.scale, weight.shape[0]).rows[rows]

    # Its arithmetic

    def from_rounded(self, codes: Tensor, row_scales: Tensor, group_scales: Tensor) -> Weight:
        """A weight from packed codes and e4m3 group scales that `narrow_rounding` chose."""
        codebook = torch.tensor(CODEBOOK, dtype=torch.float32, device=codes.device) if self.bits == 4 else None
        group_scales = decode(group_scales) if self.float_scales else group_scales
        return self._weight(codes, Scales(codebook, row_scales, group_scales))

    def quantize(self, weight: Tensor, seed: int | None = None) -> Weight:
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        step = max(1, (_CPU_CHUNK if weight.is_cpu else _CHUNK) // weight.shape[1])
        parts = [self._quantize_rows(rows, generator) for rows in weight.detach().split(step)]
        return self.from_rounded(*map(torch.cat, zip(*parts, strict=True)))

    def _quantize_rows(self, rows: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor, Tensor]:
        values = rotate(rows.float(), self.rotation)
        row_scales = values.abs().amax(1, keepdim=True).clamp(min=SMALLEST_AMAX) / 127
        groups = (values / row_scales).unflatten(1, (-1, self.group_size))
        rounded = round_by_chance(groups, self.bits, generator) if generator else round_to_nearest(groups, self.bits)
        return pack_codes(rounded.codes.flatten(1), self.bits), row_scales, rounded.scales

    def unpack(self, weight: Weight, ops: ModuleType) -> Weight:
        codebook, rows, groups = self.split(weight.scale, weight.shape[0])
        codes = ops.unpack_narrow(weight.codes, groups, codebook)
        return weight._replace(format=Int8(self.rotation), codes=codes, scale=rows)

    def stored(self, weight: Weight) -> StoredWeight:
        codebook, rows, groups = self.split(weight.scale, weight.shape[0])
        return StoredWeight(self.precision, weight.codes, weight.shape, rows, groups, codebook, self.rotation)

    def dequantize(self, codes: Tensor, scale: Tensor) -> Tensor:
        codebook, rows, groups = self.split(scale, len(codes))
        return rotate(quantizer_ops(codes.device).unpack_narrow(codes, groups, codebook) * rows, self.rotation)

    def estimated_error(self, weight: Weight) -> float:
        return self.noise

    def join_rows(self, pieces: Sequence[tuple[Weight, slice]]) -> Weight:
        """The pieces must have equal codebooks."""
        scales = [(self.split(weight.scale, weight.shape[0]), rows) for weight, rows in pieces]
        row_scales = torch.cat([each.rows[rows] for each, rows in scales])
        group_scales = torch.cat([each.groups[rows] for each, rows in scales])
        codes = torch.cat([weight.codes[rows] for weight, rows in pieces])
        return self._weight(codes, Scales(scales[0][0].codebook, row_scales, group_scales))

    # Its stored form

    def metadata(self) -> dict[str, Any]:
        return {**super().metadata(), "group_size": self.group_size, "convrot_groupsize": self.convrot}

    def tensors(self, weight: Weight) -> dict[str, Tensor]:
        """The scales are copies, because safetensors refuses tensors that share memory."""
        codebook, rows, groups = self.split(weight.scale, weight.shape[0])
        groups = groups.clone() if self.float_scales else groups.clone().view(torch.float8_e4m3fn)
        tensors = {"weight": weight.codes, GROUP_SCALES: groups, ROW_SCALES: rows.flatten().clone()}
        return tensors if codebook is None else {**tensors, CODEBOOK_PART: codebook.clone()}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], one_scale: bool) -> "Narrow | None":
        convrot, group = metadata.get("convrot_groupsize", LARGEST_GROUP), metadata.get("group_size", _DEFAULT_GROUP)
        runs = convrot in _ROTATIONS and group and group % 8 == 0 and metadata.get("convrot") is not False
        return cls(convrot, group) if runs else None

    @classmethod
    def from_stored(cls, metadata: Mapping[str, Any], tensors: Mapping[str, Any]) -> "Narrow | None":
        """The format of a layer with these tensors, or None if our kernels cannot run that variant.

        `tensors` go by their names in a file, and need only a shape and a dtype.
        """
        format, codes, groups = cls.from_metadata(metadata, False), tensors["weight"], tensors.get(GROUP_SCALES)
        if format is None or groups is None or len(groups.shape) != 2 or 0 in groups.shape:
            return None
        rows, width = groups.shape[0], groups.shape[1] * format.group_size
        expected = {"weight": (rows, width * format.bits // 8), GROUP_SCALES: tuple(groups.shape), ROW_SCALES: (rows,)}
        if format.bits == 4 and CODEBOOK_PART in tensors:
            expected[CODEBOOK_PART] = (16,)
        if {name: tuple(tensor.shape) for name, tensor in tensors.items()} != expected:
            return None
        if width % cls.width_multiple or width % format.convrot or codes.dtype != torch.int8:
            return None
        floats = [tensors[name].dtype for name in (ROW_SCALES, CODEBOOK_PART) if name in tensors]
        if groups.dtype not in (*_E4M3_DTYPES, torch.float32) or not all(dtype.is_floating_point for dtype in floats):
            return None
        return replace(format, float_scales=groups.dtype == torch.float32)

    def assemble(self, tensors: Mapping[str, Tensor]) -> Weight:
        """A weight from tensors that `from_stored` accepted. It shares the codes' memory."""
        codes, codebook = tensors["weight"], None
        if self.bits == 4:  # without a codebook, a level is `code - 8`
            codebook = tensors.get(CODEBOOK_PART, torch.arange(-8, 8)).to(codes.device, torch.float32)
        return self._weight(codes, Scales(codebook, tensors[ROW_SCALES].float(), tensors[GROUP_SCALES]))


@dataclass(frozen=True)
class W6A8(Narrow):
    """63 evenly spaced levels."""

    disk_name = "w6a8_int8"
    stock_support = "ComfyUI 0.30 and 0.33 do not"
    width_multiple = 32
    noise = 4.1e-4

    @classmethod
    def precisions(cls) -> dict[str, Callable[[int], Format]]:
        return {"w6a8": cls.for_width}

    @property
    def bits(self) -> int:
        return 6


@dataclass(frozen=True)
class W4A8(Narrow):
    """16 levels from a codebook."""

    disk_name = "asym_w4a8_int8"
    stock_support = "ComfyUI 0.33 does, and 0.30 does not"
    width_multiple = 16
    noise = 5.1e-3

    @classmethod
    def precisions(cls) -> dict[str, Callable[[int], Format]]:
        return {"w4a8": cls.for_width}

    @property
    def bits(self) -> int:
        return 4
