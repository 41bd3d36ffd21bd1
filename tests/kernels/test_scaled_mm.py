import pytest
import torch
import torch.nn.functional as F

from comfyui_octavo.kernels.encoding import unswizzle
from comfyui_octavo.kernels.gemm.scaled_mm import scaled_mm
from comfyui_octavo.kernels.hardware import gpu_of
from comfyui_octavo.kernels.operands import E4M3
from comfyui_octavo.quant.formats import Fp8
from support import DEVICE, snr
from support.kernels import ON_GPU, randn, torch_ops, values

QUANTIZERS = {
    "tensor": lambda x: Fp8().quantize(x)[1:3],
    "row": lambda x: torch_ops.quantize_rows(x, E4M3),
    "block": torch_ops.quantize_mx,
}


@pytest.fixture(params=["scaled_mm", "_scaled_mm"], autouse=True)
def _either_torch(request, monkeypatch):
    if ON_GPU and not gpu_of(DEVICE).has_e4m3:
        pytest.skip("needs fp8 tensor cores")
    if request.param == "_scaled_mm":
        monkeypatch.delattr(F, "scaled_mm", raising=False)


@pytest.mark.parametrize("recipe", ["tensor", "row"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("two_levels", [False, True])
def test_recipes_with_bias(recipe, dtype, two_levels):
    a, b, bias = QUANTIZERS[recipe](randn(33, 128) * 30), QUANTIZERS[recipe](randn(64, 128)), randn(64) * 100
    outer = (randn(1).abs() + 1, randn(1).abs() + 1) if two_levels else None
    truth = values(*a) @ values(*b).T * (outer[0] * outer[1] if two_levels else 1) + bias
    result = scaled_mm(a[0], b[0], a[1], b[1], recipe, dtype, bias, outer_scales=outer)
    assert result.dtype == dtype and snr(result, truth) > 48


@pytest.mark.parametrize("swizzled", [True, False])
def test_block_scales(swizzled):
    spread = torch.logspace(-2, 2, 256, device=DEVICE)
    a, b = torch_ops.quantize_mx(randn(160, 256) * spread), torch_ops.quantize_mx(randn(64, 256) / spread)
    scales = [scale if swizzled else unswizzle(scale)[: len(codes)] for codes, scale in (a, b)]
    result = scaled_mm(a[0], b[0], *scales, "block", torch.bfloat16, swizzled=swizzled)
    assert snr(result, values(*a) @ values(*b).T) > 48


def test_an_unknown_recipe_is_named():
    with pytest.raises(ValueError, match="'column'"):
        scaled_mm(*[torch.empty(0)] * 4, "column", torch.float32)
