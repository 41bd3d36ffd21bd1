"""Our wrapper of torch's two scaled matmuls against float64, element by element."""

import pytest
import torch
import torch.nn.functional as F

from comfyui_octavo.kernels.encoding import unswizzle
from comfyui_octavo.kernels.gemm import scaled_mm as wrapper
from comfyui_octavo.kernels.gemm.scaled_mm import scaled_mm
from comfyui_octavo.kernels.hardware import gpu_of
from support import DEVICE
from support.kernels import (
    EPS,
    ON_GPU,
    assert_as_accurate_as_torch,
    randn,
    rounding_error,
    small_integer_codes,
    torch_ops,
    values,
)

FUNCTIONS = {"F.scaled_mm": (F, "scaled_mm"), "torch._scaled_mm": (torch, "_scaled_mm")}


def _public_function_runs_on_cpus():
    ones, scale = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.ones(())
    try:
        F.scaled_mm(ones, ones.T, scale, F.ScalingType.TensorWise, scale, F.ScalingType.TensorWise)
    except NotImplementedError:
        return False
    return True


@pytest.fixture(params=FUNCTIONS)
def calls(request, monkeypatch):
    """Steer the wrapper to one of torch's two functions, and list the calls that reach it."""
    if ON_GPU and not gpu_of(DEVICE).has_e4m3:
        pytest.skip("needs fp8 tensor cores")
    if request.param == "torch._scaled_mm":
        monkeypatch.delattr(F, "scaled_mm", raising=False)
    elif not hasattr(F, "scaled_mm"):
        pytest.skip("this torch has no F.scaled_mm")
    elif not ON_GPU:
        if not _public_function_runs_on_cpus():
            pytest.skip("this torch's F.scaled_mm needs a GPU")
        monkeypatch.setattr(wrapper, "_has_public_scaled_mm", lambda _: True)
    module, name = FUNCTIONS[request.param]
    function, seen = getattr(module, name), []

    def call_and_note(*args, **options):
        seen.append(args)
        return function(*args, **options)

    monkeypatch.setattr(module, name, call_and_note)
    return seen


@pytest.mark.parametrize("scaling", ["tensor", "row"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("two_levels", [False, True])
def test_tensor_and_row_scales_with_a_bias(calls, scaling, dtype, two_levels):
    a, b, bias = small_integer_codes(33, 128), small_integer_codes(64, 128), randn(64) * 100
    a_scale, b_scale = ((randn(len(codes)) if scaling == "row" else randn()).abs() + 1 for codes in (a, b))
    outer_scales = (randn(1).abs() + 1, randn(1).abs() + 1) if two_levels else None

    def product(precision):
        y = values(a, a_scale).to(precision) @ values(b, b_scale).to(precision).T
        return y * outer_scales[0] * outer_scales[1] if two_levels else y

    # The sums are exact. Torch rounds the product and the bias to `inner`; a second level rounds there twice more.
    through_bfloat16 = (ON_GPU and scaling == "row") or (two_levels and dtype == torch.float16)
    inner = torch.bfloat16 if through_bfloat16 else dtype
    magnitude = product(torch.float64).abs() + bias.abs()
    bound = 4 * EPS * magnitude + (3 if two_levels else 2) * rounding_error(magnitude, inner)

    result = scaled_mm(a, b, a_scale, b_scale, scaling, dtype, bias, outer_scales=outer_scales)
    assert len(calls) == 1
    assert result.dtype == dtype
    assert_as_accurate_as_torch(result, lambda precision: product(precision) + bias, bound)


def check_block_scales(swizzled):
    spread = torch.logspace(-2, 2, 256, device=DEVICE)
    a, b = torch_ops.quantize_mx(randn(160, 256) * spread), torch_ops.quantize_mx(randn(64, 256) / spread)
    scales = [scale if swizzled else unswizzle(scale)[: len(codes)] for codes, scale in (a, b)]
    result = scaled_mm(a[0], b[0], *scales, "block", torch.bfloat16, swizzled=swizzled)
    # Both the emulation and block-scaled tensor cores accumulate in float32.
    bound = 256 * 9 / 8 * EPS * (values(*a).abs() @ values(*b).abs().T)
    assert_as_accurate_as_torch(result, lambda dtype: values(*a).to(dtype) @ values(*b).to(dtype).T, bound)


NATIVE_BLOCK_SCALES = bool(torch.version.hip) or gpu_of(DEVICE).has_block_scales


@pytest.mark.skipif(not NATIVE_BLOCK_SCALES, reason="without block-scaled tensor cores, neither function is called")
@pytest.mark.parametrize("swizzled", [True, False])
def test_native_block_scales(calls, swizzled):
    check_block_scales(swizzled)
    assert len(calls) == 1


@pytest.mark.skipif(NATIVE_BLOCK_SCALES, reason="this GPU's block scales are not emulated")
@pytest.mark.parametrize("swizzled", [True, False])
def test_emulated_block_scales(swizzled):
    check_block_scales(swizzled)


def test_an_unknown_scaling_is_named():
    with pytest.raises(ValueError, match="'column'"):
        scaled_mm(*[torch.empty(0)] * 4, "column", torch.float32)
