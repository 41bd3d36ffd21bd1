"""Layers that stay in float: which do, what is said, and that they behave as stock's."""

import pytest
import torch
from safetensors.torch import save_file

from support import models, snr  # isort: skip  (starts ComfyUI)

import comfy.hooks
import comfy.model_management
import comfy.ops
import comfy.sd
from comfy.cli_args import args
from comfy.ldm.minimax.model import MiniMaxH3Model

from comfyui_octavo.checkpoint.convert import convert
from comfyui_octavo.checkpoint.model import ModelFile
from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host.files.loading import load_diffusion_model
from comfyui_octavo.host.model.linear import stored_layer
from comfyui_octavo.host.model.outline import linears
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.host.model.state import ModelState, layers_of, state_of
from comfyui_octavo.host.model.swap import swap_layers
from comfyui_octavo.host.model.warnings import warnings_of
from comfyui_octavo.nodes.calibrate import OctavoCalibrate
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.quant.recipe import LayerRecipe, Recipe
from comfyui_octavo.report.layers import report_of
from support.dialects import DIALECTS, write

KEPT, QKV = "single_blocks.0.linear2", "double_blocks.0.img_attn.qkv"


@pytest.fixture(autouse=True)
def _as_the_executor_runs_nodes():
    with torch.inference_mode():
        yield


@pytest.fixture
def source(tmp_path):
    save_file(models.state_dict(), tmp_path / "float.safetensors")
    return str(tmp_path / "float.safetensors")


@pytest.fixture
def published(source, tmp_path):
    convert(source, tmp_path / "int8.safetensors", Options(keep_float=KEPT))
    return str(tmp_path / "int8.safetensors")


def hooked(patcher, lora):
    hooks = comfy.hooks.create_hook_lora(lora, 1.0, 0.0)
    return models.sample(patcher, positive=comfy.hooks.set_hooks_for_conditioning(models.conditioning(patcher), hooks))


@pytest.mark.parametrize("way", ["our loader", "stock loader"])
def test_a_hook_lora_reaches_layers_in_float(source, published, way):
    model = comfy.sd.load_diffusion_model(source)
    lora = models.lora(model, share=0.3)
    lora["diffusion_model.img_in.lora_up.weight"] = torch.randn(256, 4) / 4
    lora["diffusion_model.img_in.lora_down.weight"] = torch.randn(4, 64) / 8
    if way == "our loader":
        quantized = load_diffusion_model(source, Options(keep_float=KEPT))
    else:
        quantized = quantize_model(comfy.sd.load_diffusion_model(published), Options())
    before = models.sample(quantized)
    assert snr(hooked(quantized, lora), hooked(model, lora)) > snr(before, models.sample(model)) - 3
    assert torch.equal(models.sample(quantized), before)
    assert isinstance(quantized.model.diffusion_model.img_in, torch.nn.Linear)


def test_a_hook_on_a_layer_that_comfyui_runs_quantized_is_refused_in_words(source):
    write(source, models.state_dict(), DIALECTS["legacy e5m2"])
    loaded = load_diffusion_model(source, Options("as_saved"))
    with pytest.raises(OctavoError, match="cannot put hooks on"):
        hooked(loaded, models.lora(loaded))


def test_layers_that_a_model_wants_in_float32_are_not_rounded(source, monkeypatch):
    monkeypatch.setattr(args, "bf16_unet", True)
    monkeypatch.setattr(comfy.model_management, "should_use_bf16", lambda *_, **__: True)  # as on a GPU
    sizes = dict(hidden_size=256, num_layers=2, token_refiner_num_layers=1, num_attention_heads=2, ffn_hidden_size=256)
    sizes |= dict(text_dim=64, time_embed_hidden_size=64, time_embed_dim=64)
    modules = MiniMaxH3Model(**sizes, device="meta", dtype=torch.float32, operations=comfy.ops.disable_weight_init)
    save_file(models.random_models.random_weights(modules, torch.float32), source)
    ours, stock = load_diffusion_model(source, Options()), comfy.sd.load_diffusion_model(source)
    floats = {name: t for name, t in ours.model.named_parameters() if name.rpartition(".")[0] not in layers_of(ours)}
    assert layers_of(ours) and {tensor.dtype for tensor in floats.values()} == {torch.float32, torch.bfloat16}
    for name, tensor in floats.items():
        theirs = stock.model.get_parameter(name)
        assert torch.equal(tensor.cpu().float(), theirs.cpu().to(tensor.dtype).float()), name
        assert theirs.dtype != torch.float32 or tensor.dtype == torch.float32, name


@pytest.mark.parametrize("precision", ["int8", "mxfp8"])
def test_what_a_publisher_left_in_float_stays_so(published, tmp_path, precision):
    options = Options(precision)
    for loaded in (
        load_diffusion_model(published, options),
        quantize_model(comfy.sd.load_diffusion_model(published), options),
    ):
        assert f"diffusion_model.{QKV}" in layers_of(loaded) and f"diffusion_model.{KEPT}" not in layers_of(loaded)
        assert any(KEPT in warning for warning in warnings_of(loaded))
    convert(published, tmp_path / "again.safetensors", options)
    assert not ModelFile(tmp_path / "again.safetensors").layers[KEPT].rounded


def test_a_partly_quantized_file_samples_as_well_as_in_stock(source, tmp_path):
    partly = tmp_path / "partly.safetensors"
    convert(source, partly, Options(keep_float="double_blocks.*, single_blocks.0.*"))
    truth, stock = models.sample(comfy.sd.load_diffusion_model(source)), comfy.sd.load_diffusion_model(str(partly))
    bar = snr(models.sample(stock), truth) - 1
    for ours in (load_diffusion_model(str(partly), Options()), quantize_model(stock, Options())):
        assert snr(models.sample(ours), truth) > bar
    assert snr(models.sample(load_diffusion_model(source, Options())), truth) < bar


def test_a_second_node_keeps_a_calibration_or_says_that_it_is_lost():
    model = models.load()
    prompt, latent = models.conditioning(model), {"samples": torch.zeros(1, 4, 12, 12)}
    first = OctavoCalibrate.execute(model, prompt, prompt, latent, "int8", steps=1, budget=0)[0]
    same, other = (quantize_model(first, Options(precision)) for precision in ("int8", "mxfp8"))
    assert state_of(same).notes["calibration"] is state_of(first).notes["calibration"]
    assert "discards" not in " ".join(warnings_of(same))
    assert "calibration" not in state_of(other).notes and "discards the calibration" in " ".join(warnings_of(other))


def test_discarding_a_recipes_smoothing_is_told(source):
    smoothed = load_diffusion_model(source, Options(), Recipe({QKV: LayerRecipe("int8")}, {QKV: torch.rand(256) + 0.5}))
    assert "discards the calibration" in " ".join(warnings_of(quantize_model(smoothed, Options("mxfp8"))))


def test_a_report_is_not_taken_for_a_calibration(source):
    plain = load_diffusion_model(source, Options())
    report_of(plain)
    assert "calibration" not in " ".join(warnings_of(quantize_model(plain, Options("mxfp8"))))


def test_a_recipe_can_still_ask_for_them(published):
    loaded = load_diffusion_model(published, Options(), Recipe({KEPT: LayerRecipe("int8")}))
    assert f"diffusion_model.{KEPT}" in layers_of(loaded) and not warnings_of(loaded)


def test_a_second_node_keeps_the_first_ones_settings_and_says_so():
    first = quantize_model(models.load(), Options("int8", "float", KEPT))
    second = quantize_model(first, Options())
    assert layers_of(second).keys() == layers_of(first).keys()
    assert torch.equal(models.sample(second), models.sample(first))
    said = " ".join(warnings_of(second))
    assert KEPT in said and "float activations" in said


def test_settings_that_override_each_other_say_so(source):
    recipe = Recipe({QKV: LayerRecipe("int8"), KEPT: LayerRecipe("int8")}, name="mine")
    assert warnings_of(load_diffusion_model(source, Options("mxfp8", keep_float=KEPT), recipe)) == [
        "recipe 'mine' makes 1 layer int8, although precision is mxfp8.",
        "keep_float leaves 1 layer in float that recipe 'mine' would quantize.",
    ]


@pytest.mark.parametrize("operations", [comfy.ops.manual_cast, comfy.ops.fp8_ops])
def test_a_weight_merely_cast_to_fp8_can_be_taken_over(operations):
    options = {"dtype": torch.float8_e4m3fn, "custom_operations": operations}
    model = comfy.sd.load_diffusion_model_state_dict(models.state_dict(), options)
    modules = {name: module for name, module in linears(model).items() if "blocks" in name}
    layers = {name: stored_layer(module) for name, module in modules.items()}
    for name, layer in layers.items():
        assert layer.weight.codes.data_ptr() == modules[name].weight.data_ptr()
        assert layer.weight_only == (operations is comfy.ops.manual_cast)
        assert torch.equal(layer.weight.dequantize(), modules[name].weight.float())
    if operations is comfy.ops.manual_cast:
        assert snr(models.sample(swap_layers(model, layers, ModelState())), models.sample(model)) > 35
    assert {
        module.layer().weight.format.precision for module in layers_of(quantize_model(model, Options())).values()
    } == {"int8"}
