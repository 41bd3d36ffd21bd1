"""Fused blocks give the host's result, or step back to the host's code."""

import pytest
import torch

from support import DEVICE, models, snr  # isort: skip  (starts ComfyUI)

import comfy.sd
from comfy.ldm.flux import layers as flux_layers
from comfy.ldm.modules.attention import attention_pytorch
from comfy.ldm.wan.model import WanModel

from comfyui_octavo.host import attention
from comfyui_octavo.host.fused import accelerate, status
from comfyui_octavo.host.quantize import float_weight, quantize_model
from comfyui_octavo.host.state import ModelState, layers_of
from comfyui_octavo.host.swap import swap_layers
from comfyui_octavo.quant.formats import quantize_smoothed
from comfyui_octavo.quant.plan import Options

BLOCK = "diffusion_model.single_blocks.0"


def sample(patcher, **options):
    return models.sample(patcher, **{"steps": 1, "cfg": 2.0, "side": 16, **options})


def unfused(patcher):
    return [line for line in status(patcher)[1:] if not line.endswith(": fused")]


@pytest.fixture
def quantized():
    return quantize_model(models.load(), Options())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("precision", ["int8", "mxfp8"])
@pytest.mark.parametrize("family", ["flux", "flux2", "wan"])
def test_fused_is_no_further_from_float(family, precision, dtype):
    model = models.load(family, dtype)
    plain, truth = quantize_model(model, Options(precision)), sample(model)
    before, fused = sample(plain), accelerate(plain)
    found = snr(sample(fused), truth)
    print(f"{family} {precision} {dtype}: unfused {snr(before, truth):.2f} dB, fused {found:.2f}")
    assert not unfused(fused) and found > snr(before, truth) - 0.3
    assert torch.equal(sample(plain), before)


def test_lora_smoothing_weight_only_and_float_layers_together():
    model = models.load()
    plain, layers = quantize_model(model, Options(keep_float="*.txt_mlp, single_blocks.1.linear2")), {}
    for name, module in layers_of(plain).items():
        smooth = (torch.randn(module.in_features) / 4).exp().bfloat16()
        weight = quantize_smoothed(module.layer().weight.format, float_weight(model, name, "cpu"), smooth)
        layers[name] = module.layer()._replace(weight=weight, weight_only="proj" in name)
    lora = models.lora(model, 0.2)
    fused = accelerate(models.with_lora(swap_layers(model, layers, ModelState()), lora))
    assert snr(sample(fused), sample(models.with_lora(model, lora))) > 35 and not unfused(fused)


def test_wan_image_to_video():
    shape = WanModel(
        "i2v", in_dim=36, dim=256, ffn_dim=512, num_heads=2, num_layers=1, operations=comfy.ops.manual_cast
    )
    model = models.random_models.load(models.random_models.random_weights(shape, torch.float32), torch.float32)
    picture = type("Vision", (), {"penultimate_hidden_states": torch.randn(1, 20, 1280)})
    positive = [[context, {**extras, "clip_vision_output": picture}] for context, extras in models.conditioning(model)]
    fused = accelerate(quantize_model(model, Options()))
    assert snr(sample(fused, positive=positive, cfg=1), sample(model, positive=positive, cfg=1)) > 40
    assert not unfused(fused)


def _patch_attention(patcher, _):
    patcher.set_model_attn1_output_patch(lambda seen, _: seen * 2)


def _patch_block(patcher, _):
    block = patcher.get_model_object(BLOCK)
    patcher.add_object_patch(
        f"{BLOCK}.forward", lambda *args, **kwargs: type(block).forward(block, *args, **kwargs) * 2
    )


def _hook_norm(patcher, _):
    patcher.get_model_object(f"{BLOCK}.pre_norm").register_forward_hook(lambda _, __, y: y * 2)


def _patch_class(_, monkeypatch):
    forward = flux_layers.QKNorm.forward
    monkeypatch.setattr(flux_layers.QKNorm, "forward", lambda *args: [x * 2 for x in forward(*args)])


def _alter_host(_, monkeypatch):
    """As if a release changed the block's arithmetic, by a twentieth."""
    apply_mod = flux_layers.apply_mod
    monkeypatch.setattr(flux_layers, "apply_mod", lambda *args: apply_mod(*args) * 1.05)


def _rename_part(patcher, _):
    block = patcher.get_model_object(BLOCK)
    block.norm.query_norm.__class__ = type("Norm", (torch.nn.RMSNorm,), {})
    del block.norm.query_norm.weight_function  # an attribute that the description relies on


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (_patch_attention, "attn1_output_patch"),
        (_patch_block, "patched or hooked its forward"),
        (_hook_norm, "pre_norm"),
        (_patch_class, "patched or hooked its norm"),
        (_alter_host, "differs from this ComfyUI's"),
        (_rename_part, "does not fit this ComfyUI"),
    ],
)
def test_a_changed_block_runs_the_hosts_code(quantized, change, reason, monkeypatch, caplog):
    sample(quantized)
    change(quantized, monkeypatch)
    fused, expected = accelerate(quantized), sample(quantized)
    assert snr(sample(fused), expected) > 40
    assert any(line.startswith("single_blocks 0") and reason in line for line in unfused(fused))
    assert 1 <= caplog.text.count("run unfused") <= 2  # once for each kind of block


def test_a_patch_that_comes_after_the_first_run_is_seen(quantized):
    fused = accelerate(quantized)
    sample(fused)
    for patcher in (fused, quantized):
        _patch_attention(patcher, None)
    assert torch.equal(sample(fused), sample(quantized))


def test_a_mask_steps_back(quantized):
    mask = {"attention_mask": torch.rand(1, 88, 88), "attention_mask_img_shape": (8, 8)}
    positive = [[context, {**extras, **mask}] for context, extras in models.conditioning(quantized)]
    fused = accelerate(quantized)
    assert torch.equal(sample(fused, positive=positive, cfg=1), sample(quantized, positive=positive, cfg=1))
    assert all("attn_mask" in line for line in status(fused)[1:])


def test_a_bypass_lora_and_the_users_attention_work_inside_fused_blocks(quantized):
    calls = []

    def override(host, *args, **kwargs):
        calls.append(args[0].shape)
        return host(*args, **kwargs) * 2

    patched = comfy.sd.load_bypass_lora_for_models(quantized, None, models.lora(quantized, 0.2), 1.0, 0)[0]
    fused = accelerate(patched)
    for patcher in (patched, fused):
        patcher.model_options["transformer_options"]["optimized_attention_override"] = override
    assert snr(sample(fused), sample(patched)) > 40 and not unfused(fused)
    assert calls[:3] == calls[3:]


def test_an_unknown_family_gets_one_line(caplog):
    quantized = quantize_model(models.load("sd3"), Options())
    with caplog.at_level("INFO", "octavo"):
        fused = accelerate(quantized)
    assert caplog.text.count("no fused blocks are described for SD3") == 1
    assert torch.equal(sample(fused), sample(quantized))


@pytest.mark.gpu
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("broken", [False, True])
def test_the_fastest_attention_is_exact(split, broken, monkeypatch):
    if broken:
        monkeypatch.setattr(attention, "_cudnn", lambda q, *_: q.transpose(1, 2).flatten(2) if split else q)
    choice = attention.FastestAttention()
    q, k, v = torch.randn((3, 2, 8, 2500, 128) if split else (3, 2, 2500, 1024), device=DEVICE).bfloat16()
    options = {"optimized_attention_override": choice}
    result = attention_pytorch(q, k, v, 8, skip_reshape=split, transformer_options=options)
    assert snr(result, attention_pytorch(q.float(), k.float(), v.float(), 8, skip_reshape=split)) > 48
    assert ("differed" if broken else "of the host's time") in choice.status()
