"""Load CLIP (Octavo) with two to four files, beside ComfyUI's own loaders. Each encoder is built at a small width."""

import functools
import os

import gguf
import pytest
import torch
from safetensors.torch import save_file

from support import models, snr  # isort: skip  (starts ComfyUI)

import comfy.clip_model
import comfy.sd
import comfy.sd1_clip
import comfy.sdxl_clip
import folder_paths
import nodes
from comfy.text_encoders import (
    ace15,
    hunyuan_image,
    hunyuan_video,
    jina_clip_2,
    llama,
    lt,
    lumina2,
    qwen_image,
    sd3_clip,
    t5,
)
from comfy_extras.nodes_hidream import QuadrupleCLIPLoader
from comfy_extras.nodes_sd3 import TripleCLIPLoader

from comfyui_octavo.checkpoint.in_memory import InMemoryFile
from comfyui_octavo.checkpoint.model import ModelFile
from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host.files.encoder_gaps import holes
from comfyui_octavo.host.files.encoder_outline import EncoderFile, outline_encoder
from comfyui_octavo.host.model.state import layers_of, state_of
from comfyui_octavo.host.model.warnings import warnings_of
from comfyui_octavo.nodes.accelerate_clip import OctavoAccelerateCLIP
from comfyui_octavo.nodes.load_clip import OctavoLoadCLIP
from comfyui_octavo.nodes.quantize import OctavoQuantizeCLIP
from support.encoders import PROMPT, tokenizer
from support.gguf_files import write_gguf
from support.maps import is_mapped, needs_maps

ENCODERS = {
    "l": comfy.sd1_clip.SDClipModel,
    "g": comfy.sdxl_clip.SDXLClipG,
    "t5": sd3_clip.T5XXLModel,
    "llama": hunyuan_video.LLAMAModel,
}
SMALL = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 1}
T5_LAYER = "encoder.block.3.layer.0.SelfAttention.q"


def shrink(monkeypatch, kind, **settings):
    build = kind.__init__
    monkeypatch.setattr(kind, "__init__", lambda self, config, *rest: build(self, config | settings, *rest))


def widened(outputs):
    """SD3 joins T5's output to CLIP's at the published width."""
    return [None if each is None else torch.nn.functional.pad(each, (0, 4096 - 128)) for each in outputs]


@pytest.fixture(autouse=True)
def _small_encoders_in_a_folder(tmp_path, monkeypatch):
    shrink(monkeypatch, comfy.clip_model.CLIPTextModel, **SMALL)
    shrink(monkeypatch, t5.T5, d_model=128, d_ff=384, d_kv=128, num_heads=1)
    shrink(monkeypatch, llama.Llama2, **SMALL, num_key_value_heads=1, num_hidden_layers=8, vocab_size=128320)
    forward = t5.T5.forward
    monkeypatch.setattr(t5.T5, "forward", lambda *args, **kwargs: widened(forward(*args, **kwargs)))
    detect = comfy.sd.detect_te_model  # which knows T5-XXL by its width
    marker = "encoder.block.23.layer.1.DenseReluDense.wi_1.weight"
    monkeypatch.setattr(comfy.sd, "detect_te_model", lambda sd: comfy.sd.TEModel.T5_XXL if marker in sd else detect(sd))
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "text_encoders", ([str(tmp_path)], set()))
    with torch.inference_mode():
        yield


@functools.cache
def weights(name):
    model = ENCODERS[name](device="meta").transformer
    state = models.random_models.random_weights(model, torch.float16, seed=len(name) + ord(name[0]))
    return {key: tensor / 8 if key.endswith(".q.weight") else tensor for key, tensor in state.items()}  # as T5 starts


@pytest.fixture
def saved(tmp_path):
    def save(name, state=None):
        save_file(state or weights(name), tmp_path / f"{name}.safetensors")
        return f"{name}.safetensors"

    return save


def load(names, type, precision="int8", **inputs):
    more = {f"clip_name{number}": name for number, name in enumerate(names[1:], 2)}
    return OctavoLoadCLIP.execute(names[0], type, precision, **more, **inputs)[0]


def stock(names, type):
    if len(names) == 2:
        return nodes.DualCLIPLoader().load_clip(*names, type)[0]
    return (TripleCLIPLoader if len(names) == 3 else QuadrupleCLIPLoader).execute(*names)[0]


def encode(clip):
    """All the conditioning's tensors, as one."""
    found = clip.encode_from_tokens(clip.tokenize(PROMPT), return_dict=True)
    return torch.cat([tensor.flatten() for tensor in found.values() if torch.is_tensor(tensor)])


def precisions(clip):
    return {
        (name.split(".")[0], each.layer().weight.format.precision) for name, each in layers_of(clip.patcher).items()
    }


@pytest.mark.parametrize(
    ("type", "files"),
    [
        ("flux", "l t5"),
        ("flux", "t5 l"),
        ("sdxl", "g l"),
        ("sd3", "t5 g"),
        ("hunyuan_video", "llama l"),
        ("hidream", "llama t5"),
        ("sd3", "t5 l g"),
        ("hidream", "llama g t5 l"),
    ],
)
def test_it_builds_what_stock_does_and_quantizes_as_the_quantize_node_does(saved, type, files):
    names = [saved(name) for name in files.split()]
    theirs = stock(names, type)
    assert torch.equal(encode(load(names, type, "as_saved")), encode(theirs))
    loaded, quantized = load(names, type), OctavoQuantizeCLIP.execute(theirs, "int8")[0]
    assert len(precisions(loaded)) == len(names) and not warnings_of(loaded.patcher)
    assert state_of(loaded.patcher).reasons == state_of(quantized.patcher).reasons
    assert torch.equal(encode(loaded), encode(quantized))


@needs_maps
def test_a_gguf_t5_stays_packed_and_mapped_while_the_float_clip_l_before_it_is_quantized(tmp_path, saved):
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, 24)
    names = {key: table.get_name(key, try_suffixes=(".weight",)) for key in weights("t5")}
    state = {names[key]: tensor for key, tensor in weights("t5").items()}
    exact = write_gguf(
        tmp_path / "t5.gguf", state, "Q8_0", "t5encoder", chosen=lambda _, t: t.dim() == 2 and t.shape[1] > 1
    )
    theirs = stock([saved("l"), saved("t5", {key: exact[name] for key, name in names.items()})], "flux")
    loaded = load([saved("l"), "t5.gguf"], "flux", keep_float="clip_l.*.layers.0")
    assert precisions(loaded) == {("clip_l", "int8"), ("t5xxl", "Q8_0")} and not warnings_of(loaded.patcher)
    codes = layers_of(loaded.patcher)[f"t5xxl.transformer.{T5_LAYER}"].layer().weight.codes
    assert is_mapped(codes, str(tmp_path / "t5.gguf"))
    assert snr(encode(loaded), encode(theirs)) > 40


def test_a_missing_layer_is_blamed_on_its_own_file(saved):
    lacking = saved("t5", {key: tensor for key, tensor in weights("t5").items() if not key.startswith(T5_LAYER)})
    loaded = load([lacking, saved("l")], "flux")
    [warning] = warnings_of(loaded.patcher)
    assert "t5.safetensors' lacks 1 " in warning
    with pytest.raises(OctavoError, match=rf"(?=.*t5\.safetensors).*{T5_LAYER}.* is missing"):
        encode(loaded)


@pytest.mark.parametrize(("type", "lacking"), [("sdxl", "l"), ("sdxl", "g"), ("hidream", "l")])
def test_a_missing_projection_is_an_error_where_the_pooled_output_comes_through_it(saved, type, lacking):
    """The published CLIP-L has none."""
    states = {name: weights(name) for name in "lg"}
    states[lacking] = {key: each for key, each in states[lacking].items() if "projection" not in key}
    loaded = load([saved(name, state) for name, state in states.items()], type)
    if (type, lacking) == ("sdxl", "l"):
        assert not warnings_of(loaded.patcher) and encode(loaded).isfinite().all()
    else:
        with pytest.raises(OctavoError, match=rf"(?=.*{lacking}\.safetensors).*text_projection.* is missing"):
            encode(loaded)


@pytest.mark.parametrize(("stack", "is_needed"), [("encoder.block", True), ("model.layers", False)])
def test_t5_needs_its_last_block_and_a_language_model_may_not(stack, is_needed):
    first, last = (f"encoder.transformer.{stack}.{number}.mlp.weight" for number in range(2))
    assert bool(holes({first}, {last})) == is_needed


@pytest.mark.parametrize(
    ("type", "files", "message"),
    [
        ("flux", "l l", r"takes both .*l\.safetensors.* for the encoder 'clip_l'"),
        ("flux", "llama l", r"no text encoder that it knows for type 'flux' in .*llama\.safetensors"),
        ("sdxl", "l t5", r"no text encoder that it knows for type 'sdxl' in .*t5\.safetensors"),
        ("sd3", "l llama", r"cannot build a 'sd3' text encoder from .*l\.safetensors' and .*llama\.safetensors"),
        ("sdxl", "l", "'sdxl' takes 2 files, not 1"),
        ("wan", "l t5", "'wan' takes 1 file, not 2.*flux"),
        ("hidream", "l g t5", "'hidream' takes 1 or 2 or 4 files, not 3.*: sd3"),
    ],
)
def test_files_that_do_not_make_up_the_type_are_refused(saved, type, files, message):
    with pytest.raises(OctavoError, match=message):
        load([saved(name) for name in files.split()], type)


def test_an_input_may_be_skipped_and_a_replaced_file_is_noticed(tmp_path, saved):
    inputs = {"clip_name": saved("l"), "clip_name2": "none", "clip_name4": saved("g")}
    assert len(precisions(OctavoLoadCLIP.execute(type="sdxl", precision="int8", **inputs)[0])) == 2
    before = OctavoLoadCLIP.fingerprint_inputs(**inputs)
    os.utime(tmp_path / "g.safetensors", (0, 0))
    assert OctavoLoadCLIP.fingerprint_inputs(**inputs) != before


def test_accelerate_takes_a_t5_that_was_cast_to_fp8_and_leaves_the_clip_l_beside_it(saved):
    cast = {key: tensor.to(torch.float8_e4m3fn) for key, tensor in weights("t5").items()}
    theirs = stock([saved("l"), saved("t5", cast)], "flux")
    output = OctavoAccelerateCLIP.execute(theirs)
    lines = "Taken: 168 layers in fp8, with float activations\nLeft as they were: 73 layers in float"
    assert output.ui.as_dict()["text"] == (lines,) and snr(encode(output[0]), encode(theirs)) > 60


def opened(name, state, **extras):
    """A file whose weights have no data, so that it can have the published size."""
    model = ModelFile(InMemoryFile(name, state), whole=True)
    return EncoderFile(model, extras | {key: torch.zeros(state[key].shape) for key in model.tensors})


OTHER_PAIRS = {
    "hunyuan_image": (hunyuan_image.ByT5SmallModel, qwen_image.Qwen25_7BVLIModel),
    "hunyuan_video_15": (qwen_image.Qwen25_7BVLIModel, hunyuan_image.ByT5SmallModel),
    "kandinsky5": (comfy.sd1_clip.SDClipModel, qwen_image.Qwen25_7BVLIModel),
    "newbie": (jina_clip_2.JinaClip2TextModel, lumina2.Gemma3_4BModel),
    "ace": (ace15.Qwen3_2B_ACE15, ace15.Qwen3_06BModel),
}


@pytest.mark.parametrize("type", OTHER_PAIRS)
def test_the_other_pairs_fill_their_encoders(type):
    states = [kind(device="meta").transformer.state_dict() for kind in OTHER_PAIRS[type]]
    outlines = outline_encoder([opened("file", state, spiece_model=tokenizer()) for state in states], type)
    for found, state in zip(outlines, states, strict=True):
        assert len(found.filled) == len(state) and all(name.endswith("logit_scale") for name in found.missing)


def test_the_connectors_that_ltx_2_makes_while_it_loads_are_outlined():
    encoder, lost = (
        lt.LTXAVTEModel(device="meta"),
        "video_embeddings_connector.transformer_1d_blocks.1.attn1.to_k.weight",
    )
    encoder.enable_compat_mode()
    state = {key: tensor for key, tensor in encoder.state_dict().items() if key != lost}
    second = {f"model.diffusion_model.{key}": tensor for key, tensor in state.items() if "_connector." in key}
    second["text_embedding_projection.aggregate_embed.weight"] = state["text_embedding_projection.weight"]
    gemma = opened("gemma", encoder.gemma3_12b.transformer.state_dict(), spiece_model=tokenizer())
    _, found = outline_encoder([gemma, opened("connectors", second)], "ltxv")
    assert found.missing == {lost} and not found.unused
    assert "audio_embeddings_connector.transformer_1d_blocks.0.attn1.to_q" in found.linears
