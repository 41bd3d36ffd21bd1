"""From a layer's tensors and metadata, in any dialect, to one description of it. What is ambiguous is refused.

One file may mix dialects, and scales may be of any float dtype. Beside ComfyUI's own, they are known by:

- Unscaled fp8: the dtype alone. Legacy scaled fp8: `scale_weight`, and a top-level `scaled_fp8`.
- INT8-Fast: `convrot` or `quarot` in metadata that has no `format`.
- Row-wise and block-wise int8 or fp8: the format's name. Blocks are `group_size` a side, and become int8 by rows.
- `hybrid_mxfp8`: the format's name. Its `weight_scalar` is not used.
- bitsandbytes int8: `SCB`, with a `weight_format` of 0.
- QuaRot and HadaNorm: `quarot_hadamard` and `hadanorm_sigma`. They are rounded again, unless the matrix is ConvRot's.
- Codes without metadata: the dtype and a scale. They are taken as not rotated.
- A float weight under metadata that is empty or all zeros is a plain float layer.
"""

import math
from collections.abc import Collection
from typing import Any

import torch

from ..errors import quoted
from ..kernels.encoding import MX_BLOCK, rotate
from ..quant.formats import BY_DISK_NAME, NEEDS_OCTAVO, Format, Fp8, Int8, MxFp8
from ..quant.formats.int8 import LARGEST_GROUP
from .foreign import unpacked_shape
from .header import DTYPES, Entry, dtype_name
from .layer_metadata import E5M2_NAME, METADATA_PART, MXFP8_NAME, LayerMetadata, merge_metadata, read_metadata
from .mx import BlockScaled, swizzled_shape
from .narrow import CORRECTION, describe_narrow, narrow_kind
from .raw_layer import CODE_DTYPES, MATRIX, SHORT_NAMES, RawLayer
from .stock import OTHER_PREFIX, REFUSED_FORMAT, metadata_seen, reads_legacy, stock_problem
from .stored import Foreign, Native, Scaled, Stored

FOREIGN_FORMATS = ("nvfp4", "convrot_w4a4", "asym_w4a8_int8", "w6a8_int8")
"""What ComfyUI is known to decode and Octavo may not, for use where there is no ComfyUI to ask."""

SCALES = ("weight_scale", "scale_weight", "weight_scale_inv", "SCB")
_SMOOTHING = ("weight_smooth", "pre_quant_scale", "hadanorm_sigma")
INPUT_SCALES = ("input_scale", "scale_input")  # our kernels scale each token as it comes
_KNOWN = {"weight", METADATA_PART, *SCALES, *_SMOOTHING, MATRIX, *INPUT_SCALES, "weight_scalar", "weight_format"}
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_E8M0 = DTYPES.get("F8_E8M0")
_DEFAULT_BLOCK = 128
_LARGEST_ROTATION = 4096  # files hold 128 or 256, and checking one takes its size cubed


def describe(raw_layer: RawLayer, foreign_formats: Collection[str]) -> Stored:
    """`foreign_formats` are the ones that the host can be left to decode."""
    own_metadata = read_metadata(raw_layer.file, raw_layer.key)
    metadata = merge_metadata(raw_layer.file, raw_layer.key, own_metadata, raw_layer.header_metadata)
    weight = raw_layer.parts["weight"]
    common: dict[str, Any] = {"file": raw_layer.file, "key": raw_layer.key, "shape": weight.shape, "problems": []}
    seen_by_stock = metadata_seen(raw_layer, own_metadata)
    if raw_layer.header_key != raw_layer.key and (
        own_metadata is None or not raw_layer.key.endswith(raw_layer.header_key)
    ):
        common["problems"].append(OTHER_PREFIX)
    if narrow := describe_narrow(raw_layer, metadata, common):
        return narrow
    if narrow_kind(metadata) and metadata.name not in foreign_formats:
        unpacked_shape(raw_layer, metadata)  # damage is not cured by an update
        raise raw_layer.error_for(
            f"is a variant of {quoted(metadata.name)} that neither Octavo nor this ComfyUI runs",
            "Update ComfyUI, or quantize the float original.",
        )
    if not metadata.family and (native := _native(raw_layer, metadata, common)):
        return native
    if metadata.name and not metadata.family and metadata.name not in foreign_formats:
        raise raw_layer.error_for(
            f"has the unknown format {quoted(metadata.name)}",
            "Update Octavo and ComfyUI, use the loader of the tool that made it, or quantize the float original.",
        )
    if weight.dtype in _FLOATS or not weight.numel:
        return _float(raw_layer, metadata, any(seen is not None for seen in seen_by_stock), common)
    common |= {"parts": tuple(raw_layer.parts), "rounded": True, "plain": False}
    scale = raw_layer.one_of(SCALES)
    if metadata.name and (not metadata.family or ("num_experts" in metadata.raw and metadata.name in CODE_DTYPES)):
        if raw_layer.parts.keys() <= {"weight", METADATA_PART}:  # each format has its own names for them
            raise raw_layer.error_for(f"is {quoted(metadata.name)} but its scales are missing")
        if CORRECTION in raw_layer.parts:
            raise raw_layer.error_for(f"has a {CORRECTION}, which Octavo cannot apply and ComfyUI 0.33 ignores")
        unpacked = unpacked_shape(raw_layer, metadata)
        return Foreign(**common, label=metadata.name, host_metadata=metadata.raw, unpacked=unpacked)
    if own_metadata == {} and not raw_layer.header_metadata and weight.dtype == torch.int8:
        raise raw_layer.error_for("has int8 codes under blank metadata, so nothing says whether they are rotated")
    unknown = raw_layer.parts.keys() - _KNOWN
    if raw_layer.parts.keys() & _KNOWN == {
        "weight"
    }:  # in a file merely cast to fp8, a module may have other parameters
        unknown = {part for part in unknown if "scale" in part or "weight" in part}
        common["parts"] = ("weight",)
    if unknown:
        raise raw_layer.error_for(f"is quantized and has a tensor {quoted(min(unknown))} whose meaning is unknown")
    codes = _code_dtype(raw_layer, metadata)
    if scale is None and (codes == torch.int8 or metadata.family == MXFP8_NAME or (metadata.raw and not metadata.name)):
        raise raw_layer.error_for(f"holds {dtype_name(weight.dtype)} codes but its scale is missing")
    if scale is None and (metadata.name or raw_layer.parts.keys() & set(INPUT_SCALES)):
        raise raw_layer.error_for("is marked as scaled fp8 but its scale is missing")
    if scale not in (None, "weight_scale") and not (scale == "scale_weight" and reads_legacy(raw_layer)):
        common["problems"].append(f"its scale is named {scale}, which stock does not look for")
    common["weight_only"] = metadata.weight_only or bool(raw_layer.legacy and raw_layer.legacy.numel == 2)
    in_mx_blocks = metadata.family == MXFP8_NAME or (
        not metadata.name and scale and raw_layer.parts[scale].dtype in (torch.uint8, _E8M0)
    )
    layer = (
        _mx(raw_layer, metadata, codes, scale, common)
        if scale and in_mx_blocks
        else _scaled(raw_layer, metadata, codes, scale, common)
    )
    if (metadata.name or "").startswith(NEEDS_OCTAVO) and not layer.smooth_part and layer.format != Fp8(per_row=True):
        raise raw_layer.error_for(f"is marked as {quoted(metadata.name)}, but its weight_smooth is missing")
    if problem := next(filter(None, (stock_problem(raw_layer, layer, codes, seen) for seen in seen_by_stock)), None):
        layer.problems.append(problem)
    return layer


def _native(raw_layer: RawLayer, metadata: LayerMetadata, common: dict[str, Any]) -> Stored | None:
    """A layer in a registered format other than those whose dialects this file knows."""
    kind = BY_DISK_NAME.get((metadata.name or "").removeprefix(NEEDS_OCTAVO))
    weight, scale = raw_layer.parts["weight"], raw_layer.parts.get("weight_scale")
    if kind is None or scale is None or weight.dtype != kind.disk_dtype or len(weight.shape) != 2:
        return None
    if (format := kind.from_metadata(metadata.raw, scale.numel == 1)) is None:
        return None
    smooth_part = _smooth_part(raw_layer, weight.shape[1])
    if smooth_part or not format.stock:
        common["problems"].append(f"{REFUSED_FORMAT} {quoted(metadata.name)}")
    common |= {"parts": tuple(raw_layer.parts), "rounded": True, "plain": False, "weight_only": metadata.weight_only}
    return Native(**common, label=format.precision, format=format, smooth_part=smooth_part)


def _float(raw_layer: RawLayer, metadata: LayerMetadata, labelled: bool, common: dict[str, Any]) -> Stored:
    dtype = dtype_name(raw_layer.parts["weight"].dtype)
    scale = raw_layer.one_of(SCALES)
    if metadata.name or metadata.rotation or MATRIX in raw_layer.parts:
        said = quoted(metadata.name) if metadata.name else "rotated"
        raise raw_layer.error_for(f"is marked as {said} but its weight is {dtype}, which may be values or codes")
    if scale and not (raw_layer.parts[scale].dtype in _FLOATS and bool((raw_layer.read(scale) == 1).all())):
        raise raw_layer.error_for(f"has a {dtype} weight and a scale, and nothing says whether the scale was applied")
    if smoothing := raw_layer.one_of(_SMOOTHING):
        raise raw_layer.error_for(f"has a {dtype} weight and {smoothing}, and nothing says whether it was applied")
    if labelled:
        common["problems"].append("it is a float weight with quantization metadata, which stock refuses or casts")
    return Stored(**common, parts=tuple(part for part in raw_layer.parts if part in _KNOWN), label=dtype)


def _code_dtype(raw_layer: RawLayer, metadata: LayerMetadata) -> torch.dtype:
    """What the weight's bytes are. An fp8 tensor's dtype overrides the metadata; for uint8, the metadata decides."""
    held = raw_layer.parts["weight"].dtype
    said = CODE_DTYPES[metadata.family] if metadata.family else None
    if held == torch.uint8 and said is None and raw_layer.legacy and "scale_weight" in raw_layer.parts:
        said = torch.float8_e5m2 if raw_layer.legacy.dtype == torch.float8_e5m2 else torch.float8_e4m3fn
    codes = said if held == torch.uint8 and said != torch.int8 else held
    if codes is None or codes not in SHORT_NAMES or (said and (said == torch.int8) != (codes == torch.int8)):
        labelled = f"the format {quoted(metadata.name)}" if metadata.name else "no format in its metadata"
        raise raw_layer.error_for(
            f"has a {dtype_name(held)} weight and {labelled}, so nothing says what its bytes mean"
        )
    if "weight_format" in raw_layer.parts and bool(raw_layer.read("weight_format").reshape(-1).view(torch.uint8).any()):
        raise raw_layer.error_for("is bitsandbytes int8 in a tiled order (weight_format is not 0)")
    return codes


def _mx(raw_layer: RawLayer, metadata: LayerMetadata, codes: torch.dtype, scale: str, common: dict[str, Any]) -> Stored:
    shape, entry = common["shape"], raw_layer.parts[scale]
    if codes != torch.float8_e4m3fn or len(shape) != 2 or entry.dtype not in (torch.uint8, _E8M0):
        found = f"a {dtype_name(codes)} weight of shape {list(shape)} and {dtype_name(entry.dtype)} scales"
        raise raw_layer.error_for(f"has {found}, where MXFP8 is an e4m3 matrix with E8M0 scales")
    if metadata.block not in (None, MX_BLOCK):
        raise raw_layer.error_for(f"has the impossible group size {metadata.block}: MXFP8's is {MX_BLOCK}")
    if metadata.rotation or raw_layer.one_of((*_SMOOTHING[1:], MATRIX)):
        raise raw_layer.error_for("is MXFP8 with a rotation or smoothing that no known tool writes")
    swizzled, plain = swizzled_shape(shape), (shape[0], -(-shape[1] // MX_BLOCK))
    if entry.shape not in (swizzled, plain, (math.prod(swizzled),)):
        raise raw_layer.error_for(f"has MXFP8 scales of shape {list(entry.shape)}, where {list(swizzled)} is expected")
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
        smooth_part=_smooth_part(raw_layer, shape[1]),
        grid=plain if order is False else swizzled,
        swizzled=order,
    )


def _smooth_part(raw_layer: RawLayer, width: int) -> str | None:
    part = raw_layer.one_of(_SMOOTHING)
    if part and (raw_layer.parts[part].numel != width or raw_layer.parts[part].dtype not in _FLOATS):
        raise raw_layer.error_for(f"has {part} of shape {list(raw_layer.parts[part].shape)}, not {width} floats")
    if part == "hadanorm_sigma" and MATRIX not in raw_layer.parts:
        raise raw_layer.error_for(f"has hadanorm_sigma, but the {MATRIX} that goes with it is missing")
    return part


def _grid(
    raw_layer: RawLayer, metadata: LayerMetadata, scale: Entry, rows: int, columns: int
) -> tuple[tuple[int, int], tuple[int, int] | None]:
    """The scales' 2-D shape, and the block that each covers unless they broadcast."""
    if scale.dtype not in _FLOATS:
        raise raw_layer.error_for(f"has scales of dtype {dtype_name(scale.dtype)}, where floats are expected")
    sides = tuple(side for side in scale.shape if side != 1)
    if scale.numel == 1:
        return (1, 1), None
    if (
        sides == (rows,)
        and (scale.shape[0] == rows or rows != columns)
        and not (metadata.blockwise and len(scale.shape) < 2)
    ):
        return (rows, 1), None
    if metadata.blockwise or not metadata.name:
        sizes = (
            [_DEFAULT_BLOCK, 16, 32, 64, 256, 512]
            if metadata.block is None
            else [metadata.block]
            if metadata.block
            else []
        )
        for block in (block for size in sizes for block in ((size, size), (1, size))):
            grid = (-(-rows // block[0]), -(-columns // block[1]))
            flat = metadata.blockwise and block[0] == sizes[0] and scale.shape == (math.prod(grid),)
            if scale.shape == grid or flat:
                return grid, block
    blocks = (
        f" in groups of size {_DEFAULT_BLOCK if metadata.block is None else metadata.block}"
        if metadata.blockwise
        else ""
    )
    raise raw_layer.error_for(
        f"has scales of shape {list(scale.shape)}, which do not fit a [{rows}, {columns}] weight{blocks}"
    )


def _is_power_of_4(size: int) -> bool:
    return size >= 4 and size & (size - 1) == 0 and size.bit_length() % 2 == 1


def _rotation(raw_layer: RawLayer, metadata: LayerMetadata, columns: int) -> tuple[int, bool]:
    """ConvRot's group, and whether the layer's own matrix applies instead. A tool that stores one uses no other."""
    if (entry := raw_layer.parts.get(MATRIX)) is None:
        if metadata.rotation and (not _is_power_of_4(metadata.rotation) or columns % metadata.rotation):
            raise raw_layer.error_for(
                f"has the impossible rotation group size {metadata.rotation}: "
                f"it must be a power of 4 that divides {columns}"
            )
        return metadata.rotation, False
    size = entry.shape[0] if entry.shape else 0
    if entry.shape != (size, size) or not 0 < size <= _LARGEST_ROTATION or columns % size or entry.dtype not in _FLOATS:
        shape = f"{list(entry.shape)} (the limit is {_LARGEST_ROTATION} a side)"
        raise raw_layer.error_for(f"has a {MATRIX} of shape {shape}, which cannot rotate {columns} inputs")
    matrix, identity = raw_layer.read(MATRIX).float(), torch.eye(size)
    if not torch.allclose(matrix @ matrix.T, identity, atol=0.02):
        raise raw_layer.error_for(f"has a {MATRIX} that is not a rotation")
    is_convrot = _is_power_of_4(size) and torch.allclose(matrix, rotate(identity, size), atol=1e-3)
    return (size, False) if is_convrot else (0, True)


def _scaled(
    raw_layer: RawLayer, metadata: LayerMetadata, codes: torch.dtype, scale: str | None, common: dict[str, Any]
) -> Stored:
    shape = common["shape"]
    rows, columns = shape[0] if shape else 1, math.prod(shape[1:])
    grid, block = _grid(raw_layer, metadata, raw_layer.parts[scale], rows, columns) if scale else ((1, 1), None)
    rotation, by_matrix = _rotation(raw_layer, metadata, columns)
    smooth = _smooth_part(raw_layer, columns)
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
        # No GPU multiplies e5m2 by e5m2, and ComfyUI fails if it is let to try.
        host_metadata={"format": E5M2_NAME, "full_precision_matrix_mult": True} if is_hosts else None,
        code_dtype=codes,
        scale_part=scale,
        grid=grid,
        block=block,
        rotation=rotation,
        rotated_by_matrix=by_matrix,
        smooth_part=smooth,
    )
