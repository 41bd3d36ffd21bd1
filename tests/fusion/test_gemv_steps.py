"""A fused Linear of a few rows hands its prologue to the GEMV."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from support import DEVICE, snr
from support.backends import own_device_state, with_triton  # noqa: F401  (fixtures)
from support.kernels import torch_ops, triton_ops

from support.fusion import make_arguments, make_block  # isort: skip  (starts ComfyUI)

from comfyui_octavo.fusion import check as plan_check
from comfyui_octavo.fusion.fuser import Fuser
from comfyui_octavo.host.accelerate.comfy_host import ComfyHost
from comfyui_octavo.runtime import dispatch

pytestmark = pytest.mark.usefixtures("with_triton")


@pytest.mark.parametrize("kind", ["geglu", "joined"])
@torch.inference_mode()
def test_a_plan_for_one_token_runs_on_the_gemv(kind, monkeypatch):
    """Its arithmetic is torch's here, since the interpreter would take seconds."""
    prologues = []

    def gemv(x, weight, dtype, smooth, prologue, epilogue):
        prologues.append(prologue.ops)
        return real(x, weight, dtype, smooth, prologue, epilogue)

    real = triton_ops.gemv if DEVICE.type == "cuda" else torch_ops.gemv
    monkeypatch.setattr(triton_ops, "gemv", gemv)
    monkeypatch.setattr(dispatch, "check", lambda *_: None)
    monkeypatch.setattr(plan_check, "agrees", lambda *_: True)
    block, (arguments, expected) = make_block(kind), (make_arguments(batch=1, tokens=1) for _ in range(2))
    _, run = Fuser(ComfyHost()).prepare(block, arguments, {})
    results, fused = tree_leaves(run()), list(prologues)
    for result, truth in zip(results, tree_leaves(block(*expected)), strict=True):
        assert snr(result, truth) > 70
    assert fused and (any(fused) or kind == "joined")  # whose head takes a pass of its own
