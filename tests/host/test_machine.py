"""What the menu command is told about a machine that cannot gain."""

import pytest

import support.comfy  # noqa: F401  # isort: skip  (starts ComfyUI)

from comfyui_octavo.host.ui.endpoints import obstacle
from comfyui_octavo.kernels.hardware import Gpu
from comfyui_octavo.system import availability

RTX_3060 = Gpu("sm_86", "RTX 3060")


@pytest.mark.parametrize(
    ("gpu", "words"),
    [
        (Gpu("cpu", "cpu"), "runs on the CPU"),
        (Gpu("mps", "mps"), "Triton does not run on mps"),
        (Gpu("sm_75", "RTX 2060"), "no working int8 dot on sm_75, so on RTX 2060"),
        (Gpu("gfx1030", "RX 6800"), "no working int8 dot on gfx1030"),
    ],
)
def test_a_device_without_the_kernels_is_named(gpu, words):
    assert words in obstacle(gpu, [])


def test_a_gpu_with_an_int8_dot_has_no_obstacle():
    pytest.importorskip("triton")
    assert obstacle(RTX_3060, []) is None


def test_a_triton_that_is_missing_or_cannot_compile_is_an_obstacle(monkeypatch):
    assert obstacle(RTX_3060, ["This Python has no Python.h."]) == "This Python has no Python.h."
    monkeypatch.setattr(availability, "_import_failure", lambda: "Triton cannot be imported")
    assert "Triton cannot be imported" in obstacle(RTX_3060, [])
