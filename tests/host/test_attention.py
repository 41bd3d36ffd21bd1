"""Accelerate's exact attention, and when it stays out of the way."""

import pytest
import torch

from support import DEVICE, models, snr  # isort: skip  (starts ComfyUI)

import comfy.ldm.modules.attention as host_attention
from comfy.patcher_extension import WrappersMP

from comfyui_octavo.host.accelerate import accelerate, attention, status
from support.backends import own_device_state  # noqa: F401  (every test uses it)

CALLS = {  # query tokens, key tokens, key heads, split into heads, further arguments
    "joined": (2500, 2500, 8, False, ()),
    "split": (2500, 2500, 8, True, ()),
    "no mask, by position": (2500, 2500, 8, True, (None,)),
    "cross": (2500, 77, 8, False, ()),
    "grouped": (2500, 2500, 2, True, ()),
    "grouped, joined": (2500, 2500, 2, False, ()),
}


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "keys", "key_heads", "split", "more"), CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("broken", [False, True])
def test_the_fastest_attention_is_exact(queries, keys, key_heads, split, more, broken, monkeypatch):
    if broken:
        monkeypatch.setattr(attention, "_cudnn", lambda q, *_: q.clone())
    choice, shapes = attention.FastestAttention(), ((queries, 8), (keys, key_heads), (keys, key_heads))
    qkv = [torch.randn(2, *shape, 128, device=DEVICE).bfloat16() for shape in shapes]
    qkv = [x.transpose(1, 2) if split else x.flatten(2) for x in qkv]
    options = {"skip_reshape": split, "scale": 0.05, **({"enable_gqa": True} if key_heads < 8 else {})}
    truth = host_attention.attention_pytorch(*(x.float() for x in qkv), 8, **options)
    result = host_attention.attention_pytorch(
        *qkv, 8, *more, **options, transformer_options={attention.OVERRIDE: choice}
    )
    assert (
        snr(result, truth) > 48 and ("away from the reference" if broken else "of ComfyUI's time") in choice.status()[0]
    )


@pytest.mark.gpu
def test_a_mask_by_position_is_honoured():
    q, mask = torch.randn(1, 2000, 256, device=DEVICE).bfloat16(), torch.zeros(1, 1, 2000, device=DEVICE).bfloat16()
    mask[..., 100:] = -torch.inf
    options = {attention.OVERRIDE: attention.FastestAttention()}
    result = host_attention.attention_pytorch(q, q, q, 2, mask, transformer_options=options)
    assert snr(result, host_attention.attention_pytorch(q, q[:, :100], q[:, :100], 2)) > 45


@pytest.mark.parametrize("chosen_by_flag", [False, True])
def test_no_override_is_installed_that_would_only_pass_calls_on(chosen_by_flag, monkeypatch):
    def watch(executor, *args, **kwargs):
        seen.append(attention.OVERRIDE in args[5])
        return executor(*args, **kwargs)

    if chosen_by_flag:
        monkeypatch.setattr(host_attention, "optimized_attention", host_attention.attention_split)
    patcher, seen = accelerate(models.load()), []
    patcher.add_wrapper(WrappersMP.APPLY_MODEL, watch)
    models.sample(patcher, steps=1)
    installed = DEVICE.type == "cuda" and not chosen_by_flag
    assert seen == [installed] and ("because" in status(patcher)[0]) != installed
