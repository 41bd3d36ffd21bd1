"""From a layer's tensors and tags, in any dialect, to one description of it. What is ambiguous is refused."""

import math
from collections.abc import Collection
from typing import Any

import torch

from ..errors import quoted
from ..kernels.encoding import MX_BLOCK, rotate
from ..quant.formats import NEEDS_OCTAVO, Format, Fp8, Int8, MxFp8
from ..quant.formats.int8 import LARGEST_GROUP
from .clues import CODE_DTYPES, MATRIX, SHORT_NAMES, Clues
from .header import DTYPES, Entry, dtype_name
from .mx import BlockScaled, swizzled_shape
from .stock import reads_legacy, stock_problem, tags_seen
from .stored import Foreign, Scaled, Stored
from .tags import E5M2, MXFP8, TAG, Tag, merge_tags, read_tag

FOREIGN_FORMATS = ("nvfp4", "convrot_w4a4", "asym_w4a8_int8", "w6a8_int8")
"""What ComfyUI is known to decode and Octavo does not, for use where there is no ComfyUI to ask."""

SCALES = ("weight_scale", "scale_weight", "weight_scale_inv", "SCB")
_SMOOTHING = ("weight_smooth", "pre_quant_scale", "hadanorm_sigma")
INPUT_SCALES = ("input_scale", "scale_input")  # our kernels scale each token as it comes
_KNOWN = {"weight", TAG, *SCALES, *_SMOOTHING, MATRIX, *INPUT_SCALES, "weight_scalar", "weight_format"}
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_E8M0 = DTYPES.get("F8_E8M0")
_DEFAULT_BLOCK = 128
_LARGEST_ROTATION = 4096  # files hold 128 or 256, and checking one takes its size cubed


def describe(clues: Clues, foreign_formats: Collection[str]) -> Stored:
    """`foreign_formats` are the ones that the host can be left to decode."""
    own_tag = read_tag(clues.file, clues.key)
    tag = merge_tags(clues.file, clues.key, own_tag, clues.header_tag)
    weight = clues.parts["weight"]
    common: dict[str, Any] = {"file": clues.file, "key": clues.key, "shape": weight.shape, "problems": []}
    stock_tags = tags_seen(clues, own_tag)
    if clues.header_key != clues.key and (own_tag is None or not clues.key.endswith(clues.header_key)):
        common["problems"].append("the header names it under another prefix than its tensors")
    if tag.name and not tag.family and tag.name not in foreign_formats:
        raise clues.refusal(
            f"has the unknown format {quoted(tag.name)}",
            "Update Octavo and ComfyUI, use the loader of the tool that made it, or quantize the float original.",
        )
    if weight.dtype in _FLOATS or not weight.numel:
        return _float(clues, tag, any(seen is not None for seen in stock_tags), common)
    common |= {"parts": tuple(clues.parts), "rounded": True, "plain": False}
    scale = clues.one_of(SCALES)
    if tag.name and (not tag.family or ("num_experts" in tag.raw and tag.name in CODE_DTYPES)):
        if clues.parts.keys() <= {"weight", TAG}:  # each format has its own names for them
            raise clues.refusal(f"is {quoted(tag.name)} but its scales are missing")
        return Foreign(**common, label=tag.name, host_tag=tag.raw)
    if own_tag == {} and not clues.header_tag and weight.dtype == torch.int8:
        raise clues.refusal("has int8 codes under a blank tag, so nothing says whether they are rotated")
    unknown = clues.parts.keys() - _KNOWN
    if clues.parts.keys() & _KNOWN == {"weight"}:  # in a file merely cast to fp8, a module may have other parameters
        unknown = {part for part in unknown if "scale" in part or "weight" in part}
        common["parts"] = ("weight",)
    if unknown:
        raise clues.refusal(f"is quantized and has a tensor {quoted(min(unknown))} whose meaning is unknown")
    codes = _code_dtype(clues, tag)
    if scale is None and (codes == torch.int8 or tag.family == MXFP8 or (tag.raw and not tag.name)):
        raise clues.refusal(f"holds {dtype_name(weight.dtype)} codes but its scale is missing")
    if scale is None and (tag.name or clues.parts.keys() & set(INPUT_SCALES)):
        raise clues.refusal("is marked as scaled fp8 but its scale is missing")
    if scale not in (None, "weight_scale") and not (scale == "scale_weight" and reads_legacy(clues)):
        common["problems"].append(f"its scale is named {scale}, which stock does not look for")
    common["weight_only"] = tag.weight_only or bool(clues.legacy and clues.legacy.numel == 2)
    in_mx_blocks = tag.family == MXFP8 or (not tag.name and scale and clues.parts[scale].dtype in (torch.uint8, _E8M0))
    layer = (
        _mx(clues, tag, codes, scale, common) if scale and in_mx_blocks else _scaled(clues, tag, codes, scale, common)
    )
    if (tag.name or "").startswith(NEEDS_OCTAVO) and not layer.smooth_part and layer.format != Fp8(per_row=True):
        raise clues.refusal(f"is tagged {quoted(tag.name)}, but its weight_smooth is missing")
    if problem := next(filter(None, (stock_problem(clues, layer, codes, seen) for seen in stock_tags)), None):
        layer.problems.append(problem)
    return layer


def _float(clues: Clues, tag: Tag, tagged: bool, common: dict[str, Any]) -> Stored:
    dtype = dtype_name(clues.parts["weight"].dtype)
    scale = clues.one_of(SCALES)
    if tag.name or tag.rotation or MATRIX in clues.parts:
        said = quoted(tag.name) if tag.name else "rotated"
        raise clues.refusal(f"is tagged as {said} but its weight is {dtype}, which may be values or codes")
    if scale and not (clues.parts[scale].dtype in _FLOATS and bool((clues.read(scale) == 1).all())):
        raise clues.refusal(f"has a {dtype} weight and a scale, and nothing says whether the scale was applied")
    if smoothing := clues.one_of(_SMOOTHING):
        raise clues.refusal(f"has a {dtype} weight and {smoothing}, and nothing says whether it was applied")
    if tagged:
        common["problems"].append("it is a float weight under a tag, which stock refuses or casts")
    return Stored(**common, parts=tuple(part for part in clues.parts if part in _KNOWN), label=dtype)


def _code_dtype(clues: Clues, tag: Tag) -> torch.dtype:
    """The dtype knows better than the tag which fp8 it is, and the tag what plain bytes are."""
    held = clues.parts["weight"].dtype
    said = CODE_DTYPES[tag.family] if tag.family else None
    if held == torch.uint8 and said is None and clues.legacy and "scale_weight" in clues.parts:
        said = torch.float8_e5m2 if clues.legacy.dtype == torch.float8_e5m2 else torch.float8_e4m3fn
    codes = said if held == torch.uint8 and said != torch.int8 else held
    if codes is None or codes not in SHORT_NAMES or (said and (said == torch.int8) != (codes == torch.int8)):
        tagged = f"the tag {quoted(tag.name)}" if tag.name else "no format tag"
        raise clues.refusal(f"has a {dtype_name(held)} weight and {tagged}, so nothing says what its bytes mean")
    if "weight_format" in clues.parts and bool(clues.read("weight_format").reshape(-1).view(torch.uint8).any()):
        raise clues.refusal("is bitsandbytes int8 in a tiled order (weight_format is not 0)")
    return codes


def _mx(clues: Clues, tag: Tag, codes: torch.dtype, scale: str, common: dict[str, Any]) -> Stored:
    shape, entry = common["shape"], clues.parts[scale]
    if codes != torch.float8_e4m3fn or len(shape) != 2 or entry.dtype not in (torch.uint8, _E8M0):
        found = f"a {dtype_name(codes)} weight of shape {list(shape)} and {dtype_name(entry.dtype)} scales"
        raise clues.refusal(f"has {found}, where MXFP8 is an e4m3 matrix with E8M0 scales")
    if tag.block not in (None, MX_BLOCK):
        raise clues.refusal(f"has the impossible group size {tag.block}: MXFP8's is {MX_BLOCK}")
    if tag.rotation or clues.one_of((*_SMOOTHING[1:], MATRIX)):
        raise clues.refusal("is MXFP8 with a rotation or smoothing that no known tool writes")
    swizzled, plain = swizzled_shape(shape), (shape[0], -(-shape[1] // MX_BLOCK))
    if entry.shape not in (swizzled, plain, (math.prod(swizzled),)):
        raise clues.refusal(f"has MXFP8 scales of shape {list(entry.shape)}, where {list(swizzled)} is expected")
    if entry.dtype == _E8M0:
        common["problems"].append("its scales are F8_E8M0, on which stock's dynamic VRAM reader fails")
    if len(entry.shape) == 1:
        common["problems"].append("its MXFP8 scales are flat, on which stock fails when it samples")
    order = True if len(entry.shape) == 1 else None if entry.shape == swizzled else False
    return BlockScaled(
        **common,
        label=MxFp8().precision,
        format=MxFp8(),
        scale_part=scale,
        smooth_part=_smooth_part(clues, shape[1]),
        grid=plain if order is False else swizzled,
        swizzled=order,
    )


def _smooth_part(clues: Clues, width: int) -> str | None:
    part = clues.one_of(_SMOOTHING)
    if part and (clues.parts[part].numel != width or clues.parts[part].dtype not in _FLOATS):
        raise clues.refusal(f"has {part} of shape {list(clues.parts[part].shape)}, not {width} floats")
    if part == "hadanorm_sigma" and MATRIX not in clues.parts:
        raise clues.refusal(f"has hadanorm_sigma, but the {MATRIX} that goes with it is missing")
    return part


def _grid(
    clues: Clues, tag: Tag, scale: Entry, rows: int, columns: int
) -> tuple[tuple[int, int], tuple[int, int] | None]:
    """The scales' 2-D shape, and the block that each covers unless they broadcast."""
    if scale.dtype not in _FLOATS:
        raise clues.refusal(f"has scales of dtype {dtype_name(scale.dtype)}, where floats are expected")
    sides = tuple(side for side in scale.shape if side != 1)
    if scale.numel == 1:
        return (1, 1), None
    if (
        sides == (rows,)
        and (scale.shape[0] == rows or rows != columns)
        and not (tag.blockwise and len(scale.shape) < 2)
    ):
        return (rows, 1), None
    if tag.blockwise or not tag.name:
        sizes = [_DEFAULT_BLOCK, 16, 32, 64, 256, 512] if tag.block is None else [tag.block] if tag.block else []
        for block in (block for size in sizes for block in ((size, size), (1, size))):
            grid = (-(-rows // block[0]), -(-columns // block[1]))
            flat = tag.blockwise and block[0] == sizes[0] and scale.shape == (math.prod(grid),)
            if scale.shape == grid or flat:
                return grid, block
    blocks = f" in groups of size {_DEFAULT_BLOCK if tag.block is None else tag.block}" if tag.blockwise else ""
    raise clues.refusal(
        f"has scales of shape {list(scale.shape)}, which do not fit a [{rows}, {columns}] weight{blocks}"
    )


def _is_power_of_4(size: int) -> bool:
    return size >= 4 and size & (size - 1) == 0 and size.bit_length() % 2 == 1


def _rotation(clues: Clues, tag: Tag, columns: int) -> tuple[int, bool]:
    """ConvRot's group, and whether the layer's own matrix applies instead. A tool that stores one uses no other."""
    if (entry := clues.parts.get(MATRIX)) is None:
        if tag.rotation and (not _is_power_of_4(tag.rotation) or columns % tag.rotation):
            raise clues.refusal(
                f"has the impossible rotation group size {tag.rotation}: it must be a power of 4 that divides {columns}"
            )
        return tag.rotation, False
    size = entry.shape[0] if entry.shape else 0
    if entry.shape != (size, size) or not 0 < size <= _LARGEST_ROTATION or columns % size or entry.dtype not in _FLOATS:
        shape = f"{list(entry.shape)} (the limit is {_LARGEST_ROTATION} a side)"
        raise clues.refusal(f"has a {MATRIX} of shape {shape}, which cannot rotate {columns} inputs")
    matrix, identity = clues.read(MATRIX).float(), torch.eye(size)
    if not torch.allclose(matrix @ matrix.T, identity, atol=0.02):
        raise clues.refusal(f"has a {MATRIX} that is not a rotation")
    is_convrot = _is_power_of_4(size) and torch.allclose(matrix, rotate(identity, size), atol=1e-3)
    return (size, False) if is_convrot else (0, True)


def _scaled(clues: Clues, tag: Tag, codes: torch.dtype, scale: str | None, common: dict[str, Any]) -> Stored:
    shape = common["shape"]
    rows, columns = shape[0] if shape else 1, math.prod(shape[1:])
    grid, block = _grid(clues, tag, clues.parts[scale], rows, columns) if scale else ((1, 1), None)
    rotation, by_matrix = _rotation(clues, tag, columns)
    smooth = _smooth_part(clues, columns)
    simple = len(shape) == 2 and not (block or by_matrix)
    format: Format | None = None
    if simple and codes == torch.int8 and rotation <= LARGEST_GROUP:
        format = Int8(rotation, per_tensor=grid == (1, 1))
    elif simple and codes == torch.float8_e4m3fn and not rotation:
        format = Fp8(per_row=grid != (1, 1))
    is_hosts = simple and codes == torch.float8_e5m2 and grid == (1, 1) and not (rotation or smooth)
    scaling = "_blockwise" if block else "_rotated" if rotation or by_matrix else "" if grid == (1, 1) else "_per_row"
    common["plain"] = scale is None and not (rotation or by_matrix or smooth)
    return Scaled(
        **common,
        label=format.precision if format else SHORT_NAMES[codes] + scaling,
        format=format,
        # No card multiplies e5m2 by e5m2, and ComfyUI fails if it is let to try.
        host_tag={"format": E5M2, "full_precision_matrix_mult": True} if is_hosts else None,
        code_dtype=codes,
        scale_part=scale,
        grid=grid,
        block=block,
        rotation=rotation,
        rotated_by_matrix=by_matrix,
        smooth_part=smooth,
    )
