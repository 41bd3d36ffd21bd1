"""The RMS norm, gain and RoPE of queries and keys against float64, element by element."""

import pytest
import torch
import torch.nn.functional as F

from comfyui_octavo.kernels.operands import HeadOps
from support.kernels import DTYPES, EPS, TREE_SUM, assert_as_accurate_as_torch, both_ops, randn, triton_ops

CASES = {  # head size, norm width, pairs, heads in the table, split-half
    "each head": (128, 128, 64, 1, False),
    "whole row": (128, 384, 64, 1, False),
    "odd": (96, 96, 48, 1, False),
    "partial": (128, 128, 24, 1, False),
    "halves, partial": (128, 128, 48, 1, True),
    "halves, a table for each head": (64, 192, 32, 3, True),
    "a table for each head, no norm": (40, 0, 20, 3, False),
    "no rope": (72, 72, 0, 1, False),
}


@both_ops
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(("dim", "width", "pairs", "tables", "halves"), CASES.values(), ids=CASES)
def test_against_complex_multiplication(ops, dtype, dim, width, pairs, tables, halves):
    x = (randn(7, 9 * dim, dtype=dtype) * 30)[:, 3 * dim : 6 * dim]
    angles = randn(7, tables, pairs)
    cos, sin = angles.cos(), angles.sin()
    rope = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))
    gain = randn(width, dtype=dtype) if width else None
    if halves:
        real, imaginary = slice(pairs), slice(pairs, 2 * pairs)
    else:
        real, imaginary = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)

    def normalised(precision):
        y = x.to(precision)
        if width:
            y = F.rms_norm(y.unflatten(1, (-1, width)), (width,), gain.to(precision) + 1, 1e-6)
        return y.reshape(7, 3, dim)

    def formula(precision):
        y = normalised(precision)
        rotated = torch.complex(y[..., real], y[..., imaginary]) * torch.complex(cos, sin)
        y[..., real], y[..., imaginary] = rotated.real, rotated.imag
        return y.flatten(1)

    # One sum of squares, then a few operations. Each rotated value takes on the error of both of its pair.
    magnitude = normalised(torch.float64).abs()
    magnitude[..., real] = magnitude[..., imaginary] = magnitude[..., real] + magnitude[..., imaginary]
    bound = (TREE_SUM + 8 * EPS) * magnitude.flatten(1)

    whole = x.new_zeros(7, 3 * dim + 8)
    out = ops.norm_rope(x, HeadOps(dim, width, 1e-6, gain, 1.0, rope if pairs else None, halves), whole[:, :-8])
    assert_as_accurate_as_torch(out, formula, bound)
    assert torch.equal(whole, F.pad(out, (0, 8)))


@both_ops
@pytest.mark.parametrize("width", [64, 192])
def test_heads_that_take_turns_with_others(ops, width):
    keys = randn(7, 3, 3, 64)[:, :, 1]
    work = HeadOps(64, width, 1e-6, rope=randn(7, 1, 24, 2, 2), split_half=True)
    expected = ops.norm_rope(keys.flatten(1), work, keys.new_empty(7, 192))
    spanned = keys.as_strided((7, 2 * 192 + 64), (3 * 192, 1))
    torch.testing.assert_close(ops.norm_rope(spanned, work._replace(step=192), keys.new_empty(7, 192)), expected)


def test_a_table_for_other_tokens_raises():
    x = randn(7, 128)
    with pytest.raises(ValueError, match="do not fit"):
        triton_ops.norm_rope(x, HeadOps(64, rope=randn(6, 1, 32, 2, 2)), x)
