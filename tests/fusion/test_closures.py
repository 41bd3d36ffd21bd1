"""Blocks that the model hands a closure of its own, which differs from block to block."""

import pytest
import torch

from support import snr

from support.fusion import make_arguments, make_block, patchable  # isort: skip  (starts ComfyUI)

from comfyui_octavo.host.accelerate import blocks

pytestmark = pytest.mark.usefixtures("own_fuser")


@torch.inference_mode()
def run(tokens, closures):
    """One block's call with each closure, beside its own code. Returns its status after each."""
    block, runner, lines = make_block("attends_through", of=patchable.Block), blocks.Block(), []
    for attend in closures:
        arguments = (*make_arguments(tokens=tokens), attend)
        with blocks.fusing([(runner, block)]):
            found = block(*arguments)
        assert snr(found, block(*arguments)) > 50
        lines.append(runner.status)
    return lines


def test_a_number_that_is_not_read_costs_no_recording_and_one_that_is_read_counts(recordings):
    run(24, [patchable.attention_for(0, 10)])
    recordings.clear()
    lines = run(30, [patchable.attention_for(index, 10 + index // 4) for index in range(8)])
    assert len(recordings) == 2 and all(line.startswith("fused") for line in lines)


def test_one_that_fills_a_cache_runs_plainly_with_no_warning_and_no_recording(recordings, caplog):
    for tokens in (24, 30):
        recordings.clear()
        cache = patchable.Cache()
        lines = run(tokens, [patchable.attention_for(index, 10, cache) for index in range(8)])
        assert [kept.shape[1] for kept in cache.blocks.values()] == [tokens] * 8
    assert all(line.startswith("not fused") for line in lines) and not recordings and "unfused" not in caplog.text
    assert run(30, [patchable.attention_for(0, 10)])[0].startswith("fused")
