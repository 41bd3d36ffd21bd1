"""Chosen entries of a matrix product against float64, element by element."""

import pytest
import torch
import torch.nn.functional as F

# Imported first, because it skips this file without Triton.
from support.kernels import DTYPES, EPS, TREE_SUM, assert_as_accurate_as_torch, randn  # isort: skip

from comfyui_octavo.errors import OctavoError
from comfyui_octavo.kernels.gemm import indexed_dot
from comfyui_octavo.kernels.reference import indexed_dot_torch
from support import DEVICE

both = pytest.mark.parametrize("dot", [indexed_dot.indexed_dot, indexed_dot_torch.indexed_dot], ids=["triton", "torch"])


def integers(*values):
    return torch.tensor(values, device=DEVICE, dtype=torch.int64)


def operands(rows=21, width=300, dtype=torch.float32):
    return randn(rows, width, dtype=dtype), randn(50, width, dtype=dtype), torch.randint(50, (rows,)).to(DEVICE)


def sum_error(a, b):
    """For each entry of `a @ b.T`: one rounding of each product, and their sum in a tree."""
    return (EPS + TREE_SUM) * (a.double().abs() @ b.double().abs().T)


def assert_entries(result, a, b, rows, columns):
    def formula(dtype):
        return (a.to(dtype) @ b.to(dtype).T)[rows, columns]

    assert_as_accurate_as_torch(result, formula, sum_error(a, b)[rows, columns])


@both
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (21, 300), (16, 512)])
def test_entries_of_the_product_have_float32s_accuracy_in_any_dtype(dot, dtype, rows, width):
    a, b, index = operands(rows, width, dtype)
    a, b = a * 300, b * 300  # products beyond float16
    result = dot(a, b, index)
    assert result.dtype == torch.float32
    assert_entries(result, a, b, torch.arange(rows, device=DEVICE), index)


@both
def test_views_mixed_dtypes_and_repeated_rows(dot):
    a, b = randn(40, 30).T[::2], randn(9, 80, dtype=torch.float16)[:, ::2]
    index, valid = torch.randint(9, (30,)).to(DEVICE, torch.int32)[::2], integers(3, 0, 3, 0, 14, 0)[::2]
    assert_entries(dot(a, b, index, valid), a, b, valid, index[valid])


@both
@pytest.mark.parametrize("softcap", [None, 0.5, 30, 1e5])
@pytest.mark.parametrize("shift", [0, 1, 3])
def test_with_a_logsumexp_it_is_the_cross_entropy(dot, softcap, shift):
    hidden, classifier, targets = operands()
    targets[::4] = -100
    valid = (targets[shift:] != -100).nonzero()[:, 0]

    def formula(dtype):
        logits = (hidden.to(dtype) @ classifier.to(dtype).T)[: len(hidden) - shift]
        if softcap is not None:
            logits = softcap * torch.tanh(logits / softcap)
        return (F.cross_entropy(logits, targets[shift:], reduction="none") - logits.logsumexp(1))[valid]

    # The cap's slope is at most 1. Its tanh comes from an exp that is good to 3 EPS, and 1 - exp magnifies that by 4.
    bound = sum_error(hidden, classifier)[valid, targets[valid + shift]] + 32 * EPS * formula(torch.float64).abs()
    assert_as_accurate_as_torch(dot(hidden, classifier, targets, valid, shift, True, softcap), formula, bound)


@both
def test_what_is_out_of_range_gives_nan_and_is_not_read(dot):
    a, b, _ = operands(4)
    index = integers(0, -100, 50, 1)
    assert dot(a, b, index).isnan().tolist() == [False, True, True, False]
    assert dot(a, b, index, integers(-1, 2, 3, 1 << 40), shift=1).isnan().tolist() == [True, False, True, True]
    assert dot(a, b, index, integers(0), shift=9).isnan().all()
    assert [len(dot(a, b, index, shift=shift)) for shift in (1, 4, 9)] == [3, 0, 0]
    assert len(dot(a, b, index, integers())) == 0


@both
def test_bad_arguments_raise(dot):
    a, b, index = operands()
    for args in ((a, b[:, 1:], index), (a, b, index[1:]), (a, b, index.float()), (a, b, index, index > 0)):
        with pytest.raises(OctavoError, match="indexed_dot needs"):
            dot(*args)
    for options in ({"shift": -1}, {"softcap": 0}):
        with pytest.raises(OctavoError, match="indexed_dot needs"):
            dot(a, b, index, **options)


@pytest.mark.gpu
def test_offsets_beyond_int32():
    b = torch.empty(140_000, 16_384, dtype=torch.float16, device=DEVICE)
    b[-1] = 1
    index = torch.full((3,), len(b) - 1, dtype=torch.int32, device=DEVICE)
    assert indexed_dot.indexed_dot(b[-1:].expand(3, -1), b, index).tolist() == [16_384] * 3
