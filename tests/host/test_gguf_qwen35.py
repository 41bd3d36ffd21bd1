"""Qwen3.5 from GGUF. The files are written by the steps of llama.cpp's converter, with the gguf package's names."""

import gguf
import pytest
import torch

from support import models, snr  # isort: skip  (starts ComfyUI)

import comfy.sd
from comfy.text_encoders import qwen35

from comfyui_octavo.checkpoint.gguf_file import open_file
from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host.files.encoder_loading import load_clip
from comfyui_octavo.host.model.state import layers_of
from comfyui_octavo.quant.plan import Options
from support.gguf_files import write_gguf

ROOT = "model.language_model."
BLOCKS, KEYS, KEY_WIDTH, VALUE_WIDTH = 4, 2, 32, 128
TOKENS = {"qwen35_2b": [[(token, 1.0) for token in range(1, 20)]]}


@pytest.fixture
def path(tmp_path):
    with torch.inference_mode():
        yield tmp_path / "qwen.gguf"


def published(monkeypatch, values):
    """A state dict with the published names. ComfyUI takes any unknown width for the 2B model."""
    heads = {"linear_num_key_heads": KEYS, "linear_num_value_heads": values, "linear_key_head_dim": KEY_WIDTH}
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": BLOCKS, "vocab_size": 128}
    vision = {"hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "depth": 1}
    settings = {**heads, **sizes, "num_attention_heads": 2, "num_key_value_heads": 1, "lm_head": True, "vision": vision}
    monkeypatch.setitem(qwen35.QWEN35_MODELS, "qwen35_2b", settings)
    state = models.random_models.random_weights(qwen35.Qwen35ClipModel(device="meta").transformer.model, torch.bfloat16)
    state = {key: tensor * 10 if key.endswith(("A_log", "dt_bias")) else tensor for key, tensor in state.items()}
    return {key if key.startswith("lm_head") else ROOT + key: tensor.float() for key, tensor in state.items()}


def file_order(key, values):
    """A dimension, and the model's index for each of the file's: every key head's first value head, and so on."""
    part, each = key.partition("linear_attn.")[2].removesuffix(".weight"), values // KEYS
    heads = [key_head * each + number for number in range(each) for key_head in range(KEYS)]
    channels = [head * VALUE_WIDTH + channel for head in heads for channel in range(VALUE_WIDTH)]
    q_and_k = 2 * KEYS * KEY_WIDTH
    if part in ("in_proj_qkv", "conv1d"):
        return 0, [*range(q_and_k), *(q_and_k + channel for channel in channels)]
    if part in ("in_proj_a", "in_proj_b", "A_log", "dt_bias"):
        return 0, heads
    return {"in_proj_z": (0, channels), "out_proj": (1, channels)}.get(part)


def converted(key, tensor, values):
    if order := file_order(key, values):
        tensor = tensor.index_select(order[0], torch.tensor(order[1]))
    if key.endswith("A_log"):
        return -tensor.exp()
    return tensor + 1 if key.endswith("norm.weight") and "linear_attn" not in key else tensor.squeeze()


def is_matrix(name, tensor):
    return tensor.dim() == 2 and "conv1d" not in name


def write(path, state, values, type_name, extra=None, fields=None):
    """Returns the state dict, with each matrix as its blocks have it."""
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, BLOCKS)
    plain = {key: key.replace("language_model.", "").replace(".dt_bias", ".dt_proj.bias") for key in state}
    names = {key: table.get_name(name, try_suffixes=(".weight", ".bias")) for key, name in plain.items()}
    tensors = {names[key]: converted(key, tensor, values) for key, tensor in state.items()}
    sizes = {"group_count": KEYS, "time_step_rank": values, "state_size": KEY_WIDTH, "inner_size": values * VALUE_WIDTH}
    own = {"qwen35.block_count": BLOCKS} | {f"qwen35.ssm.{name}": size for name, size in sizes.items()}
    held = write_gguf(path, tensors | (extra or {}), type_name, "qwen35", own | (fields or {}), is_matrix)
    exact = dict(state)
    for key in (key for key in state if is_matrix(key, state[key])):
        dim, order = file_order(key, values) or (0, range(len(state[key])))
        exact[key] = held[names[key]].index_select(dim, torch.tensor(order).argsort())
    return exact


@pytest.mark.parametrize("values", [2, 6])
def test_every_tensor_is_put_back_and_the_drafting_block_is_left_out(path, monkeypatch, values):
    state = published(monkeypatch, values)
    drafting = {f"blk.{BLOCKS}.{name}.weight": torch.ones(4) for name in ("nextn.enorm", "attn_norm")}
    write(path, state, values, "F32", drafting, {"qwen35.block_count": BLOCKS + 1, "qwen35.nextn_predict_layers": 1})
    file = open_file(path)
    assert {name: entry.shape for name, entry in file.entries.items()} == {key: t.shape for key, t in state.items()}
    for key, tensor in state.items():
        torch.testing.assert_close(file.read(key), tensor, atol=1e-6, rtol=0, msg=key)


@pytest.mark.parametrize(
    ("type_name", "keep_float", "out_proj", "db"),
    [("Q8_0", "", "Q8_0", 50), ("Q4_K", "", "int8", 30), ("Q4_K", "*.out_proj", None, 50)],
)
def test_it_encodes_and_generates_as_its_values_do(path, monkeypatch, caplog, type_name, keep_float, out_proj, db):
    truth = comfy.sd.load_text_encoder_state_dicts([write(path, published(monkeypatch, 6), 6, type_name)])
    loaded = load_clip([str(path)], "stable_diffusion", Options("int8", "float", keep_float))
    assert snr(loaded.encode_from_tokens(TOKENS), truth.encode_from_tokens(TOKENS)) > db
    assert loaded.generate(TOKENS, False, 4) == truth.generate(TOKENS, False, 4)
    held = {name.rpartition(".")[2]: m.layer().weight.format.precision for name, m in layers_of(loaded.patcher).items()}
    assert held.pop("out_proj", None) == out_proj and set(held.values()) == {type_name} and "in_proj_qkv" in held
    assert ("rounded twice" in caplog.text) == (out_proj == "int8")


def test_it_takes_the_vision_tower_without_deepstack_at_the_width_of_h3s_encoder_too(tmp_path, path):
    write(path, {f"{ROOT}embed_tokens.weight": torch.zeros(2, 5120)}, 2, "F32")
    fields = {"clip.projector_type": "qwen3vl_merger", "clip.vision.projection_dim": 5120}
    write_gguf(tmp_path / "mmproj-a.gguf", {"v.deepstack.5.norm.weight": torch.ones(4)}, "F32", "clip", fields)
    write_gguf(tmp_path / "mmproj-b.gguf", {"v.post_ln.weight": torch.full((4,), 3.0)}, "F32", "clip", fields)
    assert open_file(path).read("model.visual.merger.norm.weight").tolist() == [3] * 4


@pytest.mark.parametrize(
    ("extra", "fields", "message"),
    [
        ({"blk.0.ssm_ba.weight": torch.ones(4)}, {}, "ssm_ba.*meaning is unknown"),
        ({"blk.0.ssm_a": torch.ones(6)}, {}, "A_log.* not a negative number"),
        ({}, {"qwen35.ssm.time_step_rank": 4}, "not as llama.cpp writes it.*4 value heads"),
        ({}, {"qwen35.ssm.group_count": 0}, "not as llama.cpp writes it.*0 key heads"),
    ],
)
def test_a_file_that_was_converted_another_way_is_refused(path, monkeypatch, extra, fields, message):
    write(path, published(monkeypatch, 6), 6, "F32", extra, fields)
    with pytest.raises(OctavoError, match=message):
        load_clip([str(path)], "stable_diffusion", Options())
