import shutil
from pathlib import Path

import pytest
import torch

from comfyui_octavo.cli import main
from comfyui_octavo.kernels import hardware, tiles, tuning
from comfyui_octavo.quant.formats import Int8
from comfyui_octavo.quant.linear import linear

H100 = hardware.Card("sm_90", "NVIDIA H100 80GB HBM3", 132, 227 * 1024)


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield
    tiles.choose_tile.cache_clear()


@pytest.fixture
def choose(monkeypatch):
    monkeypatch.setattr(hardware, "card_of", lambda _: H100)
    return lambda m, n=3072, k=3072: tiles.choose_tile.__wrapped__(None, "hopper", m, n, k, 2)


def test_a_bucket_has_one_tile(choose):
    assert all(0 <= tiles.bucket(m) - m < max(64, m / 8) for m in range(1, 9000))
    assert all(choose(m) == choose(tiles.bucket(m)) for m in range(17, 9000, 7))


def test_the_last_round_and_few_rows_decide(choose):
    assert (choose(4096).n, choose(4608).n) == (256, 128)  # 2.9 rounds of wide tiles; 3.3
    assert choose(77, k=12288).split > 1 == choose(77).split == choose(512, k=12288).split


def test_a_version_1_file_changes_the_choice_and_survives_another_card(choose):
    tuning.path().parent.mkdir()
    shutil.copy(Path(__file__).parents[1] / "fixtures" / "tiles_v1.json", tuning.path())
    tuning.store(hardware.Card("sm_89", "another"), {"tile": 1.0})
    assert choose(4096).n == 128


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2}', '{"version": 1, "cards": {"x": {"y": 0}}}'])
def test_a_damaged_file_is_reported_and_ignored(choose, caplog, text):
    tuning.path().parent.mkdir()
    tuning.path().write_text(text)
    assert choose(4096).n == 256 and "--tune" in caplog.text


@pytest.mark.gpu
def test_tuning_stores_a_speed_for_every_tile(capsys):
    card = hardware.card_of(torch.device("cuda", 0))
    assert main(["bench", "--tune"]) == 0
    assert {tile.name for tile in tiles.candidates(card, "hopper")} <= tuning.speeds(card).keys()


@pytest.mark.gpu
def test_fifty_token_counts_compile_no_more_than_a_few_tiles(monkeypatch):
    from triton import knobs

    weight, compiled = Int8(256).quantize(torch.randn(3072, 3328, device="cuda")), []
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["fn"].name))
    for rows in range(301, 10_301, 200):
        linear(torch.randn(rows, 3328, device="cuda").bfloat16(), weight)
    print("compiled for 50 token counts:", compiled)
    assert 1 <= len(compiled) <= 1 + len(tiles.candidates(hardware.card_of(weight.codes.device), "hopper"))
