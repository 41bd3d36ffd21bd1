import pytest

from comfyui_octavo.errors import OctavoError
from comfyui_octavo.quant.formats import Int8
from comfyui_octavo.quant.plan import Options, plan_layers

BIG = (1024, 1024)
UNKNOWN_FAMILY = {
    **{f"trunk.{i}.mix.to_out.0": BIG for i in range(20)},
    **{f"trunk.0.k{k}": (1024, k) for k in (8, 32, 96, 130, 144, 320)},
    "trunk.0.pos_embed": BIG,
    "polisher.0.mix": BIG,
    "stem.0": BIG,
    "head": BIG,
}


def formats(**options):
    return {name: choice.format for name, choice in plan_layers(UNKNOWN_FAMILY, Options(**options)).items()}


def test_an_unknown_family_gets_a_safe_plan():
    chosen = {name: format for name, format in formats().items() if format}
    expected = {"trunk.0.k130": Int8(0), "trunk.0.k144": Int8(16), "trunk.0.k320": Int8(64)}
    assert chosen == {**{f"trunk.{i}.mix.to_out.0": Int8(256) for i in range(20)}, **expected}


def test_mxfp8_is_not_padded_where_detection_reads_shapes():
    chosen = formats(precision="mxfp8")
    assert chosen["trunk.0.k320"] and not chosen["trunk.0.k144"]


@pytest.mark.parametrize("patterns", ["trunk.1", "trunk.1.*", "x,\n diffusion_model.trunk.1.mix.to_out.0.weight"])
def test_keep_float_names_a_layer_or_what_holds_it(patterns):
    chosen = formats(keep_float=patterns)
    assert {name for name, format in formats().items() if format and not chosen[name]} == {"trunk.1.mix.to_out.0"}


def test_a_pattern_that_matches_nothing_is_reported_as_text(caplog):
    formats(keep_float="%s\x1b[2J")
    assert r"'%s\x1b[2J' matches no layer" in caplog.text


@pytest.mark.parametrize("options", [{"precision": "int4"}, {"activations": "int4"}])
def test_an_unknown_option_is_named(options):
    with pytest.raises(OctavoError, match=r"'int4'\. Choose"):
        Options(**options)
