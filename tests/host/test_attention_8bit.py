"""Accelerate's 8-bit attention in real models: where it runs, where it steps back, and what the report says."""

import weakref

import pytest
import torch

from support import DEVICE, families, models, snr  # isort: skip  (starts ComfyUI)

import comfy.ldm.modules.attention as host_attention
import comfy.samplers

from comfyui_octavo.errors import collect_warnings
from comfyui_octavo.fusion.fuser import Fuser
from comfyui_octavo.fusion.run import chunking
from comfyui_octavo.host.accelerate import accelerate, attention, attention_8bit, blocks, status
from comfyui_octavo.host.accelerate.attention_8bit import EightBitAttention
from comfyui_octavo.host.accelerate.comfy_host import ComfyHost
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.kernels.reference import attention_torch
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.runtime.attention import backends, race


def _reference(qkv, scale, bias):
    q, k, v = qkv
    qkv.clear()
    return attention_torch.attention(q, k, v, scale, backends.for_heads(bias)).to(q.dtype)


OURS = backends.PORTABLE if DEVICE.type == "cuda" else backends.AttentionBackend("the reference", _reference)
CHECKED_QUERIES = 192


@pytest.fixture
def use(monkeypatch):
    """Make a back end win every race, and let the small models' short calls count. Ours wins at first."""

    def use(attend):
        backend = OURS._replace(attend=attend)
        monkeypatch.setattr(race, "winner", lambda *_: backend)
        monkeypatch.setattr(backends, "supported", lambda _: [backend])

    monkeypatch.setattr(attention_8bit, "FEWEST_TOKENS", 1)
    use(OURS.attend)
    return use


def int8(model):
    return quantize_model(model, Options())


def attention_lines(patcher):
    return "\n".join(line for line in status(patcher) if line.startswith(("Attention", "Exact", "Too far")))


@pytest.mark.parametrize("name", ["wan", "h3", "ltx2", "krea2", "qwen", "z_image"])
def test_a_family_keeps_its_accuracy(name, use):
    model = families.load(name, torch.bfloat16)
    truth, quantized = families.sample(name, families.load(name)), int8(model)
    exact, ours = accelerate(quantized), accelerate(quantized, attention="8-bit")
    expected, result = families.sample(name, exact), families.sample(name, ours)
    assert not torch.equal(result, expected) and snr(result, truth) > snr(expected, truth) - 1.5
    assert OURS.name in attention_lines(ours) and "Too far" not in attention_lines(ours)
    assert status(ours)[-1] == status(exact)[-1] and "fused (" in status(ours)[-1]


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(("factor", "said"), [(1.1, "20 dB"), (torch.nan, "not finite")])
def test_a_block_that_is_too_far_off_runs_exact_and_is_named(fuse, factor, said, use):
    def spoiled_in_the_second_block(qkv, scale, bias):
        return OURS.attend(qkv, scale, bias) * (factor if entered[-1] == 1 else 1)

    def note(args, extra, number):
        entered.append(number)
        return extra["original_block"](args)

    use(spoiled_in_the_second_block)
    quantized, entered = int8(models.load("wan", torch.bfloat16)), []
    ours = accelerate(quantized, fuse, "8-bit")
    for number in range(2):
        ours.set_model_patch_replace(lambda *args, number=number: note(*args, number), "dit", "double_block", number)
    assert snr(models.sample(ours), models.sample(quantized)) > 35
    assert "8-bit in 4 of 8 calls" in attention_lines(ours)
    assert attention_lines(ours).endswith(f"Too far from exact in 8 bits: blocks.1 ({said})")


def test_a_block_is_checked_again_as_the_noise_falls(use):
    def worse_later(qkv, scale, bias):
        return OURS.attend(qkv, scale, bias) * (2 if len(steps) >= 3 else 1)

    use(worse_later)
    ours, steps = accelerate(models.load("wan", torch.bfloat16), attention="8-bit"), []
    latent = models.random_models.empty_latent(ours, 12)
    models.random_models.sample(ours, latent, models.conditioning(ours), 5, callback=lambda *_: steps.append(None))
    assert "8-bit in 12 of 20 calls" in attention_lines(ours)


@pytest.mark.parametrize("audio", [slice(64, 464), slice(-400, None)])
def test_a_short_stream_at_either_end_is_not_hidden_by_the_video(audio, use):
    def wrong_on_audio(qkv, scale, bias):
        is_audio = qkv[0][..., :1] == 0
        return OURS.attend(qkv, scale, bias) * torch.where(is_audio, 1.1, 1.0).bfloat16()

    use(wrong_on_audio)
    q = torch.randn(1, 1, 38_000, 64).to(DEVICE, torch.bfloat16)
    k, v = torch.randn(2, 1, 1, 256, 64).to(DEVICE, torch.bfloat16)
    q[:, :, audio, 0] = 0
    override = EightBitAttention()
    host_attention.attention_pytorch(q, k, v, 1, skip_reshape=True, transformer_options={attention.OVERRIDE: override})
    assert override.status()[-1].startswith("Too far from exact")


def test_one_ruined_head_is_not_hidden_by_the_others(use):
    def with_a_ruined_head(qkv, scale, bias):
        result = OURS.attend(qkv, scale, bias)
        result[1, 0] *= 1.5
        return result

    use(with_a_ruined_head)
    q, k, v = torch.randn(3, 2, 8, 1100, 64).to(DEVICE, torch.bfloat16)
    v[:, 1:] += 1
    override = EightBitAttention()
    host_attention.attention_pytorch(q, k, v, 8, skip_reshape=True, transformer_options={attention.OVERRIDE: override})
    assert override.status()[-1].endswith("(a head at 6 dB)")


def test_both_prompts_are_checked_in_the_same_steps_when_they_run_apart(use, monkeypatch):
    def noting_checks(qkv, scale, bias):
        checked.extend([len(steps) + 1] * (qkv[0].shape[2] == CHECKED_QUERIES))
        return OURS.attend(qkv, scale, bias)

    use(noting_checks)
    monkeypatch.setattr(comfy.samplers, "can_concat_cond", lambda one, other: one is other)
    ours, steps, checked = accelerate(models.load("wan", torch.bfloat16), attention="8-bit"), [], []
    latent = models.random_models.empty_latent(ours, 12)
    models.random_models.sample(ours, latent, models.conditioning(ours), 5, 2, callback=lambda *_: steps.append(None))
    assert checked == [1] * 8 + [4] * 8


def test_sd3_whose_values_have_another_shape(use):
    model = models.load("sd3", torch.bfloat16)
    ours = accelerate(model, attention="8-bit")
    assert snr(models.sample(ours), models.sample(model)) > 35 and "8-bit in 8 of 8 calls" in attention_lines(ours)


def test_a_model_that_passes_its_attention_no_options_is_told(use):
    def without_options(args, extra):
        return extra["original_block"](args | {"transformer_options": {}})

    ours = accelerate(models.load("wan", torch.bfloat16), attention="8-bit")
    for number in range(2):
        ours.set_model_patch_replace(without_options, "dit", "double_block", number)
    with collect_warnings() as warnings:
        models.sample(ours)
    assert attention_lines(ours) == "Attention: exact, because this model lets no node replace its attention"
    assert not any("attention" in text for text in warnings)  # the click sets it, and the user can do nothing


def test_no_earlier_run_changes_a_picture(use):
    ours = accelerate(int8(models.load("wan", torch.bfloat16)), attention="8-bit")
    first = models.sample(ours)
    use(lambda *call: 2 * OURS.attend(*call))
    assert not torch.equal(models.sample(ours), first) and "8-bit in 0 of 8 calls" in attention_lines(ours)
    use(OURS.attend)
    assert torch.equal(models.sample(ours), first)


def test_short_memory_changes_neither_the_picture_nor_the_verdicts(use, monkeypatch):
    def counting_heads(qkv, scale, bias):
        heads.add(qkv[0].shape[1])
        return OURS.attend(qkv, scale, bias)

    use(counting_heads)
    monkeypatch.setattr(chunking, "CHUNK_ROWS", 24)
    monkeypatch.setattr(chunking, "FEWEST_CHUNKS", 2)
    monkeypatch.setattr(blocks, "fuser", Fuser(ComfyHost()))
    ours, heads = accelerate(int8(models.load("wan", torch.bfloat16)), attention="8-bit"), set()
    whole, lines = models.sample(ours), attention_lines(ours)
    assert heads == {2}
    monkeypatch.setattr(chunking, "is_short_of_memory", lambda *_: True)
    assert torch.equal(models.sample(ours), whole) and attention_lines(ours) == lines and heads == {1, 2}


def test_a_kernel_that_fails_costs_only_speed(use):
    def broken(*_):
        raise RuntimeError("no such instruction")

    use(broken)
    quantized = int8(models.load("wan", torch.bfloat16))
    with collect_warnings() as warnings:
        result = models.sample(accelerate(quantized, attention="8-bit"))
    assert torch.equal(result, models.sample(accelerate(quantized)))
    assert len(warnings) == 1 and "no such instruction" in warnings[0]


def test_a_fused_block_frees_q_k_and_v_before_the_result_is_made(use):
    def watch(qkv, scale, bias):
        copies, storages = [x.clone() for x in qkv], [weakref.ref(x.untyped_storage()) for x in qkv]
        is_sample = qkv[0].shape[2] == CHECKED_QUERIES
        qkv.clear()
        held.extend(storage() is not None for storage in storages if not is_sample)
        return OURS.attend(copies, scale, bias)

    use(watch)
    held = []
    models.sample(accelerate(int8(models.load("wan", torch.bfloat16)), attention="8-bit"), steps=1)
    assert held == [False] * 12


@pytest.mark.parametrize("chosen_by", ["node", "flag"])
def test_the_users_own_attention_wins(chosen_by, use, monkeypatch):
    model = models.load("wan", torch.bfloat16)
    if chosen_by == "node":
        model.model_options["transformer_options"][attention.OVERRIDE] = lambda host, *args, **kw: host(*args, **kw)
    else:
        monkeypatch.setattr(host_attention, "optimized_attention", host_attention.attention_split)
    ours = accelerate(model, attention="8-bit")
    with collect_warnings() as warnings:
        assert torch.equal(models.sample(ours), models.sample(model))
    assert "chose another" in attention_lines(ours) and not any("attention" in text for text in warnings)


def call(override, tokens=1100, dim=64, dtype=torch.bfloat16, key_heads=2, **options):
    """The result, and the same call's in float32 without the override."""
    qkv = [torch.randn(2, tokens, heads * dim).to(DEVICE, dtype) for heads in (2, key_heads, key_heads)]
    result = host_attention.attention_pytorch(*qkv, 2, **options, transformer_options={attention.OVERRIDE: override})
    if "mask" in options and options["mask"].is_floating_point():
        options["mask"] = options["mask"].float()
    return result, host_attention.attention_pytorch(*(x.float() for x in qkv), 2, **options)


KEPT = (torch.arange(1100) < torch.tensor([[900], [300]])).to(DEVICE)
SERVED = {
    "grouped": dict(key_heads=1, enable_gqa=True),
    "a scale, in float16": dict(scale=0.05, dtype=torch.float16, skip_output_reshape=True),
    "a mask of booleans": dict(mask=KEPT[:, None]),
    "one mask for the batch": dict(mask=KEPT[:1]),
    "an added mask, expanded": dict(mask=((KEPT.bfloat16() - 1) * 3e38)[:, None, None].expand(2, 2, 1100, 1100)),
}
UNSERVED = {
    "they have under 1,024 tokens": dict(tokens=1000),
    "their heads have 80 values": dict(dim=80),
    "they are not in 16 bits": dict(dtype=torch.float32),
    "they mask more than keys": dict(mask=torch.ones(1100, 1100, dtype=torch.bool, device=DEVICE).tril()),
    "the model asks for its own attention": dict(low_precision_attention=False),
    "the model passes attn_precision": dict(attn_precision=torch.float32),
}


@pytest.mark.parametrize("options", SERVED.values(), ids=SERVED)
def test_calls_that_are_served(options, use):
    override = EightBitAttention()
    assert 33 < snr(*call(override, **options)) < 45
    assert override.status() == [f"Attention: 8-bit in 1 of 1 call, on {OURS.name}"]


@pytest.mark.parametrize("reason", UNSERVED)
def test_any_other_call_runs_exact_and_is_counted(reason, use, monkeypatch):
    monkeypatch.setattr(attention_8bit, "FEWEST_TOKENS", attention.FEWEST_TOKENS)
    override = EightBitAttention()
    assert snr(*call(override, **UNSERVED[reason])) > 48
    assert override.status() == ["Attention: 8-bit in 0 of 1 call", f"Exact: 1 call, because {reason}"]


def test_without_a_kernel_it_says_so_and_stays_exact(monkeypatch):
    monkeypatch.setattr(backends, "supported", lambda _: [])
    model = models.load("wan", torch.bfloat16)
    ours = accelerate(model, False, "8-bit")
    assert torch.equal(models.sample(ours), models.sample(model))
    assert attention_lines(ours).startswith("Attention: exact, because neither Triton's nor comfy-kitchen's")
