"""A model's kernels are compiled on other threads, and its result does not depend on that."""

import threading

import pytest
import torch

from support import DEVICE, families  # isort: skip  (starts ComfyUI)
from support.models import random_models  # isort: skip

from comfyui_octavo.errors import log
from comfyui_octavo.fusion.fuser import Fuser
from comfyui_octavo.host import warm_up
from comfyui_octavo.host.accelerate import accelerate, blocks
from comfyui_octavo.host.accelerate.comfy_host import ComfyHost
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.kernels import launch
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.runtime import compile_queue
from comfyui_octavo.system.device import device_state


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["klein", "h3"])
def test_every_kernel_of_a_fused_model_and_of_its_lora_is_precompiled(name, monkeypatch):
    def start(kernel, device, grid, args, options):
        if launch._variant(kernel, device, args, options) not in compile_queue._queued:
            missed.append((kernel.fn.__name__, args[-1]))
        return real_start(kernel, device, grid, args, options)

    def compile(*arguments):
        real_compile(*arguments)
        threads.add(threading.current_thread())

    missed, threads, real_start, real_compile = [], set(), launch._start, launch._compile
    monkeypatch.setattr(blocks, "fuser", Fuser(ComfyHost()))
    monkeypatch.setattr(compile_queue, "_queued", set())
    device_state.cache_clear()
    monkeypatch.setattr(launch, "_compile", compile)
    fused = accelerate(quantize_model(families.load(name, torch.bfloat16), Options()))
    monkeypatch.setattr(launch, "_start", start)
    first = families.sample(name, fused)
    families.sample(name, random_models.with_lora(fused, random_models.random_lora(fused)))
    assert not missed and threads and threading.current_thread() not in threads
    assert torch.equal(families.sample(name, fused), first)


@pytest.mark.gpu
def test_no_step_of_the_servers_warm_up_fails(caplog):
    with caplog.at_level("DEBUG", log.name):
        warm_up._warm_up(DEVICE)
    assert "failed at the start" not in caplog.text
