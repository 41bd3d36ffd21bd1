"""What the kernel tests share. Kernels run on the GPU if there is one, else in Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from comfyui_octavo.kernels import triton_ops
from comfyui_octavo.kernels.encoding import decode, e8m0_value, unswizzle
from comfyui_octavo.kernels.operands import E4M3
from comfyui_octavo.kernels.reference import torch_ops

from . import DEVICE

ON_GPU = DEVICE.type == "cuda"
gpu = pytest.mark.gpu

# The interpreter truncates to bfloat16, so that dtype is tested on GPUs only.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=gpu)]
both_ops = pytest.mark.parametrize("ops", [triton_ops, torch_ops], ids=["triton", "torch"])

EPS = torch.finfo(torch.float32).eps
"""The relative error of one float32 operation, even of one that truncates, as tensor cores do."""

TREE_SUM = 32 * EPS
"""The error of a reduction outside the tensor cores, relative to the sum of its terms' magnitudes.

Both torch and Triton add in a tree, and at the tests' widths no term passes through more than 32 additions.
"""

_FP8_ACCUMULATOR_EPS = 2.0**-13  # Ada's and Hopper's fp8 tensor cores keep 13 bits below the largest addend's first


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def small_integer_codes(*shape):
    """e4m3 codes from -3 to 3, whose products add up exactly even in an fp8 tensor core."""
    return torch.randint(-3, 4, shape).float().to(torch.float8_e4m3fn).view(E4M3).to(DEVICE)


def values(codes, scale):
    """In float64, what codes stand for under any kind of scale."""
    scale = scale.values if isinstance(scale, tuple) else scale
    if scale.dtype == torch.uint8:
        scale = e8m0_value(unswizzle(scale)).repeat_interleave(32, 1)[: codes.shape[0], : codes.shape[1]]
        return decode(codes).double() * scale
    return (decode(codes) if codes.element_size() == 1 else codes).double() * scale.reshape(-1, 1)


def rounding_error(x, dtype):
    """The most that rounding x to a float dtype can change it, subnormals included."""
    limits = torch.finfo(dtype)
    return x.abs().clamp(min=limits.tiny) * limits.eps / 2


def matmul_error(a, a_scale, b, b_scale):
    """The most that accumulating and scaling `a @ b.T` can cost each element, for codes a [M, K] and b [N, K]."""
    a_values, b_values = values(a, a_scale), values(b, b_scale)
    scaling = 4 * EPS * (a_values @ b_values.T).abs()
    eps = _FP8_ACCUMULATOR_EPS if ON_GPU and a.dtype == E4M3 else EPS
    if a.element_size() == 1:
        a_codes, b_codes = decode(a).double(), decode(b).double()
        integers = not a_codes.frac().any() and not b_codes.frac().any()
        if integers and (a_codes.abs() @ b_codes.abs().T).max() < 1 / eps:
            return scaling  # every partial sum is an integer that the accumulator holds
    # In any order: each product is cut once, and the running sum twice in each instruction of 16 or more products.
    cuts = a.shape[1] * 9 / 8 + 2
    return scaling + cuts * eps * (a_values.abs() @ b_values.abs().T)


def assert_as_accurate_as_torch(result, formula, bound):
    """Assert that no element of `result` is further from float64 than torch's is, but for the order of operations.

    `formula(dtype)` computes the result with plain torch operators in that dtype. Torch's answer is the float32 one,
    rounded to the result's dtype. `bound` is how far the kernel may be from the exact value before that rounding.
    The rounding needs no allowance: it can only go the other way within `bound` of a tie, and that costs `2 * bound`.
    So an int8 code may differ by one from torch's at a tie, and nowhere else.
    """
    exact, theirs = formula(torch.float64), formula(torch.float32)
    theirs = (theirs if result.is_floating_point() else theirs.round()).to(result.dtype)
    assert result.shape == exact.shape
    error = (result.double() - exact).abs()
    allowed = (theirs.double() - exact).abs() + 2 * bound
    assert allowed.isfinite().all(), "the test's own operands overflow"
    excess = (error - allowed).nan_to_num(nan=torch.inf)
    if (excess > 0).any():
        worst = tuple(index.item() for index in torch.unravel_index(excess.argmax(), excess.shape))
        raise AssertionError(
            f"{(excess > 0).sum()} of {excess.numel()} elements are less accurate than torch's. "
            f"The worst is {list(worst)}: {result[worst].item():.9g}, where torch has {theirs[worst].item():.9g} and "
            f"float64 {exact[worst]:.9g}. Its error is {error[worst]:.3g}, and {allowed[worst]:.3g} is allowed."
        )
