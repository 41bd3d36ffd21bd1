"""What is written comes back as the live model, or is refused."""

import pytest
import torch

from support import models, snr  # isort: skip  (starts ComfyUI)

import comfy.quant_ops
import comfy.sd
import comfy.sd1_clip
import folder_paths
from comfy_extras.nodes_model_merging import CLIPSave, ModelMergeSimple

from comfyui_octavo.checkpoint.convert import convert
from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host.files.loading import load_diffusion_model
from comfyui_octavo.host.files.saving import save_model
from comfyui_octavo.host.model.quantize import quantize_clip, quantize_model
from comfyui_octavo.quant.plan import Options
from support.dialects import Dialect, write

W4A8 = "asym_w4a8_int8"


@pytest.fixture(autouse=True)
def _as_the_executor_runs_nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    with torch.inference_mode():
        yield


def stock_loaded(family="flux", seed=0):
    return comfy.sd.load_diffusion_model_state_dict(models.state_dict(family, seed=seed))


def test_a_quantized_clip_l_is_saved_as_stock_reads_it(tmp_path):
    def encode(clip):
        return clip.encode_from_tokens(clip.tokenize("a lighthouse at dusk"))

    weights = models.random_models.random_weights(comfy.sd1_clip.SDClipModel(device="meta").transformer, torch.float16)
    clip = quantize_clip(comfy.sd.load_text_encoder_state_dicts([weights]), Options("int8", "float"))
    name = "lora_te_text_model_encoder_layers_3_mlp_fc1"
    lora = {f"{name}.lora_up.weight": torch.randn(3072, 4), f"{name}.lora_down.weight": torch.randn(4, 768) / 28}
    clip = comfy.sd.load_lora_for_models(None, clip, lora, 0, 1.0)[1]
    CLIPSave().save(clip, "clip")
    assert snr(encode(comfy.sd.load_clip([str(path) for path in tmp_path.glob("clip*")])), encode(clip)) > 45


@pytest.mark.parametrize("quantized", [False, True])
def test_a_wan_merge_reloads_as_it_samples(quantized):
    first = quantize_model(stock_loaded("wan"), Options()) if quantized else stock_loaded("wan")
    (merged,) = ModelMergeSimple().merge(first, stock_loaded("wan", seed=1), 0.5)
    reloaded = load_diffusion_model(str(save_model(merged, "merge")), Options("as_saved"))
    assert snr(models.sample(reloaded), models.sample(merged)) > 60


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("layer", ["single_blocks.0.linear2", "img_in"])
def test_a_lora_with_a_nan_is_not_saved(tmp_path, quantized, layer):
    model = quantize_model(stock_loaded(), Options()) if quantized else stock_loaded()
    rows, columns = models.state_dict()[f"{layer}.weight"].shape
    up, down = torch.randn(rows, 4), torch.randn(4, columns)
    up[3, 1] = torch.nan
    name = f"diffusion_model.{layer}"
    model = models.with_lora(model, {f"{name}.lora_up.weight": up, f"{name}.lora_down.weight": down})
    with pytest.raises(OctavoError, match=f"{layer}' holds NaN"):
        save_model(model, "nan")
    if quantized:
        with pytest.raises(OctavoError, match=f"{layer}' holds NaN"):
            comfy.sd.save_checkpoint(str(tmp_path / "stock.safetensors"), model)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_weights_that_the_file_would_lack_are_refused():
    replaced = stock_loaded()
    replaced.add_object_patch("diffusion_model.img_in", torch.nn.Linear(64, 256))
    with pytest.raises(OctavoError, match=r"cannot hold \('diffusion_model\.img_in'\)"):
        save_model(replaced, "replaced")
    with_more = stock_loaded()
    with_more.model.cc_projection = torch.nn.Linear(4, 4)  # as Stable Zero123 has
    with pytest.raises(OctavoError, match=r"cc_projection.*Save Checkpoint"):
        save_model(with_more, "more")


@pytest.mark.skipif(W4A8 not in comfy.quant_ops.QUANT_ALGOS, reason="needs a ComfyUI that reads W4A8")
def test_a_w4a8_file_loads_converts_and_saves(tmp_path):
    def w4a8(weight):
        layout = comfy.quant_ops.QUANT_ALGOS[W4A8]["comfy_tensor_layout"]
        return comfy.quant_ops.QuantizedTensor.from_float(weight, layout).state_dict("weight")

    path = write(tmp_path / "w4a8.safetensors", models.state_dict(), Dialect(w4a8, {"format": W4A8}))
    truth, loaded = models.sample(comfy.sd.load_diffusion_model(str(path))), load_diffusion_model(str(path), Options())
    convert(path, tmp_path / "copy.safetensors", Options("as_saved"))
    copies = [comfy.sd.load_diffusion_model(str(p)) for p in (tmp_path / "copy.safetensors", save_model(loaded, "s"))]
    assert min(snr(models.sample(model), truth) for model in copies) > 60
    assert snr(models.sample(loaded), truth) > 35  # on other kernels


def test_a_block_that_is_only_compiled_can_be_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    quantized, name = quantize_model(models.load(), Options()), "diffusion_model.single_blocks.0"
    compiled = quantized.clone()
    compiled.add_object_patch(name, torch.compile(compiled.get_model_object(name)))
    assert save_model(compiled, "compiled").read_bytes() == save_model(quantized, "plain").read_bytes()
