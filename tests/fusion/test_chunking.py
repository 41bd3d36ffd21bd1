"""A plan in chunks gives the same bits as the whole plan, in less memory."""

import dataclasses
import sys
from collections import Counter

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

from support import DEVICE, families

from support.fusion import future, make_arguments, make_block  # isort: skip  (starts ComfyUI)
from support.models import random_models  # isort: skip

import comfy.model_base
import comfy.ops
from comfy.ldm.modules import attention as host_attention
from comfy.nested_tensor import NestedTensor

from comfyui_octavo import fallback
from comfyui_octavo.fusion import check
from comfyui_octavo.fusion.fuser import Fuser
from comfyui_octavo.fusion.run import chunking
from comfyui_octavo.host.accelerate import accelerate, blocks
from comfyui_octavo.host.accelerate.comfy_host import ComfyHost
from comfyui_octavo.host.model.linear import OctavoLinear
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.quant.plan import Options

LATENTS = {
    "h3": [(24, 4, 16, 16), (32, 2, 12)],
    "ltx2": [(128, 5, 8, 7), (8, 20, 16)],
    "wan": [(16, 5, 14, 16)],
    "flux": [(16, 32, 32)],
    "krea2": [(16, 1, 32, 32)],
}


def one_attention_kernel(q, k, v, **kwargs):
    """At these small sizes, though not at a long video's, the choice of kernel depends on the number of heads."""
    if kwargs.pop("enable_gqa", False):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, **kwargs)


def in_float64(function):
    """The last bits of a CPU's float GEMM depend on its shapes, and these are then rounded away."""

    def widened(x, *args, **kwargs):
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.double, (args, kwargs))
        return function(x.double(), *args, **kwargs).to(x.dtype)

    return widened


@pytest.fixture
def short_of_memory(monkeypatch):
    """Chunks of a test's size. Returns a function that says whether memory is short."""
    monkeypatch.setattr(chunking, "CHUNK_ROWS", 72)
    monkeypatch.setattr(chunking, "FEWEST_CHUNKS", 2)
    monkeypatch.setattr(blocks, "fuser", Fuser(ComfyHost()))
    if DEVICE.type == "cuda":
        monkeypatch.setattr(comfy.ops, "scaled_dot_product_attention", one_attention_kernel)
    else:
        for owner, name in ((torch.nn.functional, "linear"), (host_attention, "efficient_dot_product_attention")):
            monkeypatch.setattr(owner, name, in_float64(getattr(owner, name)))
    return lambda short: monkeypatch.setattr(chunking, "is_short_of_memory", lambda *_: short)


def sample(name, patcher, first_frame=False, cfg=1.0):
    family = families.FAMILIES[name]
    size = dataclasses.replace(family.small, latents=LATENTS[name])
    masks = [torch.ones(1, 1, *shape[1:]) for shape in size.latents]
    masks[0][:, :, 0] = 0
    mask = (masks[0] if len(masks) == 1 else NestedTensor(masks)) if first_frame else None
    steps = 3 if DEVICE.type == "cuda" else 1  # launched, recorded, replayed
    return random_models.sample(patcher, family.latent(size), family.conditioning(size), steps, cfg, mask=mask)


def fused(name, precision="int8"):
    model = families.load(name, torch.bfloat16)
    if name == "wan":
        model.model.__class__ = comfy.model_base.WAN22  # which has a timestep for each frame
    return accelerate(quantize_model(model, Options(precision)))


def assert_same_bits(short_of_memory, name, patcher, **options):
    """Returns the chunked plans' peak memory as a share of the whole ones'."""
    short_of_memory(False)
    whole = sample(name, patcher, **options)
    short_of_memory(True)
    assert torch.equal(sample(name, patcher, **options), whole)
    plans = [plan for plan in blocks.fuser._plans.values() if "chunked" in vars(plan)]
    assert plans and all(plan.chunked is not plan.whole for plan in plans)
    return max(plan.chunked.peak_bytes for plan in plans) / max(plan.whole.peak_bytes for plan in plans)


@pytest.mark.parametrize("name", LATENTS)
def test_a_family_in_chunks(name, short_of_memory):
    share = assert_same_bits(short_of_memory, name, fused(name))
    assert share < 0.9 if name in ("h3", "krea2", "ltx2") else share <= 1  # the others' small forms peak in attention


@pytest.mark.parametrize("name", ["h3", "ltx2", "wan"])
def test_a_batch_with_modulation_by_frame(name, short_of_memory):
    assert_same_bits(short_of_memory, name, fused(name), first_frame=True, cfg=2.0)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "mxfp8", "w4a8"])
def test_with_a_lora(precision, short_of_memory):
    patcher = fused("h3", precision)
    assert_same_bits(short_of_memory, "h3", random_models.with_lora(patcher, random_models.random_lora(patcher)))


@pytest.mark.parametrize("name", ["h3", "ltx2"])
def test_the_first_use_check_runs_on_fewer_tokens(name, short_of_memory, monkeypatch):
    checked, agrees = [], check.agrees
    monkeypatch.setattr(check, "agrees", lambda plan, *rest: checked.append(plan) or agrees(plan, *rest))
    short_of_memory(True)
    sample(name, fused(name))
    longest = max(blocks.fuser._plans.values(), key=lambda plan: plan.tokens or 0)
    assert longest.tokens and longest not in checked and longest.structure in [plan.structure for plan in checked]


def test_another_nodes_attention_is_called_with_every_head(short_of_memory):
    def override(attention, q, k, v, heads, *args, **kwargs):
        seen.append(heads)
        return attention(q, k, v, heads, *args, **kwargs)

    patcher, seen = fused("h3"), []
    patcher.model_options["transformer_options"]["optimized_attention_override"] = override
    assert_same_bits(short_of_memory, "h3", patcher)
    assert set(seen) == {3}


def test_a_streamed_layer_is_fetched_as_often_as_without_chunks(short_of_memory, monkeypatch):
    """Dynamic VRAM adds a prefetched layer's bias patches at each fetch, and reuses the memory once it is released."""

    def acquire(module, x):
        weight, bias, _ = real_acquire(module, x)
        fetches.append(module)
        return weight.clone(), None if bias is None else bias.clone(), "token"

    def release(module, weight, bias, token):
        weight._qdata.zero_()
        if bias is not None:
            bias.zero_()

    patcher, fetches, results, real_acquire = fused("ltx2"), [], [], OctavoLinear.acquire
    short_of_memory(False)
    resident = sample("ltx2", patcher)
    monkeypatch.setattr(OctavoLinear, "acquire", acquire)
    monkeypatch.setattr(OctavoLinear, "release", release)
    for short in (False, True):
        short_of_memory(short)
        fetches.clear()
        assert torch.equal(sample("ltx2", patcher), resident)
        results.append(Counter(fetches))
    assert results[0] == results[1]


def test_a_block_that_cannot_be_cut_runs_whole_and_says_so(short_of_memory, monkeypatch, caplog):
    monkeypatch.setattr(chunking, "in_chunks", lambda *_: 1 / 0)
    short_of_memory(True)
    assert sample("h3", fused("h3")).isfinite().all() and "runs whole although VRAM is short" in caplog.text


@pytest.mark.gpu
def test_memory_is_short_only_for_what_would_not_fit():
    total = torch.cuda.get_device_properties(DEVICE).total_memory
    assert chunking.is_short_of_memory(DEVICE, total) and not chunking.is_short_of_memory(DEVICE, 1024)


INSTRUCTION = st.tuples(
    st.sampled_from(list(future.INSTRUCTIONS)), st.integers(-2, 3), st.integers(-3, 3), st.integers(1, 159)
)


@torch.inference_mode()
def has_the_same_bits_in_chunks(program, batch):
    block, own, results = make_block("interpret", tuple(program), weight_only=False), Fuser(ComfyHost()), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunking, "CHUNK_ROWS", 72)
        patch.setattr(chunking, "FEWEST_CHUNKS", 2)
        patch.setattr(fallback, "warn_once", pytest.fail)
        patch.setattr(check, "agrees", lambda *_: True)
        for short in (False, True):
            patch.setattr(chunking, "is_short_of_memory", lambda *_, short=short: short)
            arguments = make_arguments(batch, tokens=160)
            results.append([*tree_leaves(own.prepare(block, arguments, {})[1]()), arguments[0]])
    return all(map(torch.equal, *results))


@seed(0)
@settings(max_examples=3 if DEVICE.type == "cuda" else 60)
@given(program=st.lists(INSTRUCTION, min_size=2, max_size=9), batch=st.integers(1, 2))
def test_any_block(program, batch):
    assert has_the_same_bits_in_chunks(program, batch)


@pytest.mark.xfail(
    reason="a known fault: the last bit differs", strict=DEVICE.type == "cpu" and sys.platform == "linux"
)
def test_a_norm_that_two_linears_read_on_either_side_of_a_cut():
    program = [("norm", 0, 0, 1), ("residual of a segment", -1, 0, 1), ("join tokens", 0, 1, 82)]
    assert has_the_same_bits_in_chunks(program, 2)
