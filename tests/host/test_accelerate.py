"""Accelerate on real families: fused blocks give the host's result, or step back to the host's code."""

import re

import pytest
import torch

from support import DEVICE, families, models, snr  # isort: skip  (starts ComfyUI)

import comfy.model_base
import comfy.sample
import comfy.samplers
import comfy.sd
from comfy.ldm.flux import layers as flux_layers
from comfy.ldm.modules.attention import BasicTransformerBlock
from comfy.ldm.wan.model import WanModel
from comfy.nested_tensor import NestedTensor
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_custom_sampler import DualModelGuider

from comfyui_octavo.fusion import check
from comfyui_octavo.fusion.fuser import Fuser
from comfyui_octavo.fusion.passes import rewrite
from comfyui_octavo.fusion.run.plan import Plan
from comfyui_octavo.host.accelerate import accelerate, blocks, status
from comfyui_octavo.host.accelerate.comfy_host import ComfyHost
from comfyui_octavo.host.model.quantize import held_weight, quantize_model
from comfyui_octavo.host.model.state import ModelState, layers_of
from comfyui_octavo.host.model.swap import swap_layers
from comfyui_octavo.quant.formats import quantize_smoothed
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.system.device import device_state

SAME = 35  # dB between two sound runs that round differently
BLOCK = "diffusion_model.single_blocks.0"


def sample(patcher, **options):
    return models.sample(patcher, **{"steps": 1, "cfg": 2.0, "side": 16, **options})


def unfused(patcher):
    """The report's lines for blocks that ran and were not fused, or that missed a prologue."""
    lines = status(patcher)[1:]
    assert lines
    return [line for line in lines if ": fused" not in line or re.search(r"\((\d+) of (?!\1 )", line)]


@pytest.fixture
def quantized():
    return quantize_model(models.load(), Options())


@pytest.fixture
def own_fuser(monkeypatch):
    monkeypatch.setattr(blocks, "fuser", Fuser(ComfyHost()))


def assert_no_further_from_float(name, precision="int8", dtype=torch.bfloat16, load=families.load, **options):
    """Over several prompts: one picture's error varies by a tenth of a decibel, and the small UNet's by a half."""
    lengths = range(17, 27) if name == "sdxl" else (24, 19)

    def results(patcher):
        return torch.cat([families.sample(name, patcher, tokens=tokens, **options).flatten() for tokens in lengths])

    plain, truth = quantize_model(load(name, dtype), Options(precision)), results(load(name, torch.float32))
    before, fused = results(plain), accelerate(plain)
    found = snr(results(fused), truth)
    print(f"{name} {precision} {dtype}: unfused {snr(before, truth):.2f} dB, fused {found:.2f}")
    assert not unfused(fused) and found > snr(before, truth) - 0.3
    return plain, before, results


@pytest.mark.parametrize("precision", ["int8", "mxfp8"])
@pytest.mark.parametrize("name", families.NAMES)
def test_every_family_is_fused_and_no_further_from_float(name, precision):
    plain, before, results = assert_no_further_from_float(name, precision)
    assert precision != "int8" or torch.equal(results(plain), before)


@pytest.mark.parametrize("name", ["flux", "z_image", "anima", "wan"])
def test_float16_with_its_clamps_and_float32_residuals(name):
    assert_no_further_from_float(name, dtype=torch.float16)


@pytest.mark.parametrize("name", families.NAMES)
def test_a_recording_that_is_not_rewritten_gives_the_hosts_bits(name, own_fuser, monkeypatch):
    monkeypatch.setattr(rewrite, "PATTERNS", ())
    plain = quantize_model(families.load(name, torch.bfloat16), Options())
    replayed = accelerate(plain, attention="unchanged")
    assert torch.equal(families.sample(name, replayed), families.sample(name, plain))
    assert any(": fused (0 of" in line for line in status(replayed))


@pytest.mark.parametrize("name", ["qwen", "krea2"])
def test_an_edit_model_with_a_reference_at_timestep_zero(name):
    references = [torch.randn(1, 16, 1, 12, 8)]
    edit = {"reference_latents": references, "reference_latents_method": "index_timestep_zero", "cfg": 1.0}
    assert_no_further_from_float(name, batch=2, **edit)


def _first_frame_given(name):
    masks = [torch.ones(1, 1, *shape[1:]) for shape in families.FAMILIES[name].small.latents]
    masks[0][:, :, 0] = 0
    return masks[0] if len(masks) == 1 else NestedTensor(masks)


def test_wan_with_a_timestep_for_each_frame():
    def load(name, dtype):
        model = families.load(name, dtype)
        model.model.__class__ = comfy.model_base.WAN22  # which the loader picks for 48 latent channels
        return model

    assert_no_further_from_float("wan", load=load, mask=_first_frame_given("wan"))


@pytest.mark.parametrize("name", ["ltx2", "h3"])
def test_video_from_a_first_frame(name):
    assert_no_further_from_float(name, mask=_first_frame_given(name))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="every test runs the kernels on a GPU")
def test_the_triton_kernels_inside_a_block_in_the_interpreter(own_fuser, monkeypatch):
    from comfyui_octavo.fusion.run import steps
    from comfyui_octavo.kernels import launch, triton_ops
    from comfyui_octavo.runtime import requirements

    family, launched, start = families.FAMILIES["krea2"], set(), launch._start
    model = families.load("krea2", torch.float16)
    del model.model.diffusion_model.blocks[1:]
    plain = quantize_model(model, Options(keep_float="txtfusion"))
    inputs = torch.zeros(1, 16, 1, 8, 8), family.conditioning(family.small, 3)
    expected = models.random_models.sample(plain, *inputs, 1)
    fused = accelerate(plain)
    models.random_models.sample(fused, *inputs, 1)  # the comparison with the host's block, at torch's speed

    monkeypatch.setattr(requirements, "triton_unsupported", lambda _: None)
    monkeypatch.setattr(steps, "quantizer_ops", lambda _: triton_ops)
    monkeypatch.setattr(launch, "_start", lambda kernel, *args: launched.add(kernel.__name__) or start(kernel, *args))
    device_state.cache_clear()
    assert snr(models.random_models.sample(fused, *inputs, 1), expected) > 35 and not unfused(fused)
    assert launched == {"octavo_rows", "octavo_gemm_pointer", "octavo_norm_rope"}
    device_state.cache_clear()


def test_lora_smoothing_weight_only_and_float_layers_together():
    model = models.load()
    plain, layers = quantize_model(model, Options(keep_float="*.txt_mlp, single_blocks.1.linear2")), {}
    for name, module in layers_of(plain).items():
        smooth = (torch.randn(module.in_features) / 4).exp().bfloat16()
        weight = quantize_smoothed(module.layer().weight.format, held_weight(model, name, "cpu"), smooth)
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
    assert snr(sample(fused, positive=positive, cfg=1), sample(model, positive=positive, cfg=1)) > SAME
    assert not unfused(fused)


def _patch_attention(patcher, _):
    patcher.set_model_attn1_output_patch(lambda seen, _: seen * 2)


def _patch_block(patcher, _):
    block = patcher.get_model_object(BLOCK)
    patcher.add_object_patch(
        f"{BLOCK}.forward", lambda *args, **kwargs: type(block).forward(block, *args, **kwargs) * 2
    )


def _patch_class(_, monkeypatch):
    forward = flux_layers.QKNorm.forward
    monkeypatch.setattr(flux_layers.QKNorm, "forward", lambda *args: [x * 2 for x in forward(*args)])


def _replace_function(_, monkeypatch):
    apply_mod = flux_layers.apply_mod
    monkeypatch.setattr(flux_layers, "apply_mod", lambda *args: apply_mod(*args) * 1.05)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (_patch_block, "replaced its forward"),
        (_patch_class, "is not ComfyUI's"),
        (_replace_function, "is not ComfyUI's"),
    ],
)
def test_a_changed_block_runs_the_hosts_code(quantized, change, reason, monkeypatch, caplog):
    before = sample(accelerate(quantized))
    change(quantized, monkeypatch)
    fused, expected = accelerate(quantized), sample(quantized)
    assert snr(sample(fused), expected) > SAME > snr(before, expected)
    assert any(line.startswith("single_blocks 0") and reason in line for line in unfused(fused))
    assert 1 <= caplog.text.count("run unfused") <= 2  # once for each kind of block


def test_a_patch_in_a_block_that_cannot_be_recorded_sees_each_call_once_and_the_parts_are_fused(monkeypatch):
    def counting(patcher):
        calls = []
        patcher.set_model_attn1_output_patch(lambda seen, _: calls.append(1) or seen / len(calls))
        return families.sample("sdxl", patcher, steps=2), len(calls)

    forward = BasicTransformerBlock.forward
    monkeypatch.setattr(BasicTransformerBlock, "forward", lambda *args, **kwargs: forward(*args, **kwargs))
    plain = quantize_model(families.load("sdxl"), Options())
    fused = accelerate(plain)
    (result, calls), (expected, expected_calls) = counting(fused), counting(plain.clone())
    assert snr(result, expected) > 35 and calls == expected_calls
    assert all(line.endswith("fused by themselves: attn1, ff, attn2") for line in status(fused)[1:])


def test_a_patch_that_comes_after_the_first_run_is_seen(quantized):
    fused = accelerate(quantized)
    sample(fused)
    for patcher in (fused, quantized):
        _patch_attention(patcher, None)
    assert snr(sample(fused), sample(quantized)) > SAME and "around 1 call" in status(fused)[-1]


def test_a_mask_is_fused(quantized):
    mask = {"attention_mask": torch.rand(1, 88, 88), "attention_mask_img_shape": (8, 8)}
    positive = [[context, {**extras, **mask}] for context, extras in models.conditioning(quantized)]
    fused = accelerate(quantized)
    assert snr(sample(fused, positive=positive, cfg=1), sample(quantized, positive=positive, cfg=1)) > SAME
    assert not unfused(fused)


def test_a_bypass_lora_and_the_users_attention_work_inside_fused_blocks(quantized):
    calls = []

    def override(host, *args, **kwargs):
        calls.append(args[0].shape)
        return host(*args, **kwargs) * 2

    patched = comfy.sd.load_bypass_lora_for_models(quantized, None, models.lora(quantized, 0.2), 1.0, 0)[0]
    fused = accelerate(patched)
    for patcher in (patched, fused):
        patcher.model_options["transformer_options"]["optimized_attention_override"] = override
    assert snr(sample(fused), sample(patched)) > SAME and not unfused(fused)
    assert calls[:3] == calls[3:] and status(fused)[-1].endswith("2 Linears unfused under a patch)")


def test_a_float_model_is_told_why_nothing_is_fused(caplog):
    model = models.load()
    fused = accelerate(model)
    assert torch.equal(sample(fused), sample(model))
    assert caplog.text.count("precision to int8") == 1 and "no 8-bit layer" in status(fused)[1]


def test_a_renamed_host_class_costs_nothing(quantized, monkeypatch):
    monkeypatch.delattr(flux_layers, "SingleStreamBlock")
    fused = accelerate(quantized)
    assert snr(sample(fused), sample(quantized)) > SAME and not unfused(fused)


def test_sd3_is_fused():
    model = models.load("sd3")
    fused = accelerate(quantize_model(model, Options()))
    assert snr(sample(fused), sample(model)) > SAME and all(": fused" in line for line in status(fused)[1:])


def _with_a_negative_model(positive, negative):
    prompt, latent = models.conditioning(positive), models.random_models.empty_latent(positive, 12)
    guider = DualModelGuider.execute(positive, prompt, 2.0, negative, models.random_models.negative(prompt))[0]
    noise, euler = comfy.sample.prepare_noise(latent, 0), comfy.samplers.sampler_object("euler")
    with torch.inference_mode():
        return guider.sample(noise, latent, euler, torch.tensor([1.0, 0.0]), disable_pbar=True, seed=0)


@pytest.mark.parametrize(("in_float", "said"), [(False, "blocks 0: fused"), (True, "Fused blocks: none")])
def test_a_guiders_second_model_has_its_own_blocks_and_lines(in_float, said):
    weights = models.random_models.random_weights(models.random_models.wan(256, 512, 1), torch.float32, seed=1)
    negative = models.random_models.load(weights, torch.float32)
    negative = negative if in_float else quantize_model(negative, Options())
    plain = quantize_model(models.load("wan"), Options())
    fused = accelerate(plain)
    assert snr(_with_a_negative_model(fused, negative), _with_a_negative_model(plain, negative)) > SAME
    *own, second = status(fused)[1:]
    assert all(": fused" in line for line in own) and "1: fused" in own[-1]
    assert second.startswith(f"Second model: {said}")


def test_an_object_patch_may_remove_blocks(quantized):
    quantized.add_object_patch(
        "diffusion_model.single_blocks", quantized.get_model_object("diffusion_model.single_blocks")[:1]
    )
    fused = accelerate(quantized)
    assert snr(sample(fused), sample(quantized)) > SAME and status(fused)[-1].startswith("single_blocks 0: fused")


def test_a_model_that_an_object_patch_compiles_is_left_alone(quantized):
    compiled = torch.compile(quantized.get_model_object("diffusion_model"), backend="eager")
    quantized.add_object_patch("diffusion_model", compiled)
    fused = accelerate(quantized, attention="unchanged")
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(sample(fused), sample(quantized))
    assert status(fused)[1:] == ["Fused blocks: none, because the model is compiled"]


def test_an_earlier_wrapper_may_pass_the_options_by_name(quantized):
    def by_name(executor, *args, **kwargs):
        return executor(*args[:5], transformer_options=args[5], **kwargs)

    quantized.add_wrapper(WrappersMP.APPLY_MODEL, by_name)
    fused = accelerate(quantized)
    assert snr(sample(fused), sample(quantized)) > SAME and not unfused(fused)


def test_a_block_that_agreed_in_one_format_is_only_compiled_for_another(own_fuser, monkeypatch):
    model, events = families.load("flux"), []
    monkeypatch.setattr(Plan, "precompile", lambda *_: events.append("compiled"))
    monkeypatch.setattr(check, "agrees", lambda *_: events.append("checked") or precision != "mxfp8")
    for tokens, precision, expected in [
        (20, "mxfp8", {"compiled", "checked"}),
        (21, "int8", {"compiled", "checked"}),
        (22, "w4a8", {"compiled"}),
    ]:
        events.clear()
        fused = accelerate(quantize_model(model, Options(precision)))
        families.sample("flux", fused, tokens=tokens)
        assert set(events) == expected and (": fused" in status(fused)[-1]) == (precision != "mxfp8")


@pytest.mark.parametrize("patch_is_after", [False, True])
def test_blocks_that_another_branchs_patch_hid_are_fused(patch_is_after):
    model, path = quantize_model(models.load(), Options()), "diffusion_model.single_blocks"
    if patch_is_after:
        model = accelerate(model)
    shorter = model.clone()
    shorter.add_object_patch(path, model.get_model_object(path)[:1])
    sample(shorter)  # its patch stays on the model until another is loaded
    sample(fused := model if patch_is_after else accelerate(model))
    assert status(fused)[-1].startswith("single_blocks 0-1: fused")
