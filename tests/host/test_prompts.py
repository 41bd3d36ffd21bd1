"""Accelerate keeps the prompts on the GPU, and a prompt of another length finds its kernels compiled."""

from concurrent.futures import wait

import pytest
import torch

from support import models  # isort: skip  (starts ComfyUI)

from comfy.conds import CONDRegular
from comfy.model_management import InterruptProcessingException
from comfy.patcher_extension import WrappersMP

from comfyui_octavo.host.accelerate import accelerate, prompts
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.kernels import launch
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.runtime import compile_queue


class OwnCond(CONDRegular):
    """Another node's kind of conditioning, which may hold more than a tensor."""


@pytest.mark.parametrize("is_plain", [True, False])
def test_only_plain_prompts_are_replaced_and_an_interrupt_restores_them(is_plain):
    def prompt_of(guider):
        return guider.conds["positive"][0]["model_conds"]["c_crossattn"]

    def outside(executor, guider, *args):
        if not is_plain:
            guider.conds["negative"][0]["model_conds"]["c_crossattn"] = OwnCond(prompt_of(guider).cond)
        seen.append(prompt_of(guider))
        try:
            return executor(guider, *args)
        finally:
            seen.append(prompt_of(guider))

    def inside(_, guider, *args):
        seen.append(prompt_of(guider))
        raise InterruptProcessingException

    seen, model = [], models.load()
    model.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, "outside", outside)
    fused = accelerate(model)
    fused.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, "inside", inside)
    with pytest.raises(InterruptProcessingException):
        models.sample(fused)
    before, during, after = seen
    assert after is before and (during is not before) == is_plain


@pytest.mark.gpu
@pytest.mark.parametrize("fits", [True, False])
def test_the_prompts_stay_on_the_gpu_if_they_are_small_and_the_result_is_the_same(fits, monkeypatch):
    def watch(executor, *args, **kwargs):
        devices.add(args[3].device.type)
        return executor(*args, **kwargs)

    devices, model = set(), models.load(dtype=torch.bfloat16)
    expected, fused = models.sample(model, cfg=2.0), accelerate(model)
    fused.add_wrapper(WrappersMP.APPLY_MODEL, watch)
    if not fits:
        monkeypatch.setattr(prompts, "_MOST_BYTES", 100)
    positive = models.conditioning(model)
    assert torch.equal(models.sample(fused, cfg=2.0, positive=positive), expected)
    assert devices == {"cuda" if fits else "cpu"} and positive[0][0].is_cpu


@pytest.mark.gpu
def test_a_prompt_that_needs_other_tiles_finds_them_compiled(monkeypatch):
    def note(kernel, device, grid, args, options):
        if "gemm" in kernel.__name__:
            launched.add(launch._variant(kernel, device, args, options))
        return start(kernel, device, grid, args, options)

    def sample(tokens):
        launched.clear()
        models.sample(fused, steps=1, positive=models.random_models.conditioning(model, tokens))
        return set(launched)

    launched, start, make = set(), launch._start, models.random_models
    model = make.load(make.random_weights(make.flux(1280, 1, 0, 256), torch.bfloat16), torch.bfloat16)
    fused = accelerate(quantize_model(model, Options()))
    monkeypatch.setattr(launch, "_start", note)
    first = sample(40)
    wait(list(compile_queue.unfinished.values()))
    compiled = set(compile_queue._queued)
    new = sample(601) - first
    assert new and new <= compiled
