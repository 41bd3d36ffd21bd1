"""Reading w4a8 and w6a8 layers from a file."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import quoted
from ..quant.formats import BY_DISK_NAME, NEEDS_OCTAVO, Narrow, Weight
from ..quant.formats.narrow import CODEBOOK_PART, GROUP_SCALES, ROW_SCALES
from .layer_metadata import METADATA_PART, LayerMetadata
from .raw_layer import RawLayer
from .reader import CPU
from .stored import Stored

CORRECTION = "weight_correction"
_SMOOTH = "weight_smooth"


@dataclass(kw_only=True)
class NarrowStored(Stored):
    """Its `shape` is the Linear's, not that of the packed codes."""

    def codebook(self) -> tuple[float, ...]:
        """Empty if it has none."""
        return tuple(self.read(CODEBOOK_PART).tolist()) if CODEBOOK_PART in self.parts else ()

    def scales(self) -> dict[str, Tensor]:
        """Its tensors other than the codes, known to be finite."""
        assert isinstance(self.format, Narrow), "only a narrow format is stored this way"
        tensors = {part: self.read(part) for part in (ROW_SCALES, CODEBOOK_PART) if part in self.parts}
        dtype = torch.float32 if self.format.float_scales else torch.float8_e4m3fn
        return {**tensors, GROUP_SCALES: self.read(GROUP_SCALES, CPU, dtype)}

    def weight(self, device: torch.device) -> Weight:
        assert isinstance(self.format, Narrow), "only a narrow format is stored this way"
        weight = self.format.assemble({"weight": self.share("weight"), **self.scales()})
        return weight._replace(smooth=self.smooth(CPU)).to(device)

    def values(self, device: torch.device) -> Tensor:
        return self.weight(device).dequantize()


def narrow_kind(metadata: LayerMetadata) -> type[Narrow] | None:
    """The format that a layer's metadata names, if that is w4a8 or w6a8."""
    kind = BY_DISK_NAME.get((metadata.name or "").removeprefix(NEEDS_OCTAVO))
    return kind if kind and issubclass(kind, Narrow) else None


def describe_narrow(raw_layer: RawLayer, metadata: LayerMetadata, common: dict[str, Any]) -> Stored | None:
    """None for any other format, and for a variant that our kernels do not run."""
    if (kind := narrow_kind(metadata)) is None:
        return None
    for part in (GROUP_SCALES, ROW_SCALES):
        if part not in raw_layer.parts:
            raise raw_layer.error_for(f"is {quoted(metadata.name)} but its {part} is missing")
    params = metadata.raw.get("params")
    fields = {**(params if isinstance(params, dict) else {}), **metadata.raw}
    tensors = {part: entry for part, entry in raw_layer.parts.items() if part not in (METADATA_PART, _SMOOTH)}
    if "num_experts" in fields or (format := kind.from_stored(fields, tensors)) is None:
        return None
    rows, row_bytes = tensors["weight"].shape
    width, smooth = row_bytes * 8 // format.bits, raw_layer.parts.get(_SMOOTH)
    if smooth and (smooth.numel != width or not smooth.dtype.is_floating_point):
        raise raw_layer.error_for(f"has {_SMOOTH} of shape {list(smooth.shape)}, not {width} floats")
    if metadata.name != kind.disk_name and not smooth:
        raise raw_layer.error_for(f"is marked as {quoted(metadata.name)}, but its {_SMOOTH} is missing")
    if smooth:
        refused = metadata.name != kind.disk_name
        common["problems"].append(
            f"stock refuses the format {quoted(metadata.name)}" if refused else f"stock ignores its {_SMOOTH}"
        )
    return NarrowStored(
        **{**common, "shape": (rows, width)},
        parts=tuple(raw_layer.parts),
        label=format.precision,
        rounded=True,
        plain=False,
        format=format,
        smooth_part=_SMOOTH if smooth else None,
        weight_only=metadata.weight_only,
    )
