"""Under dynamic VRAM, our nodes leave the sigmas of a loader's model and of a ModelSampling node as they were."""

import os
import subprocess
import sys

import pytest

from comfyui_octavo.cli.support.linking import link_or_copy

SCRIPT = """
import sys
import comfy_aimdo.control
if not comfy_aimdo.control.init():
    sys.exit(77)
import torch
from support import models
import comfy.model_management
from comfy.model_patcher import ModelPatcherDynamic
from comfy_extras.nodes_model_advanced import ModelSamplingSD3
from comfyui_octavo.host.measure.benchmark import benchmark
from comfyui_octavo.host.measure.denoising import Scene, while_loaded
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.quant.plan import Options

class OnAnyDevice(ModelPatcherDynamic):  # ComfyUI's own, without its two refusals of a CPU
    def __new__(cls, *args, **kwargs):
        return object.__new__(cls)
    def partially_unload(self, *args, **kwargs):
        return self.restore_loaded_backups()

def sigmas():
    return torch.stack([model.get_model_object("model_sampling").sigmas for model in (plain, shifted)])

def check(name, loaded_first, work):
    comfy.model_management.load_models_gpu([loaded_first])
    work()
    comfy.model_management.load_models_gpu([plain])
    assert torch.equal(sigmas(), before), name
    plain.detach()

with torch.inference_mode():
    cpu = torch.device("cpu")
    plain = OnAnyDevice(models.load("sd3").model, cpu, cpu)
    (shifted,) = ModelSamplingSD3().patch(plain, 9)
    before, prompt = sigmas(), models.conditioning(plain)
    scene = Scene(prompt, prompt, {"samples": torch.zeros(1, 16, 12, 12)})
    check("Calibrate's sampling", plain, lambda: while_loaded(shifted, scene, 2, 0, lambda _: None))
    check("Quantize Model", shifted, lambda: quantize_model(shifted, Options()))
    check("Benchmark", shifted, lambda: benchmark(shifted, shifted, scene, 2))
"""


def test_one_schedule_is_not_written_over_the_other(tmp_path):
    """In a process of its own, since dynamic VRAM's library must be loaded before ComfyUI."""
    link_or_copy(tmp_path / "comfyui_octavo")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=env, cwd=tmp_path, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("comfy-aimdo's library does not load here")
    assert done.returncode == 0, done.stderr
