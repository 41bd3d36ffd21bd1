import pytest
import torch

from comfyui_octavo.quant.formats import PRECISIONS, W4A8, W6A8, Fp8, Int8, MxFp8, format_for
from comfyui_octavo.runtime.dispatch import FEW_ROWS
from comfyui_octavo.runtime.linear import linear
from support import DEVICE, snr, with_outliers


def test_on_outliers_the_formats_rank_as_published():
    x, values = with_outliers(64, 1024, device=DEVICE), torch.randn(256, 1024, device=DEVICE)
    found = {p: snr(linear(x, format_for(p, 1024).quantize(values)), x @ values.T) for p in PRECISIONS}
    assert found["int8"] > 38 and 32 > found["mxfp8"] > found["int8_per_row"] > found["int8_per_tensor"] > 24
    assert found["int8"] > found["w6a8"] > 32 and found["w4a8"] > 22.5


@pytest.mark.parametrize(("format", "least"), [(W6A8(), 33.8), (W4A8(), 22.9), (W4A8(64, 32, True), 21.7)], ids=str)
def test_narrow_formats_keep_their_accuracy_and_size_whatever_the_rows_hold(format, least):
    values = torch.randn(128, 2048, device=DEVICE)
    sizes = torch.logspace(-15, 15, 128, device=DEVICE)[:, None]
    weight = format.quantize(values * sizes)
    assert snr(weight.dequantize() / sizes, values) > least and weight.nbytes == format.nbytes(values.shape)
    assert not format.quantize(values * 0).dequantize().any()
    values[3, 5] = torch.nan
    assert format.quantize(values).dequantize()[3].isnan().all()


@pytest.mark.parametrize(("format", "most_lost"), [(W6A8(), 5), (W4A8(), 3.2)], ids=str)
def test_rounding_a_narrow_weight_again_by_chance_keeps_a_small_change(format, most_lost):
    values, change = torch.randn(256, 2048, device=DEVICE), torch.randn(256, 2048, device=DEVICE) * 0.02
    once = format.quantize(values).dequantize()
    again = format.quantize(once + change, seed=1).dequantize()
    assert ((again - once) * change).sum() / change.square().sum() > 0.9
    assert snr(again, values + change) > snr(once, values) - most_lost


def test_a_width_that_cannot_be_packed_gets_int8():
    assert [format_for("w4a8", width) for width in (320, 144, 136)] == [W4A8(64), W4A8(16), Int8()]
    assert [format_for("w6a8", width) for width in (160, 144)] == [W6A8(16), Int8(16)]


def test_few_rows_keep_float_activations():
    x, weight = with_outliers(FEW_ROWS + 1, 512, device=DEVICE), Int8().quantize(torch.randn(64, 512, device=DEVICE))
    exact = x @ weight.dequantize().T
    assert snr(linear(x[1:], weight), exact[1:]) > 60 > snr(linear(x, weight), exact)


@pytest.mark.parametrize("format", [Int8(64), Int8(per_tensor=True), Fp8(), MxFp8(), W6A8(64), W4A8(64)], ids=str)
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
