"""The comparison of a plan with its block hides no NaN or infinity."""

import pytest
import torch

from support.fusion import make_arguments, make_block  # isort: skip  (starts ComfyUI)

from comfyui_octavo.errors import collect_warnings
from comfyui_octavo.fusion import check
from comfyui_octavo.fusion.fuser import Fuser
from comfyui_octavo.fusion.graph import Unsupported
from comfyui_octavo.host.accelerate import blocks
from comfyui_octavo.host.accelerate.comfy_host import ComfyHost


@pytest.fixture
def prepare(monkeypatch):
    """Checks a block with one value put at the same place in the results of the block, the plan, or both."""

    def spoiled(run, value, place):
        result = run()
        if value is not None:
            result[place] = value
        return result

    def prepare(in_block=None, in_plan=None, place=(0, 1, 3)):
        def agrees(plan, values, run_block, run_plan, _):
            runs = lambda: spoiled(run_block, in_block, place), lambda: spoiled(run_plan, in_plan, place)
            return compare(plan, values, *runs)

        monkeypatch.setattr(check, "agrees", agrees)
        with collect_warnings(), torch.inference_mode():
            return own.prepare(block, make_arguments(), {})

    own, block, compare = Fuser(ComfyHost()), make_block("geglu", weight_only=False), check.agrees
    return prepare


@pytest.mark.parametrize("compared_rows", [2048, 4], ids=["in a compared row", "between them"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_value_that_is_not_finite_fails_a_plan(prepare, monkeypatch, value, compared_rows):
    monkeypatch.setattr(check, "_COMPARED_ROWS", compared_rows)
    with pytest.raises(Unsupported, match="differs from ComfyUI's"):
        prepare(in_plan=value)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_padding_that_the_block_leaves_not_finite_may_be_so_in_the_plan(prepare, value):
    assert prepare(value, value, place=(0, slice(4)))[1]().isfinite().all()


@pytest.mark.parametrize(
    "spoiled",
    [(torch.nan, torch.nan, ...), (torch.inf, torch.inf, ...), (torch.inf, torch.nan), (torch.nan, 0.0)],
    ids=str,
)
def test_a_call_that_comfyui_cannot_compute_settles_nothing(prepare, spoiled):
    with pytest.raises(Unsupported, match="cannot be checked"):
        prepare(*spoiled)
    assert prepare()[1]().isfinite().all()


@torch.inference_mode()
def test_a_failure_on_a_few_rows_gives_no_warning_and_settles_nothing(own_fuser, monkeypatch, caplog):
    block, runner = make_block("geglu"), blocks.Block()
    with blocks.fusing([(runner, block)]):
        with monkeypatch.context() as patch:
            patch.setattr(check, "agrees", lambda *_: False)
            block(*make_arguments(tokens=2))
        assert "too few tokens" in runner.status and "unfused" not in caplog.text
        block(*make_arguments(tokens=3))
    assert runner.status.startswith("fused")
