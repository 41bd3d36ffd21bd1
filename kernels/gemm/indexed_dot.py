"""One chosen entry from each row of `a @ b.T`, without the full matmul. `indexed_dot_torch` is the reference."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference.indexed_dot_torch import result_length

_BLOCK_ROWS = 8
_BLOCK_K = 256


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # From exp, which every target has. Near zero 1 - exp cancels, so the series takes over.
    decay = tl.exp(-2 * tl.abs(x))
    far = (1 - decay) / (1 + decay)
    square = x * x
    near = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(tl.abs(x) < 0.125, near, tl.where(x < 0, -far, far))


@triton.jit(do_not_specialize=["length", "a_rows", "b_rows", "shift"])
def octavo_indexed_dot(
    a: tl.tensor, b: tl.tensor, index: tl.tensor, valid: tl.tensor, out: tl.tensor,
    length: tl.tensor, a_rows: tl.tensor, b_rows: tl.tensor, K: tl.tensor,
    a_stride: tl.tensor, a_step: tl.tensor, b_stride: tl.tensor, b_step: tl.tensor,
    shift: tl.tensor, softcap: tl.tensor,
    NEGATE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    # One program sums whole rows. Without atomics the result is deterministic, and the cap needs no second pass.
    slot = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    wanted = slot < length
    row = slot
    if valid is not None:
        row = tl.load(valid + slot, mask=wanted, other=0).to(tl.int64)
    in_range = wanted & (row >= 0) & (row < a_rows - shift)
    other = tl.load(index + row + shift, mask=in_range, other=0).to(tl.int64)
    in_range = in_range & (other >= 0) & (other < b_rows)

    sums = tl.zeros((BLOCK_ROWS, BLOCK_K), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = (start + tl.arange(0, BLOCK_K)).to(tl.int64)[None, :]
        mask = in_range[:, None] & (k < K)
        left = tl.load(a + row[:, None] * a_stride + k * a_step, mask=mask, other=0)
        right = tl.load(b + other[:, None] * b_stride + k * b_step, mask=mask, other=0)
        sums += left.to(tl.float32) * right.to(tl.float32)
    dots = tl.sum(sums, 1)
    if softcap is not None:
        dots = softcap * _tanh(dots / softcap)
    if NEGATE:
        dots = -dots
    tl.store(out + slot, tl.where(in_range, dots, float("nan")), mask=wanted)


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
    out = a.new_empty(length, dtype=torch.float32)
    if not length:
        return out
    index = index.contiguous()
    valid = None if valid is None else valid.contiguous()
    softcap = None if softcap is None else float(softcap)
    grid = (triton.cdiv(length, _BLOCK_ROWS),)
    with torch.cuda.device_of(a):
        octavo_indexed_dot[grid](
            a, b, index, valid, out,
            length, len(a), len(b), a.shape[1],
            *a.stride(), *b.stride(),
            shift, softcap,
            negate, _BLOCK_ROWS, _BLOCK_K,
        )  # fmt: skip
    return out
