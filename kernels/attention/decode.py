"""One new token's attention to a cache of keys and values, with its Q/K norm, its RoPE and its entry in the cache.

The position is read on the GPU, so the same launches serve every token. The cached tokens are split among a fixed
number of programs for each key head, and a second kernel merges their partial softmaxes.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..convert import dot16
from ..launch import launch
from ..operands import HeadOps, KeyValueCache

_SPLITS = 16
_TILE_BYTES = 16384  # of keys, and as much again of values
_LOWEST = tl.constexpr(-1e30)  # finite, so that a split without tokens gives no NaN


@dataclass(frozen=True)
class Spec:
    dim: int
    group: int  # query heads for each key head
    padded_group: int
    tile: int  # tokens
    splits: int
    window: int
    query_eps: float | None  # None for no norm
    key_eps: float | None
    gain_offset: float
    scale: float


@triton.jit
def _rotated(starts: tl.tensor, gain: tl.tensor, rope: tl.tensor, EPS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The heads that begin at the pointers `starts` [heads, 1], after the norm, the gain and RoPE."""
    HALF: tl.constexpr = S.dim // 2
    columns = tl.arange(0, S.dim)[None, :]
    pairs = columns % HALF
    first, second = tl.load(starts + pairs).to(tl.float32), tl.load(starts + HALF + pairs).to(tl.float32)
    if EPS is not None:
        factor = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] * (0.5 / S.dim) + EPS)
        first *= factor * (tl.load(gain + pairs).to(tl.float32) + S.gain_offset)
        second *= factor * (tl.load(gain + HALF + pairs).to(tl.float32) + S.gain_offset)
    row = rope + 4 * pairs + 2 * (columns // HALF)
    return first * tl.load(row) + second * tl.load(row + 1)


@triton.jit
def octavo_attend_token(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    position: tl.tensor,
    rope: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    sums: tl.tensor,
    weights: tl.tensor,
    head_stride: tl.int32,
    token_stride: tl.int32,
    S: tl.constexpr,
) -> None:
    head, split = tl.program_id(0), tl.program_id(1)
    dtype = keys.dtype.element_ty
    place, matrices = tl.load(position), rope + tl.load(position + 1) * (2 * S.dim)
    members, columns = tl.arange(0, S.padded_group), tl.arange(0, S.dim)[None, :]
    query_heads = head * S.group + tl.minimum(members, S.group - 1)
    queries = _rotated(q + query_heads[:, None] * S.dim, query_gain, matrices, S.query_eps, S).to(dtype)
    cached = head.to(tl.int64) * head_stride + columns

    highest = tl.full((S.padded_group,), _LOWEST, tl.float32)
    total = tl.zeros((S.padded_group,), tl.float32)
    output = tl.zeros((S.padded_group, S.dim), tl.float32)
    if split == S.splits - 1:  # it has the fewest cached tokens, so it takes the new one, which no program reads back
        start = head * S.dim + tl.zeros((1, 1), tl.int32)
        key, value = _rotated(k + start, key_gain, matrices, S.key_eps, S).to(dtype), tl.load(v + start + columns)
        tl.store(keys + cached + place * token_stride, key)
        tl.store(values + cached + place * token_stride, value)
        highest = tl.sum(queries.to(tl.float32) * key.to(tl.float32), 1) * S.scale
        total += 1.0
        output += value.to(tl.float32)

    oldest = tl.maximum(place + 1 - S.window, 0) if S.window else 0
    for first in range(oldest + split * S.tile, place, S.splits * S.tile):
        tokens = first + tl.arange(0, S.tile)
        places = cached + tl.minimum(tokens, place - 1)[:, None] * token_stride
        tile_keys, tile_values = tl.load(keys + places), tl.load(values + places)
        scores = tl.where(tokens[None, :] < place, dot16(queries, tile_keys.T, None) * S.scale, _LOWEST)
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        decay, shares = tl.exp(highest - new_highest), tl.exp(scores - new_highest[:, None])
        output = dot16(shares.to(dtype), tile_values, output * decay[:, None])
        total, highest = total * decay + tl.sum(shares, 1), new_highest

    parts, is_real = query_heads * S.splits + split, members < S.group
    tl.store(sums + parts[:, None] * S.dim + columns, output, is_real[:, None])
    tl.store(weights + 2 * parts, highest, is_real)
    tl.store(weights + 2 * parts + 1, total, is_real)


@triton.jit
def octavo_merge_splits(sums: tl.tensor, weights: tl.tensor, out: tl.tensor, S: tl.constexpr) -> None:
    head, columns = tl.program_id(0), tl.arange(0, S.dim)
    parts = head * S.splits + tl.arange(0, S.splits)
    highest = tl.load(weights + 2 * parts)
    decay = tl.exp(highest - tl.max(highest, 0))
    output = tl.sum(tl.load(sums + parts[:, None] * S.dim + columns[None, :]) * decay[:, None], 0)
    tl.store(out + head * S.dim + columns, output / tl.sum(tl.load(weights + 2 * parts + 1) * decay, 0))


def _fits(q: Tensor, k: Tensor, v: Tensor, cache: KeyValueCache, query_ops: HeadOps, key_ops: HeadOps) -> bool:
    keys, values, rope = cache.keys, cache.values, query_ops.rope
    key_heads, _, dim = keys.shape
    if dim < 16 or dim & (dim - 1) or keys.stride() != values.stride() or keys.stride(2) != 1:
        return False
    if not k.shape == v.shape == (1, key_heads * dim) or len(q) != 1 or q.shape[1] % k.shape[1]:
        return False
    if rope is None or rope is not key_ops.rope or rope.shape[1:] != (1, dim // 2, 2, 2) or not rope.is_contiguous():
        return False
    return query_ops.gain_offset == key_ops.gain_offset and all(
        ops.split_half and ops.norm_width == (0 if ops.gain is None else len(ops.gain)) and ops.norm_width in (0, dim)
        for ops in (query_ops, key_ops)
    )


def attend_token(q: Tensor, k: Tensor, v: Tensor, cache: KeyValueCache, query_ops: HeadOps, key_ops: HeadOps) -> Tensor:
    """Put a token's key and value in the cache, and return its attention to the cache up to itself, shaped like q.

    q is [1, heads * dim], and k and v are [1, key heads * dim], all dense and of the cache's dtype.
    Both `HeadOps` have the same RoPE matrices, in halves, for every position. Each may have a norm with a gain.
    """
    if not _fits(q, k, v, cache, query_ops, key_ops):
        raise ValueError(f"Queries {tuple(q.shape)} and their operations do not fit a cache {tuple(cache.keys.shape)}.")
    key_heads, _, dim = cache.keys.shape
    heads = q.shape[1] // dim
    spec = Spec(
        dim=dim,
        group=heads // key_heads,
        padded_group=max(16, triton.next_power_of_2(heads // key_heads)),
        tile=max(16, min(64, _TILE_BYTES // (dim * q.element_size()))),
        splits=_SPLITS,
        window=cache.window,
        query_eps=query_ops.eps if query_ops.norm_width else None,
        key_eps=key_ops.eps if key_ops.norm_width else None,
        gain_offset=query_ops.gain_offset,
        scale=dim**-0.5,
    )
    sums, weights = (q.new_empty((heads, _SPLITS, width), dtype=torch.float32) for width in (dim, 2))
    out, strides = q.new_empty(q.shape), cache.keys.stride()[:2]
    args = (q, k, v, cache.keys, cache.values, cache.position, query_ops.rope, query_ops.gain, key_ops.gain)
    grid, warps = (key_heads, _SPLITS), 8 if dim > 128 else 4
    launch(
        octavo_attend_token, q.device, grid, *args, sums, weights, *strides, spec=spec, num_warps=warps, num_stages=2
    )
    launch(octavo_merge_splits, q.device, (heads, 1), sums, weights, out, spec=spec, num_warps=2)
    return out
