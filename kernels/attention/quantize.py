"""Quantizing queries, keys and values for 8-bit attention.

Three steps shrink the range that the codes must cover, and none changes the attention. The keys' mean is subtracted,
which moves all of a query's scores alike. A channel that is large in the keys and small in the queries, or the
reverse, is balanced between them. Both are then rotated. Values are centred and scaled by channel, which
the output undoes.

The keys' mean and each tile's scale must be known first, so this cannot share the pass that does the norm and RoPE.
"""

from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..convert import largest, to_int8
from ..launch import launch
from ..quantize.rotate import rotate
from . import codes
from .codes import Keys, Queries
from .softmax import (
    BALANCE,
    KEY_MEAN,
    KEY_TILE,
    STATISTICS,
    SUM_BITS,
    SUM_TERMS,
    SUM_ZERO,
    VALUE_MEAN,
    VALUE_RANGE,
    in_operand_order,
)

_GROUP, _SAMPLED = tl.constexpr(codes.ROTATION_GROUP), tl.constexpr(codes.SAMPLED_TOKENS)
_NARROWEST, _LOWEST_BIAS = tl.constexpr(codes.NARROWEST_CHANNEL), tl.constexpr(codes.LOWEST_BIAS)
_LOG2_E, _BALANCE_FLOOR = tl.constexpr(codes.LOG2_E), tl.constexpr(codes.BALANCE_FLOOR)
_QUERY_ROWS = tl.constexpr(32)


@dataclass(frozen=True)
class Spec:
    dim: int


@triton.jit
def _head(x: tl.tensor, strides: tl.tuple, heads: tl.tensor) -> tl.tensor:
    """The start of this program's head. The grid's second axis counts the heads of all batches."""
    index = tl.program_id(1).to(tl.int64)
    return x + index // heads * strides[0] + index % heads * strides[1]


@triton.jit
def _load(head: tl.tensor, stride: tl.tensor, tokens: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.load(head + tokens.to(tl.int64)[:, None] * stride + tl.arange(0, S.dim)[None, :]).to(tl.float32)


@triton.jit
def _rotated(x: tl.tensor, HELD: tl.constexpr) -> tl.tensor:
    """Float32 rows, rounded to the 16-bit dtype HELD and rotated."""
    return tl.reshape(rotate(tl.reshape(x, (x.shape[0] * x.shape[1],)), _GROUP, HELD), x.shape)


@triton.jit
def _statistic(statistics: tl.tensor, key_head: tl.tensor, ROW: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Where one of a head's statistics is, as a row of pointers."""
    return statistics + (key_head * STATISTICS + ROW) * S.dim + tl.arange(0, S.dim)[None, :]


@triton.jit
def _tile_scale(x: tl.tensor, LEAST: tl.constexpr) -> tl.tensor:
    size = largest(tl.reshape(x, (x.shape[0] * x.shape[1],), can_reorder=True), 0)
    return tl.where(size < LEAST, LEAST, size) / 127  # unlike `maximum`, this keeps a NaN


@triton.jit
def _floored_power(x: tl.tensor) -> tl.tensor:
    """Each channel's share of the average power, plus the floor."""
    power = tl.sum(x * x, 0)
    return power / (tl.sum(power) / x.shape[1] + 1e-30) + _BALANCE_FLOOR


@triton.jit(do_not_specialize=["heads", "count", "repeat", "queries"])
def octavo_attention_statistics(
    q: tl.tensor,
    q_batch_stride: tl.int64,
    q_head_stride: tl.int64,
    q_stride: tl.int64,
    k: tl.tensor,
    k_batch_stride: tl.int64,
    k_head_stride: tl.int64,
    k_stride: tl.int64,
    v: tl.tensor,
    v_batch_stride: tl.int64,
    v_head_stride: tl.int64,
    v_stride: tl.int64,
    heads: tl.int32,
    count: tl.int32,
    repeat: tl.int32,
    queries: tl.int32,
    statistics: tl.tensor,
    S: tl.constexpr,
) -> None:
    head, samples = tl.program_id(1), tl.arange(0, _SAMPLED).to(tl.int64)
    tokens = (2 * samples + 1) * count // (2 * _SAMPLED)
    keys = _load(_head(k, (k_batch_stride, k_head_stride), heads), k_stride, tokens, S)
    key_mean = tl.sum(keys, 0)[None, :] / _SAMPLED
    tl.store(_statistic(statistics, head, KEY_MEAN, S), key_mean)

    # The query heads that share these keys take turns.
    first_head = _head(q, (q_batch_stride, q_head_stride * repeat), heads)
    query_heads = first_head + (samples % repeat * q_head_stride)[:, None]
    sample = _load(query_heads, q_stride, (2 * samples + 1) * queries // (2 * _SAMPLED), S)
    balance = tl.sqrt(tl.sqrt(_floored_power(keys - key_mean) / _floored_power(sample)))
    tl.store(_statistic(statistics, head, BALANCE, S), balance[None, :])

    values = _load(_head(v, (v_batch_stride, v_head_stride), heads), v_stride, tokens, S)
    mean = tl.sum(values, 0)[None, :] / _SAMPLED
    ranges = tl.max(tl.abs(values - mean), 0)
    least = tl.sum(ranges) * (_NARROWEST / S.dim)
    tl.store(_statistic(statistics, head, VALUE_MEAN, S), mean)
    ranges = tl.where(least > 1e-20, tl.maximum(ranges, least), 1.0)
    tl.store(_statistic(statistics, head, VALUE_RANGE, S), ranges[None, :])


@triton.jit(do_not_specialize=["heads", "count", "repeat"])
def octavo_quantize_queries(
    q: tl.tensor,
    batch_stride: tl.int64,
    head_stride: tl.int64,
    stride: tl.int64,
    heads: tl.int32,
    count: tl.int32,
    statistics: tl.tensor,
    repeat: tl.int32,
    factor: tl.float32,
    out: tl.tensor,
    scales: tl.tensor,
    S: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * _QUERY_ROWS + tl.arange(0, _QUERY_ROWS)
    x = _load(_head(q, (batch_stride, head_stride), heads), stride, tl.minimum(tokens, count - 1), S)
    x = _rotated(x * tl.load(_statistic(statistics, tl.program_id(1) // repeat, BALANCE, S)), q.dtype.element_ty)
    # In two steps: a rotated row of 128 lies in lanes that are not adjacent, which Triton 3.6 reduces wrongly.
    size = largest(tl.reshape(x, (_QUERY_ROWS, S.dim // _GROUP, _GROUP)), 2)
    size = largest(size, 1)
    scale = tl.where(size < 1e-20, 1e-20, size) / 127
    rows = tl.program_id(1).to(tl.int64) * count + tokens
    places = rows[:, None] * S.dim + tl.arange(0, S.dim)[None, :]
    tl.store(out + places, to_int8(x * (1 / scale)[:, None]), tokens[:, None] < count)
    tl.store(scales + rows, scale * factor, tokens < count)


@triton.jit(do_not_specialize=["heads", "count", "mask_stride"])
def octavo_quantize_keys(
    k: tl.tensor,
    batch_stride: tl.int64,
    head_stride: tl.int64,
    stride: tl.int64,
    heads: tl.int32,
    count: tl.int32,
    statistics: tl.tensor,
    mask: tl.tensor,
    mask_stride: tl.int32,
    out: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    S: tl.constexpr,
) -> None:
    tile = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    slots, channels = tl.arange(0, KEY_TILE), tl.arange(0, S.dim)
    tokens = tl.program_id(0) * KEY_TILE + slots
    # The last key fills up its tile, which leaves the tile's range as it is.
    keys = _load(_head(k, (batch_stride, head_stride), heads), stride, tl.minimum(tokens, count - 1), S)
    keys -= tl.load(_statistic(statistics, tl.program_id(1), KEY_MEAN, S))
    keys = _rotated(keys * (1 / tl.load(_statistic(statistics, tl.program_id(1), BALANCE, S))), k.dtype.element_ty)
    scale = _tile_scale(keys, 1e-10)
    tl.store(out + tile * KEY_TILE * S.dim + (slots[:, None] * S.dim + channels[None, :]), to_int8(keys * (1 / scale)))
    tl.store(scales + 2 * tile, scale)

    if tl.program_id(1) % heads == 0:
        batch = tl.program_id(1) // heads
        added = tl.zeros((KEY_TILE,), tl.float32)
        if mask is not None:
            added = tl.load(mask + batch * mask_stride + tokens, tokens < count, 0.0)
            added = tl.where((added < _LOWEST_BIAS) & (added > -float("inf")), _LOWEST_BIAS, added) * _LOG2_E
        tl.store(bias + batch * tl.num_programs(0) * KEY_TILE + tokens, tl.where(tokens < count, added, -float("inf")))


@triton.jit
def _store_sums(out: tl.tensor, places: tl.tensor, sums: tl.tensor) -> None:
    if out.dtype.element_ty == tl.int32:
        tl.store(out + places, sums + SUM_BITS)
    else:
        low = sums & 0x3FFF  # a sum is 128 times a number of 15 bits, so each part fits bfloat16's 8
        term = tl.arange(0, SUM_TERMS)[None, :]
        parts = tl.where(term == 0, (sums - low)[:, None], tl.where(term == 1, low[:, None], 0)).to(tl.float32)
        tl.store(out + places[:, None] * SUM_TERMS + term, tl.where(term == 2, SUM_ZERO, parts))


@triton.jit(do_not_specialize=["heads", "count"])
def octavo_quantize_values(
    v: tl.tensor,
    batch_stride: tl.int64,
    head_stride: tl.int64,
    stride: tl.int64,
    heads: tl.int32,
    count: tl.int32,
    statistics: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    sums: tl.tensor,
    S: tl.constexpr,
) -> None:
    """It runs after the keys' kernel, whose scale it reads."""
    tile = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    slots, channels = tl.arange(0, KEY_TILE), tl.arange(0, S.dim)
    tokens = tl.minimum(tl.program_id(0) * KEY_TILE + in_operand_order(slots), count - 1)
    values = _load(_head(v, (batch_stride, head_stride), heads), stride, tokens, S)
    values -= tl.load(_statistic(statistics, tl.program_id(1), VALUE_MEAN, S))
    values *= 1 / tl.load(_statistic(statistics, tl.program_id(1), VALUE_RANGE, S))
    scale = _tile_scale(values, 2.0**-16)
    rounded = to_int8(values * (1 / scale))
    tl.store(out + tile * KEY_TILE * S.dim + (slots[:, None] + channels[None, :] * KEY_TILE), rounded)
    _store_sums(sums, tile * S.dim + channels, tl.sum(rounded.to(tl.int32), 0) * 128)
    key_scale = tl.load(scales + 2 * tile)
    tl.store(scales + 2 * tile + 1, scale + 0.0 * key_scale)  # a key that is not finite spoils the output


def _strided(x: Tensor) -> tuple[Tensor, int, int, int]:
    x = x if x.stride(3) == 1 else x.contiguous()
    return x, x.stride(0), x.stride(1), x.stride(2)


def sample_statistics(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """q is 16-bit [B, H, T, D], and k and v are [B, G, keys, D], for D in `HEAD_SIZES` and a G that divides H.

    Returns float32 [B, G, 4, D]: the keys' mean, the factor that multiplies queries and divides keys, and the values'
    mean and range.
    """
    batch, heads, count, dim = k.shape
    out = k.new_empty((batch, heads, STATISTICS.value, dim), dtype=torch.float32)
    args = (*_strided(q), *_strided(k), *_strided(v), heads, count, q.shape[1] // heads, q.shape[2], out)
    launch(octavo_attention_statistics, k.device, (1, batch * heads), *args, spec=Spec(dim), num_warps=8)
    return out


def quantize_queries(q: Tensor, statistics: Tensor, scale: float) -> Queries:
    """`scale` multiplies the scores, and must be positive."""
    batch, heads, count, dim = q.shape
    out = Queries(q.new_empty(q.shape, dtype=torch.int8), q.new_empty(q.shape[:3], dtype=torch.float32))
    grid = (triton.cdiv(count, _QUERY_ROWS.value), batch * heads)
    args = (*_strided(q), heads, count, statistics, heads // statistics.shape[1], scale * codes.LOG2_E, *out)
    launch(octavo_quantize_queries, q.device, grid, *args, spec=Spec(dim), num_warps=4)
    return out


def quantize_keys(k: Tensor, v: Tensor, statistics: Tensor, mask: Tensor | None, sums_in_terms: bool) -> Keys:
    """`mask` is float32 [B or 1, keys] with dense rows, and is added to the scores.

    The sums are int32 [B, G, N, D]. With `sums_in_terms` they are bfloat16 [B, G, N, D, 16]: terms that add up, in
    float32, to the same bits.
    """
    batch, heads, count, dim = k.shape
    size = codes.KEY_TILE
    tiles = triton.cdiv(count, size)
    terms, sums_dtype = ((SUM_TERMS.value,), torch.bfloat16) if sums_in_terms else ((), torch.int32)
    out = Keys(
        codes=k.new_empty((batch, heads, tiles, size, dim), dtype=torch.int8),
        values=k.new_empty((batch, heads, tiles, dim, size), dtype=torch.int8),
        scales=k.new_empty((batch, heads, tiles, 2), dtype=torch.float32),
        sums=k.new_empty((batch, heads, tiles, dim, *terms), dtype=sums_dtype),
        statistics=statistics,
        bias=k.new_empty((batch, tiles * size), dtype=torch.float32),
        plain_tiles=count // size if mask is None else 0,
    )
    keys, values = ((*_strided(x), heads, count, statistics) for x in (k, v))
    start = partial(launch, spec=Spec(dim), num_warps=8)
    grid, mask_stride = (tiles, batch * heads), mask.stride(0) if mask is not None and len(mask) > 1 else 0
    start(octavo_quantize_keys, k.device, grid, *keys, mask, mask_stride, out.codes, out.scales, out.bias)
    start(octavo_quantize_values, k.device, grid, *values, out.values, out.scales, out.sums)
    return out
