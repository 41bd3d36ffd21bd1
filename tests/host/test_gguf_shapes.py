"""GGUF files with the shapes that stable-diffusion.cpp gives to tensors, in the loaders and through `convert`."""

import pytest
import torch

from support import models, outlines  # isort: skip  (starts ComfyUI)

import comfy.sd

from comfyui_octavo.checkpoint.convert import convert
from comfyui_octavo.checkpoint.gguf_file import open_file
from comfyui_octavo.cli import main
from comfyui_octavo.host.files.loading import load_diffusion_model
from comfyui_octavo.quant.plan import Options
from support.gguf_files import write_gguf


def as_ggml_holds(tensor):
    tensor = tensor.flatten(0, 1) if tensor.ndim == 5 else tensor
    while tensor.ndim > 1 and len(tensor) == 1:
        tensor = tensor[0]
    return tensor


def write_joined(path, state):
    write_gguf(path, {name: as_ggml_holds(tensor) for name, tensor in state.items()}, "Q8_0", "wan")


def assert_holds(patcher, state):
    found = dict(patcher.model.diffusion_model.named_parameters())
    names = [name for name, tensor in state.items() if as_ggml_holds(tensor).shape != tensor.shape]
    assert any(state[name].ndim == 5 for name in names)
    for name in names:
        assert torch.equal(found[name].float().cpu(), state[name]), name


def random_state(family):
    return {name: torch.randint(-8, 8, shape) / 64 for name, shape in outlines.shapes(family).items()}


@pytest.mark.parametrize("family", ["WAN21_Vace", "WAN22_S2V", "HunyuanVideo"])
def test_it_loads_and_converts_to_a_file_that_stock_opens(tmp_path, family):
    state, path, target = random_state(family), tmp_path / "model.gguf", tmp_path / "out.safetensors"
    write_joined(path, state)
    assert_holds(load_diffusion_model(str(path), Options()), state)
    convert(path, target, Options())  # which asks no ComfyUI
    assert_holds(comfy.sd.load_diffusion_model(str(target)), state)


def test_it_samples_as_the_file_with_five_dimensions_does(tmp_path):
    state = models.state_dict("wan")
    write_joined(tmp_path / "joined.gguf", state)
    write_gguf(tmp_path / "whole.gguf", state, "Q8_0", "wan")
    joined, whole = (load_diffusion_model(str(tmp_path / name), Options()) for name in ("joined.gguf", "whole.gguf"))
    assert torch.equal(models.sample(joined), models.sample(whole))


def test_convert_takes_from_comfyui_the_shapes_that_names_do_not_tell(tmp_path, monkeypatch):
    monkeypatch.setattr("comfyui_octavo.checkpoint.gguf_shapes._RANKS", {})
    state, path, target = random_state("WAN21_T2V"), tmp_path / "model.gguf", tmp_path / "out.safetensors"
    write_joined(path, state)
    assert main(["convert", str(path), str(target)]) == 0
    assert_holds(comfy.sd.load_diffusion_model(str(target)), state)


@pytest.mark.parametrize("bias", [True, False], ids=["Qwen3-VL", "Qwen2.5-VL"])
def test_a_vision_towers_patches_are_parted_and_2d_convolutions_are_left(tmp_path, bias):
    state = {"visual.patch_embed.proj.weight": torch.randn(8, 3, 2, 4, 4)}
    state |= {"visual.patch_embed.proj.bias": torch.randn(8)} if bias else {}
    state |= {"plain.weight": torch.randn(8, 4, 3, 3), "plain.bias": torch.randn(8)}
    state |= {"transposed.weight": torch.randn(8, 4, 2, 2), "transposed.bias": torch.randn(4)}
    write_joined(tmp_path / "encoder.gguf", state)
    file = open_file(tmp_path / "encoder.gguf")
    assert all(torch.equal(file.read(name), tensor) for name, tensor in state.items())
