"""A replayed call gives what the ordinary one does, wherever its operands lie."""

import pytest
import torch

from comfyui_octavo.kernels import launch
from comfyui_octavo.quant.formats import W4A8, W6A8, Int8, MxFp8
from comfyui_octavo.runtime import replay
from comfyui_octavo.runtime.linear import linear
from comfyui_octavo.runtime.lora import Lora
from comfyui_octavo.system.device import device_state
from support.kernels import randn, triton_ops

pytestmark = pytest.mark.gpu


@pytest.fixture
def launches(monkeypatch):
    """The kernels that were launched through Triton, and not replayed."""
    seen, start = [], launch._start
    device_state.cache_clear()
    monkeypatch.setattr(launch, "_start", lambda *args: seen.append(args[0]) or start(*args))
    return seen


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("format", [Int8(256), MxFp8(), W6A8(), W4A8()], ids=str)
@pytest.mark.parametrize(("rows", "width"), [(1, 512), (300, 512), (20, 4096)], ids=["few rows", "many", "split K"])
def test_other_layers_and_inputs_replay_exactly(launches, mode, format, rows, width):
    def operands():
        weight = format.quantize(randn(256, width))
        lora = Lora.beside(weight, randn(256, 4), randn(4, width))
        return randn(2, rows, width, dtype=torch.bfloat16), weight, randn(256, dtype=torch.bfloat16), False, lora

    with mode():
        calls, ordinary = [operands() for _ in range(5)], []
        for call in calls:
            device_state.cache_clear()
            ordinary.append(linear(*call))
        linear(*calls[0])
        launches.clear()
        assert all(torch.equal(linear(*call), expected) for call, expected in zip(calls * 2, ordinary * 2, strict=True))
    assert not launches


def test_work_that_torch_does_is_never_left_out(launches):
    def run(x):
        return replay.replayed(x.device, "test", (x,), lambda: triton_ops.quantize_rows(x, torch.float16)[0].neg_())

    for _ in range(4):
        x = randn(8, 256)
        assert torch.equal(run(x), -triton_ops.quantize_rows(x, torch.float16)[0])
    assert len(launches) == 8


def test_an_input_that_is_not_aligned_is_not_replayed(launches):
    weight, values = Int8(256).quantize(randn(64, 256)), randn(32 * 256 + 1, dtype=torch.bfloat16)
    shifted = values[1:].view(32, 256)
    expected = [linear(shifted.clone(), weight) for _ in range(3)][-1]
    launches.clear()
    assert torch.equal(linear(shifted, weight), expected)
    assert launches


def test_a_triton_that_launches_differently_costs_only_time(launches, monkeypatch, caplog):
    monkeypatch.delattr(replay._Launch, "at")
    weight, x = Int8(256).quantize(randn(64, 256)), randn(32, 256)
    first = linear(x, weight)
    assert all(torch.equal(linear(x, weight), first) for _ in range(4))
    assert caplog.text.count("costs more in Python") == 1
