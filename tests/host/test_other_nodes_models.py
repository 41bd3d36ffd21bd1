"""What other nodes bring along: models that run beside ours, and settings that a file should keep."""

import json

import pytest
import torch
from torch import nn

from support import models  # isort: skip  (starts ComfyUI)

import comfy.controlnet
import comfy.model_patcher
import comfy.ops
import comfy.sd
import folder_paths
from comfy.ldm.flux.controlnet import ControlNetFlux
from comfy.ldm.flux.layers import SelfAttention
from comfy.ldm.lumina.controlnet import ZImage_Control

from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host.accelerate import accelerate, layer_status, precision
from comfyui_octavo.host.files.loading import load_diffusion_model
from comfyui_octavo.host.files.saving import save_model
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.quant.plan import Options

CPU = torch.device("cpu")
SETTING = "diffusion_model.double_blocks.0.img_attn.comfy_attention"
LISTED = "Other nodes' models, neither quantized nor fused: "


def test_a_controlnet_is_listed_for_the_run_that_used_it():
    ours = accelerate(models.load(), precision="int8")
    settings = ours.model.model_config.unet_config | {"operations": comfy.ops.manual_cast, "dtype": torch.float32}
    network = ControlNetFlux(latent_input=True, **settings)
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.02)
    options = {"compression_ratio": 1, "load_device": ours.load_device, "extra_conds": ["y", "guidance"]}
    control = comfy.controlnet.ControlNet(network, **options)
    positive = models.conditioning(ours)
    positive[0][1]["control"] = control.set_cond_hint(torch.rand(1, 16, 12, 12))
    models.sample(ours, steps=1, positive=positive)
    assert layer_status(ours)[-1] == LISTED + "ControlNetFlux"
    models.sample(ours, steps=1)
    assert not any(line.startswith(LISTED) for line in layer_status(ours))


def test_a_patchs_model_is_listed_once():
    network = ZImage_Control(dim=32, n_heads=2, n_kv_heads=2, operations=comfy.ops.manual_cast)
    blocks = comfy.model_patcher.ModelPatcher(network, CPU, CPU)

    def patch(arguments):
        return arguments

    patch.models = lambda: [blocks]
    ours = accelerate(models.load())
    ours.set_model_double_block_patch(patch)  # as ComfyUI's node for Z-Image Fun does
    ours.set_model_noise_refiner_patch(patch)
    models.sample(ours, steps=1)
    assert layer_status(ours)[-1] == LISTED + "ZImage_Control"


def test_the_layers_are_planned_once_for_all_runs(monkeypatch):
    ours = accelerate(models.load())
    lines = layer_status(ours)
    monkeypatch.delattr(precision, "why_left")
    models.sample(ours, steps=1)
    assert layer_status(ours) == lines


class Setting(nn.Module):
    """Like the module in which ComfyUI, after 0.33, keeps a layer's choice of attention: JSON in a tensor of bytes."""

    config = None

    def with_config(self, encoded):
        other = Setting()
        other.load_state_dict({"config": encoded})
        return other

    def _load_from_state_dict(self, state, prefix, *_):
        if prefix + "config" in state:
            self.config = json.loads(bytes(state.pop(prefix + "config").tolist()))

    def _save_to_state_dict(self, state, prefix, _):
        if self.config:
            state[prefix + "config"] = encoded(self.config)


def encoded(config):
    return torch.tensor(list(json.dumps(config).encode()), dtype=torch.uint8)


def test_a_loras_choice_of_attention_is_saved(tmp_path, monkeypatch):
    build = SelfAttention.__init__

    def with_a_setting(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.comfy_attention = Setting()

    monkeypatch.setattr(SelfAttention, "__init__", with_a_setting)
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    model, choice = quantize_model(models.load(), Options()), {"attention": "comfy_kitchen_int8"}
    model.add_object_patch(SETTING, model.get_model_object(SETTING).with_config(encoded(choice)))
    path = str(save_model(model, "chosen"))
    for loaded in (comfy.sd.load_diffusion_model(path), load_diffusion_model(path, Options())):
        assert loaded.get_model_object(SETTING).config == choice
    model.add_object_patch(SETTING, nn.Identity())
    with pytest.raises(OctavoError, match="a patch that a file cannot hold"):
        save_model(model, "replaced")
