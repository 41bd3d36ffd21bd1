"""Another node's code runs for real inside a fused block, as often and on the same values as in the block itself."""

import collections
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from support import DEVICE, snr

from support.fusion import future, make_arguments, make_block, patchable  # isort: skip  (starts ComfyUI)

from comfyui_octavo.errors import OctavoError
from comfyui_octavo.fusion import check, fuser
from comfyui_octavo.fusion.fuser import Fuser
from comfyui_octavo.fusion.graph import Unsupported
from comfyui_octavo.fusion.run.linear_step import FusedLinear
from comfyui_octavo.host.accelerate import blocks
from comfyui_octavo.host.accelerate.comfy_host import ComfyHost

STEPS = 4


@pytest.fixture(autouse=True)
def inference():
    with torch.inference_mode():
        yield


def block_of(kind, **options):
    return make_block(kind, of=patchable.Block, **options)


class Subclass(torch.Tensor):
    pass


class Patch:
    """It keeps each tensor that it is given, with a copy, and then does `act` with the number of the call."""

    def __init__(self, act):
        self.act, self.kept, self.copies = act, [], []

    def __call__(self, h, *rest):
        self.kept.append(h)
        self.copies.append(h.clone())
        return self.act(self, len(self.kept), h, *rest)


def _repointed(patch, call, h, extra):
    result = h * 2
    h.data = h.data.flip(1)
    return result


def _changes_the_copy(patch, call, h, extra):
    extra["shift"] = call + sum(extra["own"])
    extra["own"].append(call)
    return h * extra["shift"]


def _changes_the_options(patch, call, h, extra):
    patch.options.pop("scale") if call % 3 == 0 and "scale" in patch.options else patch.options.update(scale=call)
    return h * extra["sigma"]


def _changes_the_block(patch, call, h, extra):
    patch.block.norm.eps = float(call)
    return h


ACTS = {
    "counts": lambda patch, call, h, _: h / call,
    "writes to its argument": lambda patch, call, h, _: h.mul_(call),
    "writes, and returns another": lambda patch, call, h, _: h.add_(call) * 2,
    "returns a view": lambda patch, call, h, _: h[:, :],
    "returns an earlier call's": lambda patch, call, h, _: patch.kept[0],
    "other lengths": lambda patch, call, h, _: torch.cat((h, h[:, : call % 3]), 1),
    "other strides": lambda patch, call, h, _: h.mT.contiguous().mT if call % 2 else h,
    "a subclass": lambda patch, call, h, _: (h * 2).as_subclass(Subclass) if call % 3 == 2 else h,
    "draws": lambda patch, call, h, _: h + torch.randn_like(h),
    "replaces its argument's data": _repointed,
    "changes its copy of the options": _changes_the_copy,
    "changes the options": _changes_the_options,
    "changes the block": _changes_the_block,
}


def steps(kind, act, call, count, options):
    """All that can be seen of several calls of a block with `count` patches: results, arguments, and what was kept."""
    block, patch, seen = block_of(kind), Patch(act), []
    torch.manual_seed(0)
    for step in range(STEPS):
        arguments = make_arguments(seed=step, patches=[patch] * count, patch=patch, sigma=step + 1.0, **options)
        patch.options, patch.block = arguments[3], block
        seen += [*tree_leaves(call(block, arguments)), arguments[0]]
    return [*seen, *patch.copies, *patch.kept]


def assert_as_unfused(kind, act, count=1, **options):
    def fused(block, arguments):
        pieces, run = own.prepare(block, arguments, {})
        reports.append(pieces)
        return run()

    own, reports = Fuser(ComfyHost()), []
    found, expected = (steps(kind, act, call, count, options) for call in (fused, lambda block, args: block(*args)))
    assert [(type(x), x.shape) for x in found] == [(type(x), x.shape) for x in expected]
    assert (
        min(snr(x.as_subclass(torch.Tensor), y.as_subclass(torch.Tensor)) for x, y in zip(found, expected, strict=True))
        > 45
    )
    return [pieces.counts for pieces in reports]


@pytest.mark.parametrize("act", ACTS.values(), ids=ACTS)
def test_a_patch_that(act):
    assert all("unfused" not in report for report in assert_as_unfused("patched", act))


@pytest.mark.parametrize("act", ACTS.values(), ids=ACTS)
def test_a_block_that_writes_to_the_result_of_two_patches_that(act):
    assert_as_unfused("patched", act, count=2, scale=2)


def test_a_patch_that_returns_another_type_at_each_step():
    def act(patch, call, x):
        by = torch.tensor(3.0)  # on the CPU
        return [x * 2, None, {"x": x + 1, "by": by}, collections.OrderedDict(by=2)][call - 1]

    assert_as_unfused("may_be_declined", act)


PATCHES = [lambda p, q: p, lambda p, q: p.tanh(), lambda p, q: p.mul_(0.5)[:], lambda p, q: (q.neg_(), p + 1)[1]]
NAME = st.sampled_from(list(future.INSTRUCTIONS)) | st.integers(0, len(PATCHES) - 1)
INSTRUCTION = st.tuples(NAME, st.integers(-2, 3), st.integers(-3, 3), st.integers(1, 23))


@seed(0)
@settings(max_examples=5 if DEVICE.type == "cuda" else 40)
@given(program=st.lists(INSTRUCTION, min_size=3, max_size=9))
def test_any_block_with_patches(program):
    block, results = block_of("interpret", program=tuple(program)), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(check, "agrees", lambda *_: True)  # which would hide a wrong plan
        for run in (lambda *args: Fuser(ComfyHost()).prepare(block, args, {})[1](), block):
            arguments = make_arguments(patches=PATCHES)
            results.append([*run(*arguments), arguments[0]])
    assert min(map(snr, *results)) > 45


def test_a_patch_that_does_the_same_costs_no_more_recordings(recordings):
    own, block, patch = Fuser(ComfyHost()), block_of("patched"), Patch(ACTS["counts"])
    for step in range(3):
        recordings.clear()
        pieces, run = own.prepare(block, make_arguments(patches=[patch, lambda h, _: h], sigma=step), {})
        run()
    assert not recordings and pieces.counts.endswith("around 2 calls of other nodes' code")


def test_a_block_that_cannot_be_recorded_after_a_patch_is_refused_before_it_is_called():
    patch = Patch(lambda _, __, h: h)
    with pytest.raises(Unsupported, match="reads a tensor's values"):
        Fuser(ComfyHost()).prepare(block_of("reads_a_value_after"), make_arguments(patch=patch), {})
    assert not patch.kept


def test_a_block_that_fails_on_every_guess_names_the_patch_as_the_reason():
    with pytest.raises(Unsupported, match="past another node's patch"):
        Fuser(ComfyHost()).prepare(block_of("unpacks_five"), make_arguments(patch=lambda h: [h] * 5), {})


def test_a_result_that_leads_where_no_recording_can_follow_is_an_error_once():
    def declining():
        return lambda _: None

    own, block = Fuser(ComfyHost()), block_of("reads_a_value_if_declined")
    with pytest.raises(OctavoError, match=r"reads a tensor's values\. Run again"):
        own.prepare(block, make_arguments(patch=declining()), {})[1]()
    with pytest.raises(Unsupported, match="after another node's patch"):
        own.prepare(block, make_arguments(tokens=20, patch=declining()), {})
    pieces, run = own.prepare(block, make_arguments(patch=lambda h: h * 2), {})
    run()
    assert len(pieces) == 2 and "unfused" not in pieces.counts


def test_a_patch_that_replaces_a_function_of_the_rest_of_the_block_is_never_ignored(monkeypatch):
    def patch(h, _):
        monkeypatch.setattr(F, "gelu", lambda x: x)
        return h

    own, block = Fuser(ComfyHost()), block_of("patched")
    own.prepare(block, make_arguments(patches=[lambda h, _: h]), {})[1]()
    with pytest.raises(OctavoError, match="Run again"):
        own.prepare(block, make_arguments(patches=[patch]), {})[1]()


def test_a_patch_that_hooks_a_part_which_has_run_with_a_hook_that_removes_itself():
    def act(patch, call, h, _):
        if call % 2:
            hook = patch.block.norm.register_forward_hook(lambda _, __, y: hook.remove() or y * 2)
        return h

    assert_as_unfused("patched", act)


def test_a_patchs_argument_is_freed_before_the_next_piece_runs(monkeypatch):
    def patch(h):
        given.append(weakref.ref(h))
        return h * 2

    own, block, given, freed, launch = (
        Fuser(ComfyHost()),
        block_of("reads_a_value_if_declined"),
        [],
        [],
        FusedLinear.run_with,
    )
    own.prepare(block, make_arguments(patch=patch), {})[1]()
    monkeypatch.setattr(FusedLinear, "run_with", lambda *args: freed.append(given[-1]() is None) or launch(*args))
    own.prepare(block, make_arguments(patch=patch), {})[1]()
    assert len(freed) == 2 and freed[1]


def test_a_setting_that_is_first_read_after_a_patch_is_not_taken_for_another_blocks():
    own, first, second = Fuser(ComfyHost()), block_of("scaled_if_declined"), block_of("scaled_if_declined")
    first.gain = 3.0
    for block in (first, second):
        arguments = make_arguments(patch=lambda _: None)
        assert snr(own.prepare(block, arguments, {})[1](), block(*arguments)) > 50


def test_a_patchs_own_error_reaches_the_user():
    with pytest.raises(ZeroDivisionError):
        Fuser(ComfyHost()).prepare(block_of("patched"), make_arguments(patches=[lambda *_: 1 / 0]), {})[1]()


def test_a_piece_whose_plan_is_wrong_runs_as_recorded_and_says_so(monkeypatch):
    def too_large(self, frame, layer, *args):
        return launch(self, frame, layer._replace(weight=layer.weight._replace(scale=layer.weight.scale * 1.05)), *args)

    launch = FusedLinear._launch
    monkeypatch.setattr(FusedLinear, "_launch", too_large)
    assert "2 pieces unfused because its fused result differs" in assert_as_unfused("patched", ACTS["counts"])[-1]


def test_another_nodes_attention_after_a_patch_is_called_once_a_call():
    def override(attention, *args, **kwargs):
        calls.append(1)
        return attention(*args, **kwargs)

    calls, arguments = [], make_arguments(patches=[lambda h, _: h], optimized_attention_override=override)
    Fuser(ComfyHost()).prepare(block_of("patched"), arguments, {})[1]()
    assert len(calls) == 1


def test_the_fuser_keeps_neither_a_patch_nor_a_tensor():
    own, patch = Fuser(ComfyHost()), Patch(ACTS["counts"])
    arguments = make_arguments(patches=[patch])
    pieces, run = own.prepare(block_of("patched"), arguments, {})
    run()
    alive = [weakref.ref(value) for value in (patch, patch.kept[0], arguments[0])]
    del patch, arguments, run
    gc.collect()
    assert len(pieces) == 2 and not any(find() is not None for find in alive)


def test_a_method_that_the_model_calls_in_place_of_forward_is_fused():
    block, runner, x = block_of("patched"), blocks.Block(), make_arguments()[0]
    before = dict(vars(block))
    with blocks.fusing([(runner, block)]):
        assert vars(block).keys() - before.keys() == {"forward", "forward_first"}
        found = block.forward_first(x)
    assert snr(found, block.forward_first(x)) > 50 and runner.status.startswith("fused") and vars(block) == before


def test_more_plans_in_a_step_than_usual_are_kept_from_the_second_step_on(recordings, monkeypatch):
    monkeypatch.setattr(fuser, "_USUAL_PLANS", 4)
    own, block = Fuser(ComfyHost()), make_block("geglu")
    for _ in range(3):
        recordings.clear()
        for tokens in range(20, 31):
            own.prepare(block, make_arguments(tokens=tokens), {})
    assert not recordings
