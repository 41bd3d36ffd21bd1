import pytest
import torch

from comfyui_octavo.quant.formats import PRECISIONS, Fp8, Int8, MxFp8, format_for
from comfyui_octavo.runtime.dispatch import FEW_ROWS
from comfyui_octavo.runtime.linear import linear
from support import DEVICE, snr, with_outliers


def test_on_outliers_the_formats_rank_as_published():
    x, values = with_outliers(64, 1024, device=DEVICE), torch.randn(256, 1024, device=DEVICE)
    found = {p: snr(linear(x, format_for(p, 1024).quantize(values)), x @ values.T) for p in PRECISIONS}
    assert found["int8"] > 38 and 32 > found["mxfp8"] > found["int8_per_row"] > found["int8_per_tensor"] > 24


def test_few_rows_keep_float_activations():
    x, weight = with_outliers(FEW_ROWS + 1, 512, device=DEVICE), Int8().quantize(torch.randn(64, 512, device=DEVICE))
    exact = x @ weight.dequantize().T
    assert snr(linear(x[1:], weight), exact[1:]) > 60 > snr(linear(x, weight), exact)


@pytest.mark.parametrize("format", [Int8(64), Int8(per_tensor=True), Fp8(), MxFp8()], ids=str)
def test_stochastic_rounding_is_seeded_and_unbiased(format):
    values = torch.randn(32, 64, device=DEVICE)
    rounds = torch.stack([format.quantize(values, seed).dequantize() for seed in range(1, 65)])
    assert torch.equal(format.quantize(values, 1).dequantize(), rounds[0])
    assert snr(rounds.mean(0), values) > snr(rounds[0], values) + 16


@pytest.mark.parametrize(("spread", "folds"), [(1.0, True), (1e-7, False)])
def test_mxfp8_folds_only_when_that_loses_nothing(spread, folds):
    values, x = torch.randn(64, 256, device=DEVICE), torch.randn(40, 256, device=DEVICE)
    values[:, :32] *= spread
    x[:, :32] /= spread  # the small weights matter as much as any
    weight = MxFp8().quantize(values)
    assert weight.format.folded == folds and snr(weight.dequantize()[:, :32], values[:, :32]) > 30
    assert snr(linear(x, weight), x @ values.T) > 27
