"""`octavo convert` and `octavo inspect`, as a user runs them. None of it needs ComfyUI."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import comfyui_octavo
from comfyui_octavo.checkpoint.model import ModelFile
from comfyui_octavo.checkpoint.reader import CPU, TensorFile
from comfyui_octavo.checkpoint.writer import write_file
from comfyui_octavo.cli import main
from comfyui_octavo.errors import OctavoError
from comfyui_octavo.quant.recipe import LayerRecipe, Recipe
from support import snr
from support.dialects import DIALECTS, INT8, PREFIX, block_linears, edit, scaled, tiny_state, write

LAYER = "blocks.0.attn"


@pytest.fixture
def source(tmp_path):
    save_file(tiny_state(), tmp_path / "in.safetensors", {"config": "{}", "title": "é"})
    return tmp_path / "in.safetensors"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.safetensors"


def octavo(*arguments):
    return main([str(argument) for argument in arguments])


def metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


@pytest.mark.parametrize("precision", ["as_saved", "mxfp8"])
@pytest.mark.parametrize("name", DIALECTS)
def test_a_dialect_is_repaired(source, target, name, precision):
    state, dialect = tiny_state(), DIALECTS[name]
    assert octavo("convert", write(source, state, dialect), target, "--precision", precision) == 0
    before, after = ModelFile(source), ModelFile(target)
    assert not after.problems()
    for key in block_linears(state):
        assert snr(after.layers[key].values(CPU), state[f"{key}.weight"]) > min(dialect.db, 30) - 3
        if precision == "as_saved" and dialect.kept and name not in ("fp8 rowwise", "pre_quant_scale"):
            assert torch.equal(after.layers[key].values(CPU), before.layers[key].values(CPU))


def test_the_metadata_is_kept_and_the_recipe_in_it_repeats_the_file(source, target, tmp_path):
    octavo("convert", source, target, "--precision", "mxfp8", "--activations", "float", "--keep-float", "blocks.1")
    found = metadata(target)
    stamp = json.loads(found.pop("octavo"))
    assert found == metadata(source)
    assert (stamp["format_version"], stamp["octavo_version"]) == (1, comfyui_octavo.__version__)
    (tmp_path / "recipe.json").write_text(json.dumps(stamp["recipe"]))
    octavo("convert", source, tmp_path / "again.safetensors", "--recipe", tmp_path / "recipe.json")
    assert (tmp_path / "again.safetensors").read_bytes() == target.read_bytes()
    assert [layer.label for layer in ModelFile(target).layers.values() if len(layer.shape) > 1].count("mxfp8") == 1


def test_smoothing_is_written_only_into_a_file_that_stock_refuses(source, target, tmp_path, caplog):
    smooth, recipe = torch.linspace(0.5, 2, 256).bfloat16(), tmp_path / "recipe.json"
    recipe.write_text(Recipe({LAYER: LayerRecipe("int8")}, {LAYER: smooth}).dumps())
    octavo("convert", source, target, "--recipe", recipe)
    assert "smoothing is left out" in caplog.text and not ModelFile(target).problems()
    octavo("convert", source, target, "--recipe", recipe, "--readable-by", "octavo", "--force")
    model = ModelFile(target)
    assert model.problems() == {"stock refuses the format 'octavo_int8_tensorwise'": [LAYER]}
    assert torch.equal(model.layers[LAYER].weight(CPU).smooth, smooth)
    assert snr(model.layers[LAYER].values(CPU), load_file(source)[f"{LAYER}.weight"]) > 36


def test_the_vae_and_the_text_encoders_are_left_alone(source, target):
    encoder = "text_encoders.t5.blocks.0.attn"
    others = {f"vae.{key}": tensor for key, tensor in tiny_state().items()}
    others |= {f"{encoder}.{part}": tensor for part, tensor in scaled(torch.randn(256, 256)).items()}
    others |= {"v_pred": torch.tensor([]), "odd": torch.ones(3, dtype=torch.bool), "one": torch.tensor(0.5).double()}
    all_metadata = {"_quantization_metadata": json.dumps({"layers": {encoder: INT8, LAYER: INT8}})}
    write(source, tiny_state(), DIALECTS["untagged int8"]._replace(prefix=PREFIX), extra=others, metadata=all_metadata)
    octavo("convert", source, target)
    written = load_file(target)
    assert {key for key in written if not key.startswith(PREFIX)} == others.keys()
    assert all(
        written[key].dtype == tensor.dtype and torch.equal(written[key], tensor) for key, tensor in others.items()
    )
    assert json.loads(metadata(target)["_quantization_metadata"])["layers"] == {encoder: INT8}
    assert all(entry.start % entry.dtype.itemsize == 0 for entry in TensorFile(target).entries.values())


@pytest.mark.parametrize("given", ["m.safetensors.index.json", "m-00002-of-00002.safetensors", "."])
def test_shards_convert_as_one_file(source, target, tmp_path, given, capsys):
    state = load_file(write(source, tiny_state(), DIALECTS["bitsandbytes"]))
    shards = {key: f"m-0000{index % 2 + 1}-of-00002.safetensors" for index, key in enumerate(state)}
    for shard in set(shards.values()):
        save_file({key: state[key] for key in state if shards[key] == shard}, tmp_path / shard)
    (tmp_path / "m.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    octavo("convert", source, target)
    octavo("convert", tmp_path / given, tmp_path / "joined.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "joined.safetensors"), load_file(target), rtol=0, atol=0)
    assert octavo("convert", tmp_path / given, tmp_path / "m-00001-of-00002.safetensors", "--force") == 1
    assert "is the source" in capsys.readouterr().err


def test_no_file_is_replaced_by_accident(source, target, tmp_path, capsys):
    original = source.read_bytes()
    target.write_text("mine")
    os.link(source, tmp_path / "alias.safetensors")
    (tmp_path / "folder.safetensors").mkdir()
    for arguments, message in [
        ((target,), "--force"),
        ((source, "--force"), "is the source"),
        ((tmp_path / "alias.safetensors", "--force"), "is the source"),
        ((tmp_path / "folder.safetensors", "--force"), "not a plain file"),
        ((tmp_path / "out.ckpt",), "ends in .safetensors"),
        ((source / "out.safetensors",), "Cannot write"),
    ]:
        assert octavo("convert", source, *arguments) == 1
        assert message in capsys.readouterr().err
    assert (source.read_bytes(), target.read_text()) == (original, "mine")
    assert octavo("convert", source, target, "--force") == 0 and ModelFile(target).layers[LAYER].label == "int8"


@pytest.mark.parametrize(
    ("extra", "arguments", "message"),
    [
        ({}, ("--precision", "int4"), "Unknown precision 'int4'"),
        ({}, ("--keep-float", "*"), "no layer to quantize"),
        ({"blocks.1.attn.weight": torch.full((256, 256), torch.nan)}, (), "'blocks.1.attn'"),
        ({"noise_refiner.0.attention.norm_k.weight": torch.ones(4)}, (), "diffusers layer names"),
    ],
)
def test_a_refusal_leaves_nothing_behind(source, target, capsys, extra, arguments, message):
    save_file(tiny_state() | extra, source)
    assert octavo("convert", source, target, *arguments) == 1
    assert message in capsys.readouterr().err
    assert list(source.parent.iterdir()) == [source]


def test_ctrl_c_leaves_the_old_file_and_no_other(source):
    original = source.read_bytes()

    def tensors():
        yield "a", torch.ones(8)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_file(source, ["a"], tensors(), {}, overwrite=True)
    assert list(source.parent.iterdir()) == [source] and source.read_bytes() == original


def test_a_name_that_is_taken_during_the_write_is_not_replaced(target):
    def tensors():
        target.write_text("mine")
        yield "a", torch.ones(8)

    with pytest.raises(OctavoError, match="already exists"):
        write_file(target, ["a"], tensors(), {})
    assert list(target.parent.iterdir()) == [target] and target.read_text() == "mine"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
@pytest.mark.parametrize("killed", [False, True])
def test_a_full_disk_or_a_kill_leaves_no_half_model(source, target, tmp_path_factory, killed):
    """The system stops the command part-way: with an error from `write`, or with a signal that Python never sees."""
    link = tmp_path_factory.mktemp("link")
    (link / "comfyui_octavo").symlink_to(os.path.dirname(comfyui_octavo.__file__))
    script = f"""
import resource, signal, sys
import comfyui_octavo.checkpoint.convert as convert, comfyui_octavo.cli as cli
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
sys.exit(cli.main(sys.argv[1:]))
"""
    original, command = source.read_bytes(), [sys.executable, "-B", "-c", script, "convert", source, target]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}  # Triton's cache would meet the limit first
    result = subprocess.run(command, cwd=link, env=environment, capture_output=True, text=True)
    left = set(source.parent.iterdir()) - {source}
    assert source.read_bytes() == original
    if killed:
        assert result.returncode == -signal.SIGXFSZ and [path.suffix for path in left] == [".partial"]
        with pytest.raises(OctavoError, match="not a safetensors file"):
            TensorFile(left.pop())
    else:
        assert result.returncode == 1 and "files of this size" in result.stderr and not left


def test_inspect_counts_formats_and_says_why_stock_would_fail(source, capsys):
    write(source, tiny_state(blocks=3), DIALECTS["int8 convrot"], DIALECTS["mxfp8 not swizzled"])
    assert octavo("inspect", source, "--json") == 0
    summary = json.loads(capsys.readouterr().out)
    assert {name: row["layers"] for name, row in summary["formats"].items()} == {"int8": 2, "mxfp8": 1, "bfloat16": 1}
    assert summary["formats"]["bfloat16"]["bytes"] == summary["layers"]["proj_in"]["bytes"] == 256 * 16 * 2
    assert summary["bytes"] == sum(tensor.nbytes for tensor in load_file(source).values())
    assert not summary["stock_reads_correctly"]
    assert [problem["layers"] for problem in summary["stock_problems"]] == [["blocks.1.attn"]]
    octavo("inspect", source)
    assert "'blocks.1.attn': its MXFP8 scales are not swizzled" in capsys.readouterr().out


def test_inspect_always_checks_the_scales_and_the_weights_if_asked(source, capsys):
    save_file(tiny_state() | {f"{LAYER}.weight": torch.full((256, 256), torch.nan)}, source)
    assert (octavo("inspect", source), octavo("inspect", source, "--check-weights")) == (0, 1)
    nan_scales = DIALECTS["int8 per row"]._replace(
        parts=lambda w: edit(scaled(w), weight_scale=lambda s: s * torch.nan)
    )
    assert octavo("inspect", write(source, tiny_state(), nan_scales)) == 1
    assert capsys.readouterr().err.count("not finite") == 2
