"""Choosing the codes and group scales of w4a8 and w6a8.

Values come in groups, [..., group size], in units of their row's scale, so within about 127 in size. A code decodes to
a whole number, so the half-unit bin that a value lies in decides its nearest code. Tables hold the answer for every
e4m3 scale and bin, which makes it cheap to try several scales on each group.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.allocation import lasting_allocations
from ...kernels.encoding import decode, encode_e4m3

# Lloyd's algorithm on Gaussian groups of 16, alternating with the search over scales below.
_POSITIVE_LEVELS = (0.0499, 0.1522, 0.2607, 0.3741, 0.4988, 0.637, 0.7999, 1.0)
CODEBOOK = (*(-level for level in reversed(_POSITIVE_LEVELS)), *_POSITIVE_LEVELS)

_LEVELS = {4: CODEBOOK, 6: tuple(range(-32, 32))}
_FIRST_CODE = {4: 0, 6: 1}  # comfy-kitchen's quantizer never writes the 6-bit code 0, so neither does ours
_TRIED = {4: range(-1, 4), 6: range(4)}  # e4m3 steps from the scale that puts a group's largest on the top level
_SCALES = 127  # the finite, non-negative e4m3 bytes
_BINS = 512


class Rounded(NamedTuple):
    codes: Tensor  # uint8 [..., group size], not packed
    scales: Tensor  # e4m3 bytes [...]
    values: Tensor  # float32: the whole numbers that the codes decode to


class _Tables(NamedTuple):
    grid: Tensor  # [scales, codes]: what each code decodes to
    nearest_code: Tensor  # [scales * bins]
    nearest_value: Tensor  # [scales * bins]


@functools.cache
def _tables(bits: int, device: torch.device) -> _Tables:
    with torch.inference_mode(False), lasting_allocations():
        scales = decode(torch.arange(_SCALES, dtype=torch.uint8))
        grid = (scales[:, None] * torch.tensor(_LEVELS[bits], dtype=torch.float32)).round().clamp(-127, 127)
        centres = (torch.arange(_BINS) - _BINS // 2 + 0.5) / 2
        first = _FIRST_CODE[bits]
        codes = (centres[:, None] - grid[:, None, first:]).abs().argmin(2) + first
        tables = grid, codes.to(torch.uint8).flatten(), grid.gather(1, codes).flatten()
        return _Tables(*(table.to(device) for table in tables))


def _look_up(table: Tensor, scales: Tensor, bins: Tensor) -> Tensor:
    return table.index_select(0, (scales[..., None] * _BINS + bins).flatten()).view(bins.shape)


def _bins(groups: Tensor) -> Tensor:
    return (groups * 2).floor_().add_(_BINS // 2).nan_to_num_(0).clamp_(0, _BINS - 1).int()


def _scale_for_largest(groups: Tensor, bits: int) -> Tensor:
    return encode_e4m3(groups.abs().amax(-1).nan_to_num(0) / _LEVELS[bits][-1]).int()


def round_to_nearest(groups: Tensor, bits: int) -> Rounded:
    """For each group, the scale among those tried that leaves the least squared error, and the nearest codes."""
    tables, bins, centre = _tables(bits, groups.device), _bins(groups), _scale_for_largest(groups, bits)
    tried = torch.stack([centre + step for step in _TRIED[bits]], -1).clamp_(1, _SCALES - 1)
    errors = [_look_up(tables.nearest_value, each, bins).sub_(groups).square_().sum(-1) for each in tried.unbind(-1)]
    scales = tried.gather(-1, torch.stack(errors, -1).argmin(-1, keepdim=True))[..., 0]
    codes, values = (_look_up(table, scales, bins) for table in (tables.nearest_code, tables.nearest_value))
    return Rounded(codes, scales.to(torch.uint8), values)


def round_by_chance(groups: Tensor, bits: int, generator: torch.Generator) -> Rounded:
    """The smallest scales that clip nothing, and the code above or below each value, so that the mean is the value."""
    grid = _tables(bits, groups.device).grid
    scales = torch.searchsorted(grid[:, -1].contiguous(), groups.abs().amax(-1).clamp(max=127)).clamp_(1, _SCALES - 1)
    levels = grid[scales]
    above = torch.searchsorted(levels, groups.contiguous()).clamp_(_FIRST_CODE[bits] + 1, grid.shape[1] - 1)
    noise = torch.rand(groups.shape, generator=generator).to(groups.device)
    threshold = torch.lerp(levels.gather(-1, above - 1), levels.gather(-1, above), noise)
    codes = above - (groups <= threshold).long()
    return Rounded(codes.to(torch.uint8), scales.to(torch.uint8), levels.gather(-1, codes))
