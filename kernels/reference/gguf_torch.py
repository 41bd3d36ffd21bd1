"""GGUF blocks decoded in torch: the reference of `kernels/unpack/gguf.py`. `gguf_types` describes the layouts."""

import torch
from torch import Tensor

from ..gguf_types import BLOCK_TYPES, IQ4_LEVELS, BlockType, Integers, Plane

_VALUES_AT_ONCE = 1 << 22  # which bounds the float32 temporaries


def _fields(blocks: Tensor, plane: Plane, count: int) -> Tensor:
    """The first `count` fields of each block, as int8 [blocks, count]."""
    fields = plane.skip + count
    per_byte = 8 // plane.bits
    size = max(fields // per_byte, plane.run)
    runs = blocks[:, plane.offset : plane.offset + size].unflatten(1, (-1, 1, plane.run))
    shifts = torch.arange(0, 8, plane.bits, dtype=torch.uint8, device=blocks.device)
    values = (runs >> shifts[:, None]) & (2**plane.bits - 1)
    return values.flatten(1)[:, plane.skip : fields].view(torch.int8)


def _integers(blocks: Tensor, integers: Integers, count: int) -> Tensor:
    values = _fields(blocks, integers.low, count)
    if integers.high is not None:
        values = values | (_fields(blocks, integers.high, count) << integers.low.bits)
    return values - integers.zero


def _six_bit_pairs(blocks: Tensor, offset: int) -> tuple[Tensor, Tensor]:
    scales, minimums, rest = blocks[:, offset : offset + 12].chunk(3, dim=1)
    return (
        torch.cat([scales & 63, (scales >> 6 << 4) | (rest & 15)], dim=1),
        torch.cat([minimums & 63, (minimums >> 6 << 4) | (rest >> 4)], dim=1),
    )


def _float16(blocks: Tensor, offset: int) -> Tensor:
    return blocks[:, offset : offset + 2].clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def has_finite_scales(packed: Tensor, type_name: str) -> bool:
    """Whether all the values in some contiguous bytes of blocks are finite, which only their float16s decide."""
    kind = BLOCK_TYPES[type_name]
    blocks = packed.view(torch.uint8).view(-1, kind.nbytes)
    offsets = (offset for offset in (kind.scale_offset, kind.minimum_offset) if offset is not None)
    return all(bool(_float16(blocks, offset).isfinite().all()) for offset in offsets)


def steps_and_offsets(blocks: Tensor, kind: BlockType) -> tuple[Tensor, Tensor | None]:
    """For uint8 blocks [B, bytes]: what each sub-block's codes are multiplied by, and what is then added, [B, subs]."""
    count = kind.values // kind.sub_block
    steps = _float16(blocks, kind.scale_offset)
    if kind.sub_scales is not None:
        steps = steps * _integers(blocks, kind.sub_scales, count)
    if kind.minimum_offset is None:
        return steps, None
    offsets = _float16(blocks, kind.minimum_offset)
    if kind.pairs_offset is not None:
        sub_scales, sub_minimums = _six_bit_pairs(blocks, kind.pairs_offset)
        return steps * sub_scales, -(offsets * sub_minimums)
    if kind.sub_minimums is not None:
        return steps, -(offsets * _integers(blocks, kind.sub_minimums, count))
    return steps, offsets


def _values(blocks: Tensor, kind: BlockType) -> Tensor:
    codes = _integers(blocks, kind.codes, kind.values)
    if kind.uses_levels:
        codes = torch.tensor(IQ4_LEVELS, dtype=torch.int8, device=blocks.device)[codes.int()]
    steps, offsets = steps_and_offsets(blocks, kind)
    values = codes.unflatten(1, (-1, kind.sub_block)) * steps[..., None]
    return values.flatten(1) if offsets is None else values.add_(offsets[..., None]).flatten(1)


def decode_gguf(packed: Tensor, type_name: str, width: int, dtype: torch.dtype) -> Tensor:
    """The matrix [N, width] that some contiguous bytes of GGUF blocks hold. A block may span two rows."""
    kind = BLOCK_TYPES[type_name]
    blocks = packed.view(torch.uint8).view(-1, kind.nbytes)
    out = blocks.new_empty((len(blocks), kind.values), dtype=dtype)
    step = _VALUES_AT_ONCE // kind.values
    for part, target in zip(blocks.split(step), out.split(step), strict=True):
        target.copy_(_values(part, kind))
    return out.view(-1, width)
