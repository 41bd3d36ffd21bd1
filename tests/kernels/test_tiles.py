"""The choice of a GEMM's tiles, and the measurements that can change it."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from comfyui_octavo.cli import main
from comfyui_octavo.kernels import hardware
from comfyui_octavo.kernels.gemm import tiles
from comfyui_octavo.quant.formats import Int8
from comfyui_octavo.runtime import autotune
from comfyui_octavo.runtime.linear import linear

H100 = hardware.Gpu("sm_90", "NVIDIA H100 80GB HBM3", 132, 227 * 1024)


@pytest.fixture
def choose(monkeypatch):
    monkeypatch.setattr(hardware, "gpu_of", lambda _: H100)
    return lambda m, n=3072, k=3072: tiles.choose_tiles(None, "hopper", m, n, k, 2)


def test_spans_cover_every_row_once_and_a_bucket_has_one_choice(choose):
    for m in range(17, 9000, 29):
        spans = choose(m, k=8192)
        assert [span.start for span in spans] + [m] == [0] + [span.end for span in spans]
        assert all(span.start % span.tile.m == 0 for span in spans)
        assert [span[:2] for span in spans] == [span[:2] for span in choose(-(-m // 64) * 64, k=8192)]


def test_the_last_wave_and_few_rows_decide(choose):
    assert [span.tile.n for span in choose(4096)] == [256]  # 2.9 waves of wide tiles
    assert [(span.tile.n, span.end) for span in choose(4608, k=15360)] == [(256, 4224), (128, 4608)]  # 3.3 waves
    assert choose(77, k=12288)[0].tile.split > 1
    assert choose(77)[0].tile.split == 1
    assert choose(512, k=12288)[0].tile.split == 1


@pytest.fixture
def tuning_file():
    autotune.path().parent.mkdir()
    return autotune.path().with_name("tiles.json")


def test_a_version_1_tuning_file_changes_the_choice_until_a_race_times_the_same_tiles(choose, tuning_file):
    shutil.copy(Path(__file__).parents[1] / "fixtures" / "tiles_v1.json", tuning_file)
    autotune.remember(hardware.Gpu("sm_89", "another"), "int8 tiles", "tile", {"tile": 1.0})
    assert choose(4096)[0].tile.n == 128
    wide, narrow = (tile.name for tile in tiles.candidates(H100, "hopper"))
    autotune.remember(H100, "int8 tiles", wide, {wide: 100.0, narrow: 130.0})
    assert choose(4096)[0].tile.n == 256


def test_racing_again_ends_this_gpus_part_of_a_tuning_file(choose, tuning_file):
    stored = json.loads((Path(__file__).parents[1] / "fixtures" / "tiles_v1.json").read_text())
    other = {"another": {"tile": 1.0}}
    tuning_file.write_text(json.dumps(stored | {"cards": stored["cards"] | other}))
    autotune.forget(H100)
    assert choose(4096)[0].tile.n == 256 and json.loads(tuning_file.read_text())["cards"] == other


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2}', '{"version": 1, "cards": {"x": {"y": 0}}}'])
def test_a_damaged_tuning_file_is_reported_and_ignored(choose, tuning_file, caplog, text):
    tuning_file.write_text(text)
    assert choose(4096)[0].tile.n == 256 and "--tune" in caplog.text


@pytest.mark.gpu
def test_tuning_forgets_the_old_races_and_times_every_tile(capsys):
    gpu = hardware.gpu_of(torch.device("cuda", 0))
    autotune.remember(gpu, "an old race", "one", {"one": 1.0})
    assert main(["bench", "--tune"]) == 0
    names, printed = [tile.name for tile in tiles.candidates(gpu, "hopper")], capsys.readouterr().out
    assert list(autotune.results(gpu)) == ["int8 tiles"] and not autotune.untimed(gpu, "int8 tiles", names)
    assert all(name in printed for name in names)


@pytest.mark.gpu
def test_fifty_token_counts_compile_no_more_than_a_few_tiles(monkeypatch):
    from comfyui_octavo.kernels import launch

    weight, used, start = Int8(256).quantize(torch.randn(3072, 3328, device="cuda")), [], launch._start
    monkeypatch.setattr(launch, "_start", lambda *args: used.append(start(*args)) or used[-1])
    for rows in range(301, 10_301, 200):
        linear(torch.randn(rows, 3328, device="cuda").bfloat16(), weight)
    variants = [kernel.name for kernel in {kernel.hash: kernel for kernel in used}.values()]
    print("compiled for 50 token counts:", variants)
    assert 2 <= len(variants) <= 1 + len(tiles.candidates(hardware.gpu_of(weight.codes.device), "hopper"))
