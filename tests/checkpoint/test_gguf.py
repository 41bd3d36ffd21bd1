"""GGUF files in `inspect` and `convert`, and those that are refused."""

import struct
import sys

import gguf
import numpy as np
import pytest
import torch

from comfyui_octavo.checkpoint.convert import convert
from comfyui_octavo.checkpoint.model import ModelFile
from comfyui_octavo.checkpoint.reader import CPU
from comfyui_octavo.checkpoint.summary import summarize
from comfyui_octavo.errors import OctavoError
from comfyui_octavo.kernels.gguf_types import BLOCK_TYPES
from comfyui_octavo.quant.formats import Int8
from comfyui_octavo.quant.plan import Options
from support import snr
from support.gguf_files import TYPES, write_gguf

LAYER = "blocks.0.attn.q"


def state(width=256):
    return {
        "time_in.weight": torch.randn(256, 16),
        f"{LAYER}.weight": torch.randn(128, width) / 16,
        f"{LAYER}.bias": torch.randn(128),
    }


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("width", [256, 320], ids=["whole blocks", "reshaped"])
@pytest.mark.parametrize("type_name", ["F32", "F16", "BF16", *BLOCK_TYPES])
def test_each_type_is_read_as_the_package_reads_it(path, type_name, width):
    exact = write_gguf(path, state(width), type_name)
    model = ModelFile(path)
    layer = model.layers[LAYER]
    assert torch.equal(layer.values(CPU).float(), exact[f"{LAYER}.weight"])
    assert torch.equal(model.read_tensor(f"{LAYER}.bias"), exact[f"{LAYER}.bias"])
    if type_name in BLOCK_TYPES:
        weight = layer.weight(CPU)
        assert torch.equal(weight.dequantize(), exact[f"{LAYER}.weight"])
        assert weight.codes.nbytes == layer.nbytes == gguf.GGUFReader(path).tensors[1].n_bytes


def test_inspect_names_the_type_and_says_that_stock_cannot_open_it(path):
    write_gguf(path, state(), "Q4_K")
    summary = summarize(path, check_weights=True)
    assert summary["formats"]["Q4_K"] == {"layers": 1, "bytes": 128 * 144}
    assert not summary["stock_reads_correctly"] and "GGUF" in summary["stock_problems"][0]["reason"]


@pytest.mark.parametrize("stock", [True, False])
@pytest.mark.parametrize("precision", ["int8", "as_saved"])
def test_convert_widens_it_to_int8_and_keeps_the_models_metadata(tmp_path, path, precision, stock, caplog):
    exact = write_gguf(path, state(), "Q4_K", fields={"config": '{"a": 1}'})
    convert(path, tmp_path / "out.safetensors", Options(precision), stock=stock)
    written = ModelFile(tmp_path / "out.safetensors")
    assert written.layers[LAYER].format == Int8(256) and not written.problems()
    assert snr(written.layers[LAYER].values(CPU), exact[f"{LAYER}.weight"]) > 40
    assert written.file.metadata.keys() == {"config", "octavo", "octavo_from_gguf"}
    assert "1 layer of Q4_K to int8" in caplog.text


def test_convert_writes_decoded_tables_in_16_bits(tmp_path, path):
    write_gguf(path, state() | {"blocks.0.embed.weight": torch.randn(128, 256)})
    convert(path, tmp_path / "out.safetensors", Options(keep_float="*.embed"))
    assert ModelFile(tmp_path / "out.safetensors").layers["blocks.0.embed"].label == "bfloat16"


@pytest.mark.parametrize("name", ["MODEL.GGUF", "model.safetensors", "model.gguf.bin"])
def test_its_name_and_trailing_bytes_do_not_matter(tmp_path, path, name):
    exact = write_gguf(path, state())
    (tmp_path / name).write_bytes(path.read_bytes() + b"trailing")
    assert torch.equal(ModelFile(tmp_path / name).layers[LAYER].values(CPU), exact[f"{LAYER}.weight"])


def test_linears_whose_shape_a_tool_changed_get_it_back(path):
    write_gguf(path, {"txtfusion.projector.weight": torch.randn(12)})
    assert ModelFile(path).layers["txtfusion.projector"].shape == (1, 12)
    write_gguf(path, {"label_emb.0.0.weight": torch.randn(4, 4), "mid.1.proj_in.weight": torch.randn(8, 8, 1, 1)})
    assert ModelFile(path).layers["mid.1.proj_in"].shape == (8, 8)


def header(tensors, fields, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, fields) + rest


def text(value):
    return struct.pack("<Q", len(value)) + value


def tensor_info(name, kind, offset):
    return text(name) + struct.pack("<IQIQ", 1, 32, kind, offset)


ENDLESS_LIST = header(0, 1, text(b"a") + struct.pack("<IIQ", 9, 0, 1 << 60))
DAMAGE = {
    "cut in the data": (lambda data: data[:-200], "is cut off"),
    "cut in the header": (lambda data: data[:90], "is cut off"),
    "only the magic": (lambda data: data[:4], "is cut off"),
    "a later version": (lambda data: data[:4] + b"\x09" + data[5:], "version 9.*update the gguf package"),
    "big-endian": (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "big-endian"),
    "too many tensors": (lambda _: header(1 << 40, 0), "past a limit.*tensors"),
    "an endless list": (lambda _: ENDLESS_LIST + bytes(100), "is cut off"),
    "an unknown type": (lambda _: header(1, 0, tensor_info(b"w", 999, 0)) + bytes(256), "999"),
    "overlapping tensors": (
        lambda _: header(2, 0, tensor_info(b"a", 0, 0) + tensor_info(b"b", 0, 64)) + bytes(512),
        "starts before",
    ),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_file_is_refused_by_name(path, name):
    damage, message = DAMAGE[name]
    write_gguf(path, state())
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(OctavoError, match=f"model.gguf.*{message}"):
        ModelFile(path)


def test_a_list_past_the_limit_is_refused_before_it_is_read(path):
    path.write_bytes(header(0, 1, text(b"a") + struct.pack("<IIQ", 9, 0, 5_000_000)) + bytes(5_000_000))
    with pytest.raises(OctavoError, match="past a limit"):
        ModelFile(path)


def test_another_type_is_named(path):
    writer = gguf.GGUFWriter(path, "flux")
    writer.add_tensor("blocks.0.weight", np.zeros((2, 66), np.uint8), raw_dtype=TYPES.IQ2_XXS)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(OctavoError, match=r"blocks\.0\.weight.* as IQ2_XXS.*Q4_K"):
        ModelFile(path)


@pytest.mark.parametrize(
    ("extra", "fields", "message"),
    [
        ({}, {"split.count": 2}, "split GGUF"),
        ({}, {f"comfy.gguf.orig_shape.{LAYER}.weight": [3, 5]}, "cannot have been"),
        ({f"{LAYER}.scale_weight": torch.ones(1)}, {}, "also has 'scale_weight'"),
    ],
)
def test_what_would_be_misread_is_refused(path, extra, fields, message):
    write_gguf(path, state() | extra, fields=fields)
    with pytest.raises(OctavoError, match=message):
        ModelFile(path)


@pytest.mark.parametrize("offset", [0, 2], ids=["scale", "minimum"])
def test_a_scale_that_is_not_finite_is_refused(path, offset):
    write_gguf(path, state(), "Q4_K")
    data = bytearray(path.read_bytes())
    start = ModelFile(path).file.entries[f"{LAYER}.weight"].start + 5 * 144 + offset
    data[start : start + 2] = b"\x00\x7e"
    path.write_bytes(data)
    layer = ModelFile(path).layers[LAYER]
    for read in (layer.weight, layer.values):
        with pytest.raises(OctavoError, match=r"attn\.q.*not finite"):
            read(CPU)


def test_without_the_package_it_says_what_to_install(path, monkeypatch):
    write_gguf(path, state())
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(OctavoError, match=r"requirements\.txt"):
        ModelFile(path)
