"""The int8 quantizer with one scale for a whole tensor."""

import pytest
import torch

from support import DEVICE, with_outliers
from support.kernels import DTYPES, both_ops, torch_ops, triton_ops, values


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transpose", [False, True])
def test_it_equals_the_reference_and_is_within_half_a_step(dtype, transpose):
    x = with_outliers(70, 131, dtype, DEVICE)
    codes, scale = triton_ops.quantize_tensor(x, transpose)
    reference_codes, reference_scale = torch_ops.quantize_tensor(x, transpose)
    assert torch.equal(codes, reference_codes) and torch.equal(scale, reference_scale) and codes.is_contiguous()
    assert (values(codes, scale) - (x.T if transpose else x)).abs().max() <= scale * 0.50001


@both_ops
def test_zeros_get_zero_codes_and_a_positive_scale(ops):
    codes, scale = ops.quantize_tensor(torch.zeros(70, 131, device=DEVICE))
    assert not codes.any() and 0 < scale < 1e-30
