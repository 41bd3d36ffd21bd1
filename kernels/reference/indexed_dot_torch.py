"""The indexed dot's torch reference, and the checks that it shares with the kernel."""

import torch
from torch import Tensor

from ...errors import OctavoError

_CHUNK = 1 << 22  # values in a float32 temporary


def result_length(a: Tensor, b: Tensor, index: Tensor, valid: Tensor | None, shift: int, softcap: float | None) -> int:
    """Check `indexed_dot`'s arguments, as far as is possible without a device sync, and return its output's length."""
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1] or not len(b):
        raise OctavoError(f"indexed_dot needs a [M, K] and b [N > 0, K], not {list(a.shape)} and {list(b.shape)}.")
    if index.shape != a.shape[:1]:
        raise OctavoError(f"indexed_dot needs one index for each of a's {len(a)} rows, not {list(index.shape)}.")
    lists = (index,) if valid is None else (index, valid)
    if any(t.ndim != 1 or t.dtype not in (torch.int32, torch.int64) for t in lists):
        raise OctavoError("indexed_dot needs index and valid to be int32 or int64 vectors. For a mask, use nonzero().")
    if any(t.device != a.device for t in (b, *lists)):
        raise OctavoError(f"indexed_dot needs every tensor on a's device, {a.device}.")
    if shift < 0 or not (softcap is None or softcap > 0):
        raise OctavoError(f"indexed_dot needs shift >= 0 and softcap > 0, not {shift} and {softcap}.")
    return max(0, len(a) - shift) if valid is None else len(valid)


def indexed_dot(
    a: Tensor,
    b: Tensor,
    index: Tensor,
    valid: Tensor | None = None,
    shift: int = 0,
    negate: bool = False,
    softcap: float | None = None,
) -> Tensor:
    """For each row r of a, the dot product `a[r] . b[index[r + shift]]`, accumulated in float32.

    a [M, K] and b [N, K] are floats with any strides. `index` [M] holds row numbers of b, and `valid` [V] the rows r to
    compute; both are int32 or int64. Returns float32 [V], or without `valid`, [M - shift] for r = 0, 1, and so on.

    `softcap` turns a product d into `softcap * tanh(d / softcap)`, and `negate` then flips its sign. A row or an index
    out of range gives NaN. `shift=1, negate=True` gives the target-logit term of a language model's cross-entropy.
    """
    length = result_length(a, b, index, valid, shift, softcap)
    rows = torch.arange(length, device=a.device) if valid is None else valid.long()
    dots = torch.full((length,), torch.nan, device=a.device)
    if len(a) <= shift:
        return dots
    step = max(1, _CHUNK // max(1, a.shape[1]))
    for part, out in zip(rows.split(step), dots.split(step), strict=True):
        row = part.clamp(0, len(a) - shift - 1)
        named = index[row + shift]
        other = named.clamp(0, len(b) - 1)
        out.copy_(torch.where((row == part) & (other == named), (a[row].float() * b[other].float()).sum(1), out))
    if softcap is not None:
        dots = softcap * torch.tanh(dots / softcap)
    return -dots if negate else dots
