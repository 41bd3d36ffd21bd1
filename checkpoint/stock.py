"""What stock ComfyUI makes of a layer."""

import torch

from ..errors import quoted
from .header import dtype_name
from .layer_metadata import DEFAULT_ROTATION, E4M3_NAME, HEADER_METADATA, INT8_NAME, RawMetadata
from .raw_layer import CODE_DTYPES, MATRIX, RawLayer
from .stored import Scaled, Stored

NO_METADATA = "a stock loader finds no metadata for it, and takes its codes for values"
NO_INT8_METADATA = "it has no metadata, so stock takes its codes for values and Octavo takes them as not rotated"
REFUSED_FORMAT = "stock refuses the format"  # followed by its name
OTHER_PREFIX = "the header names it under another prefix than its tensors"


def reads_legacy(raw_layer: RawLayer) -> bool:
    """Whether stock ComfyUI heeds the file's `scaled_fp8` marker."""
    return raw_layer.legacy is not None and HEADER_METADATA not in raw_layer.file.metadata


def metadata_seen(raw_layer: RawLayer, own_metadata: RawMetadata | None) -> list[RawMetadata | None]:
    """The metadata that each stock loader goes by. Only Load Diffusion Model tries the header without the prefix."""
    if "scale_weight" in raw_layer.parts and reads_legacy(raw_layer):
        return [{"format": E4M3_NAME}]
    if raw_layer.header_metadata is None or not raw_layer.key.endswith(raw_layer.header_key):
        return [own_metadata]
    return (
        [raw_layer.header_metadata]
        if raw_layer.header_key == raw_layer.key
        else [raw_layer.header_metadata, own_metadata]
    )


def _rotation(raw: RawMetadata) -> int:
    fields = {**(raw["params"] if isinstance(raw.get("params"), dict) else {}), **raw}
    rotated = raw.get("format") == INT8_NAME and fields.get("convrot")
    return fields.get("convrot_groupsize", DEFAULT_ROTATION) if rotated else 0


def stock_problem(raw_layer: RawLayer, layer: Stored, codes: torch.dtype, metadata: RawMetadata | None) -> str | None:
    """What goes wrong when stock ComfyUI, which sees only `metadata`, reads a quantized layer."""
    if metadata is None:
        if codes == torch.int8 and not (raw_layer.header_metadata or MATRIX in raw_layer.parts):
            return NO_INT8_METADATA
        return None if layer.plain else NO_METADATA
    name = metadata.get("format")
    if name not in CODE_DTYPES:
        return f"{REFUSED_FORMAT} {quoted(name)}" if name else "its metadata names no format, which stock refuses"
    if raw_layer.parts["weight"].dtype != CODE_DTYPES[name]:
        held = dtype_name(raw_layer.parts["weight"].dtype)
        return f"its weight is stored as {held}, and stock converts it as numbers to {name}"
    if layer.smooth_part:
        return f"stock ignores its {layer.smooth_part}"
    if not isinstance(layer, Scaled):
        return None
    if layer.rotated_by_matrix or layer.rotation != _rotation(metadata):
        return f"stock ignores its {MATRIX}" if MATRIX in raw_layer.parts else "stock does not see its rotation"
    if len(layer.shape) != 2:
        return "stock applies scales only to Linear layers"
    if layer.scale_part and layer.grid != (1, 1):
        shape = raw_layer.parts[layer.scale_part].shape
        if layer.block or name != INT8_NAME or shape != layer.grid:
            return "the shape of its scales makes stock fail or misread it, at the latest under a LoRA"
    return None
