"""Rounding with error compensation (GPTQ): later columns of a weight take up the error of earlier ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.encoding import decode, rotate
from ..quant.formats import Weight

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


def compensate(nearest: Weight, weight: Tensor, gram: Tensor) -> Weight:
    """Choose new codes for `nearest`, the plain quantization of `weight`. Its format and scales stay.

    `gram` is the block diagonal of the input's `x.T @ x`, [blocks, width, width]. The blocks are worked side by side.
    If it is zero or not finite, `nearest` comes back.
    """
    blocks, width, _ = gram.shape
    run = max(1, width // _STAGES)
    feedback = _feedback(gram.to(weight.device), nearest.smooth, nearest.format.rotation, run)
    if feedback is None:
        return nearest
    codes = torch.empty_like(nearest.codes)
    step = max(1, _CHUNK // (blocks * width))
    for start in range(0, len(weight), step):
        part = slice(start, start + step)
        values = weight[part].float() if nearest.smooth is None else weight[part].float() / nearest.smooth
        # Each run of `errors` holds the weights until it is rounded.
        errors = in_blocks(rotate(values, nearest.format.rotation), blocks, width).contiguous()
        scales = nearest.format.scales(nearest, part)
        scales = scales.repeat_interleave(nearest.codes.shape[1] // scales.shape[1], 1)[:, : weight.shape[1]]
        scale = in_blocks(scales, blocks, width).clamp(min=torch.finfo(torch.float32).tiny)
        chosen = []
        for done in range(0, width, run):
            now = slice(done, done + run)
            wanted = torch.baddbmm(errors[..., now], errors[..., :done], feedback[:, :done, now])
            chosen.append(nearest.format.encode(wanted / scale[..., now]))
            errors[..., now].addcmul_(decode(chosen[-1]), scale[..., now], value=-1)
        codes[part] = torch.cat(chosen, 2).transpose(0, 1).flatten(1)[:, : weight.shape[1]]
    return nearest._replace(codes=codes)
