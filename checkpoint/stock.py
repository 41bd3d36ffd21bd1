"""What stock ComfyUI makes of a layer."""

import torch

from ..errors import quoted
from .clues import CODE_DTYPES, MATRIX, Clues
from .header import dtype_name
from .stored import Scaled, Stored
from .tags import DEFAULT_ROTATION, E4M3, HEADER_TAGS, INT8, RawTag


def reads_legacy(clues: Clues) -> bool:
    """Whether it heeds the file's `scaled_fp8` marker."""
    return clues.legacy is not None and HEADER_TAGS not in clues.file.metadata


def tags_seen(clues: Clues, own_tag: RawTag | None) -> list[RawTag | None]:
    """The one tag that each of its loaders goes by. Only Load Diffusion Model tries the header without the prefix."""
    if "scale_weight" in clues.parts and reads_legacy(clues):
        return [{"format": E4M3}]
    if clues.header_tag is None or not clues.key.endswith(clues.header_key):
        return [own_tag]
    return [clues.header_tag] if clues.header_key == clues.key else [clues.header_tag, own_tag]


def _rotation(raw: RawTag) -> int:
    fields = {**(raw["params"] if isinstance(raw.get("params"), dict) else {}), **raw}
    rotated = raw.get("format") == INT8 and fields.get("convrot")
    return fields.get("convrot_groupsize", DEFAULT_ROTATION) if rotated else 0


def stock_problem(clues: Clues, layer: Stored, codes: torch.dtype, tag: RawTag | None) -> str | None:
    """What goes wrong when stock ComfyUI, which sees only `tag`, reads a quantized layer."""
    if tag is None:
        if codes == torch.int8 and not (clues.header_tag or MATRIX in clues.parts):
            return "it has no tag, so stock takes its codes for values and Octavo takes them as not rotated"
        return None if layer.plain else "a stock loader finds no tag for it, and takes its codes for values"
    name = tag.get("format")
    if name not in CODE_DTYPES:
        return f"stock refuses the format {quoted(name)}" if name else "its tag names no format, which stock refuses"
    if clues.parts["weight"].dtype != CODE_DTYPES[name]:
        held = dtype_name(clues.parts["weight"].dtype)
        return f"its weight is stored as {held}, and stock converts it as numbers to {name}"
    if layer.smooth_part:
        return f"stock ignores its {layer.smooth_part}"
    if not isinstance(layer, Scaled):
        return None
    if layer.rotated_by_matrix or layer.rotation != _rotation(tag):
        return f"stock ignores its {MATRIX}" if MATRIX in clues.parts else "stock does not see its rotation"
    if len(layer.shape) != 2:
        return "stock applies scales only to Linear layers"
    if layer.scale_part and layer.grid != (1, 1):
        shape = clues.parts[layer.scale_part].shape
        if layer.block or name != INT8 or shape != layer.grid:
            return "the shape of its scales makes stock fail or misread it, at the latest under a LoRA"
    return None
