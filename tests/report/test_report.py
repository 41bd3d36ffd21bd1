"""OctavoReport and OctavoCompare."""

import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import models  # isort: skip  (starts ComfyUI)

import comfy.sd
import folder_paths

from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host.accelerate import accelerate
from comfyui_octavo.host.files.loading import load_diffusion_model
from comfyui_octavo.host.files.saving import save_model
from comfyui_octavo.host.model.outline import linears
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.host.model.state import layers_of
from comfyui_octavo.host.targets import short_name
from comfyui_octavo.quant.formats import PRECISIONS
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.report.compare import compare, ssim
from comfyui_octavo.report.layers import WEIGHTS, Report, Row, report_of
from comfyui_octavo.report.layers_picture import draw_report
from comfyui_octavo.units import byte_size
from support import snr

QKV = "diffusion_model.double_blocks.0.img_attn.qkv"


@pytest.mark.parametrize("precision", PRECISIONS)
def test_errors_are_measured_on_weights_or_estimated_and_say_which(precision, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    model = models.load()
    quantized = quantize_model(model, Options(precision))
    loaded = load_diffusion_model(str(save_model(quantized, "saved")), Options("as_saved"))
    truth = snr(layers_of(quantized)[QKV].layer().weight.dequantize(), linears(model)[QKV].weight)
    for patcher, words, tolerance in ((quantized, "on weights alone", 0.01), (loaded, "estimated from", 0.5)):
        report = report_of(patcher)
        (row,) = (row for row in report.rows if row.name == short_name(QKV))
        assert row.snr == pytest.approx(truth, abs=tolerance)
        assert (row.format, row.bytes) == (precision, layers_of(patcher)[QKV].layer().weight.nbytes)
        assert words in report.text()
        assert "on activations" not in report.text()


def test_the_text_has_every_linear_and_the_worst_comes_first():
    model = models.load()
    linears(model)[QKV].weight.data[:, 0] *= 100
    quantized = quantize_model(model, Options("int8_per_row", keep_float="single_blocks.1"))
    report = report_of(accelerate(models.with_lora(quantized, models.lora(model))))
    worst, everything = report.text().split("Worst layers\n")[1].split("All Linears\n")
    lines = {line.split()[0]: line for line in everything.splitlines()[1:]}
    assert list(lines) == [short_name(name) for name in linears(model)]
    assert worst.splitlines()[1].startswith(short_name(QKV))
    assert "keep_float" in lines["single_blocks.1.linear1"]
    assert layers_of(quantized)[QKV].path(quantized.load_device) in lines[short_name(QKV)]
    assert f"{len(layers_of(quantized))} quantized layers carry a LoRA" in report.text()
    assert "\nAttention: " in report.text()


def test_savings_are_stated_against_the_file_that_was_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    save_file(models.state_dict(), tmp_path / "float.safetensors")
    for path in (tmp_path / "float.safetensors", save_model(quantize_model(models.load(), Options()), "int8")):
        size = sum(tensor.nbytes for tensor in load_file(path).values())
        after_stock = quantize_model(comfy.sd.load_diffusion_model(str(path)), Options())
        for model in (after_stock, load_diffusion_model(str(path), Options())):
            assert f"from {byte_size(size)} as loaded" in report_of(model).text()


def test_the_picture_copes_with_exact_layers_ruined_layers_and_none():
    model = models.load()
    report = report_of(quantize_model(model, Options()))
    usual = draw_report(report)
    for value in (math.inf, -math.inf):
        report.rows[9] = report.rows[9]._replace(snr=value, name="名" * 900)
        assert not torch.equal(draw_report(report), usual)
    assert draw_report(report_of(quantize_model(model, Options(keep_float="*")))).shape[1:] == usual.shape[1:]
    with pytest.raises(OctavoError, match="did not come from Octavo"):
        report_of(model)


def test_ssim_equals_scikit_image():
    y, x, channel = torch.meshgrid(torch.arange(40.0), torch.arange(30.0), torch.arange(3.0), indexing="ij")
    a = 0.5 + 0.4 * torch.sin(x * y / 50 + channel)
    # From structural_similarity(gaussian_weights=True, use_sample_covariance=False, data_range=1, channel_axis=2).
    assert ssim(a, a * 0.9 + 0.1 * torch.cos(3 * x + y)) == pytest.approx(0.880759, abs=1e-5)


def test_compare_shows_both_images_and_their_amplified_difference():
    reference = torch.full((1, 20, 30, 3), 0.25)
    sheets, text = compare(reference, torch.cat((reference + 0.01, reference)), 10)
    middle = sheets[0, sheets.shape[1] // 2]
    assert [float(middle[len(middle) * sixth // 6, 0]) for sixth in (1, 3, 5)] == pytest.approx([0.25, 0.26, 0.1], 1e-4)
    batch, first, second = text.splitlines()
    assert ("PSNR 43.01 dB" in batch, "PSNR 40.00 dB" in first, "Identical" in second) == (True, True, True)
    assert len(sheets) == 2 and "Hard to tell apart" in first
    assert "judge by eye" in compare(reference, reference + 0.1, 10)[1]


@pytest.mark.parametrize("shape", [(1, 1, 1, 3), (2, 5, 400, 4), (1, 12, 12, 1)])
def test_compare_takes_odd_images(shape):
    sheets, text = compare(torch.rand(shape), torch.rand(shape).half(), 8)
    assert (len(sheets), sheets.shape[3]) == (shape[0], 3)
    assert "nan" not in text


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (torch.zeros(2, 8, 9, 3), "8x8 with 3 channels, but image is 9x8"),
        (torch.zeros(3, 8, 8, 3), "has 2 images, but image has 3"),
        (torch.zeros(0, 8, 8, 3), "at least one image"),
        (torch.full((2, 8, 8, 3), math.nan), "image holds values that are not finite"),
    ],
)
def test_compare_refuses_what_it_cannot_compare(image, message):
    with pytest.raises(OctavoError, match=message):
        compare(torch.zeros(2, 8, 8, 3), image, 8)


def test_one_layer_is_singular():
    row = Row("up", "int8", "torch int8", 64, 64, WEIGHTS, 40.0, promoted=True)
    text = Report("Model", [row], 64, 128, None, 1, [], []).text()
    assert "weight-only: 1 layer," in text and "SNR of 1 layer:" in text and "1 quantized layer carries" in text
