"""A format that is defined in one place and registered once works everywhere."""

from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import save_file

from support import models, snr  # isort: skip  (starts ComfyUI)

from comfyui_octavo.checkpoint.convert import convert
from comfyui_octavo.host.accelerate import accelerate, status
from comfyui_octavo.host.files.loading import load_diffusion_model
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.host.model.state import layers_of
from comfyui_octavo.quant import formats
from comfyui_octavo.quant.formats import Format, Int8, Weight
from comfyui_octavo.quant.plan import Options


@dataclass(frozen=True)
class Int7(Format):
    disk_name = "int7"
    code_dtype = disk_dtype = torch.int8
    precision, scale_kind, stock, backends = "int7", "row", False, Int8().backends

    @classmethod
    def precisions(cls):
        return {"int7": lambda _: cls()}

    @classmethod
    def from_metadata(cls, metadata, one_scale):
        return cls()

    def encode(self, values):
        return values.round().clamp(-63, 63).to(torch.int8)

    def quantize(self, weight, seed=None):
        scale = weight.float().abs().amax(1, keepdim=True) / 63
        return Weight(self, self.encode(weight / scale), scale, tuple(weight.shape))


@pytest.fixture(autouse=True)
def _registered():
    formats.register(Int7)
    yield
    del formats.BY_DISK_NAME["int7"], formats._BY_PRECISION["int7"]


def test_it_is_quantized_fused_and_takes_a_lora():
    model = models.load("wan")
    lora = models.lora(model, 0.2)
    fused = accelerate(models.with_lora(quantize_model(model, Options("int7")), lora))
    assert snr(models.sample(fused), models.sample(models.with_lora(model, lora))) > 35
    assert all(": fused" in line for line in status(fused)[1:])


def test_it_is_converted_and_loaded_again(tmp_path):
    save_file(models.state_dict("wan"), tmp_path / "float.safetensors")
    convert(tmp_path / "float.safetensors", tmp_path / "int7.safetensors", Options("int7"))
    loaded = layers_of(load_diffusion_model(str(tmp_path / "int7.safetensors"), Options("as_saved")))
    direct = layers_of(load_diffusion_model(str(tmp_path / "float.safetensors"), Options("int7")))
    assert loaded and loaded.keys() == direct.keys()
    for name, module in loaded.items():
        weight, expected = module.layer().weight, direct[name].layer().weight
        assert weight.format == Int7() and torch.equal(weight.dequantize(), expected.dequantize())
