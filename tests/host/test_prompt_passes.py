"""Models whose blocks work on the prompt once: before the first step, or in it, to fill a cache."""

import dataclasses

import pytest
import torch

from support import families, snr

from support.models import random_models  # isort: skip  (starts ComfyUI)

from comfyui_octavo.calibration import Settings
from comfyui_octavo.calibration.statistics import Statistics
from comfyui_octavo.host.accelerate import accelerate, status
from comfyui_octavo.host.measure.calibrate import calibrate_model
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.host.model.state import layers_of, state_of
from comfyui_octavo.quant.plan import Options


def family_named(name):
    if name not in families.NAMES:
        pytest.skip("this ComfyUI does not have the family")
    return families.FAMILIES[name]


@pytest.mark.parametrize("cache", ["auto", "off"])
def test_a_new_prompt_length_costs_qwen_image_21_few_recordings(cache, own_fuser, recordings, caplog):
    family = family_named("qwen21")
    weights = random_models.random_weights(family.outline(family.small, 8), torch.float32)
    plain = quantize_model(families.load("qwen21", weights=weights), Options())
    plain.model_options["transformer_options"]["qwen_image21_cache"] = {"device": cache}
    fused = accelerate(plain, precision="int8")
    for tokens in (24, 31):
        recordings.clear()
        assert snr(*(families.sample("qwen21", model, 2, tokens=tokens) for model in (fused, plain))) > 35
    assert len(recordings) <= 4 and "Octavo" not in caplog.text
    assert status(fused)[-1].startswith("transformer_blocks 0-7: fused")


@torch.inference_mode()
def calibrated(name):
    family = family_named(name)
    size = family.small
    if name == "h3":  # it takes a prompt of its own width for refined already
        size = dataclasses.replace(size, settings=size.settings | {"text_dim": 128}, text=(24, 128))
    model = families.load(name, weights=random_models.random_weights(family.outline(size), torch.float32))
    positive, latent = family.conditioning(size), {"samples": family.latent(size)}
    negative = random_models.negative(positive)
    return calibrate_model(model, positive, negative, latent, settings=Settings(budget=0), steps=2)


@pytest.mark.parametrize(("name", "stack"), [("flux3", "txt_mode_blocks"), ("h3", "token_refiner")])
def test_blocks_that_run_before_the_first_step_are_calibrated(name, stack):
    model = calibrated(name)
    result, early = state_of(model).notes["calibration"], {layer for layer in layers_of(model) if stack in layer}
    assert early and early <= result.layer_snr.keys()


def test_calibration_sees_the_prompt_that_qwen_image_21_would_cache(monkeypatch):
    rows, add = set(), Statistics.add
    monkeypatch.setattr(Statistics, "add", lambda self, x: rows.add(x.shape[-2]) or add(self, x))
    calibrated("qwen21")
    assert rows == {24 + 8 * 8}
