"""The formats that are left to ComfyUI. It loads their parts in any shape, and fails only when it samples."""

from collections.abc import Mapping
from typing import Any

from ..errors import quoted
from ..kernels.encoding import round_up
from ..kernels.operands import NVFP4_BLOCK
from ..quant.formats.narrow import CODEBOOK_PART, GROUP_SCALES, ROW_SCALES
from .header import dtype_name
from .layer_metadata import DEFAULT_ROTATION, LayerMetadata
from .narrow import narrow_kind
from .raw_layer import RawLayer

_DEFAULT_GROUP = 16
_NARROW_BITS = (3, 4, 5, 6)
_WITH_A_CODEBOOK = (3, 4)
_REMEDY = "Download the file again, or quantize the float original."


def _fields(metadata: LayerMetadata) -> Mapping[str, Any]:
    params = metadata.raw.get("params")
    return {**(params if isinstance(params, dict) else {}), **metadata.raw}


def _need(layer: RawLayer, part: str, fits: bool, expected: object) -> None:
    if not fits:
        shape = list(layer.parts[part].shape)
        raise layer.error_for(f"has a {part} of shape {shape}, where {expected} is expected", _REMEDY)


def _need_values(layer: RawLayer, metadata: LayerMetadata, part: str, count: int) -> None:
    if part not in layer.parts:
        raise layer.error_for(f"is {quoted(metadata.name)} but its {part} is missing", _REMEDY)
    _need(layer, part, layer.parts[part].numel == count, f"a size of {count}")


def _check_rotation(layer: RawLayer, metadata: LayerMetadata, width: int) -> None:
    rotation = _fields(metadata).get("convrot_groupsize", DEFAULT_ROTATION)
    if not rotation or width % rotation:
        raise layer.error_for(f"has the impossible rotation group size {rotation} for {width} inputs", _REMEDY)


def _narrow_width(layer: RawLayer, metadata: LayerMetadata, rows: int, row_bytes: int) -> int:
    group, scales = _fields(metadata).get("group_size", _DEFAULT_GROUP), layer.parts[GROUP_SCALES].shape
    if group not in (4, 8) and (not group or group % 16):
        raise layer.error_for(f"has the impossible group size {group}", _REMEDY)
    width = scales[1] * group if len(scales) == 2 and scales[0] == rows else 0
    bits = next((bits for bits in _NARROW_BITS if bits * width == 8 * row_bytes), 0)
    _need(layer, GROUP_SCALES, bits > 0, f"a scale for each {group} values of its [{rows}, {row_bytes}] bytes")
    _need(layer, ROW_SCALES, layer.parts[ROW_SCALES].shape == (rows,), [rows])
    if CODEBOOK_PART in layer.parts or bits == 3:
        _need_values(layer, metadata, CODEBOOK_PART, 1 << bits)
        _need(layer, CODEBOOK_PART, bits in _WITH_A_CODEBOOK, "none")
        _need(layer, CODEBOOK_PART, len(layer.parts[CODEBOOK_PART].shape) == 1, [1 << bits])
    for part in (ROW_SCALES, CODEBOOK_PART):
        if part in layer.parts and not (dtype := layer.parts[part].dtype).is_floating_point:
            raise layer.error_for(f"has a {part} of {dtype_name(dtype)}, where floats are expected", _REMEDY)
    _check_rotation(layer, metadata, width)
    return width


def unpacked_shape(layer: RawLayer, metadata: LayerMetadata) -> tuple[int, int] | None:
    """The shape of a layer's values, if its format is a known one. Parts that do not fit each other are refused."""
    is_known = narrow_kind(metadata) or metadata.name in ("nvfp4", "convrot_w4a4")
    if not is_known or "num_experts" in _fields(metadata):
        return None
    codes = layer.parts["weight"]
    _need(layer, "weight", len(codes.shape) == 2 and codes.numel > 0, "a matrix")
    if codes.dtype.itemsize != 1:
        raise layer.error_for(f"is {quoted(metadata.name)} but its weight is {dtype_name(codes.dtype)}", _REMEDY)
    rows, row_bytes = codes.shape
    if narrow_kind(metadata):
        return rows, _narrow_width(layer, metadata, rows, row_bytes)
    width = 2 * row_bytes
    if metadata.name == "nvfp4":
        _need_values(layer, metadata, "weight_scale", round_up(rows, 128) * round_up(width // NVFP4_BLOCK, 4))
        _need_values(layer, metadata, "weight_scale_2", 1)
    else:
        _need_values(layer, metadata, "weight_scale", rows)
        _check_rotation(layer, metadata, width)
    return rows, width
