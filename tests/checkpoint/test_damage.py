"""Shard indexes as people save them, GGUF headers past the limits, and packed layers whose parts do not fit."""

import json
import struct
import time
import unicodedata

import pytest
import torch
from safetensors.torch import save_file

from comfyui_octavo.checkpoint.model import ModelFile
from comfyui_octavo.checkpoint.reader import TensorFile
from comfyui_octavo.cli import main
from comfyui_octavo.errors import OctavoError, collect_warnings
from support import narrow
from support.dialects import Dialect, tiny_state, write
from support.holes import append_hole

SHARDS = [f"modèle-{number:05}-of-00002.safetensors" for number in range(3)]
INDEX = "modèle.safetensors.index.json"


def index_text(spell=str, names=SHARDS, **options):
    return json.dumps({"weight_map": {f"t{i}": spell(name) for i, name in enumerate(names)}}, **options)


def write_shards(folder, names=SHARDS):
    for number, name in enumerate(names):
        save_file({f"t{number}": torch.ones(1)}, folder / name)


INDEXES = {
    "escapes": (INDEX, index_text().encode()),
    "UTF-8": (INDEX, index_text(ensure_ascii=False).encode("utf-8-sig")),
    "UTF-16": (INDEX, index_text(indent=2).encode("utf-16")),
    "decomposed accents": (INDEX, index_text(lambda name: unicodedata.normalize("NFD", name)).encode()),
    "a size of NaN": (INDEX, b'{"metadata": {"total_size": NaN}, ' + index_text()[1:].encode()),
    "capitals": (INDEX.upper(), index_text(str.upper).encode()),
    "relative paths": (INDEX, index_text(lambda name: f"./{name}").encode()),
}


@pytest.mark.parametrize("kind", INDEXES)
def test_an_index_is_followed_however_it_is_spelled(tmp_path, kind):
    name, text = INDEXES[kind]
    write_shards(tmp_path)
    (tmp_path / name).write_bytes(text)
    for given in (SHARDS[0], name, ""):
        assert TensorFile(tmp_path / given).entries.keys() == {"t0", "t1", "t2"}
    (tmp_path / SHARDS[2]).unlink()
    with pytest.raises(OctavoError, match=r"(?i)lists the shard .*00002-of-00002"):
        TensorFile(tmp_path / SHARDS[0])


def test_an_index_joins_shards_of_any_names(tmp_path):
    names = ["part1.safetensors", "part2.safetensors"]
    write_shards(tmp_path, names)
    (tmp_path / INDEX).write_text(index_text(names=names))
    assert TensorFile(tmp_path / names[0]).entries.keys() == {"t0", "t1"}


def test_an_index_that_only_mentions_a_shard_is_not_its_index(tmp_path):
    write_shards(tmp_path)
    (tmp_path / INDEX).write_text(
        json.dumps({"from": SHARDS[0], "weight_map": {"a": "b"}}, ensure_ascii=False), "utf-8"
    )
    assert len(TensorFile(tmp_path / SHARDS[0]).entries) == 3


def test_a_damaged_index_matters_only_if_the_names_leave_a_doubt(tmp_path):
    write_shards(tmp_path)
    (tmp_path / INDEX).write_text(index_text()[:-9])
    assert len(TensorFile(tmp_path / SHARDS[0]).entries) == 3
    (tmp_path / SHARDS[2]).unlink()
    with pytest.raises(OctavoError, match="is not a shard index"):
        TensorFile(tmp_path / SHARDS[0])


def test_another_models_damaged_index_is_ignored(tmp_path):
    write_shards(tmp_path, SHARDS[:2])
    (tmp_path / "other.safetensors.index.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert TensorFile(tmp_path / SHARDS[0]).entries.keys() == {"t0", "t1"}


def test_a_file_whose_name_differs_only_in_case_is_another_model(tmp_path):
    names = ["model.safetensors", "mtp.safetensors"]
    write_shards(tmp_path, names)
    (tmp_path / INDEX).write_text(index_text(names=names))
    if (tmp_path / "Model.safetensors").exists():
        pytest.skip("this file system ignores case")
    save_file({"other": torch.ones(1)}, tmp_path / "Model.safetensors")
    assert TensorFile(tmp_path / "Model.safetensors").entries.keys() == {"other"}
    assert TensorFile(tmp_path / names[0]).entries.keys() == {"t0", "t1"}


def test_an_absent_extra_is_left_out_unless_it_has_blocks_of_the_model(tmp_path):
    def opened(absent):
        listed = {"blocks.0.weight": "model.safetensors", absent: "mtp.safetensors"}
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": listed}))
        return TensorFile(tmp_path / "model.safetensors")

    save_file({"blocks.0.weight": torch.ones(1)}, tmp_path / "model.safetensors")
    with collect_warnings() as warnings:
        assert opened("mtp.layers.0.weight").entries.keys() == {"blocks.0.weight"}
    assert "mtp.safetensors" in warnings[0]
    with pytest.raises(OctavoError, match="lists the shard 'mtp"):
        opened("blocks.1.weight")


HUGE = 2 << 30
KEY = struct.pack("<Q", 1) + b"a"
PAST_A_LIMIT = {  # the numbers of tensors and of fields, and what follows them
    "a key": (0, 1, struct.pack("<Q", HUGE)),
    "a string": (0, 1, KEY + struct.pack("<IQ", 8, HUGE)),
    "a string in a list": (0, 1, KEY + struct.pack("<IIQQ", 9, 8, 1, HUGE)),
    "lists in a list": (0, 1, KEY + struct.pack("<IIQ", 9, 9, 1_000_000)),
    "fields": (0, 1_000_000, b""),
    "a tensor's name": (1, 0, struct.pack("<Q", HUGE)),
    "a shorter name": (1, 0, struct.pack("<Q", 1000)),
    "dimensions": (1, 0, KEY + struct.pack("<I", HUGE // 8)),
    "fewer dimensions": (1, 0, KEY + struct.pack("<I", 1000)),
}


@pytest.mark.parametrize("what", PAST_A_LIMIT)
def test_a_gguf_header_past_a_limit_is_refused_at_once(tmp_path, what):
    pytest.importorskip("gguf")  # before the clock starts
    tensors, fields, rest = PAST_A_LIMIT[what]
    with open(tmp_path / "model.gguf", "wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, tensors, fields) + rest)
        append_hole(file, HUGE + 4096)
    start = time.process_time()
    with pytest.raises(OctavoError, match=r"model\.gguf' is past a limit"):
        ModelFile(tmp_path / "model.gguf")
    assert time.process_time() - start < 1


def w4a8(part, change):
    return narrow.dialect("w4a8", lambda layer: layer | {part: change(layer[part]).contiguous()})


def packed(name, **parts):
    codes = torch.zeros(256, 128, dtype=torch.uint8)
    return Dialect(lambda _: {part: t.clone() for part, t in {"weight": codes, **parts}.items()}, {"format": name})


MISSHAPEN = {
    "weight_codebook of shape [8]": w4a8("weight_codebook", lambda part: part[:8]),
    "weight_codebook of shape [4, 4]": w4a8("weight_codebook", lambda part: part.view(4, 4)),
    "weight_codebook of int32": w4a8("weight_codebook", lambda part: part.int()),
    "weight_s_channel of shape [255]": w4a8("weight_s_channel", lambda part: part[1:]),
    "weight_s_rel of shape [256, 15]": w4a8("weight_s_rel", lambda part: part[:, 1:]),
    "weight_s_rel of shape [4096]": w4a8("weight_s_rel", torch.flatten),
    "[255, 128] bytes": w4a8("weight", lambda part: part[1:]),
    "weight of shape [32768]": w4a8("weight", torch.flatten),
    "weight_scale_2 is missing": packed("nvfp4", weight_scale=torch.ones(256, 16)),
    "weight_scale of shape [256, 8]": packed("nvfp4", weight_scale=torch.ones(256, 8), weight_scale_2=torch.ones(())),
    "weight_scale of shape [3]": packed("convrot_w4a4", weight_scale=torch.ones(3)),
}


@pytest.mark.parametrize("cause", MISSHAPEN)
def test_parts_that_do_not_fit_are_refused_everywhere(tmp_path, cause, capsys):
    path, target = tmp_path / "model.safetensors", tmp_path / "out.safetensors"
    write(path, tiny_state(), MISSHAPEN[cause])
    assert main(["inspect", str(path)]) == main(["convert", str(path), str(target), "--precision", "as_saved"]) == 1
    assert capsys.readouterr().err.count(cause) == 2 and not target.exists()
    with pytest.raises(OctavoError) as refusal:
        ModelFile(path, foreign_formats=("nvfp4", "convrot_w4a4"))  # as in a ComfyUI without w4a8
    assert cause in str(refusal.value)
