"""Other nodes' hooks on a model's layers, and their replacements for those layers' methods, are never skipped."""

import types

import pytest
import torch

from support import models, snr  # isort: skip  (starts ComfyUI)

import comfy.sd
from comfy.patcher_extension import WrappersMP

from comfyui_octavo.cli.benchmarks.contenders import stock_entries
from comfyui_octavo.errors import OctavoError
from comfyui_octavo.fusion.fuser import Fuser
from comfyui_octavo.host.accelerate import accelerate, blocks
from comfyui_octavo.host.accelerate.comfy_host import ComfyHost
from comfyui_octavo.host.compat import FORWARDS
from comfyui_octavo.host.model.linear import OctavoLinear
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.host.model.refusals import refuse_to_run
from comfyui_octavo.host.model.state import layers_of
from comfyui_octavo.host.model.warnings import warnings_of
from comfyui_octavo.quant.plan import Options

NODES = {
    "Quantize Model": lambda model: quantize_model(model, Options()),
    "Accelerate": lambda model: accelerate(model, precision="int8"),
}
LINEAR = "diffusion_model.double_blocks.0.img_attn.proj"
MLP = "diffusion_model.double_blocks.0.img_mlp"
FLOAT_LINEAR = f"{MLP}.2"  # of `int8_file`
IN_A_GLOBAL = {}


@pytest.fixture(autouse=True)
def _as_nodes_run():
    with torch.inference_mode():
        yield
    IN_A_GLOBAL.clear()


def with_a_lora():
    model = models.load()
    return models.with_lora(model, models.lora(model, 0.5))


def int8_file():
    """With only one layer quantized."""
    weights, name = models.state_dict(), LINEAR.removeprefix("diffusion_model.")
    entries = {f"{name}.{part}": tensor for part, tensor in stock_entries(weights[f"{name}.weight"], "int8").items()}
    return comfy.sd.load_diffusion_model_state_dict(weights | entries, {"dtype": torch.bfloat16})


# Object patches


def scaled(model, key, factor=lambda: -3):
    clone = model.clone()
    inner = clone.get_model_object(key)
    clone.add_object_patch(key, lambda *args, **kwargs: factor() * inner(*args, **kwargs))
    return clone


@pytest.mark.parametrize("node", NODES)
def test_a_patch_inside_a_linears_forward_is_obeyed_on_either_side_of_our_node(node):
    model = with_a_lora()
    truth, ours = models.sample(scaled(model, f"{LINEAR}.forward")), NODES[node](model)
    plain = models.sample(ours)
    before = NODES[node](scaled(model, f"{LINEAR}.forward_comfy_cast_weights"))
    after = [scaled(ours, f"{LINEAR}.{method}") for method in FORWARDS]
    for each in (before, *after):
        assert layers_of(each) and snr(models.sample(each), truth) > 30 > snr(plain, truth)
    assert torch.equal(models.sample(ours), plain)


@pytest.mark.parametrize("method", FORWARDS)
def test_the_first_use_check_does_not_call_a_patch(method, monkeypatch):
    monkeypatch.setattr(blocks, "fuser", Fuser(ComfyHost()))
    calls, ours = [], NODES["Accelerate"](models.load())
    models.sample(scaled(ours, f"{LINEAR}.{method}", lambda: calls.append(None) or 1), steps=4)
    assert len(calls) == 4


def test_a_patch_that_the_copy_of_a_float_layer_would_never_call_is_refused():
    patched = scaled(int8_file(), f"{FLOAT_LINEAR}._forward")
    truth = models.sample(patched)
    with pytest.raises(OctavoError, match=rf"replaces '_forward' of layer '{FLOAT_LINEAR}'"):
        models.sample(accelerate(patched))
    assert torch.equal(models.sample(patched), truth)


def test_a_patch_that_was_taken_off_is_no_hook():
    model = int8_file()
    models.sample(scaled(scaled(model, f"{LINEAR}.forward"), f"{FLOAT_LINEAR}._forward"))
    ours = accelerate(model)
    assert layers_of(ours) and ours.model is accelerate(model).model
    assert "_forward" not in vars(ours.get_model_object(FLOAT_LINEAR))


@pytest.mark.parametrize("method", FORWARDS)
def test_fused_blocks_obey_a_patch_on_the_class_of_our_layers(method, monkeypatch):
    quantized = NODES["Quantize Model"](models.load())
    ours = accelerate(quantized)
    plain, inner = models.sample(ours), getattr(OctavoLinear, method)
    monkeypatch.setattr(OctavoLinear, method, lambda *args, **kwargs: 0.5 * inner(*args, **kwargs))
    truth = models.sample(quantized)
    assert snr(models.sample(ours), truth) > 30 > snr(plain, truth)


# Hooks in the loaded model, which no patcher knows of


def hook_with_a_buffer(linear):
    linear.register_buffer("gain", torch.tensor(-3.0), persistent=False)
    linear.register_forward_hook(lambda module, inputs, output: getattr(module, "gain", 1) * output)


def save_forward_in_a_global(linear):
    IN_A_GLOBAL["forward"] = linear.forward
    linear.forward = lambda x: -3 * IN_A_GLOBAL["forward"](x)


def call_the_classes_forward(linear):
    forward = type(linear).forward
    linear.forward = types.MethodType(lambda self, x: -3 * forward(self, x), linear)


def pre_hook(linear):
    linear.register_forward_pre_hook(lambda module, inputs: (-3 * inputs[0],))


@pytest.mark.parametrize("hook", [hook_with_a_buffer, save_forward_in_a_global, call_the_classes_forward, pre_hook])
@pytest.mark.parametrize("node", NODES)
def test_a_model_with_a_hooked_linear_runs_as_before_and_says_why(hook, node):
    model = with_a_lora()
    hook(model.get_model_object(LINEAR))
    truth, ours = models.sample(model), NODES[node](model)
    assert torch.equal(models.sample(ours), truth)
    assert any(f"hooked '{LINEAR}' in the loaded model. Put Octavo's node before" in w for w in warnings_of(ours))


def test_so_does_one_whose_hooked_layer_is_float_in_a_quantized_file():
    model = int8_file()
    linear = model.get_model_object(FLOAT_LINEAR)
    inner = linear._forward
    linear._forward = lambda *args: -3 * inner(*args)
    assert torch.equal(models.sample(model), models.sample(accelerate(model)))


def test_and_one_of_ours_that_a_second_node_would_quantize_again():
    model = quantize_model(models.load(), Options("mxfp8"))
    pre_hook(model.get_model_object(LINEAR))
    assert torch.equal(models.sample(model), models.sample(NODES["Quantize Model"](model)))


def test_our_own_hook_on_a_layer_whose_tensor_is_missing_moves_to_the_new_layer():
    model = models.load()
    refuse_to_run(model.get_model_object(LINEAR), OctavoError("its bias is missing"))
    ours = NODES["Quantize Model"](model)
    assert LINEAR in layers_of(ours)
    with pytest.raises(OctavoError, match="its bias is missing"):
        models.sample(ours)


class Steering:
    """Its hook and its wrapper share it, and it holds a module, so the new model needs a copy of it."""

    def __init__(self, module):
        self.module, self.strength, self.is_on = module, -3, False
        module.register_forward_hook(lambda module, inputs, output: self.strength * output if self.is_on else output)

    def wrapper(self, executor, *args, **kwargs):
        self.is_on = True
        try:
            return executor(*args, **kwargs)
        finally:
            self.is_on = False


@pytest.mark.parametrize("node", NODES)
def test_a_hook_on_another_module_moves_with_its_nodes_wrapper_and_latest_settings(node):
    model = with_a_lora()
    plain, steering = models.sample(model), Steering(model.get_model_object(MLP))
    model.add_wrapper(WrappersMP.APPLY_MODEL, steering.wrapper)
    for steering.strength in (-3, 3):
        truth, ours = models.sample(model), NODES[node](model)
        assert layers_of(ours) and snr(models.sample(ours), truth) > 30 > snr(plain, truth)
