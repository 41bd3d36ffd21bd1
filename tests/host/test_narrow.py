"""w4a8 and w6a8 models in a real ComfyUI, whether or not it knows the formats."""

import gc

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import families, models, narrow, snr  # isort: skip  (starts ComfyUI)

import comfy.model_detection
import comfy.quant_ops
import comfy.sd
import folder_paths
from comfy_api.torch_helpers.torch_compile import set_torch_compile_wrapper
from comfy_execution.graph import DynamicPrompt
from comfy_execution.graph_utils import GraphBuilder

from comfyui_octavo.errors import OctavoError, collect_warnings
from comfyui_octavo.host.accelerate import accelerate, status
from comfyui_octavo.host.files.file_names import models_folder
from comfyui_octavo.host.files.loading import load_diffusion_model
from comfyui_octavo.host.files.saving import save_model
from comfyui_octavo.host.measure.stock_graph import without_octavo
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.host.model.state import layers_of
from comfyui_octavo.nodes.save import OctavoSaveModel
from comfyui_octavo.quant.formats import format_for
from comfyui_octavo.quant.plan import Options, plan_layers
from comfyui_octavo.report.layers import report_of
from support.dialects import Dialect, write
from support.narrow import NARROW

W4A8 = narrow.NAMES[4]
needs_w4a8 = pytest.mark.skipif(W4A8 not in comfy.quant_ops.QUANT_ALGOS, reason="needs a ComfyUI that reads W4A8")


@pytest.fixture(autouse=True)
def _as_the_executor_runs_nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    with torch.inference_mode():
        yield


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "model.safetensors")


def precisions(patcher):
    return {module.layer().weight.format.precision for module in layers_of(patcher).values()}


def loaded(path, precision, family="flux"):
    save_file(models.state_dict(family), path)
    return load_diffusion_model(path, Options(precision))


@pytest.mark.parametrize("precision", NARROW)
def test_a_saved_file_comes_back_exactly_and_stock_opens_it_or_refuses_it_as_save_model_says(path, precision, tmp_path):
    model = loaded(path, precision)
    name, *said = OctavoSaveModel.execute(model, "narrow").ui["text"]
    comfy.sd.save_checkpoint(str(tmp_path / "by_stock.safetensors"), model)
    truth, known = models.sample(model), format_for(precision, 256).disk_name in comfy.quant_ops.QUANT_ALGOS
    assert ("opens it without Octavo" if known else "only Octavo's loaders open it") in said[0]
    for saved in (str(models_folder() / name), str(tmp_path / "by_stock.safetensors")):
        again = load_diffusion_model(saved, Options("int8"))
        assert precisions(again) == {precision} and torch.equal(models.sample(again), truth)
        if known:
            assert snr(models.sample(comfy.sd.load_diffusion_model(saved)), truth) > 35
        else:
            with pytest.raises(KeyError, match="a8_int8"):
                comfy.sd.load_diffusion_model(saved)


@pytest.mark.parametrize("name", families.NAMES)
def test_packing_never_changes_what_comfyui_detects(name):
    state = families.state_dict(name)
    shapes = {key.removesuffix(".weight"): tuple(t.shape) for key, t in state.items() if t.ndim == 2}
    packed = [
        layer for layer, (format, *_) in plan_layers(shapes, Options("w4a8")).items() if format and format.is_packed
    ]
    halved = {f"{layer}.weight": torch.empty(shapes[layer][0], shapes[layer][1] // 2) for layer in packed}
    assert halved
    detect = comfy.model_detection.detect_unet_config
    assert detect(state | halved, "") == detect(state, "")


def test_packing_leaves_the_layer_that_tells_stable_cascades_sizes_apart():
    name, shape = "down_blocks.1.0.channelwise.0", (2304, 576)
    weight = plan_layers({name: shape}, Options("w4a8"))[name].format.quantize(torch.randn(shape))
    state = dict.fromkeys(("clf.1.weight", "clip_mapper.weight"), torch.empty(0)) | {f"{name}.weight": weight.codes}
    assert comfy.model_detection.detect_unet_config(state, "")["c_hidden"][1] == 576


def test_the_layers_that_detection_reads_stay_int8_and_the_report_says_why(path):
    model = loaded(path, "w4a8", "sd15")
    assert precisions(model) == {"w4a8", "int8"}
    assert "layers, because w4a8 would mislead ComfyUI's model detection" in report_of(model).text()


def test_a_file_that_packs_even_those_layers_loads(path):
    state = models.state_dict("sd15")
    for name in [key.removesuffix(".weight") for key in state if key.endswith("attn2.to_k.weight")]:
        state |= {f"{name}.{part}": t for part, t in narrow.our_layer(state[f"{name}.weight"], "w6a8").items()}
    save_file(state, path)
    model = load_diffusion_model(path, Options("as_saved"))
    assert precisions(model) == {"w6a8"} and snr(models.sample(model), models.sample(models.load("sd15"))) > 30


@pytest.mark.parametrize("precision", NARROW)
def test_a_lora_acts_in_full_and_accelerate_fuses_the_blocks(precision):
    model = models.load()
    quantized, lora = quantize_model(model, Options(precision)), models.lora(model, 0.3)
    rounded = {name.removeprefix("diffusion_model."): m.layer().weight for name, m in layers_of(quantized).items()}
    state = models.state_dict() | {f"{name}.weight": weight.dequantize().cpu() for name, weight in rounded.items()}
    truth = models.sample(models.with_lora(models.random_models.load(state, torch.float32), lora))
    patched = models.with_lora(quantized, lora)
    fused = accelerate(patched)
    assert min(snr(models.sample(each), truth) for each in (patched, fused)) > 40
    assert snr(models.sample(quantized), truth) < 30
    assert all(": fused" in line for line in status(fused)[1:])


def test_a_lora_is_baked_into_a_narrow_file_without_its_float_original(path):
    base = load_diffusion_model(str(write(path, models.state_dict(), narrow.dialect("w6a8"))), Options())
    patched = models.with_lora(base, models.lora(base, share=0.3))
    baked = load_diffusion_model(str(save_model(patched, "baked")), Options())
    assert precisions(baked) == {"w6a8"}
    assert snr(models.sample(baked), models.sample(patched)) > snr(models.sample(baked), models.sample(base)) + 10


def test_it_samples_the_same_offloaded_and_under_torch_compile(monkeypatch):
    model = models.load()
    resident, compiled, offloaded = (quantize_model(model, Options("w4a8")) for _ in range(3))
    truth = models.sample(resident)
    set_torch_compile_wrapper(compiled, backend="eager", keys=["diffusion_model.single_blocks.0"])
    assert snr(models.sample(compiled), truth) > 40
    load = type(offloaded).load
    monkeypatch.setattr(type(offloaded), "load", lambda patcher, device, *_, **__: load(patcher, device, 1))
    assert torch.equal(models.sample(offloaded), truth) and offloaded.model.model_lowvram


@pytest.mark.skipif(narrow.NAMES[6] in comfy.quant_ops.QUANT_ALGOS, reason="needs a ComfyUI that lacks w6a8")
def test_benchmark_says_when_stock_cannot_open_the_file(path, tmp_path, monkeypatch):
    write(path, models.state_dict(), narrow.dialect("w6a8"))
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "diffusion_models", ([str(tmp_path)], set()))
    loader = {"class_type": "OctavoLoadDiffusionModel", "inputs": {"unet_name": "model.safetensors"}}
    with pytest.raises(OctavoError, match=r"cannot open the w6a8 layers.*stock_model"):
        without_octavo(DynamicPrompt({"1": loader}), ["1", 0], GraphBuilder())


def test_quantize_model_narrows_but_never_widens_without_the_float_weights():
    six = quantize_model(models.load(), Options("w6a8"))
    gc.collect()
    assert [precisions(quantize_model(six, Options(asked))) for asked in ("int8", "w4a8")] == [{"w6a8"}, {"w4a8"}]


@needs_w4a8
@narrow.needs_kitchen
def test_accelerate_takes_over_comfyuis_w4a8_layers_without_copying_their_codes(path):
    write(path, models.state_dict(), Dialect(narrow.kitchen_layer, None))
    stock = comfy.sd.load_diffusion_model(path)
    before, ours = models.sample(stock), accelerate(stock)
    assert len(layers_of(ours)) == sum(key.endswith("s_rel") for key in load_file(path)) > 10
    for name, module in layers_of(ours).items():
        assert module.weight._qdata.data_ptr() == stock.model.get_submodule(name).weight._qdata.data_ptr()
    assert snr(models.sample(ours), before) > 35
    assert torch.equal(models.sample(stock), before)


def test_nvfp4_is_left_to_comfyui_and_the_screen_says_so(path):
    def nvfp4(weight):
        layout = comfy.quant_ops.QUANT_ALGOS["nvfp4"]["comfy_tensor_layout"]
        return comfy.quant_ops.QuantizedTensor.from_float(weight.bfloat16(), layout).state_dict("weight")

    write(path, models.state_dict(), Dialect(nvfp4, {"format": "nvfp4"}))
    assert "nvfp4 layers, so they are left to ComfyUI" in report_of(load_diffusion_model(path, Options())).warnings[0]
    with collect_warnings() as warnings:
        accelerate(comfy.sd.load_diffusion_model(path))
    assert any("of nvfp4. For Octavo's, set Accelerate's precision to int8" in warning for warning in warnings)
