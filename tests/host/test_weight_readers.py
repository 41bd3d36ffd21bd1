"""Code that reads a model's weights, and never calls its layers, finds the true values."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import models, snr  # isort: skip  (starts ComfyUI)

import comfy.cldm.cldm
import comfy.controlnet
import comfy.hooks
import comfy.model_management
import comfy.ops
import comfy.quant_ops
import comfy.sd
from comfy_extras import nodes_lora_extract, nodes_model_merging

from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host.model import dense_view
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.host.model.state import layers_of, state_of
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.quant.recipe import FOLDED

LAYER = "diffusion_model.single_blocks.0.linear2"


@pytest.fixture(autouse=True)
def _as_the_executor_runs_nodes():
    with torch.inference_mode():
        yield


@pytest.fixture(scope="module")
def unet():
    """SD1.5's first level, with the middle block that a ControlNet needs."""
    settings = dict(image_size=32, in_channels=4, model_channels=320, context_dim=768, num_heads=8, channel_mult=[1])
    settings |= dict(num_res_blocks=[1], transformer_depth=[1], transformer_depth_output=[1, 1])
    settings |= dict(transformer_depth_middle=1, use_spatial_transformer=True, dtype=torch.float32)
    settings |= dict(device="meta", operations=comfy.ops.disable_weight_init)
    modules = models.random_models.UNetModel(**settings, out_channels=4)
    control = comfy.cldm.cldm.ControlNet(**settings, hint_channels=3)
    weights, control_weights = (models.random_models.random_weights(m, torch.float32) for m in (modules, control))
    with torch.inference_mode():
        model = models.random_models.load(weights, torch.float32)
        return model, quantize_model(model, Options()), weights, control_weights


def _controlled(model, control):
    control = control.copy().set_cond_hint(torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0)))
    ((text, extras),) = models.conditioning(model)
    return models.sample(model, side=8, positive=[[text, {**extras, "control": control}]])


def test_a_control_lora_borrows_the_true_weights(unet, monkeypatch, caplog):
    model, quantized, weights, control_weights = unet
    file = {key: tensor for key, tensor in control_weights.items() if key not in weights}
    name = "input_blocks.1.1.transformer_blocks.0.attn1.to_v"
    file |= {"lora_controlnet": torch.zeros(0), f"{name}.up": torch.randn(320, 4) / 8}
    file |= {f"{name}.down": torch.randn(4, 320) / 18}
    control = comfy.controlnet.load_controlnet_state_dict(file)
    truth = _controlled(model, control)
    assert snr(_controlled(quantized, control), truth) > 35 > snr(models.sample(model, side=8), truth)
    assert "smoothing folded" not in caplog.text
    monkeypatch.setattr(state_of(quantized), "metadata", {FOLDED: "true"})
    _controlled(quantized, control)
    assert "smoothing folded" in caplog.text


def test_a_difference_controlnet_is_added_to_the_true_weights(unet):
    model, quantized, _, control_weights = unet

    def loaded(base):
        file = {f"control_model.{key}": tensor * 0.1 for key, tensor in control_weights.items()}
        control = comfy.controlnet.load_controlnet_state_dict({**file, "difference": torch.zeros(0)}, model=base)
        return control.control_model.state_dict()["input_blocks.1.1.transformer_blocks.0.attn1.to_v.weight"]

    assert snr(loaded(quantized), loaded(model)) > 38


def test_a_quantized_model_as_a_hook_on_a_float_one():
    model, other = models.load(), models.load(seed=1)

    def hooked(source):
        hooks = comfy.hooks.create_hook_model_as_lora(comfy.hooks.get_patch_weights_from_model(source), None, 0.5, 0)
        return models.sample(model, positive=comfy.hooks.set_hooks_for_conditioning(models.conditioning(model), hooks))

    truth = hooked(other)
    assert snr(hooked(quantize_model(other, Options())), truth) > 38 > snr(models.sample(model), truth)


@pytest.mark.parametrize("offloaded", [False, True])
def test_lora_extraction_saves_the_difference(tmp_path, monkeypatch, offloaded):
    model = models.load()
    base, lora = quantize_model(model, Options()), models.lora(model, share=0.3)
    (difference,) = nodes_model_merging.ModelSubtract().merge(models.with_lora(base, lora), base, 1.0)
    if offloaded:
        monkeypatch.setattr(comfy.model_management, "load_models_gpu", lambda _: None)
    full = nodes_lora_extract.LORAType.FULL_DIFF
    tensors = nodes_lora_extract.calc_lora_model(difference, 8, LAYER, LAYER, {}, full)
    assert all(type(tensor) is torch.Tensor for tensor in tensors.values())
    save_file(tensors, tmp_path / "diff.safetensors")
    truth = lora[f"{LAYER}.lora_up.weight"].float() @ lora[f"{LAYER}.lora_down.weight"].float()
    assert snr(load_file(tmp_path / "diff.safetensors")[f"{LAYER}.diff"], truth) > 25


@pytest.mark.parametrize("precision", ["int8", "mxfp8"])
def test_the_state_dict_is_a_float_models_and_can_be_saved(tmp_path, precision):
    model = models.load()
    lora = models.lora(model, share=0.3)
    truth, quantized = (models.with_lora(each, lora) for each in (model, quantize_model(model, Options(precision))))
    states = []
    for each in (truth, quantized):
        comfy.model_management.load_models_gpu([each], force_full_load=True)
        save_file(dict(each.model.state_dict()), tmp_path / "state.safetensors")
        states.append({key: tensor.clone() for key, tensor in load_file(tmp_path / "state.safetensors").items()})
    assert states[0].keys() == states[1].keys()
    assert min(snr(states[1][key], tensor) for key, tensor in states[0].items()) > 30
    weight = quantized.model.state_dict()[f"{LAYER}.weight"]
    assert weight.nbytes < 1.1 * weight.numel()
    assert all(snr(read, states[0][f"{LAYER}.weight"]) > 30 for read in (weight.data, weight.T.T, weight[:]))
    for write in (lambda: weight.mul_(2), lambda: weight.data.mul_(2), lambda: torch.mul(weight, 2, out=weight)):
        with pytest.raises(OctavoError, match="in place"):
            write()
    with pytest.raises(OctavoError, match="load weights into quantized layer"):
        quantized.model.load_state_dict({f"{LAYER}.weight": weight * 2}, strict=False)


def test_no_layer_goes_by_a_stock_formats_name():
    for module in layers_of(quantize_model(models.load(), Options())).values():
        assert module.quant_format not in comfy.quant_ops.QUANT_ALGOS
        assert module.layout_type not in {algo["comfy_tensor_layout"] for algo in comfy.quant_ops.QUANT_ALGOS.values()}


def test_sizing_loading_and_offloading_dequantize_nothing(monkeypatch):
    monkeypatch.setattr(dense_view, "dense", lambda *_: pytest.fail("a weight was dequantized"))
    model = models.load()
    quantized = quantize_model(model, Options())
    weights = [module.layer().weight for module in layers_of(quantized).values()]
    saved = sum(4 * weight.codes.numel() - weight.nbytes for weight in weights)
    assert quantized.model_size() == model.model_size() - saved
    patched = models.with_lora(quantized, models.lora(model))
    models.sample(patched)
    patched.partially_unload(torch.device("cpu"), 1e9)
    sizes = {name: size for *_, size, name, _module, _parts in patched._load_list(for_dynamic=True)}
    layer = layers_of(patched)[LAYER]
    assert sizes[LAYER] == layer.layer().weight.nbytes + layer.bias.nbytes
