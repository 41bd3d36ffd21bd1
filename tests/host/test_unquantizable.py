"""A model that cannot be quantized is left exactly as it is, and one failure costs no more than itself."""

import asyncio
import importlib
import sys

import pytest
import torch

from support import models  # isort: skip  (starts ComfyUI)

import comfy.lora
import comfy.model_patcher
import comfy.ops
import comfy.sd
import folder_paths

from comfyui_octavo import nodes
from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host.files.saving import save_model
from comfyui_octavo.host.measure.monitor import accelerate_and_monitor
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.host.model.state import ModelState
from comfyui_octavo.host.model.swap import swap_layers
from comfyui_octavo.nodes.quantize import OctavoQuantizeCLIP, OctavoQuantizeModel
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.report.layers import report_of
from comfyui_octavo.report.layers_picture import draw_report


class Packed(torch.Tensor):
    """As ComfyUI-GGUF's weights do, it carries its own patches, and is its own `detach`."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    patches = ()

    def detach(self):
        return self


class PackedOps(comfy.ops.manual_cast):
    class Linear(comfy.ops.manual_cast.Linear):
        def forward(self, x):
            weight = comfy.lora.calculate_weight(self.weight.patches, self.weight.to(x, copy=True), "")
            return torch.nn.functional.linear(x, weight, self.bias.to(x))


class PackedPatcher(comfy.model_patcher.ModelPatcher):
    def patch_weight_to_device(self, key, *args, **kwargs):
        if key in self.patches:
            self.model.get_parameter(key).patches = self.patches[key]

    def unpatch_model(self, *args, **kwargs):
        for parameter in self.model.parameters():
            parameter.patches = ()
        return super().unpatch_model(*args, **kwargs)


@pytest.fixture
def packed():
    options = {"dtype": torch.float32, "custom_operations": PackedOps}
    model = comfy.sd.load_diffusion_model_state_dict(models.state_dict(), options).model
    for module in model.modules():
        if isinstance(module, PackedOps.Linear):
            module.weight = torch.nn.Parameter(module.weight.as_subclass(Packed), False)
    return PackedPatcher(model, torch.device("cpu"), torch.device("cpu"))


@pytest.mark.parametrize("node", [lambda m: quantize_model(m, Options()), lambda m: swap_layers(m, {}, ModelState())])
def test_another_loaders_model_is_passed_on_and_keeps_no_lora(packed, node, caplog):
    lora, bare = models.lora(packed, share=0.3), models.sample(packed)
    passed = node(packed)
    patched = models.sample(models.with_lora(passed, lora))
    assert torch.equal(models.sample(packed), bare) and not torch.equal(patched, bare)
    assert torch.equal(models.sample(models.with_lora(packed, lora)), patched)
    assert passed.model is packed.model and "another extension's loader holds its weights" in caplog.text


def test_report_says_why_a_model_was_passed_on(packed):
    passed = quantize_model(packed, Options())
    later = accelerate_and_monitor(models.with_lora(passed, models.lora(packed)), True, "fastest", None)
    for report in map(report_of, (passed, later)):
        assert "another extension's loader holds its weights" in report.warnings[0]
        assert f"Warning: {report.warnings[0]}" in report.text() and draw_report(report).numel()
    with pytest.raises(OctavoError, match="did not come from Octavo"):
        report_of(packed)


def test_another_loaders_model_is_not_saved(packed, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    with pytest.raises(OctavoError, match=r"cannot be saved.*Packed"):
        save_model(quantize_model(packed, Options()), "packed")
    assert not list(tmp_path.iterdir())


def test_a_model_without_a_stock_linear_is_passed_on(caplog):
    model = comfy.sd.load_diffusion_model_state_dict(models.state_dict(), {"custom_operations": PackedOps})
    assert quantize_model(model, Options()).model is model.model and "no Linear layers of ComfyUI's" in caplog.text


def test_settings_that_leave_nothing_to_quantize_say_so(caplog):
    quantize_model(models.load(), Options(keep_float="*"))
    assert "no layer was quantized" in caplog.text and "keep_float" in caplog.text


@pytest.mark.parametrize(("node", "name"), [(OctavoQuantizeCLIP, "clip"), (OctavoQuantizeModel, "model")])
def test_an_empty_input_is_named(node, name):
    with pytest.raises(OctavoError, match=f"The {name} input is empty"):
        node.execute(None, "int8")


def test_a_node_that_cannot_load_leaves_the_others(monkeypatch, caplog):
    def node_ids():
        found = asyncio.run(importlib.reload(nodes).OctavoExtension().get_node_list())
        return {node.__name__ for node in found}

    whole = node_ids()
    with monkeypatch.context() as broken:
        broken.setitem(sys.modules, "comfyui_octavo.nodes.compare", None)
        broken.delitem(folder_paths.folder_names_and_paths, "checkpoints")
        left = node_ids()
    assert node_ids() - left == whole - left == {"OctavoCompare", "OctavoLoadCheckpoint"}
    assert "compare nodes cannot be loaded" in caplog.text and "OctavoLoadCheckpoint cannot be" in caplog.text
