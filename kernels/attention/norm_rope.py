"""The RMS norm and rotary position embedding (RoPE) of queries or keys, in one pass.

A program takes one token. Each head is held as up to three parts, so that every load is a dense run: the values that
RoPE rotates (as two halves, if it pairs them so) and the rest.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch, vector
from ..operands import HeadOps


class HeadPart(NamedTuple):
    """A slice of each head's values. `padded` is its width rounded up to a power of two."""

    start: int
    width: int
    padded: int


class Table(NamedTuple):
    """The strides and size of the RoPE matrices [T, heads or 1, pairs, 2, 2]. `head` is 0 if all heads share them."""

    token: int
    head: int
    pair: int
    row: int
    column: int
    pairs: int
    padded_pairs: int
    dense: bool  # a head's matrices lie one after another


@dataclass(frozen=True)
class Spec:
    heads: int
    padded_heads: int
    dim: int
    stride: int
    head_stride: int  # of the input
    out_stride: int
    norm_width: int
    eps: float
    gain_stride: int  # from head to head
    gain_offset: float
    first: HeadPart
    second: HeadPart | None
    rest: HeadPart | None
    table: Table | None


@triton.jit
def _places(HEAD_STRIDE: tl.constexpr, PART: tl.constexpr, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The offsets and mask of PART in every head. With HEAD_STRIDE 0, one row serves all the heads."""
    heads, columns = tl.arange(0, S.padded_heads)[:, None], tl.arange(0, PART.padded)[None, :]
    if HEAD_STRIDE:
        return heads * HEAD_STRIDE + PART.start + columns, (heads < S.heads) & (columns < PART.width)
    else:
        return PART.start + columns, columns < PART.width


@triton.jit
def _load(row: tl.tensor, HEAD_STRIDE: tl.constexpr, PART: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    places, inside = _places(HEAD_STRIDE, PART, S)
    return tl.load(row + places, inside, 0.0).to(tl.float32)


@triton.jit
def _store(row: tl.tensor, y: tl.tensor, PART: tl.constexpr, S: tl.constexpr) -> None:
    places, inside = _places(S.dim, PART, S)
    tl.store(row + places, y, inside)


@triton.jit
def _scaled(x: tl.tensor, factor: tl.tensor, gain: tl.tensor, PART: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    y = x * factor
    if gain is not None:
        y *= _load(gain, S.gain_stride, PART, S) + S.gain_offset
    return y


@triton.jit
def _turn(a: tl.tensor, b: tl.tensor, rope: tl.tensor, T: tl.constexpr, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Multiply each pair (a, b) by its matrix."""
    heads = tl.arange(0, S.padded_heads)[:, None]
    if T.dense:
        columns = tl.arange(0, 4 * T.padded_pairs)[None, :]
        places, inside = rope + columns, columns < 4 * T.pairs
        if T.head:
            places, inside = places + heads * T.head, inside & (heads < S.heads)
        flat = tl.load(places, inside, 0.0)
        for_a, for_b = tl.split(tl.reshape(flat, (flat.shape[0], T.padded_pairs, 2, 2)))
        m00, m10 = tl.split(for_a)
        m01, m11 = tl.split(for_b)
    else:
        pairs = tl.arange(0, T.padded_pairs)[None, :]
        places, inside = rope + pairs * T.pair, pairs < T.pairs
        if T.head:
            places, inside = places + heads * T.head, inside & (heads < S.heads)
        m00, m01 = tl.load(places, inside, 0.0), tl.load(places + T.column, inside, 0.0)
        m10, m11 = tl.load(places + T.row, inside, 0.0), tl.load(places + T.row + T.column, inside, 0.0)
    return a * m00.to(tl.float32) + b * m01.to(tl.float32), a * m10.to(tl.float32) + b * m11.to(tl.float32)


@triton.jit
def octavo_norm_rope(x: tl.tensor, out: tl.tensor, gain: tl.tensor, rope: tl.tensor, S: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    source, target = x + token * S.stride, out + token * S.out_stride
    first = _load(source, S.head_stride, S.first, S)
    squares = first * first
    if S.second is not None:
        second = _load(source, S.head_stride, S.second, S)
        squares += second * second
    square_sum = tl.sum(squares, 1)[:, None]
    if S.rest is not None:
        rest = _load(source, S.head_stride, S.rest, S)
        square_sum += tl.sum(rest * rest, 1)[:, None]

    if S.norm_width == S.dim:
        factor = tl.rsqrt(square_sum * (1.0 / S.dim) + S.eps)
    elif S.norm_width:
        factor = tl.rsqrt(tl.sum(square_sum) * (1.0 / S.norm_width) + S.eps)
    else:
        factor = 1.0

    first = _scaled(first, factor, gain, S.first, S)
    if S.second is not None:
        second = _scaled(second, factor, gain, S.second, S)
        first, second = _turn(first, second, rope + token * S.table.token, S.table, S)
        _store(target, second, S.second, S)
    elif rope is not None:
        even, odd = tl.split(tl.reshape(first, (S.padded_heads, S.table.padded_pairs, 2)))
        even, odd = _turn(even, odd, rope + token * S.table.token, S.table, S)
        first = tl.reshape(tl.join(even, odd), (S.padded_heads, S.first.padded))
    _store(target, first, S.first, S)
    if S.rest is not None:
        _store(target, _scaled(rest, factor, gain, S.rest, S), S.rest, S)


def _part(start: int, width: int) -> HeadPart:
    return HeadPart(start, width, triton.next_power_of_2(width))


def _table(rope: Tensor) -> Table:
    token, head, pair, row, column = rope.stride()
    if rope.shape[1] <= 1:
        head = 0
    pairs = rope.shape[2]
    dense = (pair, row, column) == (4, 2, 1)
    return Table(token, head, pair, row, column, pairs, triton.next_power_of_2(pairs), dense)


def _shapes_fit(x: Tensor, ops: HeadOps, out: Tensor) -> bool:
    tokens, width = out.shape
    span = (width // ops.dim - 1) * (ops.step or ops.dim) + ops.dim
    if x.shape != (tokens, span) or x.stride(1) != 1 or out.stride(1) != 1:
        return False
    if width % ops.dim or ops.norm_width not in (0, ops.dim, width):
        return False
    if ops.gain is not None and len(ops.gain) not in (ops.dim, width):
        return False
    if ops.rope is None:
        return True
    heads = width // ops.dim
    return 2 * ops.rope.shape[2] <= ops.dim and ops.rope.shape[:2] in ((tokens, 1), (tokens, heads))


def norm_rope(x: Tensor, ops: HeadOps, out: Tensor) -> Tensor:
    """Apply an RMS norm, a gain and RoPE, each optional, to queries or keys, in float32.

    x and `out` are floats [T, heads * dim] with dense rows, for T tokens. Returns `out`.
    `HeadOps` gives the shapes of the gain and of the RoPE matrices.
    """
    tokens, width = out.shape
    dim, gain, rope = ops.dim, ops.gain, ops.rope
    rotated = dim if rope is None else 2 * rope.shape[2]  # without RoPE, the first part is the whole head
    if not _shapes_fit(x, ops, out):
        shapes = [None if tensor is None else tuple(tensor.shape) for tensor in (x, out, gain, rope)]
        raise ValueError(f"The input, output, gain and RoPE matrices {shapes} do not fit heads of {dim} values.")
    halves = rope is not None and ops.split_half
    spec = Spec(
        heads=width // dim,
        padded_heads=triton.next_power_of_2(width // dim),
        dim=dim,
        stride=x.stride(0),
        head_stride=ops.step or dim,
        out_stride=out.stride(0),
        norm_width=ops.norm_width,
        eps=ops.eps,
        gain_stride=dim if gain is not None and len(gain) > dim else 0,
        gain_offset=ops.gain_offset,
        first=_part(0, rotated // 2 if halves else rotated),
        second=_part(rotated // 2, rotated // 2) if halves else None,
        rest=_part(rotated, dim - rotated) if rotated < dim else None,
        table=None if rope is None else _table(rope),
    )
    if spec.padded_heads * dim > 8192:
        warps = 8
    elif halves and rope is not None and rope.shape[1] == 1 and dim > 64:
        warps = 2  # two halves that share one table exchange values between warps, so fewer warps are faster
    else:
        warps = 4
    launch(octavo_norm_rope, x.device, (tokens, 1), x, out, vector(gain), rope, spec=spec, num_warps=warps)
    return out
