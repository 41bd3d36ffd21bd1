"""Reading every dialect, and refusing what cannot be read. None of it needs ComfyUI."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from comfyui_octavo.checkpoint import header, layer_metadata
from comfyui_octavo.checkpoint.model import ModelFile
from comfyui_octavo.checkpoint.reader import CPU, TensorFile, raw_bytes
from comfyui_octavo.checkpoint.stored import is_finite
from comfyui_octavo.checkpoint.summary import summarize
from comfyui_octavo.errors import OctavoError
from support import DEVICE, snr, with_outliers
from support.dialects import (
    CONVROT,
    DIALECTS,
    E4M3,
    FP8,
    INT8,
    MX,
    Dialect,
    as_bytes,
    block_linears,
    edit,
    mx,
    scaled,
    tiny_state,
    write,
)

LAYER = "blocks.0.attn"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def read_all(path):
    return {name: layer.values(CPU) for name, layer in ModelFile(path).layers.items()}


@pytest.mark.parametrize("rows", [256, 384])
@pytest.mark.parametrize("name", DIALECTS)
def test_a_dialect_reads_as_its_float_original(path, name, rows):
    state, dialect = tiny_state(rows=rows), DIALECTS[name]
    model = ModelFile(write(path, state, dialect))
    assert set(model.tensors) == {key for key in state if key.endswith(".bias")}
    assert bool(model.problems()) != dialect.stock
    for key in block_linears(state):
        layer = model.layers[key]
        assert snr(layer.values(DEVICE), state[f"{key}.weight"]) > dialect.db
        assert (layer.format is not None) == dialect.kept
        if dialect.kept:
            assert snr(layer.weight(DEVICE).dequantize(), layer.values(CPU)) > 120


def test_one_file_may_mix_every_dialect(path):
    dialects = [dialect for dialect in DIALECTS.values() if not dialect.marker]
    state = tiny_state(blocks=len(dialects))
    values = read_all(write(path, state, *dialects))
    for name, dialect in zip(block_linears(state), dialects, strict=True):
        assert snr(values[name], state[f"{name}.weight"]) > dialect.db


def _tiles():
    return torch.randn(256, 512) * (4.0 ** torch.randint(0, 4, (2, 4))).repeat_interleave(128, 0).repeat_interleave(
        128, 1
    )


WEIGHTS = {
    "gaussian": lambda: torch.randn(128, 256) * 0.02,
    "mostly one exponent": lambda: torch.randn(128, 256) * 0.0165,
    "uniform": lambda: (torch.rand(256, 256) - 0.5) * 0.112,
    "outlier channels": lambda: with_outliers(256, 512),
    "uneven rows": lambda: torch.randn(256, 512) * torch.randn(256, 1).exp(),
    "tiles": _tiles,
    "half empty": lambda: torch.randn(256, 512) * (torch.arange(512) % 128 >= 64),
    "heavy tails": lambda: torch.randn(256, 512) ** 3,
}


@pytest.mark.parametrize("swizzled", [True, False])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_the_order_of_mxfp8_scales_is_told_from_the_values(path, kind, swizzled):
    state = {f"blocks.{index}.attn.weight": WEIGHTS[kind]() for index in range(6)}
    for name, values in read_all(write(path, state, Dialect(lambda w: mx(w, swizzled), MX))).items():
        assert snr(values, state[f"{name}.weight"]) > 30


@pytest.mark.parametrize("swizzled", [True, False])
def test_mxfp8_padding_is_trimmed(path, swizzled):
    state = tiny_state(width=80, rows=200)
    assert (
        snr(read_all(write(path, state, Dialect(lambda w: mx(w, swizzled), MX)))[LAYER], state[f"{LAYER}.weight"]) > 30
    )


def test_a_scaled_convolution_reads_as_float(path):
    weight = torch.randn(8, 4, 3, 3)
    parts = scaled(weight.flatten(1), E4M3, "tensor")
    save_file({"conv.weight": parts["weight"].view(weight.shape), "conv.scale_weight": parts["weight_scale"]}, path)
    assert snr(read_all(path)["conv"], weight) > 28


def test_a_file_merely_cast_to_fp8_keeps_a_modules_other_parameters(path):
    save_file({f"norm.{part}": torch.ones(8).to(E4M3) for part in ("weight", "beta")}, path)
    assert list(ModelFile(path).tensors) == ["norm.beta"]


def _poisoned(value):
    def poison(tensor):
        tensor = tensor.clone()
        tensor.view(-1)[-1] = value
        return tensor

    return poison


def _bad(metadata=INT8, base=scaled, header=None, **changes):
    return Dialect(lambda w: edit(base(w), **changes), metadata, header=header)


def _float(weight):
    return {"weight": weight}


def _fp8(weight):
    return scaled(weight, E4M3, "tensor")


BAD_LAYERS = {
    "nan weight": (_bad(None, _float, weight=_poisoned(torch.nan)), "not finite"),
    "infinite weight": (_bad(None, _float, weight=_poisoned(-torch.inf)), "not finite"),
    "nan fp8 code": (_bad(FP8, _fp8, weight=lambda w: _poisoned(0xFF)(as_bytes(w))), "not finite"),
    "nan scale": (_bad(weight_scale=_poisoned(torch.nan)), "not finite"),
    "overflowing scale": (_bad(weight_scale=_poisoned(3e38)), "not finite"),
    "nan mx scale": (_bad(MX, mx, weight_scale=_poisoned(255)), "not finite"),
    "int8 tag on floats": (_bad(base=_float), "'int8_tensorwise' but its weight is float32"),
    "scale on floats": (_bad(None, weight=torch.Tensor.float), "whether the scale was applied"),
    "no scale": (_bad(weight_scale=None), "scale is missing"),
    "no fp8 scale": (_bad(FP8, _fp8, weight_scale=None), "scale is missing"),
    "no nvfp4 scale": (_bad({"format": "nvfp4"}, weight=as_bytes, weight_scale=None), "scales are missing"),
    "no smoothing": (_bad({"format": "octavo_int8_tensorwise"}), "weight_smooth is missing"),
    "no weight": (_bad(weight=None), "weight is missing"),
    "short scale": (_bad(weight_scale=lambda s: s[:128]), r"shape \[128, 1\]"),
    "row or column scale": (_bad(weight_scale=lambda s: s.T), r"shape \[1, 256\]"),
    "integer scale": (_bad(weight_scale=torch.Tensor.int), "dtype int32"),
    "short mx scale": (_bad(MX, mx, weight_scale=lambda s: s[:, :4]), r"shape \[256, 4\]"),
    "two scales": (_bad(SCB=torch.ones(256)), "both weight_scale and SCB"),
    "zero point": (_bad(weight_zero_point=torch.ones(256)), "weight_zero_point"),
    "group 128": (_bad({**CONVROT, "convrot_groupsize": 128}), "group size 128"),
    "group 1024": (_bad({**CONVROT, "convrot_groupsize": 1024}), "divides 256"),
    "group 0": (_bad({**CONVROT, "convrot_groupsize": 0}), "group size 0"),
    "group as text": (_bad({**CONVROT, "convrot_groupsize": "big"}), "impossible convrot_groupsize 'big'"),
    "wrong block": (_bad({"format": "int8_blockwise"}, lambda w: scaled(w, block=(2, 2))), "groups of size 128"),
    "bad JSON": (_bad(b'{"format": '), "bad JSON"),
    "deep JSON": (_bad(b'{"a":' * 33 + b"1" + b"}" * 33), "nested more than 32"),
    "very deep JSON": (_bad(b"[" * 60000), "nested more than 32"),
    "huge tag": (_bad(b" " * (layer_metadata.LARGEST_METADATA + 1)), "limit is 65536"),
    "unknown format": (_bad({"format": "int3\x1b[2J"}), r"unknown format 'int3\\x1b"),
    "blank tag on codes": (_bad(bytes(8)), "whether they are rotated"),
    "tags that disagree": (_bad(CONVROT, header={**INT8, "convrot": False}), "convrot is both"),
    "formats that disagree": (_bad(header=FP8), "format is both"),
    "fp8 tag on int8": (_bad(FP8), "what its bytes mean"),
    "bare bytes": (_bad(None, weight=as_bytes), "what its bytes mean"),
    "tiled bitsandbytes": (_bad(None, DIALECTS["bitsandbytes"].parts, weight_format=torch.tensor(2)), "tiled order"),
    "nf4": (_bad(None, **{"weight.absmax": torch.ones(4)}), "unknown format"),
    "no rotation": (_bad(quarot_hadamard=torch.ones(128, 128)), "not a rotation"),
    "sigma alone": (_bad(hadanorm_sigma=torch.ones(256)), "quarot_hadamard that goes with it"),
}


@pytest.mark.parametrize("name", BAD_LAYERS)
def test_a_bad_layer_is_refused_by_name(path, name):
    dialect, cause = BAD_LAYERS[name]
    with pytest.raises(OctavoError, match=rf"Layer 'blocks\.\d\.attn.*model\.safetensors' .*{cause}.*\. [A-Z]"):
        read_all(write(path, tiny_state(), dialect))


def test_a_header_tag_that_fits_no_layer_is_not_dropped_silently(path):
    stray = {"_quantization_metadata": json.dumps({"layers": {"renamed.0.attn": CONVROT}})}
    with pytest.raises(OctavoError, match=r"renamed\.0\.attn"):
        ModelFile(write(path, tiny_state(), Dialect(lambda w: scaled(w, group=256)), metadata=stray))


def _with_header(text):
    return lambda _: len(text).to_bytes(8, "little") + text


class _Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


BAD_FILES = {
    "empty": (lambda _: b"", "is empty"),
    "three bytes": (lambda data: data[:3], "not a safetensors file"),
    "cut in the header": (lambda data: data[:100], "cut off inside its header"),
    "cut in the data": (lambda data: data[:-1], "is cut off"),
    "web page": (lambda _: b"\n<!DOCTYPE html><html>Sign in</html>", "web page"),
    "server error": (lambda _: b'{"error":{"code": 401}}', "JSON text"),
    "lfs pointer": (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "pickle": (lambda _: pickle.dumps(_Trap()), "never unpickles"),
    "torch zip": (lambda _: b"PK\3\4" + bytes(64), "ComfyUI's own loader"),
    "huge header": (lambda data: (header.LARGEST_HEADER + 1).to_bytes(8, "little") + data[8:], "cut off inside"),
    "unknown dtype": (lambda data: data.replace(b'"F32"', b'"F3X"'), "unknown dtype. Use the loader"),
    "bad JSON": (_with_header(b'{"a": nope}'), "bad JSON"),
    "deep JSON": (_with_header(b'{"a":' + b"[" * 100000), "nested more than"),
    "huge shape": (_with_header(b'{"a":{"dtype":"U8","shape":[0,99999999999999999999]}}'), "impossible shape"),
    "overlap": (lambda data: data.replace(b'"data_offsets":[0,1024]', b'"data_offsets":[4,1028]'), "starts before"),
    "bad header tags": (_with_header(b'{"__metadata__":{"_quantization_metadata":"{"}}'), "bad JSON in _quant"),
    "a later version": (_with_header(b'{"__metadata__":{"octavo":"{\\"format_version\\":2}"}}'), "Update Octavo"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_by_name(path, name):
    spoil, cause = BAD_FILES[name]
    path.write_bytes(spoil(write(path, tiny_state(), DIALECTS["int8 convrot"]).read_bytes()))
    with pytest.raises(OctavoError, match=rf"model\.safetensors' .*{cause}"):
        ModelFile(path)


def test_a_file_that_is_replaced_is_not_read_as_the_old_one(path):
    file = TensorFile(write(path, tiny_state(), DIALECTS["fp8"]))
    write(path, tiny_state(blocks=3), DIALECTS["fp8"])
    with pytest.raises(OctavoError, match="changed after it was opened"):
        file.read(f"{LAYER}.weight")


@pytest.mark.parametrize("shard", ["../model.safetensors", "/model.safetensors", "gone.safetensors", 7])
def test_an_index_reaches_only_files_beside_it(tmp_path, path, shard):
    write(path, tiny_state(), DIALECTS["fp8"])
    index = tmp_path / "shards" / "model.safetensors.index.json"
    index.parent.mkdir()
    index.write_text(json.dumps({"weight_map": {"proj_in.weight": shard}}))
    with pytest.raises(OctavoError, match="beside it"):
        TensorFile(index)


@pytest.mark.parametrize("version", [1])
def test_a_file_of_each_format_version_still_opens(version):
    fixture = Path(__file__).parents[1] / "fixtures" / f"format_v{version}.safetensors"
    model = ModelFile(fixture)
    assert model.stamp["format_version"] == version
    truth = torch.sin(torch.arange(32 * 64.0) ** 1.5).view(32, 64)
    formats = [(layer.label, bool(layer.smooth_part)) for layer in model.layers.values()]
    assert sorted(formats) == [
        ("fp8_per_row", False),
        ("int8", False),
        ("int8", True),
        ("int8_per_row", False),
        ("int8_per_tensor", False),
        ("mxfp8", False),
        ("mxfp8", True),
    ]
    assert all(snr(layer.weight(CPU).dequantize(), truth) > 28 for layer in model.layers.values())


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**65) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
LIKELY = st.sampled_from(
    [
        0,
        1,
        4,
        32,
        64,
        128,
        256,
        True,
        False,
        [],
        [1],
        [256],
        [1, 256],
        [128, 512],
        "U8",
        "I8",
        "F8_E8M0",
        "F64",
        "nvfp4",
    ]
)
FORMATS = st.sampled_from(["int8_blockwise", "int8_rowwise", "mxfp8", "float8_e4m3fn", "float8_e5m2", "octavo_mxfp8"])
METADATA_FIELDS = ["format", "convrot", "convrot_groupsize", "quarot", "group_size", "params", "num_experts", "per_row"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    torch.manual_seed(0)
    folder, state = tmp_path_factory.mktemp("originals"), tiny_state(blocks=1)
    for name, dialect in DIALECTS.items():
        write(folder / name, state, dialect)
    save_file(state, folder / "float")
    return folder


def _open_or_refuse(path):
    """The values, or None for our own error. Any other error fails the test."""
    try:
        summarize(path)
        model = ModelFile(path, foreign_formats=())
        return {name: layer.values(CPU) for name, layer in model.layers.items()}
    except OctavoError as error:
        assert path.name in str(error)
        return None


@settings(max_examples=400)
@given(st.sampled_from(list(DIALECTS)), st.data())
def test_a_mutated_header_gives_the_same_bytes_or_our_error(originals, name, data):
    original = (originals / name).read_bytes()
    length = int.from_bytes(original[:8], "little")
    text, body = original[8 : 8 + length], original[8 + length :]
    if data.draw(st.booleans()):
        start = data.draw(st.integers(0, length + 4))
        whole = original[:start] + data.draw(st.binary(max_size=3)) + original[start + data.draw(st.integers(0, 3)) :]
    else:
        document = json.loads(text)
        key = data.draw(st.sampled_from(sorted(document)))
        field = data.draw(st.sampled_from(["dtype", "shape", "data_offsets", "_quantization_metadata", "octavo", None]))
        (document[key] if field else document)[field or key] = data.draw(LIKELY | JSON)
        whole = _with_header(json.dumps(document).encode())(None) + body
    path = originals / "mutant.safetensors"
    path.write_bytes(whole)
    if (values := _open_or_refuse(path)) is not None:
        assert all(tensor.float().isfinite().all() for tensor in values.values())
        file = TensorFile(path)
        for key, tensor in load_file(originals / name).items():
            assert key not in file.entries or bytes(raw_bytes(file.read(key))) == bytes(raw_bytes(tensor))


@settings(max_examples=400)
@given(
    st.sampled_from(
        [name for name, dialect in DIALECTS.items() if isinstance(dialect.metadata, dict) and not dialect.header]
    ),
    st.dictionaries(st.sampled_from(METADATA_FIELDS), FORMATS | LIKELY | JSON, max_size=2),
    st.booleans(),
)
def test_mutated_metadata_gives_the_right_weight_or_our_error(originals, name, changes, in_header):
    state = load_file(originals / "float")
    dialect = DIALECTS[name]
    mutant = {**dialect.metadata, **changes}
    path = write(
        originals / "mutant.safetensors", state, dialect._replace(**{"header" if in_header else "metadata": mutant})
    )
    if (values := _open_or_refuse(path)) is not None:
        assert values[LAYER].isfinite().all()
        # A tag that validly asks for another rotation is no longer about the same weight.
        if not changes.keys() & {"convrot", "convrot_groupsize", "quarot", "params"}:
            assert snr(values[LAYER], state[f"{LAYER}.weight"]) > dialect.db


@pytest.mark.parametrize("device", list(dict.fromkeys([CPU, DEVICE])), ids=str)
@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float16, torch.bfloat16])
def test_every_bit_pattern_is_told_to_be_finite_or_not(dtype, device):
    integers = torch.int8 if dtype.itemsize == 1 else torch.int16
    bits = torch.arange(1 << 8 * dtype.itemsize).to(integers)
    finite = bits.view(dtype).float().isfinite()
    good, bad = bits[finite].to(device), bits[~finite].to(device)
    assert len(bad) and is_finite(good.view(dtype))
    for pattern in bad.split(1):
        assert not is_finite(torch.cat([good[::64], pattern]).view(dtype))
