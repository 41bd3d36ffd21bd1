"""What OctavoSaveModel and `octavo convert` write, as stock ComfyUI and Octavo read it."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import models  # isort: skip  (starts ComfyUI)

import comfy.model_base
import comfy.quant_ops
import comfy.sd
import comfy.supported_models
import comfy.utils
import folder_paths

from comfyui_octavo.checkpoint.convert import convert
from comfyui_octavo.checkpoint.header import DTYPES
from comfyui_octavo.checkpoint.model import ModelFile
from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host.files.loading import load_diffusion_model
from comfyui_octavo.host.files.saving import _markers, save_model
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.host.model.state import layers_of
from comfyui_octavo.nodes.save import OctavoSaveModel
from comfyui_octavo.quant.formats import PRECISIONS, format_for
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.quant.recipe import LayerRecipe, Recipe
from support import link_or_skip, snr, stock_weights
from support.comfy import COMFYUI
from support.dialects import DIALECTS, write
from support.server import shared_server

QKV = "double_blocks.0.img_attn.qkv"
AS_SAVED = Options("as_saved")
SMOOTHED = Recipe({QKV: LayerRecipe("int8")}, {QKV: torch.linspace(0.5, 2, 256).bfloat16()})


@pytest.fixture(autouse=True)
def _as_the_executor_runs_nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path / "output"))
    with torch.inference_mode():
        yield


@pytest.fixture
def source(tmp_path):
    save_file(models.state_dict(), tmp_path / "float.safetensors", {"title": "mine"})
    return tmp_path / "float.safetensors"


def load(path, options=AS_SAVED, recipe=None):
    return load_diffusion_model(str(path), options, recipe)


def weights(patcher):
    return {name: module.layer().weight.to("cpu").dequantize() for name, module in layers_of(patcher).items()}


def test_stock_comfyui_without_octavo_finds_the_same_weights(source, tmp_path):
    expected = {}
    for precision in PRECISIONS:
        if format_for(precision, 256).disk_name not in comfy.quant_ops.QUANT_ALGOS:
            continue
        loaded = load(source, Options(precision))
        convert(source, tmp_path / f"{precision}.safetensors", Options(precision))
        comfy.sd.save_checkpoint(str(tmp_path / f"stock_{precision}.safetensors"), loaded)
        paths = (tmp_path / f"{precision}.safetensors", tmp_path / f"stock_{precision}.safetensors")
        expected |= dict.fromkeys((*paths, save_model(loaded, precision)), weights(loaded))
    mixed = write(
        tmp_path / "mixed.safetensors", models.state_dict(), *(DIALECTS[name] for name in list(DIALECTS)[11::2])
    )
    convert(mixed, tmp_path / "repaired.safetensors", AS_SAVED)
    with_lora = models.with_lora(load(source, Options(), SMOOTHED), models.lora(models.load()))
    for path in (tmp_path / "repaired.safetensors", save_model(load(mixed), "mixed"), save_model(with_lora, "lora")):
        expected[path] = weights(load(path))
    ours_only = save_model(with_lora, "ours", stock=False)

    command = [sys.executable, stock_weights.__file__, COMFYUI, tmp_path / "found.pt", ours_only, *expected]
    subprocess.run(command, check=True, capture_output=True)
    found = torch.load(tmp_path / "found.pt")
    assert found[str(ours_only)] == "refused 'octavo_int8_tensorwise'"
    readable_by_dynamic_vram = {DTYPES[code] for code in DTYPES.keys() & comfy.utils._TYPES.keys()}
    for path, layers in expected.items():
        model = ModelFile(path)
        assert not model.problems()
        assert {entry.dtype for entry in model.file.entries.values()} <= readable_by_dynamic_vram
        assert len(layers) > 10 and weights(load(path)).keys() == layers.keys()
        assert min(snr(found[str(path)][name], weight) for name, weight in layers.items()) > 120, path.name


@pytest.mark.parametrize("family", models.FAMILIES)
def test_convert_picks_the_layers_that_the_node_picks(source, tmp_path, family):
    save_file(models.state_dict(family), source)
    convert(source, tmp_path / "int8.safetensors", Options())
    converted, loaded = load(tmp_path / "int8.safetensors"), load(source, Options())
    assert weights(converted).keys() == weights(loaded).keys()
    assert torch.equal(models.sample(converted), models.sample(loaded))


@pytest.mark.parametrize("quantized", [True, False])
@pytest.mark.parametrize("sampled_first", [True, False])
def test_loras_are_baked_in_once_and_the_model_is_left_as_it_was(source, quantized, sampled_first):
    base = load(source, Options(keep_float="single_blocks.0") if quantized else AS_SAVED)
    lora = models.lora(base, share=0.3)
    lora[f"diffusion_model.{QKV}.diff_b"] = torch.randn(768) * 0.3
    patched, bare = models.with_lora(base, lora), models.sample(base)
    if sampled_first:
        models.sample(patched)
    reloaded = models.sample(load(save_model(patched, "baked")))
    assert snr(reloaded, models.sample(patched)) > snr(reloaded, bare) + 15
    assert torch.equal(models.sample(base), bare)


def test_a_lora_is_baked_into_layers_that_comfyui_runs_itself(source):
    base = load(write(source, models.state_dict(), DIALECTS["legacy e5m2"]))
    patched = models.with_lora(base, models.lora(base, share=0.5))
    reloaded = models.sample(load(save_model(patched, "e5m2")))
    assert snr(reloaded, models.sample(patched)) > snr(reloaded, models.sample(base)) + 6


def test_a_file_for_octavo_alone_comes_back_exactly(source):
    model = load(source, Options(activations="float"), SMOOTHED)
    assert torch.equal(models.sample(load(save_model(model, "exact", stock=False))), models.sample(model))


@pytest.mark.parametrize("stock_loader", [False, True])
def test_the_sources_metadata_is_kept(source, stock_loader):
    model = (
        quantize_model(comfy.sd.load_diffusion_model(str(source)), Options())
        if stock_loader
        else load(source, Options())
    )
    metadata = ModelFile(save_model(model, "kept")).file.metadata
    assert metadata["title"] == "mine"
    assert json.loads(metadata["octavo"])["recipe"]["layers"][QKV] == {"precision": "int8"}


@pytest.mark.parametrize(
    "keys", [{}, {"v_pred": 0, "ztsnr": 0}, {"edm_vpred.sigma_max": 120.0}, {"edm_mean": 0, "edm_std": 0}]
)
def test_an_sdxl_file_still_says_what_the_model_predicts(keys):
    def built(state):
        return comfy.supported_models.SDXL({"disable_unet_model_creation": True, "in_channels": 4}).get_model(state)

    model = built({key: torch.tensor(value) for key, value in keys.items()})
    again = built(_markers(model))
    assert (again.model_type, again.model_config.sampling_settings) == (
        model.model_type,
        model.model_config.sampling_settings,
    )


def test_the_node_numbers_its_files_in_the_folder_that_the_loaders_list(source, tmp_path):
    model = load(source, Options())
    for _ in range(2):
        OctavoSaveModel.execute(model, "flux/int8")
    names = sorted(path.name for path in (tmp_path / "output/diffusion_models/flux").iterdir())
    assert names == ["int8_00001_.safetensors", "int8_00002_.safetensors"]
    assert (
        load_file(tmp_path / "output/diffusion_models/flux" / names[1])[f"model.diffusion_model.{QKV}.weight"].dtype
        == torch.int8
    )


@pytest.mark.parametrize("prefix", ["../x", "a/../../x", "..\\x", "{outside}/x", "C:x", "link/x", "", " ", "a\0b"])
def test_a_prefix_cannot_leave_the_model_folder(source, tmp_path, prefix):
    (tmp_path / "output/diffusion_models").mkdir(parents=True)
    if prefix == "link/x":
        link_or_skip(tmp_path / "output/diffusion_models/link", tmp_path)
    with pytest.raises(OctavoError, match="filename_prefix"):
        save_model(load(source), prefix.format(outside=tmp_path))


def test_a_bypass_lora_is_not_dropped_silently(source):
    base = load(source, Options())
    patched = comfy.sd.load_bypass_lora_for_models(base, None, models.lora(base), 1.0, 0)[0]
    with pytest.raises(OctavoError, match="ordinary LoRA loader"):
        save_model(patched, "bypass")


def test_a_server_lists_a_saved_file_and_its_stock_loader_opens_it(source):
    def save(loader, inputs, prefix):
        node = {"class_type": "OctavoSaveModel", "inputs": {"model": ["1", 0], "filename_prefix": prefix}}
        server.run({"1": {"class_type": loader, "inputs": inputs}, "2": node})
        return next(server.base.rglob(f"{prefix}_00001_.safetensors"))

    server = shared_server()
    (server.base / "models/checkpoints").mkdir(parents=True, exist_ok=True)
    shutil.move(source, server.base / "models/checkpoints" / source.name)
    first = save("OctavoLoadCheckpoint", {"ckpt_name": source.name, "precision": "mxfp8"}, "first")
    second = save("UNETLoader", {"unet_name": first.name, "weight_dtype": "default"}, "second")
    torch.testing.assert_close(weights(load(second)), weights(load(first)), rtol=0, atol=0)
    assert weights(load(first))
