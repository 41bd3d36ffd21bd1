"""Races are run once, are remembered, and are won by a contender that is both right and fast."""

import shutil
import time
from pathlib import Path

import pytest
import torch

from comfyui_octavo.cli import main
from comfyui_octavo.kernels import hardware
from comfyui_octavo.kernels.gemm import tiles
from comfyui_octavo.kernels.operands import Epilogue
from comfyui_octavo.quant.formats import Fp8, Int8, MxFp8
from comfyui_octavo.runtime import autotune, backends, dispatch, race
from comfyui_octavo.runtime.call import Call
from comfyui_octavo.runtime.linear import dense, linear, multiply
from comfyui_octavo.runtime.lora import Lora
from comfyui_octavo.system.device import device_state
from support import DEVICE, snr

_SLOW = 0.01  # seconds: far beyond any contender's real time


def restart():
    """Forget all that a new process would not know."""
    autotune._known.cache_clear()
    device_state.cache_clear()


@pytest.fixture(autouse=True)
def _own_device_state():
    restart()
    yield
    restart()


@pytest.fixture(autouse=True)
def _stated_times(request, monkeypatch):
    """Without a GPU to time, a contender returns its own microseconds."""
    if "gpu" not in request.keywords:
        monkeypatch.setattr(autotune, "best_times", lambda _, calls: {name: call() for name, call in calls.items()})


def quick():
    return lambda: 100.0


def slow():
    return lambda: 102.0


def never():
    pytest.fail("the race was run again")


def failing(error):
    def enter():
        raise error

    return enter


def test_the_next_start_runs_no_race_and_doctor_shows_the_result(capsys):
    assert race.winner_of(DEVICE, "a test", {"slow": slow, "quick": quick}) == "quick"
    restart()
    assert race.winner_of(DEVICE, "a test", {"slow": never, "quick": never}) == "quick"
    main(["doctor"])
    lines = capsys.readouterr().out.split("a test\n")[1].splitlines()
    assert lines[0].split()[::3] == ["quick", "won"] and lines[1].split()[0] == "slow"


def test_a_winner_that_is_gone_is_passed_over_and_a_new_contender_starts_a_new_race():
    race.winner_of(DEVICE, "a test", {"slow": slow, "quick": quick})
    assert race.winner_of(DEVICE, "a test", {"slow": never}) == "slow"
    assert race.winner_of(DEVICE, "a test", {"slow": slow, "new": quick}) == "new"


def test_the_first_contender_keeps_a_race_that_is_lost_by_less_than_the_margin():
    assert race.winner_of(DEVICE, "a test", {"slow": slow, "quick": quick}, margin=1.03) == "slow"


def test_a_contender_that_fails_loses_with_one_warning_and_is_tried_again_at_the_next_start(caplog):
    assert race.winner_of(DEVICE, "a test", {"broken": failing(KeyError("why")), "slow": slow}) == "slow"
    assert caplog.text.count("broken is left out") == 1
    restart()
    assert race.winner_of(DEVICE, "a test", {"broken": quick, "slow": slow}) == "broken"


def test_a_contender_that_still_fails_does_not_reopen_the_race():
    broken = failing(KeyError("why"))
    assert race.winner_of(DEVICE, "a test", {"broken": broken, "one": quick, "other": slow}) == "one"
    restart()
    assert race.winner_of(DEVICE, "a test", {"broken": broken, "one": slow, "other": quick}) == "one"


def test_a_tile_that_failed_in_fp8_is_not_chosen_for_its_speed_in_int8(monkeypatch):
    gpu = hardware.Gpu("sm_89", "made up", 128)
    monkeypatch.setattr(hardware, "gpu_of", lambda _: gpu)
    best, second, *others = (tile.name for tile in tiles.candidates(gpu, "mma"))
    times = {best: 100.0, second: 200.0, "": 300.0, **dict.fromkeys(others, 300.0)}
    autotune.remember(gpu, "int8 tiles", best, times)
    autotune.remember(gpu, "fp8 tiles", second, times | {best: autotune.FAILED})
    assert tiles.choose_tiles(DEVICE, "mma", 8192, 8192, 4096, 2)[0].tile.name == second
    assert sorted(race.in_order(gpu, Fp8())) == sorted(Fp8().backends)


def test_a_forgotten_race_is_run_again_and_other_gpus_keep_theirs():
    gpu, other = hardware.gpu_of(DEVICE), hardware.Gpu("sm_89", "another")
    autotune.remember(other, "a test", "slow", {"slow": 1.0})
    assert race.winner_of(DEVICE, "a test", {"one": quick, "other": slow}) == "one"
    autotune.forget(gpu)
    restart()
    assert race.winner_of(DEVICE, "a test", {"one": slow, "other": quick}) == "other"
    assert autotune.results(other)["a test"].winner == "slow"


def test_a_library_that_runs_out_of_memory_gives_way_to_our_kernel(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(hardware, "gpu_of", lambda _: hardware.Gpu("sm_89"))
    monkeypatch.setattr(dispatch, "check", lambda *_: None)
    monkeypatch.setattr(race, "is_raced", lambda _: True)
    monkeypatch.setattr(race, "race_tiles", lambda *_: None)
    monkeypatch.setattr(race, "race_backends", lambda _race, _call, names: names[-1])
    monkeypatch.setenv("OCTAVO_SKIP_ROUTES", "kitchen_int8")  # which covers kitchen_gemm
    x = torch.zeros(4096, 16, device=DEVICE)
    call = Call(x, Int8().quantize(torch.randn(16, 16, device=DEVICE)), x.dtype)
    assert dispatch.backend_for(call, False, 4096)[0] == "cublas_int8"
    dispatch.fall_back(DEVICE, "cublas_int8", torch.OutOfMemoryError(), lambda: None)
    assert dispatch.backend_for(call, False, 4096)[0] == "triton_int8_mma"


def test_a_race_that_runs_out_of_memory_or_that_none_finishes_is_not_remembered():
    assert race.winner_of(DEVICE, "a test", {"first": failing(KeyError()), "second": failing(KeyError())}) == "first"
    assert race.winner_of(DEVICE, "a test", {"slow": slow, "large": failing(torch.OutOfMemoryError())}) == "slow"
    assert not autotune.path().exists()


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"version": 2, "setups": {}}',
        '{"version": 1, "cards": {}}',
        '{"version": 1, "setups": {"x": {"y": {"winner": "a", "microseconds": {"a": 0}}}}}',
        '{"version": 1, "setups": {"x": {"y": {"winner": "a", "microseconds": {"b": 1}}}}}',
        '{"version": 1, "setups": {"x": {"y": {"winner": "a", "microseconds": ["a"]}}}}',
    ],
)
def test_a_damaged_or_foreign_file_is_ignored_with_one_line_and_replaced(caplog, text):
    autotune.path().parent.mkdir()
    autotune.path().write_text(text)
    assert race.winner_of(DEVICE, "a test", {"quick": quick}) == "quick"
    restart()
    assert race.winner_of(DEVICE, "a test", {"quick": never}) == "quick"
    assert len(caplog.records) == 1 and "ignoring" in caplog.text


def test_a_folder_that_cannot_be_written_costs_a_warning_and_no_second_race(caplog):
    autotune.path().parent.touch()
    assert race.winner_of(DEVICE, "a test", {"quick": quick}) == race.winner_of(DEVICE, "a test", {"quick": never})
    assert len(caplog.records) == 1 and "cannot write" in caplog.text


def test_a_version_1_file_picks_the_kernel_and_the_tile_for_its_own_gpu_only(monkeypatch):
    pytest.importorskip("triton")
    autotune.path().parent.mkdir()
    shutil.copy(Path(__file__).parents[1] / "fixtures" / "winners_v1.json", autotune.path())
    monkeypatch.setattr(autotune, "_setup", lambda gpu: f"{gpu.name}, torch 2.11.0+cu130, triton 3.6.0")
    for name, backend, tile_rows in (("A made-up GPU", "triton_int8_mma", 64), ("Another", "triton_int8_tma", 128)):
        monkeypatch.setattr(hardware, "gpu_of", lambda _, name=name: hardware.Gpu("sm_120", name, 170))
        assert dispatch._pick(DEVICE, Int8(), False).name == backend
        assert tiles.choose_tiles(DEVICE, "mma", 8192, 8192, 4096, 2)[0].tile.m == tile_rows


@pytest.fixture
def as_rtx(monkeypatch):
    """A Hopper GPU is not raced, so it poses as an RTX 40."""
    real = hardware.gpu_of(DEVICE)
    if real.sm < 80:
        pytest.skip("needs mma.sync")
    if real.sm == 90:
        monkeypatch.setattr(hardware, "gpu_of", lambda _: hardware.Gpu("sm_89", "stand-in", real.sms))
    return hardware.gpu_of(DEVICE)


@pytest.mark.gpu
def test_a_tile_made_slow_loses_and_is_never_launched(as_rtx, monkeypatch):
    from comfyui_octavo.kernels.gemm import mma

    x, weight = (
        torch.randn(8192, 512, device=DEVICE).bfloat16(),
        Int8(256).quantize(torch.randn(4096, 512, device=DEVICE)),
    )
    favourite, launched, real = tiles.choose_tiles(DEVICE, "mma", 8192, 4096, 512, 2)[0].tile, [], mma.gemm_mma

    def slowed(job, tile):
        launched.append(tile)
        for _ in range(10 if tile == favourite else 1):
            real(job, tile)

    monkeypatch.setattr(mma, "gemm_mma", slowed)
    linear(x, weight)
    assert favourite in launched and autotune.results(as_rtx)["int8 tiles"].winner != favourite.name
    restart()
    launched.clear()
    monkeypatch.setattr(autotune, "best_times", lambda *_: never())
    assert snr(linear(x, weight), x.float() @ weight.dequantize().T) > 38
    assert snr(linear(x[:5001], weight), x[:5001].float() @ weight.dequantize().T) > 38
    assert favourite not in launched


def _slow_down_all_but(monkeypatch, kept):
    """`sum` is torch's work, which keeps a call from being replayed without its sleep."""
    for name, backend in backends.BACKENDS.items():
        if name != kept and not name.endswith("weight_only"):

            def product(*args, real=backend.product):
                time.sleep(_SLOW)
                args[0].values.sum()
                return real(*args)

            monkeypatch.setitem(backends.BACKENDS, name, backend._replace(product=product))


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [False, True], ids=["bias", "whole epilogue"])
@pytest.mark.parametrize(
    ("format", "rival"),
    [
        (Int8(256), "kitchen_gemm"),
        (Int8(per_tensor=True), "kitchen_gemm"),
        (Int8(256), "cublas_int8"),
        (Fp8(), "scaled_mm_codes"),
        (MxFp8(), "scaled_mm_codes"),
    ],
    ids=str,
)
def test_a_library_that_wins_runs_the_layer_and_agrees_with_our_kernel(as_rtx, monkeypatch, format, rival, fused):
    if reason := backends.BACKENDS[rival].unsupported_reason(as_rtx):
        pytest.skip(reason)
    m, n, k = 4200, 528 if format != MxFp8() else 544, 512
    weight = format.quantize(torch.randn(n, k, device=DEVICE) / k**0.5)
    ours = backends.BACKENDS[dispatch._pick(DEVICE, weight.format, False).name]
    _slow_down_all_but(monkeypatch, rival)
    lora = (
        Lora.beside(weight, torch.randn(n, 8, device=DEVICE), torch.randn(8, k, device=DEVICE) / 64) if fused else None
    )
    bias, gate, residual = (torch.randn(size, device=DEVICE).bfloat16() for size in (n, n, (m, n)))
    epilogue = Epilogue(bias, gate=gate, residual=residual) if fused else Epilogue(bias)
    for _ in range(4):  # a replay without the library's GEMM would return an earlier result
        x = torch.randn(m, k, device=DEVICE).bfloat16()
        call = Call(x, weight, x.dtype, lora, epilogue=epilogue)
        result = multiply(call) if fused else linear(x, weight, bias)
        assert snr(result, ours.run(call)) > 48
    assert dispatch.backend_for(call, False, m)[0] == rival and not device_state(DEVICE).failures
    assert dispatch.describe(DEVICE, weight.format, False).endswith("where faster")
    assert dispatch.backend_for(call._replace(x=x[:100]), False, 100)[0] != rival


@pytest.mark.gpu
def test_a_library_that_is_fast_and_wrong_does_not_win(as_rtx, monkeypatch, caplog):
    _slow_down_all_but(monkeypatch, "cublas_int8")
    wrong = backends.BACKENDS["cublas_int8"]._replace(product=lambda _, call: torch.zeros_like(call.x))
    monkeypatch.setitem(backends.BACKENDS, "cublas_int8", wrong)
    x, weight = (
        torch.randn(4200, 512, device=DEVICE).bfloat16(),
        Int8(256).quantize(torch.randn(512, 512, device=DEVICE)),
    )
    assert snr(linear(x, weight), x.float() @ dense(weight, None).T) > 38
    assert "cublas_int8 is left out" in caplog.text


@pytest.mark.gpu
def test_hopper_runs_no_race():
    if hardware.gpu_of(DEVICE).sm != 90:
        pytest.skip("needs a Hopper GPU")
    linear(torch.randn(2048, 512, device=DEVICE).bfloat16(), Int8(256).quantize(torch.randn(512, 512, device=DEVICE)))
    assert not autotune.path().exists()
