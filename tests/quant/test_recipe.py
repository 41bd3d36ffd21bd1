import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comfyui_octavo.errors import OctavoError
from comfyui_octavo.quant.formats import Int8, MxFp8
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.quant.recipe import Recipe

SAVED = Path(__file__).parents[1] / "fixtures" / "recipe_v1.json"
SHAPES = {"blocks.0.qkv": (128, 4), **dict.fromkeys(("blocks.0.out", "blocks.0.mlp", "blocks.1.mlp"), (128, 128))}
PLACES = [
    ("octavo_recipe",),
    ("layers",),
    ("layers", "blocks.0.qkv"),
    *(("layers", "blocks.0.mlp", key) for key in ("precision", "activations", "shape")),
    ("smoothing",),
    ("smoothing", "blocks.0.qkv"),
]


def edited(place, value):
    document = holder = json.loads(SAVED.read_text())
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = value
    return json.dumps(document)


def test_version_1_opens_and_is_written_back_the_same():
    recipe = Recipe.read(SAVED)
    assert recipe.smoothing["blocks.0.qkv"].tolist() == [0.5, 1, 1.5, 2]
    assert recipe.dumps() == SAVED.read_text()


def test_it_decides_the_layers_that_it_lists_unless_keep_float_names_them():
    plan = Recipe.read(SAVED).plan(SHAPES, Options("int8_per_row"))
    assert [choice[:2] for choice in plan.values()] == [
        (Int8(), False),
        (None, False),
        (MxFp8(), True),
        (Int8(), False),
    ]
    assert Recipe.read(SAVED).plan(SHAPES, Options(keep_float="*.mlp"))["blocks.0.mlp"].format is None


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (PLACES[0], 2, "newer Octavo"),
        (PLACES[3], "int4", "'blocks.0.mlp' has precision 'int4'"),
        (("layers", "blocks.0.mlp", "activation"), "float", "has the key 'activation'"),
        (PLACES[5], [256, 128], r"is \(128, 128\), not \(256, 128\)"),
        (("layers", "blocks.9.mlp"), {"precision": "int8"}, "'blocks.9.mlp' is not among"),
        (PLACES[2], {"precision": "mxfp8"}, "multiples of 32"),
        (PLACES[7], "AD8=", "4 inputs, but 1 smoothing"),
        (PLACES[7], "AAAAAAAAAAA=", "zero, huge or not a number"),
    ],
)
def test_a_wrong_edit_is_named(place, value, message):
    with pytest.raises(OctavoError, match=message) as caught:
        Recipe.loads(edited(place, value), "mine.json").plan(SHAPES, Options())
    assert "mine.json" in str(caught.value)


@given(st.sampled_from(PLACES), st.recursive(st.booleans() | st.floats() | st.text("!é\n"), lambda v: st.lists(v)))
def test_a_value_of_the_wrong_kind_is_an_octavo_error(place, value):
    with pytest.raises(OctavoError):
        Recipe.loads(edited(place, value)).plan(SHAPES, Options())


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff\x00\xfe", b"[]", pytest.param(b"[" * 100_000, id="deep"), b'{"layers": 1, "layers": 2}', None],
)
def test_a_file_that_is_no_recipe_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "mine.json").write_bytes(content)
    with pytest.raises(OctavoError, match=r"mine\.json"):
        Recipe.read(tmp_path / "mine.json")
