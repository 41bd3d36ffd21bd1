"""w4a8 and w6a8 in files: the same bits as comfy-kitchen's, in both directions."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfyui_octavo.checkpoint.convert import convert
from comfyui_octavo.checkpoint.joined import join_rows
from comfyui_octavo.checkpoint.model import ModelFile
from comfyui_octavo.checkpoint.pipeline import on_disk
from comfyui_octavo.checkpoint.reader import CPU
from comfyui_octavo.checkpoint.stored import Foreign
from comfyui_octavo.checkpoint.summary import summarize
from comfyui_octavo.cli import main
from comfyui_octavo.errors import OctavoError, collect_warnings
from comfyui_octavo.quant.formats import format_for
from comfyui_octavo.quant.plan import Options
from support import narrow, snr
from support.dialects import as_tensor, tiny_state, write
from support.narrow import DECODED, FIXTURES, NARROW, VARIANTS, needs_kitchen

EXACT = 120  # dB: float32 rounding in the rotation. One wrong code would leave under 70.


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def by_layer(tensors):
    layers = {}
    for key, tensor in tensors.items():
        name, _, part = key.rpartition(".")
        layers.setdefault(name, {})[part] = tensor
    return layers


def read(path, layers):
    """The layers as Octavo finds them in a file."""
    parts = ((name, part, tensor) for name, layer in layers.items() for part, tensor in layer.items())
    save_file({f"{name}.{part}": tensor for name, part, tensor in parts if part != DECODED}, path)
    return ModelFile(path).layers


def same_bytes(one, other):
    def described(layer):
        return {part: (t.dtype, t.shape, t.view(torch.uint8).tolist()) for part, t in layer.items() if part != DECODED}

    return described(one) == described(other)


@pytest.mark.parametrize("writer", FIXTURES)
def test_the_fixtures_decode_as_comfy_kitchen_decoded_them_and_are_written_back_the_same(path, writer):
    layers = by_layer(load_file(FIXTURES[writer]))
    assert len(layers) >= 6
    for name, stored in read(path, layers).items():
        assert (stored.label, stored.problems) == (name[:4], [])
        assert snr(stored.values(CPU), layers[name][DECODED]) > EXACT, name
        if name != "w4a8_uniform":  # which gains a codebook of -8 to 7
            assert same_bytes(on_disk(stored.weight(CPU), False), layers[name]), name


@needs_kitchen
@pytest.mark.parametrize("variant", VARIANTS)
def test_comfy_kitchen_and_octavo_decode_each_others_layers(path, variant):
    values = torch.randn(70, 768)
    theirs = narrow.kitchen_layer(values, **VARIANTS[variant])
    weight = read(path, {"a": theirs})["a"].weight(CPU)
    for each in (weight, weight.format.quantize(values), weight.format.quantize(values, seed=1)):
        assert snr(each.dequantize(), narrow.kitchen_decode(on_disk(each, False))) > EXACT
    assert snr(weight.dequantize(), narrow.kitchen_decode(theirs)) > EXACT


@needs_kitchen
@pytest.mark.parametrize("bits", [4, 6])
@pytest.mark.parametrize("power", [1, 3], ids=["Gaussian", "heavy-tailed"])
def test_our_quantizer_is_more_accurate_at_the_same_size(bits, power):
    values = torch.randn(128, 1024) ** power
    ours, theirs = narrow.our_layer(values, f"w{bits}a8"), narrow.kitchen_layer(values, bits)
    assert {part: t.nbytes for part, t in ours.items()} == {part: t.nbytes for part, t in theirs.items()}
    assert snr(narrow.kitchen_decode(ours), values) > snr(narrow.kitchen_decode(theirs), values) + 0.1


@pytest.mark.parametrize("precision", NARROW)
def test_convert_writes_them_and_inspect_says_who_reads_them(path, tmp_path, precision, capsys):
    state, target = tiny_state(), tmp_path / "narrow.safetensors"
    save_file(state, path)
    assert main(["convert", str(path), str(target), "--precision", precision]) == 0
    assert main(["inspect", str(target), "--check-weights"]) == 0
    said = capsys.readouterr().out
    assert said.count(f"{precision} takes a ComfyUI that knows the format") == 2 and "correctly" not in said
    (need,) = summarize(target)["stock_needs"]
    assert need in said and summarize(path)["stock_needs"] == []
    layers = {name: layer for name, layer in ModelFile(target).layers.items() if layer.format}
    assert len(layers) == summarize(target)["formats"][precision]["layers"] > 1
    for name, layer in layers.items():
        expected = format_for(precision, layer.shape[1]).quantize(state[f"{name}.weight"])
        assert snr(layer.values(CPU), expected.dequantize()) > 45  # a GPU may round a tie the other way
    convert(target, tmp_path / "copy.safetensors", Options("as_saved"))
    assert same_bytes(load_file(tmp_path / "copy.safetensors"), load_file(target))


def with_metadata(**fields):
    def change(layer):
        return layer | {"comfy_quant": as_tensor(json.loads(bytes(layer["comfy_quant"].tolist())) | fields)}

    return change


def test_a_correction_that_nothing_would_apply_is_refused(path):
    write(path, tiny_state(), narrow.dialect("w4a8", lambda layer: layer | {"weight_correction": torch.ones(16, 256)}))
    with pytest.raises(OctavoError, match="has a weight_correction"):
        ModelFile(path)


LEFT_TO_COMFYUI = {
    "3 bits": lambda layer: layer | {"weight": layer["weight"][:, :96], "weight_codebook": torch.ones(8)},
    "groups of 4": lambda layer: with_metadata(group_size=4)(layer) | {"weight_s_rel": torch.ones(256, 64)},
    "another rotation": with_metadata(convrot_groupsize=128),
    "no rotation": with_metadata(convrot=False),
    "experts": with_metadata(num_experts=2),
}


@pytest.mark.parametrize("variant", LEFT_TO_COMFYUI)
def test_other_variants_are_left_to_a_comfyui_that_knows_the_format(path, tmp_path, variant):
    write(path, tiny_state(), narrow.dialect("w4a8", LEFT_TO_COMFYUI[variant]))
    assert {type(layer) for layer in ModelFile(path).layers.values() if layer.rounded} == {Foreign}
    with collect_warnings() as warnings:
        convert(path, tmp_path / "copy.safetensors", Options("as_saved"))
    (warning,) = warnings
    assert "left to ComfyUI" in warning
    with pytest.raises(OctavoError, match="variant of 'asym_w4a8_int8' that neither Octavo nor this ComfyUI runs"):
        ModelFile(path, foreign_formats=())


DAMAGE = {
    "weight_s_channel is missing": lambda layer: {part: t for part, t in layer.items() if part != "weight_s_channel"},
    "'weight_s_rel' that are not finite": lambda layer: layer | {"weight_s_rel": torch.full((256, 16), 0x7F).byte()},
    "'weight_codebook' that are not": lambda layer: layer | {"weight_codebook": torch.full((16,), torch.nan)},
    "weight_smooth is missing": with_metadata(format="octavo_asym_w4a8_int8"),
    "not 256 floats": lambda layer: layer | {"weight_smooth": torch.ones(128)},
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(path, cause):
    write(path, tiny_state(), narrow.dialect("w4a8", DAMAGE[cause]))
    with pytest.raises(OctavoError, match=cause):
        summarize(path)


def test_rows_are_joined_as_they_are_unless_their_codebooks_differ(path):
    layers = {name: narrow.our_layer(torch.randn(6, 64), "w4a8") for name in "abc"}
    layers["c"]["weight_codebook"] *= 0.9
    a, b, c = read(path, layers).values()
    joined = join_rows([(a, slice(1, 6)), (b, slice(0, 2))])
    assert snr(joined.weight(CPU).dequantize(), torch.cat((a.values(CPU)[1:], b.values(CPU)[:2]))) > EXACT
    assert join_rows([(a, slice(0, 6)), (c, slice(0, 6))]).format is None
