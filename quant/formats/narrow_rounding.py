"""Choosing the codes and group scales of w4a8 and w6a8.

Values come in groups, [..., group size], in units of their row's scale, so within about 127 in size. A code decodes to
a whole number, so the half-unit bin that a value lies in decides its nearest code. Tables hold the answer for every
e4m3 scale and bin, which makes it cheap to try several scales on each group.
"""

import functools
from collections.abc import Callable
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
_CLIPPING_COST = 32  # against variance, when rounding by chance: a clipped value is biased


class Rounded(NamedTuple):
    codes: Tensor  # uint8 [..., group size], not packed
    scales: Tensor  # e4m3 bytes [...]
    values: Tensor  # float32: the whole numbers that the codes decode to


class _Tables(NamedTuple):
    grid: Tensor  # [scales, codes]: what each code decodes to
    nearest_code: Tensor  # [scales * bins]
    nearest_value: Tensor  # [scales * bins]
    code_below: Tensor  # [scales * bins]: never the last code, so that there is one above it


@functools.cache
def _tables(bits: int, device: torch.device) -> _Tables:
    with torch.inference_mode(False), lasting_allocations():
        scales = decode(torch.arange(_SCALES, dtype=torch.uint8))
        grid = (scales[:, None] * torch.tensor(_LEVELS[bits], dtype=torch.float32)).round().clamp(-127, 127)
        centres = (torch.arange(_BINS) - _BINS // 2 + 0.5) / 2
        first = _FIRST_CODE[bits]
        codes = (centres[:, None] - grid[:, None, first:]).abs().argmin(2) + first
        below = ((grid[:, None] < centres[:, None]).sum(2) - 1).clamp(first, grid.shape[1] - 2)
        tables = grid, codes.byte().flatten(), grid.gather(1, codes).flatten(), below.byte().flatten()
        return _Tables(*(table.to(device) for table in tables))


def _look_up(table: Tensor, scales: Tensor, bins: Tensor) -> Tensor:
    return table.index_select(0, (scales[..., None] * _BINS + bins).flatten()).view(bins.shape)


def _bins(groups: Tensor) -> Tensor:
    return (groups * 2).floor_().add_(_BINS // 2).nan_to_num_(0).clamp_(0, _BINS - 1).int()


def _best_scales(groups: Tensor, bits: int, errors: Callable[[Tensor], Tensor]) -> Tensor:
    """For each group, the scale among those tried with the least sum of `errors(scales)`."""
    centre = encode_e4m3(groups.abs().amax(-1).nan_to_num(0) / _LEVELS[bits][-1]).int()
    tried = torch.stack([centre + step for step in _TRIED[bits]], -1).clamp_(1, _SCALES - 1)
    sums = torch.stack([errors(scales).sum(-1) for scales in tried.unbind(-1)], -1)
    return tried.gather(-1, sums.argmin(-1, keepdim=True))[..., 0]


def round_to_nearest(groups: Tensor, bits: int) -> Rounded:
    """The nearest codes, under the scales that leave the least squared error."""
    tables, bins = _tables(bits, groups.device), _bins(groups)
    scales = _best_scales(groups, bits, lambda each: _look_up(tables.nearest_value, each, bins).sub_(groups).square_())
    codes, values = (_look_up(table, scales, bins) for table in (tables.nearest_code, tables.nearest_value))
    return Rounded(codes, scales.to(torch.uint8), values)


def round_by_chance(groups: Tensor, bits: int, generator: torch.Generator) -> Rounded:
    """The code below or above each value, by chance, so that the mean is the value.

    The scales leave the least variance. Values that lay on a grid before a small change mostly find that grid again.
    """
    tables, bins = _tables(bits, groups.device), _bins(groups)

    def neighbours(scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        code = _look_up(tables.code_below, scales, bins).int()
        place = scales[..., None] * tables.grid.shape[1] + code
        return code, tables.grid.flatten()[place], tables.grid.flatten()[place + 1]

    def errors(scales: Tensor) -> Tensor:
        _, below, above = neighbours(scales)
        reached = groups.clamp(below, above)
        return (reached - below) * (above - reached) + _CLIPPING_COST * (groups - reached).square()

    scales = _best_scales(groups, bits, errors)
    code, below, above = neighbours(scales)
    up = groups > torch.lerp(below, above, torch.rand(groups.shape, generator=generator).to(groups.device))
    return Rounded((code + up).to(torch.uint8), scales.to(torch.uint8), torch.where(up, above, below))
