"""The loader nodes, against the real ComfyUI."""

import functools
import logging
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import models  # isort: skip  (starts ComfyUI)

import comfy.model_detection
import comfy.model_management
import comfy.quant_ops
import comfy.sd
import comfy.utils
import folder_paths
from comfy.cli_args import args

from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host.files.loading import load_checkpoint, load_diffusion_model
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.host.model.state import layers_of, state_of
from comfyui_octavo.nodes.load import OctavoLoadCheckpoint, OctavoLoadDiffusionModel
from comfyui_octavo.quant.formats import PRECISIONS
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.quant.recipe import LayerRecipe, Recipe
from support import snr
from support.dialects import DIALECTS, E4M3, INT8, MX, PREFIX, Dialect, as_tensor, mx, scaled, write

QKV = "double_blocks.0.img_attn.qkv"
AS_SAVED = Options("as_saved")


@pytest.fixture(autouse=True)
def _as_the_executor_runs_nodes():
    with torch.inference_mode():
        yield


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "model.safetensors")


def saved(path, state, **metadata):
    save_file({key: tensor.contiguous().clone() for key, tensor in state.items()}, path, metadata)
    return path


def weights(patcher):
    return {name.removeprefix("diffusion_model."): module.layer().weight for name, module in layers_of(patcher).items()}


def assert_same_weights(ours, theirs):
    assert ours.keys() == theirs.keys() and ours
    for name, weight in ours.items():
        assert weight.format == theirs[name].format
        assert torch.equal(weight.to("cpu").dequantize(), theirs[name].to("cpu").dequantize())


@functools.cache
def float_sample(family="flux"):
    return models.sample(comfy.sd.load_diffusion_model_state_dict(models.state_dict(family)))


def stock_sample(path):
    """What stock ComfyUI's checkpoint loader draws from a file, or None if it fails."""
    try:
        return models.sample(comfy.sd.load_checkpoint_guess_config(path, output_vae=False, output_clip=False)[0])
    except Exception:
        return None


@pytest.mark.parametrize("name", DIALECTS)
def test_a_dialect_samples_as_its_float_original(path, name):
    dialect = DIALECTS[name]
    write(path, models.state_dict(), dialect)
    assert snr(models.sample(load_diffusion_model(path, AS_SAVED)), float_sample()) > min(dialect.db, 40) - 6


@pytest.mark.parametrize("name", [name for name, dialect in DIALECTS.items() if dialect.stock])
def test_stock_reads_what_inspect_says_it_does(path, name):
    write(path, models.state_dict(), DIALECTS[name])
    assert snr(stock_sample(path), float_sample()) > DIALECTS[name].db - 8


@pytest.mark.parametrize(
    ("family", "precision"), [*(("flux", p) for p in PRECISIONS), *((f, "int8") for f in models.FAMILIES[1:])]
)
def test_the_loader_gives_what_the_quantize_node_gives(path, family, precision):
    options = Options(precision, keep_float="*.0.img_mlp")
    loaded = load_diffusion_model(saved(path, models.state_dict(family)), options)
    quantized = quantize_model(models.load(family, torch.bfloat16), options)
    assert_same_weights(weights(loaded), weights(quantized))
    assert state_of(loaded).reasons == state_of(quantized).reasons
    assert snr(models.sample(loaded), float_sample(family)) > 20


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, E4M3, torch.float8_e5m2])
def test_any_float_source_is_quantized(path, dtype):
    state = models.state_dict(dtype=dtype)
    loaded = load_diffusion_model(saved(path, state), Options(activations="float"))
    assert snr(weights(loaded)[QKV].dequantize(), state[f"{QKV}.weight"].float()) > 40
    assert all(module.layer().weight_only for module in layers_of(loaded).values())
    same_values = {name: tensor.to(loaded.model.get_dtype_inference()) for name, tensor in state.items()}
    assert snr(models.sample(loaded), models.sample(comfy.sd.load_diffusion_model_state_dict(same_values))) > 30


@pytest.mark.parametrize("flag", [None, "fp16_unet", "bf16_unet", "fp32_unet"])
def test_the_compute_dtype_is_the_stock_loaders_for_the_float_file(path, monkeypatch, flag):
    if flag:
        monkeypatch.setattr(args, flag, True)
    wanted = comfy.sd.load_diffusion_model(
        saved(path, models.state_dict(dtype=torch.float16))
    ).model.get_dtype_inference()
    loaded = load_diffusion_model(path, Options())
    assert loaded.model.get_dtype_inference() == loaded.model.diffusion_model.img_in.weight.dtype == wanted


def test_as_saved_keeps_the_stored_values_and_another_precision_warns(path, caplog):
    write(path, models.state_dict(), DIALECTS["INT8-Fast"])
    for options in (AS_SAVED, Options("int8")):
        assert torch.equal(weights(load_diffusion_model(path, options))[QKV].codes, load_file(path)[f"{QKV}.weight"])
    assert "twice" not in caplog.text
    converted = load_diffusion_model(path, Options("mxfp8", keep_float="single_blocks"))
    assert {weight.format.precision for weight in weights(converted).values()} == {"mxfp8"}
    assert re.search(r"layers of int8 to mxfp8.*rounded twice", caplog.text)
    assert snr(models.sample(converted), float_sample()) > 20


def test_as_saved_says_when_it_has_to_convert(path, caplog):
    load_diffusion_model(write(path, models.state_dict(), DIALECTS["int8_blockwise"]), AS_SAVED)
    assert "int8_blockwise to int8. They cannot be kept as stored" in caplog.text


def _nvfp4(weight):
    quantized = comfy.quant_ops.QuantizedTensor.from_float(weight.bfloat16(), "TensorCoreNVFP4Layout")
    return quantized.state_dict("weight")


def test_nvfp4_goes_to_the_host_untouched_beside_our_layers(path):
    write(path, models.state_dict(), Dialect(_nvfp4, {"format": "nvfp4"}), DIALECTS["int8_rowwise"], DIALECTS["mxfp8"])
    loaded, stored = load_diffusion_model(path, Options()), load_file(path)
    left = [name for name, reason in state_of(loaded).reasons.items() if "nvfp4" in reason]
    assert left and layers_of(loaded)
    for name in left:
        codes = loaded.model.get_submodule(name).weight._qdata
        assert torch.equal(codes.cpu(), stored[name.removeprefix("diffusion_model.") + ".weight"])
    assert snr(models.sample(loaded), float_sample()) > 12


def test_a_quantized_weight_whose_module_is_no_linear_becomes_float(path):
    state = models.state_dict("wan")
    weight = state["patch_embedding.weight"].float()
    parts = scaled(weight.flatten(1))
    state |= {
        "patch_embedding.weight": parts["weight"].view(weight.shape),
        "patch_embedding.comfy_quant": as_tensor(INT8),
    }
    loaded = load_diffusion_model(
        saved(path, {**state, "patch_embedding.weight_scale": parts["weight_scale"]}), Options()
    )
    assert snr(loaded.model.diffusion_model.patch_embedding.weight, weight) > 38


def test_a_padded_mxfp8_projection_does_not_mislead_detection(path):
    state = models.state_dict()
    state["vector_in.in_layer.weight"] = weight = torch.randn(256, 80)
    state |= {f"vector_in.in_layer.{part}": t for part, t in {**mx(weight), "comfy_quant": as_tensor(MX)}.items()}
    assert (
        snr(load_diffusion_model(saved(path, state), AS_SAVED).model.diffusion_model.vector_in.in_layer.weight, weight)
        > 28
    )


def _diffusers(state, family):
    """The same model under diffusers names, from ComfyUI's own tables."""
    config = comfy.model_detection.detect_unet_config(state, "")
    tables = {"flux": comfy.utils.flux_to_diffusers, "sd3": comfy.utils.mmdit_to_diffusers}
    renamed, seen = {}, set()
    for name, place in tables[family](config).items():
        key, rows, *change = (place, None) if isinstance(place, str) else place
        key = key if key in state else key.replace("_norm.weight", "_norm.scale")
        if key in state and (key, rows) not in seen:
            seen.add((key, rows))
            tensor = state[key].narrow(*rows) if rows else state[key]
            renamed[name] = change[0](tensor) if change else tensor
    return renamed


@pytest.mark.parametrize("family", ["flux", "sd3"])
def test_diffusers_names_give_the_same_model(path, family):
    native = load_diffusion_model(saved(path, models.state_dict(family)), Options())
    renamed = load_diffusion_model(saved(path, _diffusers(models.state_dict(family), family)), Options())
    assert_same_weights(weights(renamed), weights(native))
    assert torch.equal(models.sample(renamed), models.sample(native))


@pytest.mark.parametrize(
    "names", [["int8 convrot"], ["int8 per tensor"], ["fp8"], ["fp8 unscaled"], ["mxfp8"], ["fp8", "int8 convrot"]]
)
def test_quantized_diffusers_layers_are_fused(path, names, caplog):
    write(path, _diffusers(models.state_dict(), "flux"), *(DIALECTS[name] for name in names))
    loaded = load_diffusion_model(path, AS_SAVED)
    assert ("twice" in caplog.text) == (len(names) > 1)
    assert snr(weights(loaded)[QKV].dequantize(), models.state_dict()[f"{QKV}.weight"]) > DIALECTS[names[0]].db
    assert snr(models.sample(loaded), float_sample()) > DIALECTS[names[0]].db - 6


def test_a_missing_diffusers_part_is_refused(path):
    state = _diffusers(models.state_dict(), "flux")
    del state["transformer_blocks.0.attn.to_k.weight"]
    with pytest.raises(OctavoError, match=r"img_attn\.qkv.* a part is missing"):
        load_diffusion_model(saved(path, state), Options())


def test_layers_that_the_host_renames_are_found_and_go_by_their_module_names(path):
    from comfyui_octavo import demo

    state = load_file(demo.MODEL)
    renamed = {key.replace(".modulation.lin.", ".modulation.linear."): tensor for key, tensor in state.items()}
    assert renamed.keys() != state.keys()
    options = Options(keep_float="single_blocks.1.modulation.lin")
    native = load_diffusion_model(str(demo.MODEL), options)
    assert_same_weights(weights(load_diffusion_model(saved(path, renamed), options)), weights(native))


SPOILED = {
    "a Linear is missing": ("double_blocks.0.img_mlp.2.weight", None, r"img_mlp\.2\.weight.* is missing"),
    "a bias is missing": (f"{QKV}.bias", None, r"qkv\.bias.* is missing"),
    "a Linear is mis-shaped": (f"{QKV}.weight", torch.ones(768, 128), r"qkv.*\[768, 128\].*needs \[768, 256\]"),
    "a bias is mis-shaped": (f"{QKV}.bias", torch.ones(3), r"qkv\.bias.*model\.safetensors.*needs \[768\]"),
    "a bias is NaN": (f"{QKV}.bias", torch.full((768,), torch.nan), r"qkv\.bias.*not finite"),
    "a float layer is NaN": ("img_in.weight", torch.full((256, 64), torch.nan), r"img_in.*not finite"),
}


@pytest.mark.parametrize("name", SPOILED)
def test_a_file_that_does_not_fill_the_model_is_refused_at_load(path, name):
    key, value, message = SPOILED[name]
    state = {name: tensor for name, tensor in {**models.state_dict(), key: value}.items() if tensor is not None}
    with pytest.raises(OctavoError, match=message):
        load_diffusion_model(saved(path, state), Options())


def test_a_lora_is_not_taken_for_a_model(path):
    with pytest.raises(OctavoError, match="not a LoRA"):
        load_diffusion_model(saved(path, models.lora(models.load())), Options())


def test_the_float_weight_is_read_again_only_while_the_file_is_unchanged(path):
    source = state_of(load_diffusion_model(saved(path, models.state_dict()), Options())).source
    assert torch.equal(source(f"diffusion_model.{QKV}"), models.state_dict()[f"{QKV}.weight"])
    saved(path, models.state_dict(seed=1), replaced="yes")
    assert source(f"diffusion_model.{QKV}") is None


def test_a_load_shows_progress_and_can_be_interrupted(path, monkeypatch):
    seen = []

    def interrupt(value, total, *_, **__):
        seen.append((value, total))
        comfy.model_management.interrupt_current_processing()

    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", interrupt)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        load_diffusion_model(saved(path, models.state_dict()), Options())
    assert 0 < seen[-1][0] < seen[-1][1]


def test_an_all_in_one_checkpoint_keeps_its_vae_and_text_encoder(path):
    layer, weight = "transformer.text_model.encoder.layers.0.self_attn.q_proj", torch.randn(768, 768).half()
    others = {"first_stage_model.pixel_space_vae": torch.ones(()), f"cond_stage_model.{layer}.weight": weight}
    dialect = Dialect(scaled, header=INT8, prefix=PREFIX)  # the header's names lack the prefix
    model, clip, vae = load_checkpoint(write(path, models.state_dict("sd15"), dialect, extra=others), AS_SAVED)
    assert snr(models.sample(model), float_sample("sd15")) > 25
    assert vae.encode(torch.rand(1, 8, 8, 3)).shape == (1, 3, 8, 8)
    assert torch.equal(clip.cond_stage_model.clip_l.get_submodule(layer).weight.cpu().half(), weight)


def test_the_nodes_follow_a_recipe_and_notice_when_it_is_edited(tmp_path, path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "octavo")
    for folder in ("diffusion_models", "checkpoints"):
        monkeypatch.setitem(folder_paths.folder_names_and_paths, folder, ([str(tmp_path)], {".safetensors"}))
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    saved(path, models.state_dict())
    smooth = torch.linspace(0.5, 2, 256).bfloat16()
    recipe = tmp_path / "octavo_recipes" / "plan.json"
    recipe.parent.mkdir()
    recipe.write_text(
        Recipe({QKV: LayerRecipe("mxfp8"), "single_blocks.0.linear1": LayerRecipe("float")}, {QKV: smooth}).dumps()
    )
    for node in (OctavoLoadDiffusionModel, OctavoLoadCheckpoint):
        model = node.execute("model.safetensors", "int8", recipe="plan.json").result[0]
        found = weights(model)
        assert found[QKV].format.precision == "mxfp8" and torch.equal(found[QKV].smooth, smooth)
        assert "single_blocks.0.linear1" not in found
        assert snr(models.sample(model), float_sample()) > 25
        before = node.fingerprint_inputs("model.safetensors", "plan.json")
        recipe.write_text(recipe.read_text())
        assert node.fingerprint_inputs("model.safetensors", "plan.json") != before
    assert caplog.text.count("layers in int8") == 2
