"""A block is replayed only where the replay does all that the block would."""

import contextlib
import gc
import types
import weakref

import pytest
import torch
import torch.nn.functional as F

from support import DEVICE, snr

from support.fusion import make_arguments, make_block  # isort: skip  (starts ComfyUI)

import comfy.memory_management
import comfy.ops
from comfy.model_patcher import LowVramPatch

from comfyui_octavo.fusion import check
from comfyui_octavo.fusion.fuser import Fuser
from comfyui_octavo.fusion.graph import Unsupported
from comfyui_octavo.fusion.run import steps
from comfyui_octavo.host.accelerate.comfy_host import ComfyHost
from comfyui_octavo.kernels import allocation
from comfyui_octavo.quant.formats import Int8
from comfyui_octavo.runtime import dispatch
from comfyui_octavo.runtime.backends import BACKENDS, Backend
from comfyui_octavo.system.device import device_state


@pytest.fixture
def run():
    """Runs a block's plan, under one fuser for the test."""
    own = Fuser(ComfyHost())
    with torch.inference_mode():
        yield lambda block, arguments: own.prepare(block, arguments, {})[1]()


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("reads_a_value", "reads a tensor's values"),
        ("reads_a_list", "reads a tensor's values"),
        ("catches_the_error", "reads a tensor's values"),
        ("counts", "changes one of its arguments or attributes"),
        ("caches", "changes one of its arguments or attributes"),
        ("keeps", "keeps a tensor"),
        ("draws", "random numbers"),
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


def test_a_method_of_the_block_that_is_replaced_after_the_recording_is_seen(run):
    block = make_block("post_norm")
    run(block, make_arguments())
    block.post_norm = lambda x, *_: x
    with pytest.raises(Unsupported, match="replaced its 'post_norm'"):
        run(block, make_arguments())


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block.norm, "eps", 3.0),
        lambda block: setattr(block, "norm", torch.nn.Identity()),
        lambda block: block.norm.weight.mul_(2),
        lambda block: block.norm.register_forward_hook(lambda _, __, y: y * 2),
        lambda block: block.norm.register_forward_pre_hook(lambda _, args: (args[0].abs(),)),
        lambda block: setattr(block.norm, "forward", lambda x: x * 2),
        lambda block: setattr(block.norm, "forward_comfy_cast_weights", lambda x: x * 2),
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
    from comfyui_octavo.fusion.run.linear_step import FusedLinear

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


def test_the_check_leaves_a_prefetched_weight_with_one_dose_of_its_lora(run, monkeypatch):
    """ComfyUI patches a weight that does not fit in VRAM in its transfer buffer, in place, at every fetch."""
    block = make_block("post_norm")
    norm, delta = block.norm, torch.ones(128, device=DEVICE)
    expected = block.b(F.layer_norm((x := make_arguments()[0]) + block.a(x), (128,), norm.weight + delta, norm.bias))
    geometry = comfy.memory_management.tensors_to_geometries([norm.weight, norm.bias])
    buffer = x.new_empty(comfy.memory_management.vram_aligned_size(geometry), dtype=torch.uint8)
    for target, source in zip(comfy.memory_management.interpret_gathered_like(geometry, buffer), norm.parameters()):  # noqa: B905
        target.copy_(source)
    norm._prefetch = dict(signature=None, resident=False, xfer_dest=buffer, cast_geometry=geometry, needs_cast=False)
    norm.weight_lowvram_function = LowVramPatch("key", {"key": [(1.0, (delta,), 1.0, None, None)]})

    def prefetched(*_):
        """Only ComfyUI's server has dynamic VRAM, whose way to fetch a weight this is."""
        return comfy.ops.resolve_cast_module_with_vbar(norm, x.dtype, DEVICE, x.dtype, None, False)

    def both_agree(plan, values, run_block, run_plan, _):
        return snr(run_plan(), run_plan()) > 50

    monkeypatch.setattr(ComfyHost, "fetch", prefetched)
    monkeypatch.setattr(check, "agrees", both_agree)
    assert snr(run(block, make_arguments()), expected) > 50


def test_a_second_models_smoothing_may_have_another_dtype(run):
    for dtype in (torch.bfloat16, torch.float32):
        block = make_block("geglu", weight_only=False)
        layer, smooth = block.wide.layer(), (torch.rand(128, device=DEVICE) + 0.5).to(dtype)
        block.wide.hold(layer._replace(weight=layer.weight._replace(smooth=smooth)))
        for _ in range(4):  # on a GPU the later ones are replayed
            assert snr(run(block, make_arguments()), block(*make_arguments())) > 35


def test_a_kernel_that_fails_after_the_check_is_stepped_down_from(run, monkeypatch, caplog):
    def failing(*_):
        raise RuntimeError("no such tile")

    block = make_block("gated_norm", weight_only=False)
    run(block, make_arguments())
    monkeypatch.setattr(dispatch, "check", lambda *_: None)
    best = Int8().backends[0]
    monkeypatch.setitem(BACKENDS, best, BACKENDS["torch_int8"]._replace(product=failing))
    monkeypatch.setattr(steps, "quantizer_ops", lambda _: types.SimpleNamespace(transform_rows=failing))
    device_state.cache_clear()
    try:
        assert snr(run(block, make_arguments(tokens=30)), block(*make_arguments(tokens=30))) > 35
    finally:
        device_state.cache_clear()
    assert caplog.text.count("no such tile") == 2


def test_running_out_of_memory_in_the_check_is_not_held_against_a_block(run, monkeypatch):
    def full(*_):
        raise RuntimeError("CUDA error: out of memory")

    with monkeypatch.context() as patched, pytest.raises(RuntimeError, match="out of memory"):
        patched.setattr(check, "agrees", full)
        run(make_block("geglu"), make_arguments())
    assert run(make_block("geglu"), make_arguments()).isfinite().all()


def test_the_fuser_does_not_keep_a_block_alive(run):
    block = make_block("geglu")
    block.forward, block.geglu = block.forward, block.geglu  # what removing an object patch leaves
    run(block, make_arguments())
    alive = weakref.ref(block.a)
    del block
    gc.collect()
    gc.collect()  # the first frees the block, and with it the cache's entry
    assert alive() is None
