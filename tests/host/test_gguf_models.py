"""Diffusion models from GGUF files, in a real ComfyUI."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support import families, models, snr  # isort: skip  (starts ComfyUI)

import comfy.hooks
import comfy.model_management
import comfy.sd
import folder_paths
from comfy_execution.graph import DynamicPrompt
from comfy_execution.graph_utils import GraphBuilder

from comfyui_octavo.checkpoint.convert import convert
from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host.accelerate import accelerate, status
from comfyui_octavo.host.files.loading import load_diffusion_model
from comfyui_octavo.host.files.saving import save_model
from comfyui_octavo.host.measure.stock_graph import without_octavo
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.host.model.state import layers_of
from comfyui_octavo.nodes.load import OctavoLoadDiffusionModel
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.report.layers import report_of
from support.gguf_files import write_gguf

QKV = "diffusion_model.double_blocks.0.img_attn.qkv"


@pytest.fixture(autouse=True)
def _in_float32(tmp_path, monkeypatch):
    """On a GPU, even with the flag, ComfyUI would merge the float model's patches in float16."""
    monkeypatch.setattr(comfy.cli_args.args, "fp32_unet", True)
    monkeypatch.setattr(comfy.model_management, "lora_compute_dtype", lambda _: torch.float32)
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    with torch.inference_mode():
        yield


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "model.gguf")


def exact_model(path, type_name="Q4_K", family="flux", **options):
    """Write the file, and give the float model of its exact values."""
    exact = write_gguf(path, models.state_dict(family), type_name, **options)
    return models.random_models.load(exact, torch.float32)


def widened(path):
    convert(Path(path), Path(path + ".safetensors"), Options("int8"))
    return path + ".safetensors"


def precisions(patcher):
    return {module.layer().weight.format.precision for module in layers_of(patcher).values()}


@pytest.mark.parametrize(("family", "type_name"), [("flux", "Q4_K"), ("wan", "Q8_0"), ("sd15", "Q5_K")])
def test_it_is_as_close_to_its_exact_values_as_int8_is_to_float(path, family, type_name):
    exact = exact_model(path, type_name, family)
    loaded, truth = load_diffusion_model(path, Options("int8")), models.sample(exact)
    # A GGUF layer is exact for the single row of a modulation, so the peer must not round those either.
    int8 = quantize_model(exact, Options("int8", keep_float="*mod*" if family == "flux" else ""))
    assert precisions(loaded) == {type_name}
    assert snr(models.sample(loaded), truth) > snr(models.sample(int8), truth) - 1


@pytest.mark.parametrize("precision", ["int8", "mxfp8", "as_saved"])
def test_it_stays_at_its_own_width(tmp_path, path, precision):
    exact_model(path)
    loaded = load_diffusion_model(path, Options(precision))
    assert precisions(loaded) == precisions(quantize_model(loaded, Options("int8"))) == {"Q4_K"}
    assert loaded.model_size() < 1.1 * (tmp_path / "model.gguf").stat().st_size


def test_float_activations_give_the_exact_values_also_with_a_lora(path):
    exact = exact_model(path)
    loaded, lora = load_diffusion_model(path, Options("as_saved", "float")), models.lora(exact, 0.2)
    assert snr(models.sample(loaded), models.sample(exact)) > 90
    truth = models.sample(models.with_lora(exact, lora))
    # On a GPU a LoRA's second factor is kept in bfloat16, which is within 2^-8, or 48 dB, of what the LoRA changes.
    bound = snr(models.sample(exact), truth) + 48 if loaded.load_device.type == "cuda" else 90
    assert snr(models.sample(models.with_lora(loaded, lora)), truth) > bound


def test_a_float_file_is_quantized(path):
    exact = exact_model(path, "BF16")
    loaded = load_diffusion_model(path, Options("int8"))
    assert torch.equal(models.sample(loaded), models.sample(quantize_model(exact, Options("int8"))))


def test_it_is_fused_with_a_lora_and_reported(path):
    exact = exact_model(path, family="wan")
    lora = models.lora(exact, 0.2)
    unfused = models.with_lora(load_diffusion_model(path, Options("int8")), lora)
    fused, truth = accelerate(unfused), models.sample(models.with_lora(exact, lora))
    assert snr(models.sample(fused), truth) > snr(models.sample(unfused), truth) - 1 > 35
    assert len(status(fused)) > 1 and all(": fused" in line for line in status(fused)[1:])
    assert "Q4_K" in report_of(fused).text()


@pytest.mark.parametrize("fused", [False, True])
def test_a_patch_that_is_no_lora_is_not_rounded_and_comes_off(path, fused, caplog):
    exact = exact_model(path)
    loaded = load_diffusion_model(path, Options("as_saved", "float"))
    loaded = accelerate(loaded) if fused else loaded
    before, change = models.sample(loaded), {f"{QKV}.weight": ("diff", (torch.randn(768, 256) / 30,))}
    patched, exact = loaded.clone(), exact.clone()
    assert patched.add_patches(change) and exact.add_patches(change)
    truth = models.sample(exact)
    assert snr(models.sample(patched), truth) > 90 > 60 > snr(before, truth)
    assert precisions(patched) == {"Q4_K"} and caplog.text.count("at every step") == 1
    assert torch.equal(models.sample(loaded), before)


def test_a_hook_lora_comes_after_a_merge(path):
    exact = exact_model(path)
    loaded, lora = load_diffusion_model(path, Options("as_saved", "float")), models.lora(exact, 0.3)

    def merged_and_hooked(model):
        model = model.clone()
        model.add_patches({f"{QKV}.weight": ("diff", (torch.zeros(768, 256),))}, 0.5, 0.5)
        hooks = comfy.hooks.create_hook_lora({key: t for key, t in lora.items() if QKV in key}, 1.0, 0.0)
        return models.sample(model, positive=comfy.hooks.set_hooks_for_conditioning(models.conditioning(model), hooks))

    assert snr(merged_and_hooked(loaded), merged_and_hooked(exact)) > 90


def test_float16_leftovers_do_not_decide_the_compute_dtype(path, monkeypatch):
    monkeypatch.setattr(comfy.cli_args.args, "fp32_unet", False)
    for probe in ("should_use_fp16", "should_use_bf16"):  # as on an RTX GPU
        monkeypatch.setattr(comfy.model_management, probe, lambda *_, **__: True)
    write_gguf(path, models.state_dict(), "Q8_0", rest="F16")
    for file in (path, widened(path)):
        assert load_diffusion_model(file, Options("int8")).model.get_dtype() == torch.bfloat16


def test_with_highvram_the_placeholders_are_not_moved_to_the_gpu(path, monkeypatch):
    exact_model(path)
    build, parents = comfy.sd.load_diffusion_model_state_dict, []

    def with_highvram(*args, **kwargs):
        parents.append(build(*args, **kwargs))
        parents[0].offload_device = torch.device("meta")
        return parents[0]

    monkeypatch.setattr(comfy.sd, "load_diffusion_model_state_dict", with_highvram)
    assert load_diffusion_model(path, Options("int8")).offload_device.type == "meta"
    assert parents[0].model.get_submodule(QKV).weight._qdata.untyped_storage().nbytes() == 1


@pytest.mark.parametrize("stock", [True, False])
def test_it_is_saved_as_int8_that_stock_reads(path, stock, caplog, monkeypatch):
    exact = exact_model(path)
    saved = save_model(load_diffusion_model(path, Options("int8")), "saved", stock)
    # On a GPU, ComfyUI runs a quantized file in 16 bits whatever the flag says.
    monkeypatch.setattr(comfy.model_management, "unet_manual_cast", lambda *_: torch.float32)
    assert snr(models.sample(comfy.sd.load_diffusion_model(str(saved))), models.sample(exact)) > 35
    assert "of Q4_K went into the file as the int8" in caplog.text and "readable_by" not in caplog.text


def test_dimensions_of_one_that_a_tool_dropped_are_put_back(path):
    state = models.state_dict("wan")
    dropped = {name: tensor[0] if name.endswith("modulation") else tensor for name, tensor in state.items()}
    write_gguf(path, dropped, "F32")
    loaded = load_diffusion_model(path, Options("as_saved"))
    assert torch.equal(models.sample(loaded), models.sample(models.random_models.load(state, torch.float32)))


@pytest.mark.parametrize("name", ["z_image", "wan", "krea2"])
def test_a_widened_file_has_those_dimensions_too(path, name):
    state = families.state_dict(name)
    dropped = {key: tensor[0] if tensor.ndim > 1 and len(tensor) == 1 else tensor for key, tensor in state.items()}
    assert any(dropped[key].shape != state[key].shape for key in state)
    write_gguf(path, dropped, "Q8_0")
    written = load_file(widened(path))
    assert {key: written[key].shape for key in state} == {key: tensor.shape for key, tensor in state.items()}


def test_layers_outside_the_blocks_may_be_packed_too(path):
    exact = exact_model(path, "Q8_0", chosen=lambda name, tensor: tensor.ndim == 2)
    assert snr(models.sample(load_diffusion_model(path, Options("int8"))), models.sample(exact)) > 35


def test_our_loader_lists_it_and_comfyuis_does_not(tmp_path, monkeypatch):
    (tmp_path / "folder").mkdir()
    exact_model(tmp_path / "folder" / "Model.GGUF")
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "diffusion_models", ([str(tmp_path)], {".safetensors"}))
    (name,) = OctavoLoadDiffusionModel.INPUT_TYPES()["required"]["unet_name"][1]["options"]
    assert precisions(OctavoLoadDiffusionModel.execute(name, "int8")[0]) == {"Q4_K"}
    assert not folder_paths.get_filename_list("diffusion_models")


def test_benchmark_says_that_stock_cannot_open_it():
    prompt = DynamicPrompt({"1": {"class_type": "OctavoLoadDiffusionModel", "inputs": {"unet_name": "a.gguf"}}})
    with pytest.raises(OctavoError, match=r"a\.gguf.*stock_model"):
        without_octavo(prompt, ["1", 0], GraphBuilder())
