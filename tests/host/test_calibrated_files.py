"""The files that Calibrate Model and Save Model write, and those that an earlier release saved folded."""

import lzma
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support import models, snr  # isort: skip  (starts ComfyUI)

import comfy.hooks
import comfy.model_management
import comfy.sd
import folder_paths
from comfy.cli_args import args
from comfy_extras.nodes_model_merging import ModelMergeSimple, ModelSubtract

from comfyui_octavo.host.files.loading import load_diffusion_model
from comfyui_octavo.host.files.saving import save_model
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.host.model.state import layers_of, state_of
from comfyui_octavo.host.model.warnings import warnings_of
from comfyui_octavo.nodes.calibrate import OctavoCalibrate
from comfyui_octavo.nodes.save import OctavoSaveModel
from comfyui_octavo.quant.plan import Options

FOLDED = Path(__file__).parents[1] / "fixtures" / "folded_v1.safetensors.xz"  # a Wan of one block, with three folds
LOADERS = {"stock": comfy.sd.load_diffusion_model, "ours": lambda path: load_diffusion_model(path, Options())}
REMEDY = "Calibrate again from the original model"


@pytest.fixture(autouse=True)
def _as_the_executor_runs_nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path / "output"))
    monkeypatch.setattr(args, "fp32_unet", True)  # as the truth is; on a GPU, the loaders pick 16 bits
    monkeypatch.setattr(comfy.model_management, "unet_manual_cast", lambda *_: torch.float32)  # for a quantized file
    with torch.inference_mode():
        yield
    comfy.model_management.unload_all_models()  # or the shared model keeps the last test's patches


def with_outlier_channels():
    """Trained models have them, and they are what smoothing rescales."""
    weights = models.state_dict()
    for name, bias in weights.items():
        if name.endswith(("mod.lin.bias", "modulation.lin.bias")):
            bias[256:512:37] = 12  # the scale of the first norm
    return models.random_models.load(weights, torch.float32)


@pytest.fixture(scope="module")
def flux():
    """A float model, and its calibration with the defaults."""
    with torch.inference_mode():
        model = with_outlier_channels()
        prompt, latent = models.conditioning(model), {"samples": torch.zeros(1, 4, 12, 12)}
        return model, OctavoCalibrate.execute(model, prompt, prompt, latent, "int8", steps=3)[0]


# ComfyUI's merge nodes fail on any int8 file from its own loader.
@pytest.mark.parametrize(("patch", "loader"), [("LoRA", "stock"), ("LoRA", "ours"), ("merge", "ours")])
def test_a_patch_on_the_default_file_is_as_good_as_on_plain_int8(flux, patch, loader, caplog):
    model, calibrated = flux
    lora = models.lora(model, share=0.15)

    def patched(base):
        return models.with_lora(base, lora) if patch == "LoRA" else ModelMergeSimple().merge(model, base, 0.5)[0]

    truth = models.sample(patched(model))
    paths = (str(save_model(each, "file")) for each in (calibrated, quantize_model(model, Options())))
    ours, plain = (snr(models.sample(patched(LOADERS[loader](path))), truth) for path in paths)
    print(f"{patch}, {loader} loader: calibrated {ours:.1f} dB, plain {plain:.1f} dB")
    assert ours > plain - 1 > 20
    assert "folded" not in caplog.text


def test_the_default_file_changes_nothing_but_the_quantized_weights(flux):
    model, calibrated = flux
    saved = load_file(save_model(calibrated, "file"))
    for name, tensor in model.model.diffusion_model.state_dict(prefix="diffusion_model.").items():
        if name.removesuffix(".weight") not in layers_of(calibrated):
            assert torch.equal(saved[f"model.{name}"], tensor.cpu()), name


def test_quantize_model_does_not_send_a_calibrated_model_back_to_float(flux):
    assert state_of(flux[1]).notes["calibration"].promoted
    for model in (flux[1], comfy.sd.load_diffusion_model(str(save_model(flux[1], "file")))):
        assert "float" not in " ".join(warnings_of(quantize_model(model, Options())))


@pytest.fixture
def folded(tmp_path):
    path = tmp_path / "folded.safetensors"
    path.write_bytes(lzma.decompress(FOLDED.read_bytes()))
    return str(path)


def test_a_folded_file_opens_whole_and_without_a_warning(folded, caplog):
    ours = load_diffusion_model(folded, Options())
    assert len(layers_of(ours)) == 10
    assert snr(models.sample(ours), models.sample(comfy.sd.load_diffusion_model(folded))) > 35
    assert "folded" not in caplog.text
    before, after = load_file(folded), load_file(save_model(ours, "again"))
    assert before.keys() == after.keys() and all(torch.equal(before[key], after[key]) for key in before)


def sample_with_hook(model, lora):
    hooks = comfy.hooks.create_hook_lora(lora, 1, 0)
    models.sample(model, positive=comfy.hooks.set_hooks_for_conditioning(models.conditioning(model), hooks))


USES = {  # of a model, a LoRA, the model with that LoRA on it, and a float model of its size
    "LoRA node": lambda model, lora, *_: models.with_lora(model, lora),
    "sampling": lambda _, __, patched, ___: models.sample(patched),
    "hook": lambda model, lora, *_: sample_with_hook(model, lora),
    "bypass": lambda model, lora, *_: models.sample(comfy.sd.load_bypass_lora_for_models(model, None, lora, 1, 0)[0]),
    "model2": lambda model, _, __, other: ModelMergeSimple().merge(other, model, 0.5),
    "extraction": lambda model, _, __, other: ModelSubtract().merge(model, other, 1),
    "Save Model": lambda _, __, patched, ___: save_model(patched, "baked"),
    "stock save": lambda _, __, patched, ___: patched.state_dict_for_saving(),
}


@pytest.mark.parametrize("use", USES)
def test_each_lora_or_merge_on_a_folded_file_is_warned_of_each_time(folded, use, caplog):
    model, made = load_diffusion_model(folded, Options("as_saved")), models.random_models
    other = made.load(made.random_weights(made.wan(128, 128, 1), torch.float32), torch.float32)
    lora = models.lora(model)
    patched = models.with_lora(model, lora)
    caplog.clear()
    for _ in range(2):
        USES[use](model, lora, patched, other)
    assert caplog.text.count("LoRAs and merges come out wrong") == caplog.text.count(REMEDY) == 2


def test_a_lora_on_a_folded_file_from_comfyuis_loader_is_warned_of_once_it_reaches_octavo(folded):
    model = comfy.sd.load_diffusion_model(folded)
    for source, warned in ((model, False), (models.with_lora(model, models.lora(model)), True)):
        warnings = warnings_of(quantize_model(source, Options("w6a8")))  # which merges the LoRA
        assert any("smoothing folded" in warning for warning in warnings) == warned
        said = " ".join(OctavoSaveModel.execute(source, "again").ui["text"])
        assert REMEDY in said and ("baked in came out wrong" in said) == warned


def test_opening_a_calibrated_file_does_not_advise_the_float_model(flux):
    path = str(save_model(flux[1], "file"))
    assert not warnings_of(load_diffusion_model(path, Options()))
    (warning,) = warnings_of(load_diffusion_model(path, Options("mxfp8")))
    assert "as_saved keeps the file's calibration" in warning
