"""From the third step on nothing is recorded, however many sizes a step has."""

import pytest
import torch

from support import DEVICE, families, snr

from support.models import random_models  # isort: skip  (starts ComfyUI)

import comfy.model_patcher
import comfy.sample
import comfy.supported_models

from comfyui_octavo.fusion import fuser
from comfyui_octavo.host.accelerate import accelerate, status
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.quant.plan import Options

pytestmark = pytest.mark.usefixtures("own_fuser")

_HIDREAM = dict(patch_size=2, in_channels=16, num_layers=1, num_single_layers=1, num_attention_heads=2)
_HIDREAM |= dict(caption_channels=[64, 64], text_emb_dim=64, axes_dims_rope=[64, 32, 32], llama_layers=[0, 1])
_HUNYUAN_3D = dict(hidden_size=256, context_dim=64, depth=3, num_heads=2, num_moe_layers=2, num_experts=4)
_HUNYUAN_3D |= dict(guidance_cond_proj_dim=None)


def in_int8(entry, settings):
    config = getattr(comfy.supported_models, entry)(settings)
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model({}, "")
    model.diffusion_model.load_state_dict(random_models.random_weights(model.diffusion_model, torch.float32))
    return quantize_model(comfy.model_patcher.ModelPatcher(model, DEVICE, torch.device("cpu")), Options())


@torch.inference_mode()
def sample(model, latent, positive, recordings):
    """The result, and the number of recordings that had been made after each of three steps."""
    counts, schedule = [], (3, 1.0, "euler", "simple", positive, positive[:1], latent)
    noise = comfy.sample.prepare_noise(latent, 0)
    options = {"callback": lambda *_: counts.append(len(recordings)), "disable_pbar": True}
    return comfy.sample.sample(model, noise, *schedule, **options), counts


@pytest.mark.parametrize(
    ("entry", "settings", "latent", "parts"),
    [
        ("HiDream", _HIDREAM, (16, 16, 16), "block.attn1, block.ff_i.shared_experts"),
        ("Hunyuan3Dv2_1", _HUNYUAN_3D, (64, 64), "attn1, attn2, moe.shared_experts"),
    ],
    ids=["HiDream", "Hunyuan3D 2.1"],
)
def test_a_mixture_of_experts_has_its_other_parts_fused_with_no_warning(
    entry, settings, latent, parts, recordings, caplog
):
    extras = {"pooled_output": torch.randn(1, 64), "conditioning_llama3": torch.randn(1, 2, 8, 64)}
    inputs, plain = (torch.zeros(1, *latent), [[torch.randn(1, 8, 64), extras]], recordings), in_int8(entry, settings)
    found, counts = sample(fused := accelerate(plain), *inputs)
    assert counts[0] and counts[2] == counts[1] and snr(found, sample(plain, *inputs)[0]) > 30
    assert status(fused)[-1].endswith(f"fused by themselves: {parts}") and "unfused" not in caplog.text


def test_26_regional_prompts(recordings):
    family, plain = families.FAMILIES["flux"], quantize_model(families.load("flux"), Options())
    positive = [family.conditioning(family.small, 8 + region)[0] for region in range(26)]
    for region, (_, extras) in enumerate(positive):
        extras["area"] = (8, 8, region % 3 * 4, region // 3)
    inputs = family.latent(family.small), positive, recordings
    found, counts = sample(accelerate(plain), *inputs)
    assert counts[0] > fuser._USUAL_PLANS and counts[2] == counts[1] and snr(found, sample(plain, *inputs)[0]) > 35
