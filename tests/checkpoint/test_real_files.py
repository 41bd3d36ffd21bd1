"""Files and paths as people have them, through the `octavo` command. None of it needs ComfyUI."""

import io
import json
import sys
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfyui_octavo.checkpoint import header
from comfyui_octavo.checkpoint.model import ModelFile
from comfyui_octavo.cli import main
from support import snr
from support.dialects import DIALECTS, Dialect, as_tensor, tiny_state, write


@pytest.fixture
def source(tmp_path):
    save_file(tiny_state(), tmp_path / "a.safetensors")
    return tmp_path / "a.safetensors"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.safetensors"


def octavo(*arguments):
    return main([str(argument) for argument in arguments])


def converted(source):
    target = source.parent / "converted.safetensors"
    assert octavo("convert", source, target, "--force") == 0
    tensors = {key: tensor.clone() for key, tensor in load_file(target).items()}
    target.unlink()
    return tensors


def same(ours, theirs):
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


def packed(text, body=b""):
    return len(text).to_bytes(8, "little") + text + body


def _with_gap(document, body):
    for entry in document.values():
        entry["data_offsets"] = [offset + 64 for offset in entry["data_offsets"]]
    return packed(json.dumps(document).encode(), bytes(64) + body)


QUIRKS = {
    "17 bytes that": lambda document, body: packed(json.dumps(document).encode(), body + b"x" * 17),
    "64 bytes that": _with_gap,
    "padded with zero": lambda document, body: packed(json.dumps(document).encode() + bytes(5), body),
    "not text": lambda document, body: packed(json.dumps({**document, "__metadata__": {"steps": 3}}).encode(), body),
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_quirk_of_the_container_changes_no_tensor(source, quirk, capsys, caplog):
    clean, data = converted(source), source.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    source.write_bytes(QUIRKS[quirk](json.loads(data[8:end]), data[end:]))
    assert same(converted(source), clean) and quirk in caplog.text
    assert octavo("inspect", source) == 0 and quirk in capsys.readouterr().out


@pytest.mark.parametrize(
    ("shard", "first", "index"),
    [
        ("model.fp16-{:05}-of-00002.safetensors", 1, "model.safetensors.index.fp16.json"),
        ("model-{:05}-of-00002.fp16.safetensors", 1, "model.safetensors.index.fp16.json"),
        ("model-{:05}-of-000002.safetensors", 0, "model.safetensors.index.json"),
    ],
)
def test_shards_open_by_any_of_their_names(source, tmp_path, capsys, shard, first, index):
    clean, state, folder = converted(source), load_file(source), tmp_path / "shards"
    folder.mkdir()
    places = {key: shard.format(first + number % 2) for number, key in enumerate(state)}
    for name in set(places.values()):
        save_file({key: state[key] for key in state if places[key] == name}, folder / name)
    assert same(converted(folder / shard.format(first + 1)), clean)  # before there is an index
    (folder / index).write_text(json.dumps({"weight_map": places}), encoding="utf-8-sig")
    assert same(converted(folder), clean) and same(converted(folder / index), clean)
    (folder / shard.format(first + 1)).unlink()
    for given in (index, shard.format(first)):
        assert octavo("inspect", folder / given) == 1
        said = capsys.readouterr().err
        assert shard.format(first + 1) in said and "beside it" in said


def test_a_format_that_comfyui_decodes_may_name_its_scales_as_it_likes(source):
    def parts(weight):
        codes = torch.zeros(len(weight), weight.shape[1] // 2, dtype=torch.int8)
        return {"weight": codes, "weight_s_rel": torch.ones(len(weight), 16), "weight_s_channel": torch.ones(256)}

    write(source, tiny_state(), Dialect(parts, {"format": "later"}))
    layer = ModelFile(source, foreign_formats=("later",)).layers["blocks.0.attn"]
    assert layer.for_host().keys() == {"weight", "weight_s_rel", "weight_s_channel", "comfy_quant"}


@pytest.mark.parametrize(
    ("name", "remedy"), [("x" * 300 + ".safetensors", "shorter name"), ("a.safetensors/b.safetensors", "only folders")]
)
def test_a_name_that_cannot_be_written_gets_its_own_remedy(source, tmp_path, capsys, name, remedy):
    assert octavo("convert", source, tmp_path / name) == 1 and remedy in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_a_name_that_is_too_long_to_read_is_no_traceback(tmp_path, capsys):
    assert octavo("inspect", tmp_path / ("x" * 300)) == 1 and "Check the path" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["new/../a.safetensors", "new/deep/../../a.safetensors", "new/../link.safetensors"])
def test_the_source_is_not_lost_by_way_of_a_folder_that_is_not_there(source, tmp_path, capsys, name):
    before = source.read_bytes()
    (tmp_path / "link.safetensors").hardlink_to(source)
    assert octavo("convert", source, tmp_path / name, "--force") == 1 and "is the source" in capsys.readouterr().err
    assert source.read_bytes() == before and not (tmp_path / "new").exists()


FLOAT_ONLY = {
    "text_model.encoder.layers.{}.mlp.fc1": "a CLIP text encoder",
    "transformer.resblocks.{}.mlp.c_fc": "a CLIP text encoder",
    "encoder.block.{}.layer.0.SelfAttention.k": "a small T5",
    "vision_model.encoder.layers.{}.mlp.fc1": "an image encoder",
    "model.encoder.layers.{}.fc1": "audio encoder",
    "control_model.input_blocks.{}.1.proj_in": "a ControlNet",
    "decoder.conv_in.{}.proj": "a VAE",
    "diffusion_model.blocks.{}.attn.lora_up": "a LoRA",
}


@pytest.mark.parametrize("layer", FLOAT_ONLY)
def test_a_kind_that_stock_reads_only_in_float_is_refused_and_repaired(source, target, capsys, layer):
    state = {f"{layer.format(index)}.weight": torch.randn(256, 256) for index in range(2)}
    save_file(state, source)
    assert octavo("convert", source, target) == 1 and FLOAT_ONLY[layer] in capsys.readouterr().err
    assert not target.exists()
    quantized = {}
    for key, weight in state.items():
        parts = {**DIALECTS["int8 convrot"].parts(weight), "comfy_quant": as_tensor(DIALECTS["int8 convrot"].metadata)}
        quantized |= {key.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    save_file(quantized, source)
    assert octavo("inspect", source) == 0 and "would not read it correctly" in capsys.readouterr().out
    assert octavo("convert", source, target, "--precision", "as_saved") == 0
    repaired = load_file(target)
    assert repaired.keys() == state.keys() and all(snr(repaired[key], state[key]) > 38 for key in state)


@pytest.mark.parametrize(
    ("marker", "shape", "warned"),
    [
        ("time_in.weight", (8, 8), False),
        ("tmlp.0.weight", (8, 8), False),  # Krea 2's
        ("model.layers.0.self_attn.k_proj.weight", (256, 256), False),
        ("encoder.block.23.layer.1.DenseReluDense.wi_1.weight", (10240, 128), False),
        ("upsample.weight", (8, 8), True),
    ],
)
def test_a_file_of_no_known_kind_is_converted_with_a_warning(source, target, caplog, marker, shape, warned):
    save_file({**tiny_state(), marker: torch.randn(shape)}, source)
    assert octavo("convert", source, target, "--no-model-check") == 0
    assert ("does not look like" in caplog.text) == warned


def test_a_name_that_stdout_cannot_encode_is_escaped(source, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    target = tmp_path / "模型é.safetensors"
    assert octavo("convert", source, target) == 0 and octavo("inspect", target) == 0
    assert sys.stdout.buffer.getvalue().count(b"\\u6a21\\u578b\xe9") == 2


def _empty_tensors(count):
    entries = (b'"t%d.weight":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}' % number for number in range(count))
    return packed(b"{" + b",".join(entries) + b"}")


def _much_metadata():
    all_metadata = json.dumps({"layers": dict.fromkeys(map(str, range(100_001)), "mxfp8")})
    return packed(json.dumps({"__metadata__": {"_quantization_metadata": all_metadata}}).encode())


PAST_A_LIMIT = {
    "950,000 tensors": lambda: _empty_tensors(950_000),
    "100,001 tensors": _much_metadata,
    "4,000,000 values": lambda: packed(b'{"a":[' + b"[]," * 10_000_000 + b"0]}"),
    "512 characters": lambda: packed(b'{"' + b"1." * 1_000_000 + b'":{}}'),
    "its header has": lambda: packed(b"{".ljust(header.LARGEST_HEADER) + b"}"),
}


@pytest.mark.parametrize("cause", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_quickly(source, capsys, cause):
    source.write_bytes(PAST_A_LIMIT[cause]())
    start = time.process_time()
    assert octavo("inspect", source) == 1
    said = capsys.readouterr().err
    assert time.process_time() - start < 3 and cause in said and "Download" not in said


def test_a_recipe_past_the_limit_is_refused(source, target, tmp_path, capsys):
    (tmp_path / "recipe.json").write_text("[" + "{}," * 300_000 + "0]")
    assert octavo("convert", source, target, "--recipe", tmp_path / "recipe.json") == 1
    assert "the limit" in capsys.readouterr().err


@pytest.mark.parametrize("lost", [0, 2])
def test_the_index_beside_a_shard_tells_that_another_is_missing(source, tmp_path, target, capsys, lost):
    state, names = load_file(source), [f"model-{number:05}-of-00002.safetensors" for number in range(3)]
    places = {key: names[number % 3] for number, key in enumerate(state)}
    for name in names:
        save_file({key: state[key] for key in state if places[key] == name}, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (tmp_path / names[lost]).unlink()
    assert octavo("convert", tmp_path / names[1], target) == 1 and names[lost] in capsys.readouterr().err


def test_a_rotation_past_the_limit_is_refused_unread(source, capsys):
    side = 4097
    parts = {"weight": torch.zeros(8, side, dtype=torch.int8), "weight_scale": torch.ones(8, 1)}
    parts |= {
        "comfy_quant": as_tensor({"format": "int8_tensorwise"}),
        "quarot_hadamard": torch.eye(side, dtype=torch.half),
    }
    save_file({f"blocks.0.proj.{part}": tensor for part, tensor in parts.items()}, source)
    assert octavo("inspect", source) == 1 and "the limit is 4096 a side" in capsys.readouterr().err
