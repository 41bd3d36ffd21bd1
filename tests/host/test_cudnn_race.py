"""cuDNN's race is run once on a machine, so that a seed's picture does not depend on how a close one went."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from support import DEVICE, comfy  # noqa: F401  # isort: skip  (starts ComfyUI)

import comfy.ldm.modules.attention as host_attention

from comfyui_octavo.errors import collect_warnings
from comfyui_octavo.host.accelerate import attention
from comfyui_octavo.kernels import hardware
from comfyui_octavo.runtime import autotune
from comfyui_octavo.system.device import device_state
from support.backends import own_device_state  # noqa: F401  (every test uses it)

KIND = attention._Kind(DEVICE, torch.bfloat16, 128, False, True, "attention_pytorch", "self-attention", 5)


def restarted():
    autotune._known.cache_clear()
    device_state.cache_clear()
    return attention.FastestAttention()


@pytest.fixture
def takes(monkeypatch):
    """Makes cuDNN take this share of ComfyUI's time in the next race."""

    def takes(share):
        monkeypatch.setattr(autotune, "best_times", lambda *_: {"cuDNN": share * 1000, "ComfyUI": 1000.0})

    return takes


def uses_cudnn(choice, kind=KIND, ours=1.0, hosts=1.0):
    """In a new sampling run."""
    with collect_warnings():
        choice.is_wanted(DEVICE, False)
        choice._run(kind, lambda: torch.full((20, 4), ours), lambda: torch.full((20, 4), hosts))
    return choice._verdicts[kind][0]


@pytest.mark.parametrize(("first", "later"), [(0.89, 0.91), (0.91, 0.89), (0.899999, 0.5)])
def test_the_next_start_has_the_same_winner(takes, first, later):
    takes(first)
    assert uses_cudnn(choice := restarted()) == (first < 0.9)
    takes(later)
    assert uses_cudnn(again := restarted()) == (first < 0.9) and again._verdicts == choice._verdicts
    assert uses_cudnn(again, KIND._replace(is_grouped=True)) == (later < 0.9)


def test_a_remembered_winner_must_still_agree(takes):
    takes(0.5)
    assert uses_cudnn(restarted())
    assert not uses_cudnn(choice := restarted(), ours=2.0) and not uses_cudnn(choice)


def test_the_check_holds_one_whole_result_at_a_time():
    results = []

    def attend():
        assert all(storage.expired() for storage in results)
        result = torch.ones(20000, 4)
        results.append(StorageWeakRef(result.untyped_storage()))
        return result

    attention._require_agreement(attend, attend)
    assert len(results) == 2


def test_a_call_that_is_not_finite_settles_nothing(takes):
    takes(0.5)
    assert not uses_cudnn(choice := restarted(), ours=torch.nan, hosts=torch.nan) and not autotune.path().exists()
    assert uses_cudnn(choice)


@pytest.mark.parametrize("hosts", [torch.nan, 2.0])
def test_one_models_tensors_do_not_take_cudnn_from_another(takes, hosts):
    takes(0.5)
    unsound = restarted()
    assert not any(uses_cudnn(unsound, hosts=hosts) for _ in range(2))
    assert uses_cudnn(attention.FastestAttention())


def test_a_race_that_cudnn_lost_does_not_keep_it_from_a_later_runs_other_calls(takes, monkeypatch):
    monkeypatch.setattr(host_attention, "optimized_attention", host_attention.attention_pytorch)
    takes(0.95)
    assert not uses_cudnn(choice := restarted()) and not choice.is_wanted(torch.device("cuda"), False)
    with collect_warnings():
        assert choice.is_wanted(torch.device("cuda"), False)


def test_a_released_race_file_keeps_its_results(takes):
    released = Path(__file__).parents[1] / "fixtures" / "winners_v1.json"
    autotune.path().parent.mkdir()
    shutil.copy(released, autotune.path())
    takes(0.5)
    assert uses_cudnn(restarted()) and autotune.results(hardware.gpu_of(DEVICE))[KIND.race].winner == "cuDNN"
    before, after = (json.loads(file.read_bytes())["setups"] for file in (released, autotune.path()))
    assert before.items() < after.items()


def attend(choice, q):
    with collect_warnings() as warnings:
        choice.is_wanted(DEVICE, False)
        result = host_attention.attention_pytorch(q, q, q, 2, transformer_options={attention.OVERRIDE: choice})
    return result, choice.status()[0], " ".join(warnings)


@pytest.mark.gpu
def test_a_real_call_has_the_same_bits_at_the_next_start(takes):
    q = torch.randn(1, 2000, 256, device=DEVICE).bfloat16()
    takes(0.89)
    first, status, _ = attend(restarted(), q)
    takes(0.91)
    second, later_status, _ = attend(restarted(), q)
    assert torch.equal(first, second) and status == later_status and "cuDNN's, which takes 89%" in status


@pytest.mark.gpu
def test_cudnn_is_back_in_the_run_after_it_failed(takes, monkeypatch):
    def fails(*_):
        raise RuntimeError("no plan today")

    q, choice = torch.randn(1, 2000, 256, device=DEVICE).bfloat16(), restarted()
    takes(0.5)
    with monkeypatch.context() as patch:
        patch.setattr(attention, "_cudnn", fails)
        assert all("no plan today" in text for text in attend(choice, q)[1:])
    assert "cuDNN's, which" in attend(choice, q)[1]


def test_a_previews_race_does_not_decide_for_a_video(takes):
    def at(tokens):
        return KIND._replace(size_class=attention._size_class(tokens, tokens))

    takes(0.95)
    assert not uses_cudnn(restarted(), at(1024))
    takes(0.5)
    assert not uses_cudnn(restarted(), at(1536)) and uses_cudnn(restarted(), at(75_600))


def test_only_torchs_own_lack_of_memory_ends_the_run(takes):
    def run(error=None):
        def ours():
            if error:
                raise error
            return torch.ones(20, 4)

        with collect_warnings() as warnings:
            choice.is_wanted(DEVICE, False)
            return choice._run(KIND, ours, lambda: torch.ones(20, 4)), " ".join(warnings)

    choice = restarted()
    takes(0.5)
    result, said = run(RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"))
    assert result is None and "ALLOC_FAILED" in said
    assert torch.equal(run()[0], torch.ones(20, 4))
    with pytest.raises(torch.OutOfMemoryError):
        run(torch.OutOfMemoryError("CUDA out of memory"))
