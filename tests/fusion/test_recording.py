"""A block is replayed only where the replay does all that the block would."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from support import snr

from support.fusion import make_arguments, make_block  # isort: skip  (starts ComfyUI)

from comfyui_octavo.fusion import record
from comfyui_octavo.fusion.fuser import Fuser
from comfyui_octavo.fusion.graph import Unsupported
from comfyui_octavo.host.accelerate.comfy_host import ComfyHost
from comfyui_octavo.kernels import allocation
from comfyui_octavo.runtime.backends import Backend


@pytest.fixture
def run():
    """Runs a block's plan, under one fuser for the test."""
    fuser = Fuser(ComfyHost())
    with torch.inference_mode():
        yield lambda block, arguments: fuser.prepare(block, arguments, {})[1]()


@pytest.fixture
def recordings(monkeypatch):
    seen, original = [], record.Recorder.record
    monkeypatch.setattr(record.Recorder, "record", lambda *args: seen.append(1) or original(*args))
    return seen


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("reads_a_value", "reads a tensor's values"),
        ("reads_a_list", "cannot be recorded"),
        ("catches_the_error", "reads a tensor's values"),
        ("counts", "changes one of its arguments or attributes"),
        ("caches", "changes one of its arguments or attributes"),
        ("keeps", "keeps a tensor"),
        ("draws", "random numbers"),
        ("calls_a_patch", "another node's patch"),
        ("reads_the_weight", "reads the quantized weight of 'a'"),
    ],
)
def test_a_block_is_refused_and_left_untouched(run, kind, reason):
    block, calls = make_block(kind), []
    arguments = make_arguments(patch=lambda x: calls.append(1) or x)
    with pytest.raises(Unsupported, match=reason):
        run(block, arguments)
    assert not calls and not block.calls and list(arguments[3]) == ["patch"]


def test_a_function_that_is_replaced_after_the_recording_is_seen(run, monkeypatch):
    block, gelu = make_block("geglu"), F.gelu
    run(block, make_arguments())
    monkeypatch.setattr(F, "gelu", lambda x: gelu(x) * 2)
    with pytest.raises(Unsupported, match="is not ComfyUI's"):
        run(block, make_arguments())
    monkeypatch.setattr(F, "gelu", F.silu)
    assert snr(run(block, make_arguments()), block(*make_arguments())) > 50


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.norm.register_forward_hook(lambda *_: None),
        lambda block: setattr(block.norm, "forward", lambda x: x),
        lambda block: setattr(block.norm, "forward_comfy_cast_weights", lambda x: x),
        lambda block: setattr(block, "post_norm", lambda x, *_: x),
    ],
)
def test_a_hook_or_method_that_comes_after_the_recording_is_seen(run, change):
    block = make_block("post_norm")
    run(block, make_arguments())
    change(block)
    with pytest.raises(Unsupported, match="patched or hooked"):
        run(block, make_arguments())


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block.norm, "eps", 3.0),
        lambda block: setattr(block, "norm", torch.nn.Identity()),
        lambda block: block.norm.weight.mul_(2),
        lambda block: setattr(block.norm, "weight_function", [lambda weight: weight + 1]),
        lambda block: block.a.weight_function.append(lambda weight: weight * 2),
        lambda block: block.a.register_forward_hook(lambda _, __, y: y * 2),
    ],
)
def test_a_change_that_a_plan_can_follow_is_followed(run, change):
    block = make_block("post_norm")
    before = run(block, make_arguments())
    change(block)
    expected = block(*make_arguments())
    assert snr(before, expected) < 30 and snr(run(block, make_arguments()), expected) > 50


def test_a_hook_on_a_linear_is_called_once_a_call(run):
    block, calls = make_block("post_norm"), []
    block.a.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(2):
        run(block, make_arguments())
    assert len(calls) == 2


@pytest.mark.parametrize(("kind", "table"), [("by_number", {}), ("by_table", {1: None})])
def test_a_block_that_goes_by_its_number_is_told_apart(run, kind, table):
    block = make_block(kind)
    results = [run(block, make_arguments(block_index=index, table=table)) for index in range(3)]
    assert snr(results[1], results[0] * 2) > 50 and snr(results[2], results[0]) > 50


def test_blocks_that_differ_in_an_attribute_are_told_apart(run):
    blocks = [make_block("by_attribute") for _ in range(2)]
    blocks[0].calls, blocks[1].calls = 1, 3
    first, second = (run(block, make_arguments()) for block in blocks)
    assert snr(second, first * 3) > 50


def test_what_a_block_does_not_read_costs_no_recording(run, recordings):
    run(make_block("by_table"), make_arguments(block_index=0, table={}, sigma=torch.ones(1)))
    recordings.clear()
    for index in range(1, 4):
        block = make_block("by_table")
        run(block, make_arguments(seed=index, block_index=index, table={}, sigma=torch.ones(index)))
    assert not recordings


def test_arguments_that_share_memory_with_one_that_is_written(run):
    block, (x, _, rope, options) = make_block("overwritten"), make_arguments()
    with pytest.raises(Unsupported, match="shares its memory"):
        run(block, (x, x[:, :1], rope, options))
    assert snr(run(block, make_arguments()), block(*make_arguments())) > 50


@pytest.mark.parametrize("kind", ["geglu", "redone_prefix"])
def test_a_plan_that_is_a_twentieth_off_is_caught_and_the_input_restored(run, kind, monkeypatch):
    from comfyui_octavo.fusion.linear_step import FusedLinear

    launch = FusedLinear._launch

    def too_large(self, frame, layer, *args):
        return launch(self, frame, layer._replace(weight=layer.weight._replace(scale=layer.weight.scale * 1.05)), *args)

    monkeypatch.setattr(FusedLinear, "_launch", too_large)
    arguments = make_arguments()
    with pytest.raises(Unsupported, match="differs from ComfyUI's"):
        run(make_block(kind, weight_only=False), arguments)
    assert torch.equal(arguments[0], make_arguments()[0])


def test_the_check_runs_while_the_allocation_planner_is_paused(run, monkeypatch):
    """comfy-kitchen's pause cannot be nested, and the first-use checks are."""
    kitchen = pytest.importorskip("comfy_kitchen.allocation")
    depths, paused, prepare = [], [], Backend.prepare

    class Pause(contextlib.AbstractContextManager):
        def __enter__(self):
            paused.append(1)

        def __exit__(self, *_):
            paused.pop()

    def watched(*args):
        with contextlib.nullcontext() if not paused else allocation.lasting_allocations():
            depths.append(len(paused))
        return prepare(*args)

    monkeypatch.setattr(kitchen, "_context", Pause())
    monkeypatch.setattr(Backend, "prepare", watched)
    run(make_block("geglu"), make_arguments())
    assert depths[0] == max(depths) == 1 and depths[-1] == 0


def test_training_is_left_to_the_block():
    with pytest.raises(Unsupported, match="trained"):
        Fuser(ComfyHost()).prepare(make_block("geglu"), make_arguments(), {})
