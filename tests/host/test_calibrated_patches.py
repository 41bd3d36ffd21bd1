"""Patches that come after Calibrate Model keep its rounding, or say that they lose it."""

import pytest
import torch

from support import models, snr  # isort: skip  (starts ComfyUI)

from comfyui_octavo.host.measure import calibrate as calibrating
from comfyui_octavo.nodes.calibrate import OctavoCalibrate

FAINT = 1e-3  # a strength that changes the picture far less than rounding again does


@pytest.fixture(autouse=True)
def _as_the_executor_runs_nodes():
    with torch.inference_mode():
        yield


def calibrated(model, precision):
    prompt, latent = models.conditioning(model), {"samples": torch.zeros(1, 4, 12, 12)}
    negative = models.random_models.negative(prompt)
    return OctavoCalibrate.execute(model, prompt, negative, latent, precision, steps=1, budget=0, smooth=False)[0]


def dora(model):
    lora = models.lora(model, 0.02)
    names = [key.removesuffix(".lora_up.weight") for key in lora if key.endswith(".lora_up.weight")]
    weights = {name: model.model.get_submodule(name).weight.float().cpu() for name in names}
    return lora | {f"{name}.dora_scale": weight.norm(dim=1, keepdim=True) for name, weight in weights.items()}


def test_a_packed_layer_keeps_it_under_a_dora_and_under_a_lora_larger_than_itself():
    model = models.load()
    patches = dora(model), models.lora(model, rank=128)
    ours = calibrated(model, "w4a8")
    expected = models.sample(ours)
    for patch in patches:  # rounded again, it is about 23 dB away
        assert snr(models.sample(models.with_lora(ours, patch, FAINT)), expected) > 32


def test_an_int8_layer_says_that_a_dora_loses_it(caplog):
    model = models.load()
    patch = dora(model)
    models.sample(models.with_lora(calibrated(model, "int8"), patch))
    assert caplog.text.count("loses their calibrated rounding") == 1


def test_a_rejected_calibration_has_no_rounding_to_lose(caplog, monkeypatch):
    real = calibrating.calibrate
    monkeypatch.setattr(calibrating, "calibrate", lambda *args, **kw: real(*args, **kw)._replace(accepted=False))
    model = models.load()
    patch = dora(model)
    models.sample(models.with_lora(calibrated(model, "int8"), patch))
    assert "did not beat plain quantization" in caplog.text and "loses their calibrated rounding" not in caplog.text
