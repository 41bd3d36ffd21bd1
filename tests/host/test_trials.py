"""Layers that a file marks for full precision get int8 activations only while they earn them."""

import pytest
import torch

from support import DEVICE, families, models, published, snr  # isort: skip  (starts ComfyUI)

from comfyui_octavo.host.accelerate import accelerate, blocks, layer_status
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.host.model.state import layers_of
from comfyui_octavo.quant.formats import Int8
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.runtime import trial
from comfyui_octavo.runtime.call import Call
from comfyui_octavo.runtime.linear import linear
from support.published import sample

SENSITIVE = "blocks.1.mlp.down"


@pytest.fixture(autouse=True)
def _as_nodes_run():
    with torch.inference_mode():
        yield


def with_a_massive_channel():
    """One channel of a layer's input is thousands of times the rest, and its weights ignore it. Rotation spreads it."""
    weights = families.state_dict("krea2")
    weights["blocks.1.mlp.up.weight"][7] *= 60
    weights["blocks.1.mlp.gate.weight"][7] *= 60
    weights[f"{SENSITIVE}.weight"][:, 7] = 0
    return weights


def full_precision_lines(patcher):
    return layer_status(patcher)[1:]


def test_ordinary_layers_earn_it_and_then_equal_unmarked_ones():
    marked, plain = (accelerate(published.load(kind), precision="int8") for kind in ("marked fp8", "fp8"))
    assert torch.equal(sample(marked, steps=2), sample(plain, steps=2))
    assert full_precision_lines(marked) == [
        "Full precision: 16 of 16 layers that the file keeps so earned int8 activations"
    ]
    assert not full_precision_lines(plain)
    assert all(module.layer().weight_only and module.slot.trial is None for module in layers_of(marked).values())


@pytest.mark.parametrize("fuse_blocks", [True, False])
def test_a_layer_that_int8_would_harm_stays_weight_only_and_is_listed(fuse_blocks):
    marked, unmarked = (published.load(kind, with_a_massive_channel()) for kind in ("marked fp8", "fp8"))
    truth = sample(published.exactly(marked))
    ours, careless = (accelerate(model, fuse_blocks, precision="int8") for model in (marked, unmarked))
    assert snr(sample(ours), truth) > snr(sample(careless), truth) + 10
    earned, listed = full_precision_lines(ours)
    assert "15 of 16" in earned and listed.startswith(f"Too far in int8, and weight-only: {SENSITIVE} (")


def test_a_picture_does_not_depend_on_what_ran_before(monkeypatch):
    stock = published.load("marked fp8", with_a_massive_channel())
    monkeypatch.setattr(blocks, "fuser", blocks.Fuser(blocks.ComfyHost()))  # so that the first run checks its blocks
    ours = accelerate(stock, precision="int8")
    first = sample(ours, steps=2)
    with monkeypatch.context() as strict:
        strict.setattr(trial, "ENOUGH_DB", 99)
        assert not torch.equal(sample(ours, steps=2), first) and "0 of 16" in full_precision_lines(ours)[0]
    sample(models.with_lora(ours, models.lora(stock, 0.3)), tokens=40)
    assert torch.equal(sample(ours, steps=2), first)


def test_layers_are_checked_in_steps_one_and_four(monkeypatch):
    ours, checks = accelerate(published.load("marked fp8"), precision="int8"), []
    monkeypatch.setattr(trial, "activation_snr", lambda calls: checks.append(1) or 40.0)
    counts = []
    for steps in (1, 3, 5):
        checks.clear()
        sample(ours, steps=steps)
        counts.append(len(checks))
    assert counts == [16, 16, 32]


@pytest.mark.parametrize("outlier", [1, 30, 300])
def test_the_estimate_is_what_int8_activations_really_cost(outlier):
    x, matrix = torch.randn(300, 512, device=DEVICE), torch.randn(384, 512, device=DEVICE)
    x[:, 7] = outlier * x[:, 7].sign()
    matrix[:, 7] /= outlier
    x[250:] = 0  # padding
    weight = Int8.rotated(512).quantize(matrix)
    measured = snr(linear(x, weight), x @ weight.dequantize().T)
    assert trial.activation_snr([Call(x, weight, x.dtype)]) == pytest.approx(measured, abs=2)


def test_one_massive_token_is_found_wherever_it_is():
    x, matrix = torch.randn(5000, 256, device=DEVICE), torch.randn(128, 256, device=DEVICE)
    matrix[:, 7] = 0
    weight = Int8.rotated(256).quantize(matrix)
    assert trial.activation_snr([Call(x, weight, x.dtype)]) > trial.ENOUGH_DB
    x[1235, 7] = 3000
    assert trial.activation_snr([Call(x, weight, x.dtype)]) < trial.ENOUGH_DB


def test_quantize_model_after_the_node_keeps_the_trials():
    ours = accelerate(published.load("marked fp8"), precision="int8")
    assert torch.equal(sample(quantize_model(ours, Options())), sample(ours))
