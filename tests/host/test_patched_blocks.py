"""Real families stay fused, and give the unfused model's result, under the patches of popular nodes."""

import dataclasses
import gc
import sys
import types

import pytest
import torch
from torch import nn

from support import DEVICE, families, snr

from support.fusion import patchable  # isort: skip  (starts ComfyUI)
from support.models import random_models  # isort: skip

import comfy.model_patcher
import comfy.ops
from comfy.ldm.ace.attention import LinearTransformerBlock
from comfy.ldm.anima import lllite
from comfy.ldm.modules.attention import optimized_attention
from comfy.ldm.wan import model_multitalk
from comfy_extras.nodes_nag import NAGuidance

from comfyui_octavo.fusion import check
from comfyui_octavo.fusion.run import chunking
from comfyui_octavo.fusion.trace import leaves
from comfyui_octavo.host.accelerate import accelerate, blocks, status
from comfyui_octavo.host.model.linear import Layer, OctavoLinear
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.quant.formats import Int8
from comfyui_octavo.quant.plan import Options

SAME = 35  # dB between two sound runs that round differently

pytestmark = pytest.mark.usefixtures("own_fuser")


def quantized(name):
    return quantize_model(families.load(name), Options())


def assert_fused_and_the_same(name, patch, plain=None, **options):
    """`patch` takes a patcher and a list for its calls. Returns the lines of the blocks that call it."""

    def sample(patcher):
        calls = []
        patcher = patch(patcher, calls) or patcher
        return patcher, families.sample(name, patcher, **{"steps": 2, **options}), calls

    plain = plain or quantized(name)
    unpatched = families.sample(name, plain, **{"steps": 2, **options})
    fused, found, calls = sample(accelerate(plain))  # first, since a patch may leave attributes on the shared modules
    _, expected, expected_calls = sample(plain.clone())
    lines = status(fused)[1:]
    print(name, f"{snr(found, expected):.1f} dB, without the patch {snr(unpatched, expected):.1f}", *lines, sep="\n")
    assert snr(found, expected) > snr(unpatched, expected) + 6
    if snr(found, expected) <= SAME:  # a patch can magnify the rounding, which differs more on a GPU
        truth = sample(families.load(name))[1]
        assert snr(found, truth) > snr(expected, truth) - 1
    assert calls == expected_calls and all(": fused" in line and "unfused" not in line for line in lines)
    around = [line for line in lines if "of other nodes' code" in line]
    assert around
    return around


def _guided(patcher, _):
    return NAGuidance.execute(patcher, 5.0, 0.5, 1.5)[0]


@pytest.mark.parametrize("name", ["flux", "klein", "krea2", "sdxl"])
def test_normalized_attention_guidance(name):
    assert_fused_and_the_same(name, _guided)


@pytest.mark.parametrize("name", ["flux", "krea2"])
def test_guidance_in_bfloat16_is_no_further_from_float_and_is_recorded_in_the_first_step(name, monkeypatch):
    def sample(patcher, **options):
        return families.sample(name, _guided(patcher, None), **options)

    truth, plain = sample(families.load(name)), quantize_model(families.load(name, torch.bfloat16), Options())
    fused = accelerate(plain)
    found, before = snr(sample(fused), truth), snr(sample(plain), truth)
    print(f"{name}: unfused {before:.2f} dB, fused {found:.2f}")
    assert found > before - 0.5 and "unfused" not in str(status(fused))
    monkeypatch.setattr(leaves.Recorder, "record", pytest.fail)
    sample(fused, steps=2)


@pytest.mark.parametrize("name", ["flux", "krea2", "qwen"])
def test_a_patch_that_drops_keys_at_every_other_call(name):
    def patch(patcher, calls):
        def fewer_keys(q, k, v, pe=None, attn_mask=None, extra_options=None):
            calls.append((q.shape, extra_options["block_index"]))
            return {"q": q * 2, "v": v.flip(2)} if len(calls) % 2 else {"k": k[:, :, :9], "v": v[:, :, :9], "pe": pe}

        def unrotated(q, k, v, **_):
            return {"pe": None} if name != "qwen" else {"q": k, "k": q}

        patcher.set_model_attn1_patch(fewer_keys if name != "qwen" else unrotated)
        patcher.set_model_attn1_patch(unrotated if name != "qwen" else lambda q, k, v, **_: {"v": v * 2})

    assert_fused_and_the_same(name, patch)


def test_a_picture_prompt_that_replaces_cross_attention_with_the_unets_other_patches():
    def patch(patcher, calls):
        def with_a_picture(q, k, v, extra):
            calls.append((extra["block"], extra["block_index"], float(extra["sigmas"][0])))
            picture = optimized_attention(q, k[:, :4] * 2, v[:, :4], extra["n_heads"])
            return optimized_attention(q, k, v, extra["n_heads"]) + picture

        for block in [*(("input", n) for n in range(9)), ("middle", 0), *(("output", n) for n in range(9))]:
            patcher.set_model_attn2_replace(with_a_picture, *block, 0)
        patcher.set_model_attn1_patch(lambda q, k, v, _: (q, k[:, ::2], v[:, ::2]))
        patcher.set_model_attn2_output_patch(lambda out, _: out * 1.5)

    assert "around 3 calls" in assert_fused_and_the_same("sdxl", patch)[0]


@pytest.mark.parametrize(("count", "options"), [(1, {"batch": 3, "cfg": 1.0}), (7, {})], ids=["a batch of 3", "seven"])
def test_hypernetworks(count, options):
    """Three rows of a tensor unpack as the patch's three results do."""

    def patch(patcher, _):
        for add in [patcher.set_model_attn1_patch, patcher.set_model_attn2_patch] * count:
            add(lambda q, k, v, _: (q, k * 1.1, v * 1.1))

    assert_fused_and_the_same("sdxl", patch, **options)


@pytest.mark.filterwarnings("error::UserWarning")
def test_animas_lllite_whose_last_patch_returns_the_dict_that_it_is_given():
    def patch(patcher, _):
        def with_a_picture(args):
            args["transformer_options"]["model_patch_data"][control] = "its embedding"
            return args

        network = types.SimpleNamespace(apply=lambda x, _, index, *rest: x * (1.5 + index))
        control = lllite.AnimaLLLitePatch(types.SimpleNamespace(model=network), None, None, 1.0, 1.0, 0.0)
        patcher.set_model_post_input_patch(with_a_picture)
        patcher.set_model_attn1_patch(lllite.AnimaLLLiteAttentionPatch(control, {"q": "q", "v": "v"}))
        patcher.set_model_attn2_patch(lllite.AnimaLLLiteAttentionPatch(control, {"q": "q"}))
        patcher.set_model_patch(lllite.AnimaLLLiteMLPPatch(control), "mlp_patch")

    assert "around 3 calls" in assert_fused_and_the_same("anima", patch)[0]


@pytest.mark.parametrize(
    ("name", "stack", "part"), [("qwen", "transformer_blocks", "attn"), ("h3", "blocks", "adaln_proj")]
)
def test_a_replaced_part_that_returns_several_tensors(name, stack, part):
    def forward(self, *args, **kwargs):
        return tuple(x * 2 for x in type(self).forward(self, *args, **kwargs))

    assert_fused_and_the_same(name, lambda patcher, _: _replace(patcher, part, forward, stack))


def _replace(patcher, part, forward, stack="blocks"):
    for index, block in enumerate(patcher.get_model_object(f"diffusion_model.{stack}")):
        path = ".".join(filter(None, (f"diffusion_model.{stack}.{index}", part, "forward")))
        patcher.add_object_patch(path, types.MethodType(forward, block.get_submodule(part)))


def test_wans_cross_attention_replaced_by_one_with_guidance():
    def patch(patcher, calls):
        def guided(self, x, context, transformer_options=None, **_):
            calls.append(x.shape)
            self.negative = -context
            positive, negative = (type(self).forward(self, x, prompt) for prompt in (context, self.negative))
            return positive * 3 - negative * 2

        _replace(patcher, "cross_attn", guided)

    assert_fused_and_the_same("wan", patch)


@pytest.mark.parametrize(("name", "part"), [("wan", "ffn"), ("h3", "mlp"), ("ltx2", "ff")])
def test_a_feed_forward_in_chunks_is_said_to_be_needless(name, part, caplog):
    def patch(patcher, calls):
        def forward(self, x):
            calls.append(x.shape)
            return torch.cat([type(self).forward(self, rows) for rows in x.chunk(2, -2)], -2) * 2

        forward.__qualname__ = "WanffnChunkPatch.__get__.<locals>.wrapped_forward"
        stack = "transformer_blocks" if name == "ltx2" else "blocks"
        for index, block in enumerate(patcher.get_model_object(f"diffusion_model.{stack}")):
            path = f"diffusion_model.{stack}.{index}.{part}.forward"
            patcher.add_object_patch(path, types.MethodType(forward, block.get_submodule(part)))

    assert_fused_and_the_same(name, patch)
    assert caplog.text.count("you can remove KJNodes' Chunk FeedForward node") == 1


def minimax_attn_lowmem_forward(self, x, **kwargs):
    return type(self).forward(self, x.pop() if isinstance(x, list) else x, **kwargs) * 2


def minimax_block_lowmem_forward(self, *args, **kwargs):
    return type(self).forward(self, *args, **kwargs)


def test_h3s_attention_replaced_to_save_memory(caplog):
    assert_fused_and_the_same("h3", lambda patcher, _: _replace(patcher, "attn", minimax_attn_lowmem_forward))
    assert caplog.text.count("you can remove KJNodes' Low VRAM Attention node") == 1


def test_a_block_whose_own_forward_is_replaced_too_has_only_its_other_parts_fused(caplog):
    plain = quantized("h3")
    fused, plain = accelerate(plain), plain.clone()
    for patcher in (fused, plain):
        _replace(patcher, "attn", minimax_attn_lowmem_forward)
        _replace(patcher, "", minimax_block_lowmem_forward)
    assert snr(families.sample("h3", fused), families.sample("h3", plain)) > SAME
    assert status(fused)[-1].endswith("fused by themselves: mlp") and "you can remove KJNodes' Low VRAM" in caplog.text


def _h3_that_takes_an_attention():
    plain = quantized("h3")
    for block in plain.get_model_object("diffusion_model.blocks"):
        block.__class__ = patchable.H3Block
    return plain


def _sparse_attention(patcher, calls):
    """As Model Sparse Attention: a closure for each block, which leaves the first calls dense."""

    def patch_for(block):
        def attention(h, rope_freqs=None, transformer_options=None):
            calls.append(h.shape)
            return block.attn.out_proj(block.attn.qkv_proj(h).chunk(3, -1)[2])

        def block_patch(args, _):
            calls.append("block")
            given = (args[name] for name in ("img", "t_emb", "mod_segments", "rope_freqs", "transformer_options"))
            return {"img": block(*given, attention=attention if len(calls) > 2 else None)}

        return block_patch

    for index, block in enumerate(patcher.get_model_object("diffusion_model.blocks")):
        patcher.set_model_patch_replace(patch_for(block), "dit", "double_block", index)


def test_sparse_attention():
    (line,) = assert_fused_and_the_same("h3", _sparse_attention, _h3_that_takes_an_attention())
    assert "left to torch" not in line


def test_a_long_video_is_checked_short_and_runs_in_chunks_around_sparse_attention(monkeypatch):
    checked, agrees = [], check.agrees
    monkeypatch.setattr(check, "agrees", lambda plan, *rest: checked.append(plan) or agrees(plan, *rest))
    monkeypatch.setattr(chunking, "CHUNK_ROWS", 72)
    monkeypatch.setattr(chunking, "FEWEST_CHUNKS", 2)
    monkeypatch.setattr(chunking, "is_short_of_memory", lambda *_: True)
    family = families.FAMILIES["h3"]
    size = dataclasses.replace(family.small, latents=[(24, 8, 16, 16), (32, 2, 12)])

    def sample(patcher):
        _sparse_attention(patcher, ["block"] * 2)
        return random_models.sample(patcher, family.latent(size), family.conditioning(size), 1)

    plain = _h3_that_takes_an_attention()
    assert snr(sample(accelerate(plain)), sample(plain.clone())) > SAME
    (long,) = (plan for plan in blocks.fuser._plans.values() if "chunked" in vars(plan) and plan not in checked)
    assert long.chunked.peak_bytes < 0.5 * long.whole.peak_bytes
    assert all((plan.tokens or 0) < long.tokens for plan in checked)


def test_infinite_talk(monkeypatch):
    talk = nn.Module()
    talk.blocks = nn.ModuleList(
        model_multitalk.WanMultiTalkAttentionBlock(256, 32, operations=comfy.ops.manual_cast) for _ in range(2)
    )
    for block in talk.blocks:
        block.audio_cross_attn = model_multitalk.SingleStreamMultiAttention(
            256, 32, 2, True, operations=comfy.ops.manual_cast
        )
    talk.load_state_dict(random_models.random_weights(talk, torch.float32))
    model_patch, unraisable = comfy.model_patcher.ModelPatcher(talk, DEVICE, torch.device("cpu")), []
    audio, masks = torch.randn(1, 3, 8, 32, device=DEVICE), torch.zeros(3, 25)
    masks[0, ::3] = 1  # with random weights, rounding would decide which of several speakers a token belongs to
    monkeypatch.setattr(sys, "unraisablehook", unraisable.append)

    def patch(patcher, _):
        patcher.set_model_patch(model_multitalk.MultiTalkCrossAttnPatch(model_patch), "attn2_patch")
        patcher.set_model_patch(model_multitalk.MultiTalkGetAttnMapPatch(masks), "attn1_patch")
        patcher.model_options["transformer_options"]["audio_embeds"] = audio

    assert "around 2 calls" in assert_fused_and_the_same("wan", patch, cfg=1.0)[0]
    gc.collect()
    assert not unraisable


def test_another_nodes_attention_outlives_the_check_of_a_block_with_two_patches():
    """As InfiniteTalk's two, which each get the options in a dict, with SageAttention."""

    def patch(patcher, calls):
        def override(attention, *args, **kwargs):
            calls.append(args[0].shape)
            return attention(*args, **kwargs) * 3

        patcher.model_options["transformer_options"]["optimized_attention_override"] = override
        for name in ("attn1_patch", "attn2_patch"):
            patcher.set_model_patch(lambda args: args["x"], name)

    assert_fused_and_the_same("wan", patch)


def _in_int8(module):
    module.load_state_dict(random_models.random_weights(module, torch.float32))
    module.to(DEVICE).requires_grad_(False)
    for path, old in list(module.named_modules()):
        if isinstance(old, nn.Linear):
            module.set_submodule(
                path, OctavoLinear(Layer(Int8(64).quantize(old.weight), True), old.bias, torch.float32)
            )
    return module


@torch.inference_mode()
def test_an_object_with_a_finalizer_gets_no_stand_in(monkeypatch):
    block, unraisable = _in_int8(patchable.Block("geglu")), []
    monkeypatch.setattr(sys, "unraisablehook", unraisable.append)
    patcher, x = comfy.model_patcher.ModelPatcher(nn.Module(), DEVICE, DEVICE), torch.randn(1, 24, 128, device=DEVICE)
    blocks.fuser.prepare(block, (x, x, None, patcher), {})
    gc.collect()
    assert not unraisable


@torch.inference_mode()
def test_ace_steps_block_with_the_relu_of_its_attention():
    settings = dict(add_cross_attention=True, add_cross_attention_dim=128, operations=comfy.ops.manual_cast)
    block, runner = _in_int8(LinearTransformerBlock(128, 2, 64, **settings)), blocks.Block()
    x, text, time = (torch.randn(shape, device=DEVICE) for shape in [(1, 40, 128), (1, 20, 128), (1, 6 * 128)])
    arguments = dict(encoder_hidden_states=text, attention_mask=x.new_ones(1, 40), temb=time)
    arguments["encoder_attention_mask"] = x.new_ones(1, 20)
    with blocks.fusing([(runner, block)]):
        found = block(x, **arguments)
    assert runner.status.startswith("fused") and "other nodes" not in runner.status
    assert snr(found, block(x, **arguments)) > 50


@torch.inference_mode()
def test_wan_animate_2_with_a_pose_video():
    animate = pytest.importorskip("comfy.ldm.wan.model_animate2", reason="ComfyUI has it from 0.33")
    model = animate.WanAnimate2Model(dim=256, ffn_dim=512, num_heads=2, num_layers=2, operations=comfy.ops.manual_cast)
    model.load_state_dict(random_models.random_weights(model, torch.float32))
    model.to(DEVICE).requires_grad_(False)
    runners = [(blocks.Block(), _in_int8(block)) for block in model.blocks]
    x, pose, text = (
        torch.randn(shape, device=DEVICE) for shape in [(1, 36, 3, 10, 10), (1, 16, 2, 10, 10), (1, 300, 4096)]
    )

    def run():
        return model(x, x.new_ones(1), text, pose_latents=pose, reference_strength=0.8, transformer_options={})

    with blocks.fusing(runners):
        found = run()
    assert snr(found, run()) > 50 and all(runner.status.startswith("fused") for runner, _ in runners)
