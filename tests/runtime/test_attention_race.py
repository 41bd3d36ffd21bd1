"""The race among attentions is won by the quickest that is right, and is run once."""

import pytest
import torch

from comfyui_octavo.errors import collect_warnings
from comfyui_octavo.kernels.hardware import gpu_of
from comfyui_octavo.runtime import autotune
from comfyui_octavo.runtime.attention import backends, race
from comfyui_octavo.system.device import device_state
from support import DEVICE


@pytest.fixture
def run_race(monkeypatch):
    """Race these back ends as a new process would, with what earlier races of the test left on disk."""

    def run_race(*contenders):
        monkeypatch.setattr(race, "supported", lambda _: contenders)
        device_state.cache_clear()
        autotune._known.cache_clear()
        return race.winner(DEVICE, torch.bfloat16, 128, 4096)

    yield run_race
    device_state.cache_clear()


def timed(result):
    return {name for name, time in result.microseconds.items() if time < autotune.FAILED}


def answering(name, repeats, factor=1.0):
    """A back end that computes the exact result so many times a call. With none, it returns a stored one."""
    stored = []

    def attend(*call):
        stored[:] = stored or [backends.exact(*call) * factor]
        for _ in range(repeats):
            backends.exact(*call)
        return stored[0].clone()

    return backends.AttentionBackend(name, attend)


@pytest.mark.gpu
def test_a_wrong_or_failing_back_end_loses_and_is_named(run_race):
    failing = backends.AttentionBackend("failing", lambda *_: 1 / 0)
    with collect_warnings() as warnings:
        assert run_race(answering("wrong", 0, 1.1), failing, answering("slow", 20)) is None
    assert "wrong result" in warnings[0] and "ZeroDivisionError" in warnings[1]
    (result,) = autotune.results(gpu_of(DEVICE)).values()
    assert timed(result) == {"slow", race.EXACT}


def test_the_winner_is_remembered_until_the_field_changes(run_race, monkeypatch):
    def race_with(*contenders, **times):
        monkeypatch.setattr(race, "_checked", lambda backend, *_: times[backend.name].__float__)
        return run_race(*contenders)

    monkeypatch.setattr(race, "_WIDTH", 128)
    monkeypatch.setattr(race, "_quickest_exact", lambda *_: lambda: 2.0)
    monkeypatch.setattr(autotune, "best_times", lambda _, calls: {name: call() for name, call in calls.items()})
    one, other = answering("one", 0), answering("other", 0)
    assert race_with(one, other, one=1.9) is None  # the other failed, and a twentieth is too little to gain
    assert race_with(one, other, one=1.0) is None
    assert race_with(one, other, one=1.5, other=1.0) is other  # it was repaired
    assert race_with(one, other, one=0.5, other=1.0) is other
    assert race_with(one, one=1.5) is one


@pytest.mark.gpu
def test_every_back_end_of_this_gpu_is_right(run_race):
    supported = backends.supported(gpu_of(DEVICE))
    run_race(*supported)
    (result,) = autotune.results(gpu_of(DEVICE)).values()
    assert timed(result) == {race.EXACT, *(backend.name for backend in supported)}
