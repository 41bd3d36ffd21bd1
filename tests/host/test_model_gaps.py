"""Models with tensors that their files lack, as later families may have: computed, optional or never run."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from support import models  # isort: skip  (starts ComfyUI)

import comfy.ops
import folder_paths
from comfy.ldm.flux.model import Flux

from comfyui_octavo.cli import main
from comfyui_octavo.errors import OctavoError, collect_warnings
from comfyui_octavo.host.accelerate import accelerate
from comfyui_octavo.host.files.loading import load_diffusion_model
from comfyui_octavo.host.files.saving import save_model
from comfyui_octavo.quant.plan import Options

OPS = comfy.ops.manual_cast


@pytest.fixture(autouse=True)
def _as_the_executor_runs_nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path / "output"))
    with torch.inference_mode():
        yield


@pytest.fixture
def path(tmp_path):
    save_file(models.state_dict(), tmp_path / "model.safetensors")
    return str(tmp_path / "model.safetensors")


@pytest.fixture
def later(monkeypatch):
    """Makes Flux a later family, which builds something more and may use it."""

    def later(add, use=lambda model: None):
        init, forward = Flux.__init__, Flux.forward
        monkeypatch.setattr(Flux, "__init__", lambda self, **k: init(self, **k) or add(self))
        monkeypatch.setattr(Flux, "forward", lambda self, *a, **k: (use(self), forward(self, *a, **k))[1])

    return later


def load(path, precision="int8"):
    with collect_warnings() as warnings:
        model = load_diffusion_model(path, Options(precision))
    return model, " ".join(warning for warning in warnings if "lacks" in warning)


def add_norm(model):
    model.norm_final = OPS.LayerNorm(8)


def add_embedding(model):
    model.keyframes = nn.Parameter(torch.zeros(8))


@pytest.mark.parametrize("make", [lambda: torch.arange(8.0), lambda: torch.empty(8).copy_(torch.arange(8.0))[None]])
def test_a_computed_buffer_may_be_absent(path, later, make):
    later(lambda model: model.register_buffer("alibi_bias", make()))
    assert load(path)[1] == ""


@pytest.mark.parametrize("make", [lambda: torch.empty(8), lambda: torch.empty(8).copy_(torch.randn(8))])
def test_an_unset_buffer_may_not(path, later, make):
    later(lambda model: model.register_buffer("table", make()))
    with pytest.raises(OctavoError, match=r"'table'.* is missing"):
        load(path)


def test_a_failed_second_build_refuses_nothing(path, later):
    def add(model):
        model.register_buffer("freqs", torch.arange(8.0))
        model.phases = torch.randn(8) * torch.arange(8.0)

    later(add)
    assert "'freqs', and nothing shows whether" in load(path)[1]


@pytest.mark.parametrize("precision", ["int8", "as_saved"])
def test_what_is_never_used_changes_nothing(path, later, precision):
    def pictures(model):
        patched = models.with_lora(model, lora)
        return torch.stack([models.sample(each, steps=1) for each in (model, accelerate(patched))])

    lora = models.lora(models.load())
    expected = pictures(load(path, precision)[0])
    later(lambda model: add_norm(model) or add_embedding(model))
    model, said = load(path, precision)
    assert "lacks 3 of the model's tensors" in said and torch.equal(pictures(model), expected)
    assert "lacks 3" in load(str(save_model(model, "again")), "as_saved")[1]
    copied = copy.deepcopy(model.model.diffusion_model.norm_final)
    with pytest.raises(OctavoError, match="norm_final"):
        copied.weight.sum()


USES = {
    "a call": (add_norm, lambda model: model.norm_final(torch.ones(8)), "norm_final"),
    "a weight, read": (add_norm, lambda model: model.norm_final.weight[0], "norm_final"),
    "a weight, cast": (add_norm, lambda model: comfy.ops.cast_to_input(model.norm_final.weight, torch.ones(8)), "norm"),
    "a parameter": (add_embedding, lambda model: torch.ones(8) + model.keyframes, "keyframes"),
}


@pytest.mark.parametrize("kind", USES)
def test_any_use_stops_the_run(path, later, kind):
    add, use, name = USES[kind]
    later(add, use)
    model = load(path)[0]
    for each in (model, accelerate(model)):
        with pytest.raises(OctavoError, match=rf"'{name}.* is missing, and this run needs it"):
            models.sample(each, steps=1)


@pytest.mark.parametrize("precision", ["int8", "as_saved"])
def test_a_real_layer_that_is_lost_whole_stops_the_run(path, precision):
    state = {name: tensor for name, tensor in models.state_dict().items() if not name.startswith("time_in.out_layer.")}
    save_file(state, path)
    with pytest.raises(OctavoError, match=r"time_in\.out_layer.* is missing, and this run needs it"):
        models.sample(load(path, precision)[0], steps=1)


def test_the_commands_pass_z_images_idle_norm(path, later):
    later(lambda model: model.add_module("norm_final", OPS.RMSNorm(8)))
    assert main(["inspect", path]) == 0
