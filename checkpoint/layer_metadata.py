"""What a file says about a layer: in its `comfy_quant` tensor, in the header, or in both."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import OctavoError, quoted
from ..quant.formats import NEEDS_OCTAVO
from .header import LimitError, check_tensor_count, json_object
from .reader import DAMAGED, TensorFile, raw_bytes

METADATA_PART = "comfy_quant"
HEADER_METADATA = "_quantization_metadata"
LARGEST_METADATA = 64 << 10
DEFAULT_ROTATION = 256

INT8_NAME, E4M3_NAME, E5M2_NAME, MXFP8_NAME = "int8_tensorwise", "float8_e4m3fn", "float8_e5m2", "mxfp8"
_FAMILIES = {
    **dict.fromkeys((INT8_NAME, "int8", "int8_rowwise", "int8_blockwise"), INT8_NAME),
    **{name + scaling: name for name in (E4M3_NAME, E5M2_NAME) for scaling in ("", "_rowwise", "_blockwise")},
    **dict.fromkeys((MXFP8_NAME, "hybrid_mxfp8"), MXFP8_NAME),
}
_SPELLINGS = {"quarot": "convrot", "quarot_groupsize": "convrot_groupsize"}
_SWITCHES = ("convrot", "full_precision_matrix_mult")
_SIZES = ("convrot_groupsize", "group_size")

RawMetadata = dict[str, Any]


class LayerMetadata(NamedTuple):
    """One layer's metadata, merged and in one spelling."""

    name: str | None  # the format as written
    family: str | None  # INT8, E4M3, E5M2 or MXFP8; None for any other, or none
    rotation: int
    block: int | None
    weight_only: bool
    raw: RawMetadata

    @property
    def blockwise(self) -> bool:
        return (self.name or "").endswith("_blockwise")


def metadata_tensor(metadata: RawMetadata) -> Tensor:
    return torch.tensor(list(json.dumps(metadata).encode()), dtype=torch.uint8)


def read_metadata(file: TensorFile, layer: str) -> RawMetadata | None:
    """A layer's `comfy_quant` JSON. It is empty if it is only a placeholder."""
    if (entry := file.entries.get(f"{layer}.{METADATA_PART}")) is None:
        return None
    if entry.nbytes > LARGEST_METADATA:
        raise file.error_for(layer, f"has metadata of {entry.nbytes} bytes; the limit is {LARGEST_METADATA}")
    text = bytes(raw_bytes(file.read(f"{layer}.{METADATA_PART}"))).rstrip(b"\0")
    try:
        return json_object(text) if text else {}
    except ValueError as error:
        raise file.error_for(layer, f"has bad JSON in its metadata: {error}") from None


def metadata_in_header(file: TensorFile) -> dict[str, RawMetadata]:
    """The layers' metadata in the header, by whatever names it uses."""
    all_metadata: dict[str, RawMetadata] = {}
    for text in dict.fromkeys(metadata.get(HEADER_METADATA, "{}") for metadata in file.shard_metadata):
        try:
            layers = json_object(text).get("layers", {})
            if not isinstance(layers, dict):
                raise ValueError('its "layers" is not an object')
            check_tensor_count(len(all_metadata) + len(layers))
            for name, metadata in layers.items():
                if not isinstance(metadata, dict | str) or len(json.dumps(metadata)) > LARGEST_METADATA:
                    raise ValueError(f"the entry {quoted(name)} is not an object of at most {LARGEST_METADATA} bytes")
                all_metadata[name] = {"format": metadata} if isinstance(metadata, str) else metadata
        except LimitError as error:
            raise error.error_for(file.path) from None
        except ValueError as error:
            raise OctavoError(f"{quoted(file.path)} has bad JSON in {HEADER_METADATA}: {error}. {DAMAGED}") from None
    return all_metadata


def match_name(name: str, layers: Collection[str]) -> str | None:
    """The layer that a header means by `name`, under any prefix."""
    parts = name.removesuffix(".weight").split(".")[-32:]
    endings = (".".join(parts[start:]) for start in range(len(parts)))
    return next((ending for ending in endings if ending in layers), None)


def _family(name: str | None) -> str | None:
    return _FAMILIES.get((name or "").removeprefix(NEEDS_OCTAVO))


def _is_valid(key: str, value: Any) -> bool:
    if key in _SWITCHES:
        return value in (True, False)
    return type(value) is int and value >= 0 if key in _SIZES else isinstance(value, str)


def merge_metadata(file: TensorFile, layer: str, *raws: RawMetadata | None) -> LayerMetadata:
    """Each source may leave things out, but no two may disagree."""
    found: dict[str, Any] = {}
    merged: RawMetadata = {}
    for raw in filter(None, raws):
        merged |= raw
        params = raw["params"] if isinstance(raw.get("params"), dict) else {}
        for spelling, value in (*raw.items(), *params.items()):
            key = _SPELLINGS.get(spelling, spelling)
            if key not in ("format", *_SWITCHES, *_SIZES) or value is None:
                continue
            if not _is_valid(key, value):
                raise file.error_for(layer, f"has the impossible {spelling} {quoted(value)} in its metadata")
            held = found.setdefault(key, value)
            if key == "full_precision_matrix_mult":
                found[key] = held or value
            elif held != value and not (key == "format" and _family(held) and _family(held) == _family(value)):
                raise file.error_for(
                    layer, f"has conflicting metadata: {key} is both {quoted(held)} and {quoted(value)}"
                )
            elif key == "format" and value.endswith("_blockwise"):
                found[key] = value
    rotation = found.get("convrot_groupsize", DEFAULT_ROTATION) if found.get("convrot") else 0
    if found.get("convrot") and not rotation:
        raise file.error_for(layer, "has the impossible rotation group size 0")
    name, weight_only = found.get("format"), bool(found.get("full_precision_matrix_mult"))
    return LayerMetadata(name, _family(name), rotation, found.get("group_size"), weight_only, merged)
