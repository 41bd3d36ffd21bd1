"""Accelerate's `precision`: every kind of file on the int8 kernels, after ComfyUI's own loader."""

import pytest
import torch

from support import families, models, published, snr  # isort: skip  (starts ComfyUI)

import comfy.hooks
import comfy.model_management

from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host import accelerate as accelerating
from comfyui_octavo.host.accelerate import accelerate, layer_status, precision, status
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.host.model.state import layers_of, state_of
from comfyui_octavo.kernels.hardware import Gpu
from comfyui_octavo.nodes.accelerate import OctavoAccelerate
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.report.layers import report_of
from support.published import sample

FORMATS = {
    "bf16": "int8",
    "int8": "int8",
    "fp8": "fp8 as int8",
    "marked fp8": "fp8 as int8",
    "plain fp8": "fp8 as int8",
    "e5m2": "fp8_e5m2 as int8",
    "mxfp8": "mxfp8 as int8",
    "nvfp4": "nvfp4 as int8",
}
DOWN = "diffusion_model.blocks.1.mlp.down"


@pytest.fixture(autouse=True)
def _as_nodes_run():
    with torch.inference_mode():
        yield


def in_int8(patcher, **options):
    return accelerate(patcher, precision="int8", **options)


@pytest.fixture(scope="module")
def int8_db():
    """What int8 costs this model."""
    with torch.inference_mode():
        model = families.load("krea2")
        return snr(sample(quantize_model(model, Options())), sample(model))


@pytest.mark.parametrize("kind", FORMATS)
def test_every_block_linear_runs_fused_in_int8_and_loses_only_what_int8_does(kind, int8_db):
    stock = published.load(kind)
    before, truth, ours = sample(stock), sample(published.exactly(stock)), in_int8(stock)
    assert snr(sample(ours), truth) > int8_db - 1.5
    assert layer_status(ours)[0] == f"Block layers: 16 in {FORMATS[kind]}"
    assert any(line.startswith("blocks 0-1: fused") for line in status(ours))
    assert torch.equal(sample(stock), before)
    assert "16 in " + FORMATS[kind] in report_of(ours).text()


@pytest.mark.parametrize("kind", [kind for kind in FORMATS if kind != "bf16"])
def test_a_narrow_files_codes_are_not_copied(kind):
    stock = published.load(kind)
    for name, module in layers_of(in_int8(stock)).items():
        theirs = stock.model.get_submodule(name).weight
        assert module.weight._qdata.data_ptr() == getattr(theirs, "_qdata", theirs).data_ptr()


def test_the_default_keeps_each_layer_as_it_is_saved():
    node = OctavoAccelerate.execute(published.load("fp8"))[0]
    assert layer_status(node)[0] == "Block layers: 16 in fp8"
    assert OctavoAccelerate.define_schema().inputs[-1].id == "precision"
    assert not layers_of(OctavoAccelerate.execute(published.load("bf16"))[0])


@pytest.mark.parametrize("kind", ["bf16", "plain fp8", "nvfp4"])
@pytest.mark.parametrize("rank", [8, 64])
def test_a_lora_is_as_good_before_the_node_as_after_it(kind, rank, int8_db):
    stock = published.load(kind)
    exact = published.exactly(stock)
    lora = models.lora(exact, 0.2, rank)
    before, after = in_int8(models.with_lora(stock, lora)), models.with_lora(in_int8(stock), lora)
    assert torch.equal(sample(before), sample(after))
    assert snr(sample(before), sample(models.with_lora(exact, lora))) > int8_db - 1.5
    assert (layers_of(after)[DOWN].slot.lora.up.dtype == torch.int8) == (rank == 64)


def test_a_lora_on_layers_that_get_a_single_row():
    """Flux's modulation runs weight-only on the stored fp8, which is not rotated as its LoRA is."""
    stock = published.load("fp8", name="flux")
    exact = published.exactly(stock, "flux")
    for rank in (8, 64):
        lora = {key: tensor for key, tensor in models.lora(exact, 0.5, rank).items() if "mod" in key}
        truth = sample(models.with_lora(exact, lora), "flux")
        assert (
            snr(sample(models.with_lora(in_int8(stock), lora), "flux"), truth) > 35 > snr(sample(exact, "flux"), truth)
        )


def test_a_patch_that_must_be_merged_keeps_its_layer_fused_and_in_int8(int8_db, caplog):
    stock = published.load("fp8")
    shape = stock.model.get_submodule(DOWN).weight.shape
    diff = {f"{DOWN}.diff": torch.randn(shape) * shape[1] ** -0.5 * 0.3}
    ours = models.with_lora(in_int8(stock), diff)
    assert snr(sample(ours), sample(models.with_lora(published.exactly(stock), diff))) > int8_db - 1.5
    assert layers_of(ours)[DOWN].layer().weight.format.precision == "int8"
    assert not any("unfused" in line for line in status(ours)) and "rounded a second time" not in caplog.text


@pytest.mark.parametrize("with_own_lora", [False, True])
def test_another_model_as_a_hook_lora(with_own_lora):
    model, other = models.load(), models.load(seed=1)
    weights = comfy.hooks.get_patch_weights_from_model(other)
    hooks = comfy.hooks.create_hook_model_as_lora(weights, None, 0.3, 0.0)
    prompt = comfy.hooks.set_hooks_for_conditioning(models.conditioning(model), hooks)
    model = models.with_lora(model, models.lora(model, 0.3)) if with_own_lora else model
    truth = models.sample(model, positive=prompt)
    assert snr(models.sample(in_int8(model), positive=prompt), truth) > 35 > snr(models.sample(model), truth) + 15


def test_a_damaged_float_weight_is_refused_by_name():
    weights = families.state_dict("krea2")
    weights["blocks.1.mlp.down.weight"][3, 5] = torch.nan
    with pytest.raises(OctavoError, match=r"blocks\.1\.mlp\.down' holds NaN"):
        in_int8(published.load("bf16", weights))


# What was left in float


def with_a_float_layer(kind):
    tensors = {key: value for key, value in published.entries(kind).items() if "blocks.1.mlp.down" not in key}
    tensors["blocks.1.mlp.down.weight"] = families.state_dict("krea2")["blocks.1.mlp.down.weight"]
    return comfy.sd.load_diffusion_model_state_dict(tensors, {"dtype": torch.float32})


def test_a_float_layer_of_an_fp8_file_must_earn_int8_activations():
    ours = in_int8(with_a_float_layer("fp8"))
    assert state_of(ours).on_trial == {DOWN} and layer_status(ours)[0] == "Block layers: 15 in fp8 as int8; 1 in int8"


def test_a_float_layer_of_an_int8_file_stays_in_float():
    assert DOWN not in layers_of(in_int8(with_a_float_layer("int8")))


def test_keep_float_holds_and_an_int8_model_of_ours_is_used_as_it_is():
    model = families.load("krea2")
    kept = in_int8(quantize_model(model, Options("mxfp8", keep_float="blocks.1.mlp.down")))
    assert DOWN not in layers_of(kept) and layer_status(kept)[0] == "Block layers: 15 in mxfp8 as int8"
    quantized = quantize_model(model, Options())
    assert in_int8(quantized).model is quantized.model


# What the node says


def test_nvfp4_stays_where_the_gpu_has_cores_for_it(monkeypatch, caplog):
    stock = published.load("nvfp4")
    monkeypatch.setattr(comfy.model_management, "supports_nvfp4_compute", lambda device: True)
    ours = in_int8(stock)
    assert ours.model is stock.model and not caplog.text
    assert layer_status(ours)[0] == "Block layers: 16 in nvfp4, which is quicker than int8 on this GPU"


@pytest.mark.parametrize(
    ("kind", "arch", "is_advised"),
    [
        *((kind, "sm_90", True) for kind in ("bf16", "plain fp8", "marked fp8", "nvfp4")),
        ("fp8", "sm_89", True),
        ("fp8", "sm_90", False),
        ("int8", "sm_89", False),
    ],
)
def test_as_saved_says_when_int8_would_be_faster(kind, arch, is_advised, monkeypatch):
    monkeypatch.setattr(precision, "runs_triton", lambda device: True)
    monkeypatch.setattr(precision, "gpu_of", lambda device: Gpu(arch))
    advice = "Set precision to int8: on this GPU, 16 layers would run faster in it"
    assert (advice in layer_status(accelerate(published.load(kind)))) == is_advised


def test_without_the_kernels_the_model_runs_as_it_was_saved(monkeypatch, caplog):
    monkeypatch.setattr(accelerating, "has_kernels", lambda device: False)
    stock = published.load("fp8")
    assert in_int8(stock).model is stock.model and "int8 needs Triton's kernels" in caplog.text
