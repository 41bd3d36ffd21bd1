"""The layout of w4a8 and w6a8 weights, and their unpacking in torch.

A row of K codes starts with K/2 bytes that hold each code's low four bits, the even column in the low nibble. With
6 bits, K/4 bytes follow that hold each code's top two bits, the first column lowest.

A code stands for a level: its entry in a codebook of 16 for 4 bits, and `code - 32` for 6. Each group of columns has a
scale, e4m3 or float32. The int8 value is `level * scale`, rounded and clamped to 127 in size.
"""

import torch
from torch import Tensor

from ..encoding import decode

_CHUNK = 1 << 22  # values in a float32 temporary


def _plane(fields: Tensor, width: int) -> Tensor:
    """uint8 fields of `width` bits, packed into bytes with the first field lowest."""
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=fields.device)
    return (fields.unflatten(1, (-1, len(shifts))) << shifts).sum(2, dtype=torch.uint8)


def _fields(plane: Tensor, width: int) -> Tensor:
    """The inverse of `_plane`."""
    mask = (1 << width) - 1
    return torch.stack([(plane >> shift) & mask for shift in range(0, 8, width)], 2).flatten(1)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 codes [N, K] as int8 [N, K * bits / 8]."""
    nibbles = _plane(codes & 15, 4)
    return (nibbles if bits == 4 else torch.cat((nibbles, _plane(codes >> 4, 2)), 1)).view(torch.int8)


def _levels(packed: Tensor, codebook: Tensor | None) -> Tensor:
    if codebook is not None:
        codes = _fields(packed, 4)
        return codebook.index_select(0, codes.flatten().int()).view(codes.shape)
    nibbles, top_bits = packed.split(packed.shape[1] * 2 // 3, 1)
    return (_fields(nibbles, 4) | (_fields(top_bits, 2) << 4)).float().sub_(32)


def unpack_narrow(codes: Tensor, group_scales: Tensor, codebook: Tensor | None) -> Tensor:
    """int8 [N, K] from packed codes, their groups' scales and, for 4 bits, the codebook.

    `group_scales` is [N, groups], float32 or e4m3 bytes. A group is a multiple of 8 columns.
    """
    width = codes.shape[1] * 8 // (6 if codebook is None else 4)
    out = codes.new_empty((len(codes), width))
    step = max(1, _CHUNK // width)
    for start in range(0, len(codes), step):
        rows = slice(start, start + step)
        levels = _levels(codes[rows].view(torch.uint8), codebook).unflatten(1, (group_scales.shape[1], -1))
        out[rows] = levels.mul_(decode(group_scales[rows])[..., None]).round_().clamp_(-127, 127).flatten(1)
    return out
