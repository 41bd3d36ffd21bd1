"""The element-by-element comparison that the kernel tests rest on fails when it should."""

import pytest
import torch

from support import DEVICE, snr
from support.kernels import EPS, assert_as_accurate_as_torch, randn


@pytest.mark.parametrize("factor", [1.002, torch.nan], ids=["two units in the last place", "NaN"])
def test_one_wrong_element_that_an_snr_would_hide_is_named(factor):
    x = randn(300, 200)
    x[299, 199] = 1
    result = x.half()
    result[299, 199] *= factor
    assert not snr(result, x) < 70
    with pytest.raises(AssertionError, match=r"1 of 60000 elements .* \[299, 199\]"):
        assert_as_accurate_as_torch(result, x.to, EPS * x.abs())


def test_a_code_may_differ_from_torchs_only_at_a_tie():
    x = torch.tensor([2.4995, 2.49], device=DEVICE)
    assert_as_accurate_as_torch(x.new_tensor([3, 2], dtype=torch.int8), x.to, 0.001)
    with pytest.raises(AssertionError, match=r"\[1\]: 3, where torch has 2"):
        assert_as_accurate_as_torch(x.new_tensor([3, 3], dtype=torch.int8), x.to, 0.001)
