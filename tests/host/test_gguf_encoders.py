"""Text encoders as llama.cpp converts them. The names come from the gguf package's own tables."""

import functools
import io

import gguf
import pytest
import sentencepiece
import torch
from sentencepiece import sentencepiece_model_pb2

from support import models, snr  # isort: skip  (starts ComfyUI)

import comfy.sd
import folder_paths
from comfy.text_encoders import llama, z_image

from comfyui_octavo.checkpoint.gguf_file import open_file
from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host.files.encoder_loading import load_clip
from comfyui_octavo.host.model.state import layers_of
from comfyui_octavo.nodes.load_clip import OctavoLoadCLIP
from comfyui_octavo.quant.plan import Options
from support.gguf_files import write_gguf

PROMPT = "a lighthouse at dusk"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "Encoder-Q8_0.gguf"


def write_encoder(path, state, architecture, type_name="Q8_0", fields=None):
    """Returns what the file holds, under the model's names."""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(kind, 3)
    names = {name: table.get_name(name, try_suffixes=(".weight", ".bias")) for name in state}
    renamed = {names[name]: tensor for name, tensor in state.items()}
    exact = write_gguf(path, renamed, type_name, architecture, fields, lambda _, t: t.ndim == 2 and t.shape[1] >= 32)
    return {name: exact[names[name]] for name in state}


def read_all(path):
    file = open_file(path)
    return {name: file.read(name) for name in file.entries}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(found[name], tensor.to(found[name].dtype)), name


def language_model(width=64):
    matrices = ["self_attn." + name for name in ("q_proj", "k_proj", "v_proj", "o_proj")] + ["mlp.gate_proj"]
    state = {f"model.layers.1.{name}.weight": torch.randn(width, width) for name in matrices}
    return state | {"model.embed_tokens.weight": torch.randn(8, width), "model.norm.weight": torch.randn(width)}


def test_qwen3_encodes_as_its_exact_values_do_and_stays_packed(path, monkeypatch):
    small = {"intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = functools.partial(llama.Qwen3_4BConfig, vocab_size=64, **small)
    monkeypatch.setattr(llama, "Qwen3_4BConfig", config)
    state = models.random_models.random_weights(z_image.Qwen3_4BModel(device="meta").transformer, torch.bfloat16)
    exact = write_encoder(path, state, "qwen3", "Q4_K")
    tokens = {"qwen3_4b": [[(token, 1.0) for token in range(1, 40)]]}
    with torch.inference_mode():
        loaded = load_clip([str(path)], "lumina2", Options("int8", "float"))
        truth = comfy.sd.load_text_encoder_state_dicts([exact], clip_type=comfy.sd.CLIPType.LUMINA2)
        assert snr(loaded.encode_from_tokens(tokens), truth.encode_from_tokens(tokens)) > 60
    assert [module.layer().weight.format.precision for module in layers_of(loaded.patcher).values()] == ["Q4_K"] * 21
    assert loaded.cond_stage_model.qwen3_4b.transformer.model.embed_tokens.weight.dtype == torch.float16


@pytest.mark.parametrize("type_name", ["F32", "Q8_0"])
def test_llamas_interleaved_rows_are_put_back(path, type_name):
    state, heads = language_model(), {"q_proj": 4, "k_proj": 2}
    expected = write_encoder(path, state, "qwen2", type_name)
    for name, count in heads.items():
        key = f"model.layers.1.self_attn.{name}.weight"
        half = 64 // count // 2  # row i of a head's first half is followed by row i of its second
        order = [head * 2 * half + side * half + i for head in range(count) for i in range(half) for side in (0, 1)]
        state[key] = state[key][order]
    fields = {"llama.attention.head_count": 4, "llama.attention.head_count_kv": 2}
    write_encoder(path, state, "llama", type_name, fields)
    assert_same(read_all(path), expected)


def t5(blocks_with_a_bias):
    attention, mlp = "encoder.block.1.layer.0.", "encoder.block.1.layer.1."
    matrices = [f"{attention}SelfAttention.{name}" for name in "qkvo"] + ["shared"]
    matrices += [f"{mlp}DenseReluDense.{name}" for name in ("wi_0", "wi_1", "wo")]
    matrices += ["encoder.block.0.layer.1.DenseReluDense.wi_0"]
    matrices += [f"encoder.block.{i}.layer.0.SelfAttention.relative_attention_bias" for i in range(blocks_with_a_bias)]
    norms = [f"{attention}layer_norm", f"{mlp}layer_norm", "encoder.final_layer_norm"]
    return {f"{name}.weight": torch.randn((32, 32) if name in matrices else 32) for name in matrices + norms}


def test_umt5_gets_its_tokenizer_back_and_t5_gets_none(path):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([PROMPT, "fine light"]),
        model_writer=trained,
        vocab_size=275,
        byte_fallback=True,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    model = sentencepiece_model_pb2.ModelProto.FromString(trained.getvalue())
    fields = {
        "tokens": [piece.piece for piece in model.pieces],
        "scores": [piece.score for piece in model.pieces],
        "token_type": [piece.type for piece in model.pieces],
        "add_space_prefix": True,
        "remove_extra_whitespaces": True,
        "precompiled_charsmap": model.normalizer_spec.precompiled_charsmap,
    }
    fields = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    expected, found = write_encoder(path, t5(2), "t5encoder", fields=fields), read_all(path)
    protos = (found.pop("spiece_model").numpy().tobytes(), trained.getvalue())
    assert_same(found, expected)
    ours, original = (sentencepiece.SentencePieceProcessor(model_proto=proto) for proto in protos)
    for text in (PROMPT, " ﬁne  light\tat dusk ", "灯塔"):
        assert ours.encode(text) == original.encode(text)

    expected = write_encoder(path, t5(1), "t5encoder", fields=fields)
    assert_same(read_all(path), expected)


def write_tower(path, projector, tensors, width=64):
    fields = {"clip.projector_type": projector, "clip.vision.projection_dim": width}
    write_gguf(path, tensors, "F32", "clip", fields)


def test_qwen2_vl_takes_the_vision_tower_that_fits_and_has_its_name(tmp_path, path, caplog, monkeypatch):
    expected, qkv, patches = (
        write_encoder(path, language_model(), "qwen2vl"),
        torch.randn(12, 4),
        torch.randn(4, 3, 2, 2, 2),
    )
    assert_same(read_all(path), expected)
    assert "Put its mmproj file" in caplog.text
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "text_encoders", ([str(tmp_path)], set()))
    alone = OctavoLoadCLIP.fingerprint_inputs(path.name)
    (tmp_path / "a-mmproj-encoder.gguf").write_bytes(b"GGUF")
    tower = {f"v.blk.0.attn_{name}.weight": rows for name, rows in zip("qkv", qkv.chunk(3), strict=True)}
    tower |= {"v.patch_embd.weight": patches[:, :, 0], "v.patch_embd.weight.1": patches[:, :, 1], "mm.2.bias": qkv[0]}
    write_tower(tmp_path / "encoder-mmproj-a.gguf", "qwen2.5vl_merger", {}, width=128)
    write_tower(tmp_path / "another-mmproj.gguf", "qwen2.5vl_merger", {})
    write_tower(tmp_path / "mmproj-ENCODER-F16.gguf", "qwen2.5vl_merger", tower)
    visual = {"blocks.0.attn.qkv.weight": qkv, "patch_embed.proj.weight": patches, "merger.mlp.2.bias": qkv[0]}
    assert_same(read_all(path), expected | {f"visual.{name}": tensor for name, tensor in visual.items()})
    assert OctavoLoadCLIP.fingerprint_inputs(path.name) != alone
    with pytest.raises(OctavoError, match="is a vision tower"):
        open_file(tmp_path / "another-mmproj.gguf")


@pytest.mark.parametrize(("width", "prefix"), [(64, "model.visual"), (5120, "visual")], ids=["Krea 2", "MiniMax H3"])
def test_qwen3_vl_needs_its_own_vision_tower(tmp_path, path, width, prefix):
    expected = write_encoder(path, {"model.embed_tokens.weight": torch.randn(2, width)}, "qwen3vl")
    first, second = torch.randn(2, 4)
    write_tower(tmp_path / "mmproj-BF16.gguf", "qwen3vl_merger", {"mm.0.bias": first}, width)  # Qwen3.5's
    with pytest.raises(OctavoError, match=r"would run it as plain Qwen3.*mmproj"):
        open_file(path)
    tower = {"v.deepstack.11.fc1.bias": second, "v.deepstack.5.norm.weight": first}
    write_tower(tmp_path / "mmproj-F16.gguf", "qwen3vl_merger", tower, width)
    mergers = f"{prefix}.deepstack_merger_list"
    assert_same(read_all(path), expected | {f"{mergers}.0.norm.weight": first, f"{mergers}.1.linear_fc1.bias": second})


@pytest.mark.parametrize(
    ("architecture", "tensors", "message"),
    [
        ("gemma3", {}, "'gemma3' model.*safetensors"),
        ("llama", {"token_embd.weight": torch.zeros(2, 5120)}, "Mistral"),
        ("llama", {}, "not as llama.cpp writes it.*head_count"),
        ("qwen3", {"blk.0.ffn_gate_exps.weight": torch.zeros(2)}, "ffn_gate_exps.*meaning is unknown"),
    ],
)
def test_an_encoder_that_would_be_misread_is_refused(path, architecture, tensors, message):
    write_gguf(path, {"token_embd.weight": torch.zeros(2, 2)} | tensors, "F32", architecture)
    with pytest.raises(OctavoError, match=message):
        load_clip([str(path)], "lumina2", Options())


def test_a_web_page_under_a_gguf_name_is_not_unpickled(path):
    path.write_text("<html>Sign in</html>")
    with pytest.raises(OctavoError, match="a web page"):
        load_clip([str(path)], "lumina2", Options())
