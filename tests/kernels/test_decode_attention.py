"""One token's attention to a cache, against float64."""

import pytest
import torch
import torch.nn.functional as F

from comfyui_octavo.kernels.operands import HeadOps, KeyValueCache
from comfyui_octavo.kernels.reference import decode_torch
from support import DEVICE
from support.kernels import DTYPES, ON_GPU, gpu, randn, triton_ops

both = pytest.mark.parametrize("ops", [triton_ops, decode_torch], ids=["triton", "torch"])
ROPE_ROW = 3


def rotated(x, ops):
    heads = x.double().view(-1, ops.dim)
    if ops.gain is not None:
        heads = F.rms_norm(heads, (ops.dim,), eps=ops.eps) * (ops.gain.double() + ops.gain_offset)
    halves = heads.view(-1, 2, ops.dim // 2)
    return torch.einsum("pij,hjp->hip", ops.rope[ROPE_ROW, 0].double(), halves).flatten(1)


def operands(dtype, heads, key_heads, dim, place, window, has_norm, tokens_first):
    capacity = place + 2
    shape = (capacity, key_heads, dim) if tokens_first else (key_heads, capacity, dim)
    keys, values = (randn(*shape, dtype=dtype).transpose(0, int(tokens_first)) for _ in range(2))
    keys[:, :, 1] *= 8
    for part in (keys, values):  # ComfyUI does not clear a cache, and what is outside the window must not be read
        part[:, place:] = part[:, : max(0, place + 1 - window) if window else 0] = torch.nan
    position = torch.tensor([place, ROPE_ROW], dtype=torch.int32, device=DEVICE)
    angles = randn(ROPE_ROW + 2, 1, dim // 2) * 3
    rope = torch.stack((angles.cos(), -angles.sin(), angles.sin(), angles.cos()), -1).unflatten(-1, (2, 2))
    norms = [(dim, 1e-6, randn(dim, dtype=dtype) / 4, 1.0) if has_norm else () for _ in range(2)]
    q, k, v = (randn(1, count * dim, dtype=dtype) for count in (heads, key_heads, key_heads))
    head_ops = (HeadOps(dim, *norm, rope=rope, split_half=True) for norm in norms)
    return q, k, v, KeyValueCache(keys, values, position, window), *head_ops


def assert_right(ops, dtype, heads, key_heads, dim, place, window=0, has_norm=True, tokens_first=False):
    q, k, v, cache, query_ops, key_ops = operands(dtype, heads, key_heads, dim, place, window, has_norm, tokens_first)
    keys, values = cache.keys.double(), cache.values.double()
    keys[:, place], values[:, place] = rotated(k, key_ops), v.view(key_heads, dim)
    seen = slice(max(0, place + 1 - window) if window else 0, place + 1)
    scores = rotated(q, query_ops).view(key_heads, -1, dim) @ keys[:, seen].mT / dim**0.5
    truth = (scores.softmax(-1) @ values[:, seen]).view(q.shape)

    result = ops.attend_token(q, k, v, cache, query_ops, key_ops)
    eps = max(torch.finfo(dtype).eps, 2**-10 if ON_GPU else 1e-6)  # tensor cores take float32 as tf32
    assert result.dtype == dtype and (result - truth).norm() < 3 * eps * truth.norm()
    torch.testing.assert_close(cache.keys.double(), keys, rtol=eps, atol=eps, equal_nan=True)
    torch.testing.assert_close(cache.values.double(), values, rtol=0, atol=0, equal_nan=True)


@both
@pytest.mark.parametrize("dtype", DTYPES)
def test_grouped_heads_with_norms(ops, dtype):
    assert_right(ops, dtype, heads=6, key_heads=2, dim=32, place=70)


@both
@pytest.mark.parametrize(
    ("place", "window"), [(0, 0), (1, 0), (64, 0), (1100, 0), (9, 10), (10, 10), (150, 66), (5, 1)]
)
def test_any_length_and_window(ops, place, window):
    assert_right(ops, torch.float32, 1, 1, 32, place, window, has_norm=False)


@both
def test_a_cache_with_the_tokens_outermost(ops):
    assert_right(ops, torch.float32, 2, 2, 64, place=33, tokens_first=True)


@gpu
@pytest.mark.parametrize("sizes", [(32, 8, 128, 3000, 0), (16, 8, 256, 1500, 1024), (28, 4, 128, 17, 0)], ids=str)
def test_the_sizes_of_real_models(sizes):
    assert_right(triton_ops, torch.bfloat16, *sizes)


def test_operands_that_do_not_fit_are_refused():
    q, k, v, cache, query_ops, key_ops = operands(torch.float32, 2, 1, 32, 4, 0, True, False)
    with pytest.raises(ValueError, match="do not fit a cache"):
        triton_ops.attend_token(q, q, v, cache, query_ops, key_ops)
    with pytest.raises(ValueError, match="do not fit a cache"):
        triton_ops.attend_token(q, k, v, cache, query_ops._replace(split_half=False), key_ops)
