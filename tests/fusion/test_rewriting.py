"""Each pattern alone, each trap for the patterns, and seeded random blocks: the plan does what the block does."""

import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support import DEVICE, snr

from support.fusion import future, make_arguments, make_block  # isort: skip  (starts ComfyUI)

from comfyui_octavo.fusion import check
from comfyui_octavo.fusion.fuser import Fuser
from comfyui_octavo.fusion.passes import rewrite
from comfyui_octavo.fusion.passes.counts import Counts
from comfyui_octavo.fusion.passes.replacement import Replacement
from comfyui_octavo.fusion.run.steps import as_recorded
from comfyui_octavo.host.accelerate.comfy_host import ComfyHost
from comfyui_octavo.runtime import backends

FLOOR = 55 if DEVICE.type == "cuda" else 95  # the GPU's weight-only kernel rounds its input to float16


@pytest.fixture(autouse=True)
def _without_the_check(monkeypatch):
    """The first-use check would hide a wrong plan behind the block's own code."""
    monkeypatch.setattr(check, "agrees", lambda *_: True)


@torch.inference_mode()
def compare(block, *extra, **sizes):
    """The plan, after it has given the block's results and made the same changes to its input."""
    own = Fuser(ComfyHost())
    for seed in range(3 if DEVICE.type == "cuda" else 1):  # on a GPU: launched, recorded, replayed
        arguments, expected = make_arguments(seed=seed, **sizes), make_arguments(seed=seed, **sizes)
        plan, run = own.prepare(block, (*arguments, *extra), {})
        results, truths = tree_leaves(run()), tree_leaves(block(*expected, *extra))
        for result, truth in zip((*results, arguments[0]), (*truths, expected[0]), strict=True):
            assert snr(result, truth) > FLOOR
        assert [x is arguments[0] for x in results] == [x is expected[0] for x in truths]
    return plan


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("kind", "prologues", "epilogues", "passes"),
    [
        ("post_norm", 1, 0, 0),
        ("geglu", 1, 1, 0),
        ("joined", 1, 0, 0),
        ("redone_prefix", 1, 1, 0),
        ("gated_norm", 0, 0, 1),
        ("grouped", 0, 0, 1),
        ("interleaved", 0, 0, 2),
    ],
)
def test_a_pattern_leaves_nothing_to_torch(kind, prologues, epilogues, passes, batch):
    assert compare(make_block(kind), batch=batch).counts == Counts(prologues, prologues, epilogues, passes, 0)


def test_modulation_by_frame_is_never_expanded():
    assert compare(make_block("by_frame")).counts == Counts(1, 1, 0, 1, 0)


def test_attention_through_a_closure_with_cached_keys():
    prefix = torch.randn(2, 7, future.HEADS, future.WIDTH // future.HEADS, device=DEVICE)
    assert compare(make_block("closure"), future.attention_with_prefix(prefix, {})).counts == Counts(0, 0, 0, 3, 0)


@pytest.mark.parametrize(
    "kind",
    [
        *("shifted", "overwritten", "used_twice", "norm_of_a_part", "other_heads", "complex_rope", "transposed"),
        "changed_while_rotated",
    ],
)
def test_a_trap(kind):
    compare(make_block(kind))


def test_a_small_pass_is_left_to_torch_if_it_would_take_more_launches():
    assert compare(make_block("ragged")).counts.passes == 0


def test_a_missed_prologue_is_counted():
    assert "0 of 2 prologues" in str(compare(make_block("norm_of_a_part")).counts)


INSTRUCTION = st.tuples(
    st.sampled_from(list(future.INSTRUCTIONS)), st.integers(-2, 3), st.integers(-3, 3), st.integers(1, 23)
)


@settings(max_examples=10 if DEVICE.type == "cuda" else 150)
@given(program=st.lists(INSTRUCTION, min_size=2, max_size=9), batch=st.integers(1, 2))
def test_any_block(program, batch):
    compare(make_block("interpret", tuple(program)), batch=batch)


@torch.inference_mode()
@pytest.mark.parametrize(
    ("smoothing", "quantizations"), [((0, 0, 0), 1), ((1, 1, 1), 1), ((1, 2, 2), 2), ((1, 0, 1), 3)]
)
def test_linears_share_a_quantization_only_if_they_share_their_smoothing(smoothing, quantizations, monkeypatch):
    block, calls, prepare = make_block("closure", weight_only=False), [], backends.Backend.prepare
    for module, seed in zip((block.a, block.b, block.c), smoothing, strict=True):
        vector = torch.rand(future.WIDTH, generator=torch.Generator().manual_seed(seed)).to(DEVICE) + 0.5
        module.hold(module.layer()._replace(weight=module.layer().weight._replace(smooth=vector if seed else None)))
    arguments = (*make_arguments(), future.attention_with_prefix(torch.zeros(2, 0, 2, 64, device=DEVICE), {}))
    expected, (_, run) = block(*arguments), Fuser(ComfyHost()).prepare(block, arguments, {})
    assert snr(run(), expected) > FLOOR
    monkeypatch.setattr(backends.Backend, "prepare", lambda *args: calls.append(1) or prepare(*args))
    run()
    assert len(calls) == quantizations


@torch.inference_mode()
def test_only_the_result_outlives_a_replay():
    """ComfyUI's allocation planner stops the run if a block leaves a tensor behind."""

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            given = {x.untyped_storage().data_ptr() for x in tree_leaves(args) if type(x) is torch.Tensor}
            new = [x for x in tree_leaves(result) if type(x) is torch.Tensor and not x.is_meta and x.numel()]
            made.extend(weakref.ref(x.untyped_storage()) for x in new if x.untyped_storage().data_ptr() not in given)
            return result

    block, made, arguments = make_block("geglu", weight_only=False), [], make_arguments()
    _, run = Fuser(ComfyHost()).prepare(block, arguments, {})
    run()  # makes what lasts, with the planner paused
    gc.disable()
    try:
        with Watch():
            result = run()
        assert len(made) > 2 and [alive().data_ptr() for alive in made if alive()] == [result.data_ptr()]
    finally:
        gc.enable()


@torch.inference_mode()
def test_recording_does_not_keep_the_arguments_until_a_garbage_collection():
    block, arguments = make_block("geglu"), make_arguments(unread=object())
    x = weakref.ref(arguments[0])
    gc.disable()
    try:
        Fuser(ComfyHost()).prepare(block, arguments, {})
        del arguments
        assert x() is None
    finally:
        gc.enable()


def test_a_count_of_one_is_singular():
    assert str(Counts(1, 1, 1, 1, 1)) == "1 of 1 prologue, 1 epilogue, 1 other pass, 1 operator left to torch"
    assert str(Counts(1, 2, 2, 2, 2)) == "1 of 2 prologues, 2 epilogues, 2 other passes, 2 operators left to torch"


def test_a_pattern_that_names_no_reads_keeps_the_operators_before_it(monkeypatch):
    def any_relu(matcher, index):
        op = matcher.graph.ops[index]
        return Replacement([as_recorded(op, matcher.buffers, DEVICE)]) if "relu" in str(op.target) else None

    monkeypatch.setattr(rewrite, "PATTERNS", (any_relu,))
    compare(make_block("joined"))
