"""Rounding with error compensation (GPTQ): later columns of a weight take up the error of earlier ones."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.encoding import decode, rotate
from ..kernels.reference.unpack_narrow import pack_codes
from ..quant.formats import Narrow, Weight
from ..quant.formats.narrow_rounding import round_to_nearest

_DAMPING = 0.3  # of the mean channel power, for directions that the samples missed; 0.1 leaves 6% more error
_STAGES = 64  # columns are rounded in this many runs; one at a time gains nothing measurable, for 16x the launches
_CHUNK = 1 << 25  # values in a float32 temporary


def in_blocks(x: Tensor, blocks: int, width: int) -> Tensor:
    """[rows, K] as [blocks, rows, width], padded with zeros."""
    return F.pad(x, (0, blocks * width - x.shape[1])).unflatten(1, (blocks, width)).transpose(0, 1)


def _feedback(gram: Tensor, smooth: Tensor | None, group: int, run: int) -> Tensor | None:
    """[blocks, width, width]: how much of column i's error column j takes up, for i in an earlier run than j."""
    blocks, width, _ = gram.shape
    if smooth is not None:
        factors = in_blocks(smooth.float()[None], blocks, width)
        gram = gram * factors * factors.mT
    gram = rotate(rotate(gram, group).mT, group)
    gram = gram / gram.diagonal(dim1=1, dim2=2).mean() + _DAMPING * torch.eye(width, device=gram.device)
    # gram = upper @ upper.T. Dividing out upper's diagonal blocks leaves the block form of LDL^T.
    lower, failed = torch.linalg.cholesky_ex(gram.flip(1, 2))
    columns = lower.flip(1, 2).unflatten(2, (-1, run)).transpose(1, 2)  # [blocks, runs, width, run]
    diagonal = columns.unflatten(2, (-1, run)).diagonal(dim1=1, dim2=2).movedim(-1, 1)
    identity = torch.eye(run, device=gram.device).expand_as(diagonal)
    feedback = (columns @ torch.linalg.solve_triangular(diagonal, identity, upper=True)).transpose(1, 2).flatten(2)
    return None if bool(failed.any() | ~feedback.isfinite().all()) else feedback


def _targets(nearest: Weight, weight: Tensor, gram: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Some rows at a time: the smoothed and rotated values that the codes should stand for, in the Gram's blocks."""
    blocks, width, _ = gram.shape
    step = max(1, _CHUNK // (blocks * width))
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        values = weight[rows].float() if nearest.smooth is None else weight[rows].float() / nearest.smooth
        yield rows, in_blocks(rotate(values, nearest.format.rotation), blocks, width).contiguous()


def _runs(errors: Tensor, feedback: Tensor, run: int) -> Iterator[tuple[slice, Tensor]]:
    """Each run of columns, and the values that it should take to make up for the runs before it.

    `errors` starts as the targets. The caller subtracts what it rounded a run to, before it asks for the next.
    """
    for done in range(0, errors.shape[2], run):
        now = slice(done, done + run)
        yield now, torch.baddbmm(errors[..., now], errors[..., :done], feedback[:, :done, now])


def _joined(runs: list[Tensor], columns: int) -> Tensor:
    """Runs of [blocks, rows, run] as [rows, columns]."""
    return torch.cat(runs, 2).transpose(0, 1).flatten(1)[:, :columns]


def _with_new_codes(nearest: Weight, weight: Tensor, feedback: Tensor, run: int) -> Weight:
    codes = torch.empty_like(nearest.codes)
    for rows, errors in _targets(nearest, weight, feedback):
        scales = nearest.format.scales(nearest, rows)
        scales = scales.repeat_interleave(nearest.codes.shape[1] // scales.shape[1], 1)[:, : weight.shape[1]]
        scale = in_blocks(scales, *feedback.shape[:2]).clamp(min=torch.finfo(torch.float32).tiny)
        chosen = []
        for now, wanted in _runs(errors, feedback, run):
            chosen.append(nearest.format.encode(wanted / scale[..., now]))
            errors[..., now].addcmul_(decode(chosen[-1]), scale[..., now], value=-1)
        codes[rows] = _joined(chosen, weight.shape[1])
    return nearest._replace(codes=codes)


def _with_new_groups(format: Narrow, nearest: Weight, weight: Tensor, feedback: Tensor) -> Weight:
    """A run is one group, whose scale is chosen once its values have taken up the earlier errors."""
    row_scales, columns = format.scales(nearest), weight.shape[1]
    codes, group_scales = [], []
    for rows, errors in _targets(nearest, weight, feedback):
        errors /= row_scales[rows]
        chosen = []
        for now, wanted in _runs(errors, feedback, format.group_size):
            rounded = round_to_nearest(wanted, format.bits)
            errors[..., now] -= rounded.values
            chosen.append((rounded.codes, rounded.scales[..., None]))
        codes.append(pack_codes(_joined([run for run, _ in chosen], columns), format.bits))
        group_scales.append(_joined([scales for _, scales in chosen], columns // format.group_size))
    fitted = format.from_rounded(torch.cat(codes), row_scales, torch.cat(group_scales))
    return fitted._replace(smooth=nearest.smooth)


def compensate(nearest: Weight, weight: Tensor, gram: Tensor) -> Weight:
    """Choose new codes for `nearest`, the plain quantization of `weight`. Its format and its rows' scales stay.

    `gram` is the block diagonal of the input's `x.T @ x`, [blocks, width, width]. The blocks are worked side by side.
    If it is zero or not finite, `nearest` comes back.
    """
    format = nearest.format
    run = format.group_size if isinstance(format, Narrow) else max(1, gram.shape[1] // _STAGES)
    feedback = _feedback(gram.to(weight.device), nearest.smooth, format.rotation, run)
    if feedback is None:
        return nearest
    if isinstance(format, Narrow):
        return _with_new_groups(format, nearest, weight, feedback)
    return _with_new_codes(nearest, weight, feedback, run)
