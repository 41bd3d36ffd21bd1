"""A Quantize or Calibrate node after something that has already quantized the model."""

import contextlib

import pytest
import torch
from safetensors.torch import save_file

from support import models  # isort: skip  (starts ComfyUI)

from comfyui_octavo.checkpoint.convert import convert
from comfyui_octavo.errors import OctavoError, collect_warnings
from comfyui_octavo.host.files.loading import load_diffusion_model
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.host.model.state import layers_of
from comfyui_octavo.host.model.warnings import warnings_of
from comfyui_octavo.nodes.calibrate import OctavoCalibrate
from comfyui_octavo.quant.plan import Options


@pytest.fixture(autouse=True)
def _as_the_executor_runs_nodes():
    with torch.inference_mode():
        yield


@pytest.fixture
def source(tmp_path):
    save_file(models.state_dict(), tmp_path / "float.safetensors")
    return str(tmp_path / "float.safetensors")


def codes(patcher):
    return [module.layer().weight.codes for module in layers_of(patcher).values()]


@pytest.mark.parametrize("by", ["node", "loader"])
@pytest.mark.parametrize(("first", "second"), [("w4a8", "int8"), ("w4a8", "w6a8"), ("w6a8", "mxfp8"), ("int8", "w4a8")])
def test_the_second_precision_is_made_from_the_float_weights_with_a_warning(source, by, first, second):
    model = models.load()
    before = quantize_model(model, Options(first)) if by == "node" else load_diffusion_model(source, Options(first))
    after = quantize_model(before, Options(second))
    assert all(map(torch.equal, codes(after), codes(quantize_model(model, Options(second)))))
    (warning,) = warnings_of(after)
    assert f"16 layers of {first} to {second}" in warning


def test_a_packed_file_stays_packed_and_says_so(source, tmp_path):
    convert(source, tmp_path / "small.safetensors", Options("w4a8"))
    before = load_diffusion_model(str(tmp_path / "small.safetensors"), Options("as_saved"))
    after = quantize_model(before, Options("int8"))
    assert all(map(torch.equal, codes(after), codes(before)))
    (warning,) = warnings_of(after)
    assert "16 layers of w4a8 will stay so" in warning


@pytest.mark.parametrize("precision", ["int8", "w4a8"])
def test_the_same_precision_again_is_called_needless_unless_it_changes_the_activations(precision):
    first = quantize_model(models.load(), Options(precision))
    (warning,) = warnings_of(quantize_model(first, Options(precision)))
    assert f"already {precision}" in warning
    assert not warnings_of(quantize_model(first, Options(precision, "float")))


@pytest.mark.parametrize("precision", ["int8", "w4a8"])  # a warning, and a refusal
@pytest.mark.parametrize(
    ("by", "remedy"), [("loader", "quantized it: set its precision to as_saved"), ("node", "from before the node")]
)
def test_calibrate_names_what_quantized_its_model(source, by, remedy, precision):
    model, options = models.load(), Options(precision)
    quantized = quantize_model(model, options) if by == "node" else load_diffusion_model(source, options)
    prompt, latent = models.conditioning(model), {"samples": torch.zeros(1, 4, 8, 8)}
    outcome = pytest.raises(OctavoError) if precision == "w4a8" else contextlib.nullcontext()
    with collect_warnings() as warnings, outcome as refusal:
        OctavoCalibrate.execute(quantized, prompt, prompt, latent, "int8", steps=1, budget=0, smooth=False)
    assert remedy in (str(refusal.value) if refusal else " ".join(warnings))
