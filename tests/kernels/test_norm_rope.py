import pytest
import torch
import torch.nn.functional as F

from support import snr
from support.kernels import DTYPES, both_ops, randn


@both_ops
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(("dim", "run"), [(128, 128), (128, 384), (96, 96)], ids=["each head", "whole row", "odd"])
def test_against_complex_multiplication(ops, dtype, dim, run):
    qkv, angles = randn(7, 9 * dim, dtype=dtype) * 30, randn(7, dim // 2)
    gains, before = [randn(run, dtype=dtype) for _ in "qk"], qkv.double().chunk(3, 1)
    rope = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))
    q, k, v = qkv.chunk(3, 1)
    ops.norm_rope_(q, k, *gains, 1e-6, rope)
    for result, x, gain in zip((q, k), before, gains, strict=False):
        normed = F.rms_norm(x.unflatten(1, (-1, run)), (run,), gain.double(), 1e-6)
        turned = torch.view_as_complex(normed.reshape(7, 3, -1, 2)) * (1j * angles.double()).exp()[:, None]
        assert snr(result, torch.view_as_real(turned).flatten(1)) > (70 if dtype == torch.float16 else 53)
    assert torch.equal(v.double(), before[2])
