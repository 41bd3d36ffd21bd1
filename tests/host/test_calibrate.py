"""OctavoCalibrate on real ComfyUI models, and what becomes of its result."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import families, models  # isort: skip  (starts ComfyUI)

import comfy.hooks
import comfy.model_management
import comfy.sd
import comfy.utils
import folder_paths
from comfy_extras.nodes_easycache import EasyCacheNode

from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host.accelerate import accelerate, status
from comfyui_octavo.host.files.file_names import models_folder
from comfyui_octavo.host.files.loading import load_diffusion_model
from comfyui_octavo.host.files.recipes import recipe_names, recipe_path
from comfyui_octavo.host.files.saving import save_model
from comfyui_octavo.host.model.outline import linears
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.host.model.state import layers_of
from comfyui_octavo.nodes.calibrate import OctavoCalibrate
from comfyui_octavo.nodes.save import OctavoSaveModel
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.quant.recipe import Recipe
from comfyui_octavo.report.layers import report_of
from support import snr
from support.dialects import DIALECTS, write

LATENT = {"samples": torch.zeros(1, 4, 12, 12)}


@pytest.fixture(autouse=True)
def _as_the_executor_runs_nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path / "output"))
    with torch.inference_mode():
        yield


def calibrated(model, precision="int8", positive=None, **inputs):
    prompt = models.conditioning(model)
    inputs = {"steps": 3, "budget": 0} | inputs
    return OctavoCalibrate.execute(
        model, positive or prompt, models.random_models.negative(prompt), LATENT, precision, **inputs
    )[0]


@pytest.fixture(scope="module")
def flux():
    with torch.inference_mode():
        model = models.load()
        return model, calibrated(model, budget=0.05)


def same_weights(one, other):
    one, other = ({name: m.layer().weight for name, m in layers_of(model).items()} for model in (one, other))
    return one.keys() == other.keys() and all(torch.equal(one[n].codes.cpu(), other[n].codes.cpu()) for n in one)


@pytest.mark.parametrize(("family", "precision", "cfg"), [("wan", "int8", 3), ("sd3", "mxfp8", 1), ("sd15", "int8", 1)])
def test_it_beats_plain_quantization_on_new_noise_and_leaves_the_parent_alone(family, precision, cfg):
    model = models.load(family)
    truth = models.sample(model, cfg=cfg)
    ours, plain = calibrated(model, precision, cfg=cfg, steps=2), quantize_model(model, Options(precision))
    assert snr(models.sample(ours, cfg=cfg), truth) > snr(models.sample(plain, cfg=cfg), truth) + 0.5
    assert torch.equal(models.sample(model, cfg=cfg), truth)
    assert not layers_of(model)


def test_a_model_with_a_hooked_linear_is_refused():
    model = models.load()
    model.get_model_object("diffusion_model.double_blocks.0.img_attn.proj").register_forward_hook(lambda *_: None)
    with pytest.raises(OctavoError, match=r"cannot be calibrated, because another node has hooked '.*img_attn\.proj'"):
        calibrated(model)


def test_the_budget_holds_and_the_report_tells_what_was_done(flux):
    report = report_of(flux[1])
    promoted = sum(row.weights for row in report.rows if row.promoted)
    assert 0 < promoted <= 0.05 * sum(row.weights for row in report.rows if row.basis or row.promoted)
    assert report.calibration.snr > report.calibration.plain_snr + 2
    assert all(row.basis == "activations" and 38 < row.snr < 75 for row in report.quantized)
    assert "Output SNR on fresh noise" in report.text()


def test_a_file_for_octavo_reloads_exactly_and_stock_refuses_it(flux):
    ours = flux[1]
    path = str(save_model(ours, "exact", stock=False))
    again = load_diffusion_model(path, Options("as_saved"))
    assert same_weights(ours, again)
    assert [m.layer().weight.metadata(m.layer().weight_only) for m in layers_of(again).values()] == [
        m.layer().weight.metadata(m.layer().weight_only) for m in layers_of(ours).values()
    ]
    with pytest.raises(Exception, match="octavo_"):
        comfy.sd.load_diffusion_model(path)


@pytest.mark.parametrize("family", ["flux", "z_image", "sdxl"])
def test_the_default_file_is_for_stock_and_keeps_the_gain(family):
    model, small = families.load(family), families.FAMILIES[family].small
    prompt, latent = families.FAMILIES[family].conditioning(small), {"samples": families.FAMILIES[family].latent(small)}
    ours = OctavoCalibrate.execute(model, prompt, prompt, latent, "int8", keep_float="*.to_k", steps=2, budget=0)[0]

    def in_stock(patcher):
        weights = {
            key.removeprefix("model.diffusion_model."): value
            for key, value in load_file(save_model(patcher, "stock")).items()
        }
        return snr(families.sample(family, families.load(family, weights=weights), cfg=1), truth)

    truth = families.sample(family, model, cfg=1)
    assert in_stock(ours) > in_stock(quantize_model(model, Options(keep_float="*.to_k"))) + 0.5


def test_a_lora_is_baked_into_the_default_file(flux):
    model, ours = flux
    lora = models.lora(model, share=0.5)
    saved = OctavoSaveModel.execute(models.with_lora(ours, lora), "baked").ui["text"]
    assert "rounded again to bake in a LoRA" in saved[2]
    baked = load_diffusion_model(str(models_folder() / saved[0]), Options("as_saved"))
    model = models.load(dtype=baked.model.get_dtype_inference())  # on a GPU, the loader picks 16 bits
    truth = models.sample(models.with_lora(model, lora))
    assert snr(models.sample(baked), truth) > snr(models.sample(model), truth) + 10


def test_saving_says_what_the_file_kept(flux):
    found = report_of(flux[1]).calibration
    gain, kept = (f"{snr - found.plain_snr:.1f} dB" for snr in (found.snr, found.stock_form.snr))
    default, exact = (" ".join(OctavoSaveModel.execute(flux[1], "kept", by).ui["text"]) for by in ("stock", "octavo"))
    assert f"gains {kept} in the file, and {gain} in this workflow" in default and "LoRAs" not in default + exact
    assert f"Only Octavo's loaders open it. It keeps all of calibration's gain, {gain}." in exact


def test_the_default_file_is_exact_without_smoothing():
    ours = calibrated(models.load(), smooth=False)
    assert same_weights(ours, load_diffusion_model(str(save_model(ours, "exact")), Options("as_saved")))


def test_a_narrow_file_keeps_the_gain(monkeypatch):
    monkeypatch.setattr(comfy.cli_args.args, "fp32_unet", True)  # as the truth is; on a GPU, the loader picks 16 bits
    model = models.load()
    truth, ours = models.sample(model), calibrated(model, "w4a8", steps=2)
    plain = snr(models.sample(quantize_model(model, Options("w4a8"))), truth)
    for stock in (True, False):
        saved = load_diffusion_model(str(save_model(ours, "narrow", stock)), Options("as_saved"))
        assert snr(models.sample(saved), truth) > plain + 2.5
        assert stock or same_weights(saved, ours)


@pytest.mark.parametrize(("dialect", "loader"), [("fp8", "stock"), ("int8 convrot", "stock"), ("int8 convrot", "ours")])
def test_an_fp8_or_int8_model_with_a_lora_is_a_source(tmp_path, dialect, loader):
    path = str(write(tmp_path / "source.safetensors", models.state_dict(), DIALECTS[dialect]))
    source = comfy.sd.load_diffusion_model(path) if loader == "stock" else load_diffusion_model(path, Options())
    lora = models.lora(models.load(), share=0.5)
    exact = models.with_lora(load_diffusion_model(path, Options("as_saved", "float")), lora)
    source, truth = models.with_lora(source, lora), models.sample(exact)
    ours = calibrated(source, "w6a8", steps=1, budget=0.1 if dialect == "fp8" else 0)
    report = report_of(ours)
    assert any("rounded twice" in warning for warning in report.warnings)
    assert [row.format for row in report.rows if row.promoted][:1] == ["fp8 weight-only"] * (dialect == "fp8")
    plain = snr(models.sample(quantize_model(source, Options("w6a8"))), truth)
    assert snr(models.sample(ours), truth) > plain + 1 > 30
    saved = load_diffusion_model(str(save_model(ours, "again")), Options("as_saved"))
    assert snr(models.sample(saved), truth) > plain + 1


def test_saving_bakes_a_lora_once_into_the_layers_that_an_int8_source_keeps(tmp_path):
    save_file(models.state_dict(), tmp_path / "float.safetensors")
    int8 = load_diffusion_model(str(tmp_path / "float.safetensors"), Options())
    source = models.with_lora(int8, models.lora(int8, share=0.5))
    ours = calibrated(source, "w6a8", steps=1, budget=0.2, smooth=False)
    name, *said = OctavoSaveModel.execute(ours, "kept").ui["text"]
    saved = load_diffusion_model(str(models_folder() / name), Options("as_saved"))
    assert snr(models.sample(saved), models.sample(ours)) > 35
    assert said[-1].endswith("rounded again to bake in a LoRA.")


def test_it_reaches_the_int8_layers_that_comfyui_runs_around_their_forward(tmp_path):
    path = write(tmp_path / "h3.safetensors", families.state_dict("h3"), DIALECTS["int8 convrot"])
    source, family = families.load("h3", weights=load_file(path)), families.FAMILIES["h3"]
    prompt, latent = family.conditioning(family.small), {"samples": family.latent(family.small)}
    ours = OctavoCalibrate.execute(source, prompt, prompt, latent, "w4a8", budget=0, steps=1, smooth=False)[0]
    assert "diffusion_model.blocks.0.mlp.fc2" in report_of(ours).calibration.layer_snr


def test_size_gb_is_met_from_a_model_that_is_only_cast_to_fp8():
    fp8 = torch.float8_e4m3fn
    model = comfy.sd.load_diffusion_model_state_dict(models.state_dict(dtype=fp8), {"dtype": fp8})
    ours = calibrated(model, size_gb=0.00442, steps=1, budget=0.3)
    for stock in (True, False):
        assert save_model(ours, "cast", stock).stat().st_size <= 4_420_000


def test_a_recipe_from_an_int8_source_is_no_larger_than_the_calibrated_model(tmp_path):
    path = str(write(tmp_path / "source.safetensors", models.state_dict(), DIALECTS["int8 convrot"]))
    ours = calibrated(load_diffusion_model(path, Options()), "w4a8", steps=1, budget=0.2, recipe_name="kept")
    again = load_diffusion_model(path, Options("as_saved"), Recipe.read(recipe_path("kept_00001.json")))
    assert report_of(ours).calibration.promoted and again.model_size() == ours.model_size()


def test_it_says_that_keep_float_cannot_widen_an_int8_source():
    source = quantize_model(models.load(), Options())
    ours = calibrated(source, "w6a8", steps=1, smooth=False, keep_float="double_blocks")
    assert any("keep_float names layers that are already quantized" in each for each in report_of(ours).warnings)


def test_size_gb_is_met_by_the_file_and_its_recipe_holds_the_mix(tmp_path):
    def precisions(patcher):
        return {name: module.layer().weight.format.precision for name, module in layers_of(patcher).items()}

    model = models.load()
    with pytest.raises(OctavoError, match=r"cannot fit size_gb 0\.001\. The smallest") as refusal:
        calibrated(model, size_gb=0.001)
    smallest = float(re.search(r"can fit is ([\d.]+),", str(refusal.value))[1])
    plain = save_model(quantize_model(model, Options("w4a8")), "plain").stat().st_size
    assert plain < smallest * 1e9 < 1.06 * plain

    size_gb = smallest + 0.001
    ours = calibrated(model, size_gb=size_gb, steps=1, recipe_name="mix")
    assert set(precisions(ours).values()) == {"w4a8", "w6a8", "int8"}
    assert snr(models.sample(fused := accelerate(ours)), models.sample(ours)) > 40
    assert all(": fused" in line for line in status(fused)[1:])
    for stock in (True, False):
        assert 0.96 * size_gb < save_model(ours, "mix", stock).stat().st_size / 1e9 <= size_gb
    save_file(models.state_dict(), tmp_path / "float.safetensors")
    recipe = Recipe.read(recipe_path("mix_00001.json"))
    assert precisions(load_diffusion_model(str(tmp_path / "float.safetensors"), Options(), recipe)) == precisions(ours)


def test_its_recipe_repeats_the_plan_in_a_loader(tmp_path):
    ours = calibrated(models.load(), budget=0.05, recipe_name="my plan", steps=1)
    assert recipe_names() == ["none", "my plan_00001.json"]
    save_file(models.state_dict(), tmp_path / "float.safetensors")
    recipe = Recipe.read(recipe_path("my plan_00001.json"))
    loaded = layers_of(load_diffusion_model(str(tmp_path / "float.safetensors"), Options(), recipe))
    assert loaded.keys() == layers_of(ours).keys()
    for name, module in layers_of(ours).items():
        assert loaded[name].layer().weight_only == module.layer().weight_only
        assert torch.equal(loaded[name].layer().weight.smooth.cpu(), module.layer().weight.smooth.cpu())


@pytest.mark.parametrize("kind", ["ordinary", "bypass", "hook"])
def test_a_lora_counts_once(kind):
    model = models.load()
    lora, prompt = models.lora(model, share=0.5), models.conditioning(model)
    truth = models.sample(models.with_lora(model, lora))
    assert snr(models.sample(model), truth) < 25
    if kind == "hook":
        prompt = comfy.hooks.set_hooks_for_conditioning(prompt, comfy.hooks.create_hook_lora(lora, 1, 0))
    elif kind == "bypass":
        model = comfy.sd.load_bypass_lora_for_models(model, None, lora, 1, 0)[0]
    else:
        model = models.with_lora(model, lora)
    ours = calibrated(model, positive=prompt, steps=2)
    assert report_of(ours).calibration.snr > 35
    assert snr(models.sample(ours, positive=prompt), truth) > 35


def test_nodes_that_skip_layers_are_off_while_calibrating_and_stay_on_the_result():
    model = models.load()
    ours = calibrated(accelerate(EasyCacheNode.execute(model, 3.0, 0.0, 1.0, False)[0]))
    assert same_weights(ours, calibrated(model))
    assert status(ours)


def test_weights_that_the_host_offloads_and_patches_as_it_runs(monkeypatch):
    model = models.load()
    model = models.with_lora(model, models.lora(model, share=0.5))
    resident = calibrated(model, steps=2)
    load, patched_late = type(model).load, []

    def barely_fits(patcher, device_to, *_, **options):
        load(patcher, device_to, lowvram_model_memory=1)
        patched_late.extend(name for name, module in linears(patcher).items() if module.weight_function)

    monkeypatch.setattr(type(model), "load", barely_fits)
    monkeypatch.setattr("comfyui_octavo.host.measure.calibrate._SPARE_BYTES", 1 << 60)
    offloaded = calibrated(model, steps=2)
    assert patched_late
    assert report_of(offloaded).calibration.snr == pytest.approx(report_of(resident).calibration.snr, abs=0.5)


def test_it_shows_progress_and_can_be_interrupted(monkeypatch):
    model, shares = models.load(), []
    truth = models.sample(model)

    def cancel_halfway(value, total, *_, **__):
        shares.append(value / total)
        comfy.model_management.interrupt_current_processing(value / total > 0.3)

    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", cancel_halfway)
    monkeypatch.setattr(comfy.utils, "PROGRESS_THROTTLE_MIN_INTERVAL", 0)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        calibrated(model, budget=0.05)
    monkeypatch.undo()
    assert len(shares) > 5
    assert shares[-1] < 0.5
    assert torch.equal(models.sample(model), truth)


def test_bad_input_is_refused_before_any_work(flux):
    model = flux[0]
    with pytest.raises(OctavoError, match=r"needs a float, fp8 or int8 model, and layer .* is w6a8"):
        calibrated(quantize_model(model, Options("w6a8")))
    with pytest.raises(OctavoError, match="Cannot fit size_gb -1"):
        calibrated(model, size_gb=-1)
    with pytest.raises(OctavoError, match="nothing to calibrate"):
        calibrated(model, keep_float="*")
    for name in ("../plan", "a/b", "c:plan", "plan\n"):
        with pytest.raises(OctavoError, match="cannot name a recipe"):
            calibrated(model, recipe_name=name)
    with pytest.raises(OctavoError, match="no recipe"):
        recipe_path("../plan.json")
