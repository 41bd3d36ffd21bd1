"""RMS norm and rotary position embedding of queries and keys, in one pass and in place."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from . import torch_ops
from .launch import launch, vector


@dataclass(frozen=True)
class Spec:
    heads: int
    padded_heads: int
    dim: int
    q_stride: int
    k_stride: int
    per_head: bool
    eps: float


@triton.jit
def _turn(row: tl.tensor, gain: tl.tensor, rope: tl.tensor, S: tl.constexpr) -> None:
    heads, columns = tl.arange(0, S.padded_heads)[:, None], tl.arange(0, S.dim)[None, :]
    places, inside = heads * S.dim + columns, heads < S.heads
    x = tl.load(row + places, inside, 0.0).to(tl.float32)
    power = tl.sum(x * x, 1)[:, None]
    if S.per_head:
        x *= tl.rsqrt(power * (1.0 / S.dim) + S.eps) * tl.load(gain + columns).to(tl.float32)
    else:
        x *= tl.rsqrt(tl.sum(power) * (1.0 / (S.heads * S.dim)) + S.eps) * tl.load(gain + places, inside, 0.0).to(
            tl.float32
        )
    even, odd = tl.split(tl.reshape(x, (S.padded_heads, S.dim // 2, 2)))
    matrices = rope + tl.arange(0, S.dim // 2)[None, :] * 4
    first = even * tl.load(matrices) + odd * tl.load(matrices + 1)
    second = even * tl.load(matrices + 2) + odd * tl.load(matrices + 3)
    tl.store(row + places, tl.reshape(tl.join(first, second), (S.padded_heads, S.dim)), inside)


@triton.jit
def octavo_norm_rope(
    q: tl.tensor, k: tl.tensor, q_gain: tl.tensor, k_gain: tl.tensor, rope: tl.tensor, S: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    _turn(q + token * S.q_stride, q_gain, rope + token * (2 * S.dim), S)
    _turn(k + token * S.k_stride, k_gain, rope + token * (2 * S.dim), S)


def norm_rope_(q: Tensor, k: Tensor, q_gain: Tensor, k_gain: Tensor, eps: float, rope: Tensor) -> None:
    """RMS-normalise q and k [T, heads * D] over runs as long as their gains, then turn each pair, in place.

    `rope` is float32 [T, D / 2, 2, 2]: a matrix for each pair of a head.
    """
    (tokens, width), dim, run = q.shape, 2 * rope.shape[1], q_gain.shape[0]
    if k.shape != q.shape or rope.shape[0] != tokens or k_gain.shape[0] != run or width % dim:
        raise ValueError(f"q {tuple(q.shape)}, k {tuple(k.shape)} and rope {tuple(rope.shape)} do not belong together.")
    if dim & (dim - 1) or run not in (dim, width) or q.stride(1) != 1 or k.stride(1) != 1:
        torch_ops.norm_rope_(q, k, q_gain, k_gain, eps, rope)
        return
    spec = Spec(width // dim, triton.next_power_of_2(width // dim), dim, q.stride(0), k.stride(0), run == dim, eps)
    launch(octavo_norm_rope, q.device, (tokens, 1), q, k, vector(q_gain), vector(k_gain), vector(rope), spec=spec)
