"""Load CLIP (Octavo), against the real ComfyUI: mostly on Gemma 2 at a small width, whose tokenizer is in its file."""

import functools
import gc
import weakref

import pytest
import torch
from safetensors.torch import save_file

from support import models, narrow, snr  # isort: skip  (starts ComfyUI)

import comfy.quant_ops
import comfy.sd
import comfy.sd1_clip
import comfy.utils
import folder_paths
import nodes
from comfy_extras.nodes_model_merging import CLIPSave

from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host.model.linear import is_quantized
from comfyui_octavo.host.model.state import layers_of, state_of
from comfyui_octavo.host.model.warnings import warnings_of
from comfyui_octavo.nodes.load_clip import OctavoLoadCLIP
from comfyui_octavo.nodes.quantize import OctavoQuantizeCLIP
from comfyui_octavo.quant.formats import PRECISIONS
from comfyui_octavo.report.layers import WEIGHTS, report_of
from support.dialects import DIALECTS, E4M3, INT8, Dialect, as_tensor, scaled, write
from support.encoders import (
    PROMPT,
    gemma,
    small_gemma_in_a_folder,  # noqa: F401  (every test uses it)
)
from support.maps import is_mapped, needs_maps

NAME = "encoder.safetensors"
ROOT = "gemma2_2b.transformer."
LAYER = "model.layers.0.mlp.up_proj"
TABLE = "model.embed_tokens"


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / NAME)


@functools.cache
def clip_l():
    weights = models.random_models.random_weights(comfy.sd1_clip.SDClipModel(device="meta").transformer, torch.float16)
    return {key: tensor for key, tensor in weights.items() if "text_projection" not in key}  # as it is published


def load(precision="int8", name=NAME, type="lumina2", **inputs):
    return OctavoLoadCLIP.execute(name, type, precision, **inputs)[0]


def stock(name=NAME, device="default"):
    return nodes.CLIPLoader().load_clip(name, "lumina2", device)[0]


def encode(clip):
    return clip.encode_from_tokens(clip.tokenize(PROMPT))


def truth(state=None):
    return encode(comfy.sd.load_text_encoder_state_dicts([dict(state or gemma())]))


def test_it_offers_the_types_of_the_stock_loaders():
    offered = OctavoLoadCLIP.INPUT_TYPES()["required"]["type"][1]["options"]
    single, dual = (node.INPUT_TYPES()["required"]["type"][0] for node in (nodes.CLIPLoader, nodes.DualCLIPLoader))
    assert offered[: len(single)] == single and sorted(offered) == sorted({*single, *dual})


def test_the_patterns_that_the_tooltip_gives_match_layers(path):
    save_file(gemma(), path)
    tooltip = OctavoLoadCLIP.INPUT_TYPES()["optional"]["keep_float"][1]["tooltip"]
    loaded = load(keep_float=tooltip.partition("such as: ")[2])
    assert len(layers_of(loaded.patcher)) == 12 and not warnings_of(loaded.patcher)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_it_gives_what_the_quantize_node_gives(path, precision):
    save_file(gemma(), path)
    loaded = load(precision, keep_float="*.layers.1.mlp")
    quantized = OctavoQuantizeCLIP.execute(stock(), precision, keep_float="*.layers.1.mlp")[0]
    assert len(layers_of(loaded.patcher)) == 18
    assert state_of(loaded.patcher).reasons == state_of(quantized.patcher).reasons
    assert loaded.patcher.model_size() == quantized.patcher.model_size()
    assert torch.equal(encode(loaded), encode(quantized))


@pytest.mark.parametrize("device", ["cpu", pytest.param("default", marks=pytest.mark.gpu)])
def test_as_saved_gives_stocks_result_for_a_float_file(path, device):
    save_file(gemma(), path)
    loaded = load("as_saved", device=device)
    assert not layers_of(loaded.patcher) and (loaded.patcher.load_device.type == "cpu") == (device == "cpu")
    assert torch.equal(encode(loaded), encode(stock(device=device)))


@pytest.mark.parametrize("name", [name for name, dialect in DIALECTS.items() if not dialect.prefix])
def test_a_dialect_encodes_as_its_float_original(path, name):
    dialect = DIALECTS[name]
    write(path, gemma(), dialect)
    loaded = load("as_saved")
    assert snr(encode(loaded), truth()) > min(dialect.db, 40) - 8
    assert not dialect.kept or len(layers_of(loaded.patcher)) == 21


@pytest.mark.parametrize("precision", narrow.NARROW)
def test_a_narrow_file_stays_packed(path, precision):
    save_file(gemma(), path)
    quantized = encode(load(precision))
    write(path, gemma(), narrow.dialect(precision))
    loaded = load("int8")
    assert [m.layer().weight.format.precision for m in layers_of(loaded.patcher).values()] == [precision] * 21
    assert snr(encode(loaded), quantized) > 40


@needs_maps
def test_a_quantized_file_is_served_from_its_map(path):
    write(path, gemma(), DIALECTS["fp8"])
    layers = layers_of(load("as_saved").patcher)
    assert layers and all(is_mapped(module.layer().weight.codes, path) for module in layers.values())


def test_an_encoder_cast_to_fp8(path):
    save_file({key: t.to(E4M3) if t.ndim == 2 else t for key, t in gemma().items()}, path)
    assert snr(encode(load("as_saved")), encode(stock())) > 60
    assert snr(encode(load()), encode(stock())) > 32


def test_formats_and_embedding_tables_that_only_comfyui_runs_stay_quantized(path):
    def nvfp4(weight):
        return comfy.quant_ops.QuantizedTensor.from_float(weight.bfloat16(), "TensorCoreNVFP4Layout").state_dict(
            "weight"
        )

    parts = {**scaled(gemma()[f"{TABLE}.weight"].float()), "comfy_quant": as_tensor(INT8)}
    table = {f"{TABLE}.{part}": tensor for part, tensor in parts.items()}
    write(path, gemma(), Dialect(nvfp4, {"format": "nvfp4"}), DIALECTS["int8 convrot"], extra=table)
    loaded = load()
    assert sum(map(is_quantized, loaded.cond_stage_model.modules())) == 22 > len(layers_of(loaded.patcher)) > 0
    assert snr(encode(loaded), encode(stock())) > 35


def test_a_quantized_clip_l_is_right_although_stock_ignores_its_scales(path):
    write(path, clip_l(), DIALECTS["int8 per row"])
    expected = truth(clip_l())
    loaded = load("as_saved", type="stable_diffusion")
    assert snr(encode(loaded), expected) > 30 and not warnings_of(loaded.patcher)
    assert not snr(encode(stock()), expected) > 10


def test_layers_that_comfyui_renames_and_splits_are_quantized(path):
    renames = {
        "text_model.encoder.layers": "transformer.resblocks",
        "text_model.embeddings.position_embedding.weight": "positional_embedding",
        "text_model.embeddings.": "",
        "text_model.final_layer_norm": "ln_final",
        "layer_norm": "ln_",
        "self_attn": "attn",
        "fc1": "c_fc",
        "fc2": "c_proj",
    }
    state = {}
    for key, tensor in clip_l().items():
        for old, new in renames.items():
            key = key.replace(old, new)
        state[key] = tensor
    for key in [key for key in state if ".q_proj." in key]:
        pieces = [state.pop(key.replace("q_proj", name)) for name in ("q_proj", "k_proj", "v_proj")]
        state[key.replace("q_proj.", "in_proj_")] = torch.cat(pieces)
    save_file(state, path)
    loaded = load(type="stable_diffusion")
    assert len(layers_of(loaded.patcher)) == 72
    assert snr(encode(loaded), truth(clip_l())) > 32


def test_a_pickle_and_shards_give_the_same_encoder(tmp_path, path, caplog):
    state = gemma()
    save_file(state, path)
    torch.save(state, tmp_path / "encoder.pt")
    for number in (1, 2):
        save_file(dict(list(state.items())[number - 1 :: 2]), tmp_path / f"encoder-0000{number}-of-00002.safetensors")
    for name in ("encoder.pt", "encoder-00002-of-00002.safetensors"):
        assert torch.equal(encode(load(name=name)), encode(load()))
    assert caplog.text.count("is a pickle") == 1


def test_a_pickles_tensors_are_freed(tmp_path, monkeypatch):
    torch.save(gemma(), tmp_path / "encoder.pt")
    read, seen = comfy.utils.load_torch_file, []

    def watched(*args, **kwargs):
        state = read(*args, **kwargs)
        seen.append(weakref.ref(state[f"{LAYER}.weight"]))
        return state

    monkeypatch.setattr(comfy.utils, "load_torch_file", watched)
    loaded = load(name="encoder.pt")
    gc.collect()
    assert layers_of(loaded.patcher) and seen[0]() is None


def test_tensors_that_the_encoder_has_no_use_for_are_not_read(path):
    save_file({**gemma(), "decoder.block.0.weight": torch.full((256, 256), torch.nan)}, path)
    assert snr(encode(load()), truth()) > 32


def test_loras_clones_and_the_report(path):
    save_file(gemma(), path)
    loaded, name = load(), f"text_encoders.{ROOT}{LAYER}"
    plain = encode(loaded)
    lora = {f"{name}.lora_up.weight": torch.randn(512, 4), f"{name}.lora_down.weight": torch.randn(4, 256) / 16}
    ours, theirs = (encode(comfy.sd.load_lora_for_models(None, clip, lora, 0, 1.0)[1]) for clip in (loaded, stock()))
    assert snr(ours, theirs) > 32 > snr(plain, theirs)
    assert torch.equal(encode(loaded.clone()), plain)

    deep = loaded.clone()
    factory, arguments = loaded.patcher.cached_patcher_init
    deep.patcher = factory(*arguments, disable_dynamic=True)
    deep.cond_stage_model = deep.patcher.model
    assert deep.cond_stage_model is not loaded.cond_stage_model and torch.equal(encode(deep), plain)

    report = report_of(loaded.patcher)
    assert len(report.quantized) == 21 and all(row.basis == WEIGHTS and row.snr > 38 for row in report.quantized)
    assert report.bytes < 0.55 * report.source_bytes


def test_clip_save_writes_a_file_that_stock_reads(tmp_path, path, monkeypatch):
    save_file(gemma(), path)
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    loaded = load()
    CLIPSave().save(loaded, "saved")
    state = {}
    for saved in tmp_path.glob("saved*"):  # it writes the tokenizer apart
        state |= comfy.utils.load_torch_file(str(saved))
    assert snr(truth(state), encode(loaded)) > 45


def test_a_last_block_that_is_cut_off_is_a_warning(path, caplog):
    save_file(gemma(without="model.layers.2."), path)
    assert snr(encode(load()), truth()) > 32  # the output is the last block but one's
    assert caplog.text.count("lacks 11 of the text encoder's tensors") == 1


@pytest.mark.parametrize("precision", ["int8", "as_saved"])
@pytest.mark.parametrize("missing", [LAYER, TABLE, "model.layers.1.input_layernorm"])
def test_a_missing_layer_is_an_error_when_a_prompt_needs_it(path, missing, precision, caplog):
    save_file(gemma(without=missing), path)
    loaded = load(precision)
    assert missing in caplog.text
    with pytest.raises(OctavoError, match=f"{missing}.* is missing"):
        encode(loaded)


def test_an_encoder_that_lacks_a_layer_can_be_quantized_and_still_says_so(path):
    save_file(gemma(without=LAYER), path)
    quantized = OctavoQuantizeCLIP.execute(load("as_saved"), "int8")[0]
    assert layers_of(quantized.patcher)
    with pytest.raises(OctavoError, match=f"{LAYER}.* is missing"):
        encode(quantized)


SPOILED = {
    "no tokenizer": (lambda: gemma(without="spiece_model"), "cannot build a 'lumina2' text encoder.*invalid tokenizer"),
    "mis-shaped": (lambda: {**gemma(), f"{LAYER}.weight": torch.ones(512, 128)}, r"up_proj.*needs \[512, 256\]"),
    "NaN": (lambda: {**gemma(), f"{LAYER}.weight": torch.full((512, 256), torch.nan)}, "up_proj.*not finite"),
    "no scale": (lambda: {**gemma(), f"{LAYER}.weight": torch.ones(512, 256).char()}, "up_proj.*scale is missing"),
    "a diffusion model": (models.state_dict, "finds no text encoder"),
}


@pytest.mark.parametrize("name", SPOILED)
def test_a_bad_file_is_refused_in_words(path, name):
    make, message = SPOILED[name]
    save_file(make(), path)
    with pytest.raises(OctavoError, match=message):
        load()


def test_a_damaged_pickle_and_unknown_choices_are_refused_in_words(tmp_path):
    (tmp_path / "encoder.pt").write_text("<html>")
    with pytest.raises(OctavoError, match=r"cannot read .*encoder\.pt"):
        load(name="encoder.pt")
    with pytest.raises(OctavoError, match="Unknown type 'lumina'"):
        load(type="lumina")
    with pytest.raises(OctavoError, match="Unknown device 'gpu'"):
        load(device="gpu")


def test_an_encoder_that_cannot_be_built_without_its_values_falls_back_and_says_so(path, monkeypatch, caplog):
    detect = comfy.sd.detect_te_model
    monkeypatch.setattr(comfy.sd, "detect_te_model", lambda sd: bool(sd[f"{LAYER}.weight"].any()) and detect(sd))
    save_file(gemma(), path)
    loaded = load()
    assert caplog.text.count("loaded in float and then quantized") == 1
    assert len(layers_of(loaded.patcher)) == 21 and snr(encode(loaded), truth()) > 32
