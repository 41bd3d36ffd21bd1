import pytest
import torch
import torch.nn.functional as F

from comfyui_octavo.kernels.operands import HeadOps
from support import snr
from support.kernels import DTYPES, both_ops, randn, triton_ops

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
    x, angles = (randn(7, 9 * dim, dtype=dtype) * 30)[:, 3 * dim : 6 * dim], randn(7, tables, pairs)
    rope = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))
    gain, truth = randn(width, dtype=dtype) if width else None, x.double()
    if width:
        truth = F.rms_norm(truth.unflatten(1, (-1, width)), (width,), gain.double() + 1, 1e-6)
    truth = truth.reshape(7, 3, dim)
    first, second = (slice(pairs), slice(pairs, 2 * pairs)) if halves else (slice(i, 2 * pairs, 2) for i in (0, 1))
    turned = torch.complex(truth[..., first], truth[..., second]) * (1j * angles.double()).exp()
    truth[..., first], truth[..., second] = turned.real, turned.imag

    out = x.new_zeros(7, 3 * dim + 8)
    ops.norm_rope(x, HeadOps(dim, width, 1e-6, gain, 1.0, rope if pairs else None, halves), out[:, :-8])
    assert snr(out, F.pad(truth.flatten(1), (0, 8))) > (70 if dtype == torch.float16 else 53)


def test_a_table_for_other_tokens_is_refused():
    x = randn(7, 128)
    with pytest.raises(ValueError, match="do not fit"):
        triton_ops.norm_rope(x, HeadOps(64, rope=randn(6, 1, 32, 2, 2)), x)
