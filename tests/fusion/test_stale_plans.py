"""A plan follows a patch that gives a part of its block a tensor or a module, reshapes one, or takes one away."""

import pytest
import torch
from torch import nn

from support import DEVICE, models, snr

from support.fusion import make_arguments, make_block  # isort: skip  (starts ComfyUI)

import comfy.ops

from comfyui_octavo.fusion.fuser import Fuser
from comfyui_octavo.host.accelerate import accelerate, status
from comfyui_octavo.host.accelerate.comfy_host import ComfyHost
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.quant.plan import Options


def parameter(*shape):
    return nn.Parameter(torch.rand(shape, device=DEVICE) * 3, requires_grad=False)


def bare_norm(kind):
    return lambda: kind(128, elementwise_affine=False)


def norm_with_weights():
    norm = comfy.ops.manual_cast.LayerNorm(128)
    norm.weight, norm.bias = parameter(128), parameter(128)
    return norm


def activation():
    return nn.Sequential(nn.PReLU(1, 3.0, DEVICE).requires_grad_(False))


CHANGES = {
    "a weight": (bare_norm(comfy.ops.manual_cast.LayerNorm), lambda norm: setattr(norm, "weight", parameter(128))),
    "a weight for RMS": (bare_norm(comfy.ops.manual_cast.RMSNorm), lambda n: setattr(n, "weight", parameter(128))),
    "a bias": (bare_norm(nn.LayerNorm), lambda norm: setattr(norm, "bias", parameter(128))),
    "no bias": (norm_with_weights, lambda norm: setattr(norm, "bias", None)),
    "another shape": (activation, lambda chain: setattr(chain[0], "weight", parameter(24))),
    "one more module": (activation, lambda chain: chain.append(nn.Tanh())),
}


@pytest.mark.parametrize(("make", "change"), CHANGES.values(), ids=CHANGES)
@torch.inference_mode()
def test_a_change_after_the_first_run_is_followed(make, change):
    own, block = Fuser(ComfyHost()), make_block("post_norm")
    block.norm = make()
    before = own.prepare(block, make_arguments(), {})[1]()
    change(block.norm)
    expected = block(*make_arguments())
    assert snr(before, expected) < 30 and snr(own.prepare(block, make_arguments(), {})[1](), expected) > 50


@torch.inference_mode()
def test_a_weight_that_is_only_moved_costs_no_new_look_at_the_block():
    own, block = Fuser(ComfyHost()), make_block("post_norm")
    own.prepare(block, make_arguments(), {})
    known, block.norm.weight = own._trees[block], parameter(128)
    assert snr(own.prepare(block, make_arguments(), {})[1](), block(*make_arguments())) > 50
    assert own._trees[block] is known


def test_an_object_patch_that_gives_a_norm_a_weight_comes_and_goes():
    def sample(patcher):
        return models.sample(patcher, steps=1, cfg=1.0, side=16)

    def patched(patcher):
        clone = patcher.clone()
        clone.add_object_patch("diffusion_model.single_blocks.0.pre_norm.weight", weight)
        return clone

    plain = quantize_model(models.load(), Options())
    fused, weight = accelerate(plain), parameter(plain.model.diffusion_model.hidden_size)
    before, found, after = sample(fused), sample(patched(fused)), sample(fused)
    assert snr(found, sample(patched(plain))) > 35 > snr(found, before) and torch.equal(after, before)
    assert all(": fused" in line for line in status(fused)[1:])
