"""An error in a fused block costs one run's speed, and every run that it costs says so."""

import types

import pytest
import torch

from support import snr
from support.backends import correct_product, failures, own_device_state, raises  # noqa: F401  (every test uses it)

from support.fusion import make_arguments, make_block  # isort: skip  (starts ComfyUI)

from comfyui_octavo.errors import collect_warnings
from comfyui_octavo.fusion import check, fuser
from comfyui_octavo.fusion.fuser import Fuser
from comfyui_octavo.fusion.run import chunking, steps
from comfyui_octavo.fusion.run.linear_step import FusedLinear
from comfyui_octavo.fusion.trace import record
from comfyui_octavo.host.accelerate import blocks
from comfyui_octavo.host.accelerate.comfy_host import ComfyHost
from comfyui_octavo.quant.formats import Int8
from comfyui_octavo.runtime.backends import BACKENDS


@pytest.fixture
def run(monkeypatch):
    """Calls a block as one sampling run would, checks its result, and returns its status and the warnings."""
    monkeypatch.setattr(blocks, "fuser", Fuser(ComfyHost()))
    runner = blocks.Block()

    def run(block, tokens=24):
        with collect_warnings() as warnings:
            assert snr(runner.run(block, None, *make_arguments(1, tokens)), block(*make_arguments(1, tokens))) > 35
        return runner.status, " ".join(warnings)

    with torch.inference_mode():
        yield run


@pytest.mark.parametrize("kind", ["post_norm", "redone_prefix"], ids=["to a new tensor", "in place"])
def test_a_fused_call_that_no_back_end_can_run_is_held_against_none(run, monkeypatch, kind):
    block, launch = make_block(kind, weight_only=False), FusedLinear._launch
    healthy = run(block)

    def bad_call(step, *args):
        return raises() if step.outputs or kind == "post_norm" else launch(step, *args)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="No such file"):
        patch.setattr(FusedLinear, "_launch", bad_call)
        run(block, tokens=30)
    assert not failures() and run(block) == healthy


def test_after_a_kernel_failed_in_place_the_next_run_has_it_back(run, monkeypatch):
    def once(activations, call):
        is_real = call.epilogue.out is not None and len(call.epilogue.out) == 25 and len(call.x) != 25
        return raises() if is_real and pending and pending.pop() else correct_product(activations, call)

    block, pending = make_block("redone_prefix", weight_only=False), [True]
    monkeypatch.setitem(BACKENDS, Int8().backends[0], BACKENDS["torch_int8"]._replace(product=once))
    healthy = run(block)
    with pytest.raises(RuntimeError, match="Run again"):
        run(block, tokens=30)
    assert run(block, tokens=30) == healthy and not failures()


@pytest.mark.parametrize("in_chunks", [False, True])
def test_a_pass_in_torch_is_reported_in_every_run_until_its_kernel_works(run, monkeypatch, in_chunks):
    block = make_block("gated_norm")
    monkeypatch.setattr(chunking, "CHUNK_ROWS", 72)
    monkeypatch.setattr(chunking, "FEWEST_CHUNKS", 2)
    monkeypatch.setattr(chunking, "is_short_of_memory", lambda *_: in_chunks)
    healthy = run(block, 160)
    with monkeypatch.context() as patch:
        patch.setattr(steps, "quantizer_ops", lambda _: types.SimpleNamespace(transform_rows=raises))
        for _ in range(3):
            status, warnings = run(block, 170)
            assert status == "fused (1 pass in torch after a kernel failed)"
            assert "No such file" in warnings
    assert [run(block, 170) for _ in range(7)][-1] == healthy and "1 other pass" in healthy[0]


@pytest.mark.parametrize(
    ("owner", "name"),
    [(record.Tracer, "_operator"), (record.Tracer, "_host_call"), (fuser.Plan, "__init__"), (check, "agrees")],
    ids=["an operator", "the recording", "the rewriting", "the check"],
)
def test_a_block_that_an_error_left_unfused_is_fused_in_the_next_run(run, monkeypatch, owner, name):
    block = make_block("geglu")
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, raises)
        status, warnings = run(block)
    assert status.startswith("not fused") and "No such file" in warnings
    status, warnings = run(block)
    assert status.startswith("fused") and not warnings


def test_a_plan_that_was_wrong_once_is_not_tried_again(run, monkeypatch):
    block = make_block("geglu")
    with monkeypatch.context() as patch:
        patch.setattr(check, "agrees", lambda *_: False)
        run(block)
    assert all("differs from ComfyUI's" in text for text in run(block))


def test_a_block_that_could_not_be_cut_says_so_in_every_run_and_is_tried_again(run, monkeypatch):
    block = make_block("geglu")
    monkeypatch.setattr(chunking, "CHUNK_ROWS", 72)
    monkeypatch.setattr(chunking, "FEWEST_CHUNKS", 2)
    monkeypatch.setattr(chunking, "is_short_of_memory", lambda *_: True)
    with monkeypatch.context() as patch:
        patch.setattr(chunking, "in_chunks", raises)
        assert all("cannot be cut" in run(block, 160)[1] for _ in range(3))
    assert not [run(block, 160) for _ in range(7)][-1][1]
