"""A module that names its own attention gets it, and the model's other modules get ours."""

import functools
import types

import pytest
import torch

from support import DEVICE, models, snr  # isort: skip  (starts ComfyUI)

import comfy.ldm.modules.attention as host_attention
import comfy.ldm.wan.model as wan

from comfyui_octavo.host.accelerate import accelerate, attention, attention_8bit, status
from comfyui_octavo.runtime.attention import backends, race

STOCK = host_attention.attention_pytorch


@functools.wraps(STOCK)
def newer_wrapper(*args, **kwargs):
    """In ComfyUI 0.42 an override comes before the module's choice, and is not told of it."""
    preferred_attention = kwargs.pop("preferred_attention", None)
    if override := kwargs["transformer_options"].get(attention.OVERRIDE):
        return override(STOCK.__wrapped__, *args, **kwargs)
    return (preferred_attention.function or STOCK)(*args, **kwargs)


@pytest.fixture
def calls(monkeypatch):
    """Who ran each attention of a Wan whose modules pass their choice on, as newer models' do."""
    calls = []

    def eight_bit(qkv, scale, bias):
        calls.extend(["8-bit"] * (qkv[0].shape[2] != 192))  # not the accuracy check's sample
        return backends.exact(qkv, scale, bias)

    backend = backends.AttentionBackend("a test's", eight_bit)
    monkeypatch.setattr(race, "winner", lambda *_: backend)
    monkeypatch.setattr(backends, "supported", lambda _: [backend])
    monkeypatch.setattr(attention_8bit, "FEWEST_TOKENS", 1)
    monkeypatch.setattr(host_attention, "optimized_attention", newer_wrapper)
    return calls


def halved(calls):
    @host_attention.wrap_attn
    def chosen(*args, **kwargs):
        calls.append("chosen")
        return STOCK(*args, **kwargs) / 2

    return chosen


def test_one_blocks_choice_leaves_the_others_in_8_bits(calls, monkeypatch):
    model, running = models.load("wan", torch.bfloat16), []
    for block in model.model.diffusion_model.blocks:
        for module in (block.self_attn, block.cross_attn):
            module.comfy_attention = types.SimpleNamespace(function=None)
            module.register_forward_pre_hook(lambda module, _: running.append(module.comfy_attention))
    model.model.diffusion_model.blocks[1].self_attn.comfy_attention.function = halved(calls)
    monkeypatch.setattr(
        wan, "optimized_attention", lambda *a, **k: newer_wrapper(*a, **k, preferred_attention=running[-1])
    )
    expected, ours = models.sample(model, steps=1), accelerate(model, False, "8-bit")
    calls.clear()
    assert snr(models.sample(ours, steps=1), expected) > 35
    assert calls == ["8-bit", "8-bit", "chosen", "8-bit"]
    assert "Exact: 1 call, because the model file or a LoRA chose another attention for them" in status(ours)


@pytest.mark.parametrize("override", [attention.FastestAttention, attention_8bit.EightBitAttention])
def test_a_fused_blocks_call_goes_to_its_choice_with_every_head(calls, override):
    q, k, v = (torch.randn(1, 40, width, device=DEVICE).bfloat16() for width in (256, 128, 128))
    options = {"heads": 4, "preferred_attention": types.SimpleNamespace(function=halved(calls))}
    expected = STOCK(q, *(attention.repeat_heads(x, 2, 64) for x in (k, v)), 4) / 2
    assert torch.equal(override().attempt(STOCK, [q, k, v], options, repeat=2), expected) and calls == ["chosen"]


def test_ours_stays_out_where_it_could_not_honour_a_choice_or_would_get_no_call(monkeypatch):
    monkeypatch.setattr(host_attention, "optimized_attention", newer_wrapper)
    assert not attention.choices_rule_out_ours([True, False], is_compiled=False)
    assert not attention.choices_rule_out_ours([], is_compiled=True)
    assert attention.choices_rule_out_ours([True, False], is_compiled=True)
    assert attention.choices_rule_out_ours([True, True], is_compiled=False)
    monkeypatch.setattr(host_attention, "optimized_attention", lambda *args, **kwargs: None)
    assert attention.choices_rule_out_ours([True, False], is_compiled=False)
