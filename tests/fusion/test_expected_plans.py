"""Each family's blocks get the plans in tests/fixtures/plans. OCTAVO_WRITE_PLANS=1 writes those files afresh."""

import os
from pathlib import Path

import pytest
import torch

from support import families  # isort: skip  (starts ComfyUI)

from comfyui_octavo.fusion import check, fuser
from comfyui_octavo.fusion.dump import Dump
from comfyui_octavo.host.accelerate import accelerate, blocks
from comfyui_octavo.host.accelerate.comfy_host import ComfyHost
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.quant.plan import Options

PLANS = Path(__file__).parents[1] / "fixtures" / "plans"


@pytest.mark.parametrize("name", families.NAMES)
def test_a_family_gets_its_expected_plans(name, monkeypatch):
    outlines = []

    def keep(block, graph):
        if steps := list(Dump(block, graph).outline()):
            outlines.append("\n  ".join([type(block).__name__, *steps]) + "\n")

    monkeypatch.setattr(blocks, "fuser", fuser.Fuser(ComfyHost()))
    monkeypatch.setattr(check, "agrees", lambda *_: True)  # other tests check the results
    monkeypatch.setattr(fuser, "explain_plan", keep)
    model = quantize_model(families.load(name, torch.bfloat16), Options())
    families.sample(name, accelerate(model, attention="unchanged"), cfg=1.0)
    found = "".join(dict.fromkeys(outlines))
    variant = "_adaln" if "comfy_kitchen.rms_adaln" in found else ""  # ComfyUI 0.33 rewrote LTX's norms
    path = PLANS / f"{name}{variant}.txt"
    if os.environ.get("OCTAVO_WRITE_PLANS"):
        path.write_text(found, encoding="utf-8")
    assert found == path.read_text(encoding="utf-8"), "If that is meant, run this test with OCTAVO_WRITE_PLANS=1."
