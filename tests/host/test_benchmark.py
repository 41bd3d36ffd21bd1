"""OctavoBenchmark's measuring, on real ComfyUI models."""

import json
import re
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import families, models  # isort: skip  (starts ComfyUI)

import comfy.model_management
import comfy.utils
import folder_paths
import nodes as comfy_nodes
from comfy.patcher_extension import WrappersMP
from comfy_execution.graph import DynamicPrompt
from comfy_execution.graph_utils import GraphBuilder

from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host import compat
from comfyui_octavo.host.files.loading import load_diffusion_model
from comfyui_octavo.host.files.saving import save_model
from comfyui_octavo.host.measure.benchmark import Benchmark, Timing, _weights_in_place, benchmark
from comfyui_octavo.host.measure.denoising import Scene
from comfyui_octavo.host.measure.stock_graph import without_octavo
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.report.benchmark_picture import draw_benchmark
from support import snr
from support.dialects import DIALECTS, write

GIGABYTE = 1 << 30


@pytest.fixture(autouse=True)
def _as_the_executor_runs_nodes():
    with torch.inference_mode():
        yield


def scene(name="flux"):
    family = families.FAMILIES[name]
    prompt = family.conditioning(family.small)
    return Scene(prompt, prompt, {"samples": family.latent(family.small)})


def slowed(model, seconds):
    def wait(executor, *args, **kwargs):
        time.sleep(seconds)
        return executor(*args, **kwargs)

    model = model.clone()
    model.add_wrapper(WrappersMP.APPLY_MODEL, wait)
    return model


@pytest.mark.parametrize("slow_side", ["stock", "octavo"])
def test_it_says_which_side_is_faster(slow_side):
    sides = {"stock": families.load("flux"), "octavo": quantize_model(families.load("flux"), Options())}
    sides[slow_side] = slowed(sides[slow_side], 0.4)
    result = benchmark(sides["stock"], sides["octavo"], scene(), steps=2)
    assert getattr(result, slow_side).step > 0.4
    assert ("Octavo is not faster here: a step takes" in result.text()) == (slow_side == "octavo")
    assert ("x as fast as ComfyUI" in result.text()) == (slow_side == "stock")
    assert result.octavo.weights < result.stock.weights


def test_a_gain_within_the_spread_is_not_called_faster():
    result = Benchmark(Timing([0.9, 1.0, 1.1], 1, 8, 9), Timing([0.92] * 3, 1, 4, 5), 40.0, [], [], [])
    assert result.verdict() == "Octavo is not faster here: the difference is within the noise"
    without_vram = Benchmark(*(run._replace(vram=None) for run in (result.stock, result.octavo)), 40.0, [], [], [])
    assert len(draw_benchmark(result)) > len(draw_benchmark(without_vram))


def test_the_loss_follows_the_precision_on_a_video_model_with_sound():
    model = families.load("h3")
    ours = (model, quantize_model(model, Options("mxfp8")))
    int8, mxfp8 = (benchmark(model, octavo, scene("h3"), steps=2).snr for octavo in ours)
    assert 20 < mxfp8 < int8 - 4 < 70


def test_it_shows_progress_and_can_be_cancelled(monkeypatch):
    model, shares = models.load(), []
    truth = models.sample(model)

    def cancel_in_the_second_run(value, total, *_, **__):
        if total == 1000:  # not Quantize Model's bar
            shares.append(value / total)
            comfy.model_management.interrupt_current_processing(value / total > 0.6)

    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", cancel_in_the_second_run)
    monkeypatch.setattr(comfy.utils, "PROGRESS_THROTTLE_MIN_INTERVAL", 0)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        benchmark(model, model, scene())
    monkeypatch.undo()
    assert len(shares) > 5 and shares[-1] < 0.8
    assert torch.equal(models.sample(model), truth)


def test_an_octavo_model_is_refused_as_stock():
    with pytest.raises(OctavoError, match="stock_model"):
        benchmark(quantize_model(models.load(), Options()), models.load(), scene())


@pytest.mark.parametrize("quantized", [False, True])
def test_a_model_from_comfyuis_loader_gets_octavo_even_beside_a_stock_model(path, quantized):
    write(path, families.state_dict("flux"), DIALECTS["int8 convrot"])
    model = families.load("flux", weights=load_file(path) if quantized else None)
    text = benchmark(families.load("flux"), model, scene(), steps=2).text()
    assert text.startswith("Octavo is") and "Octavo: Accelerate at int8" in text
    assert re.search(r"Octavo runs [1-9]", text)


def test_a_model_of_which_octavo_runs_nothing_is_refused():
    model = models.load()
    with pytest.raises(OctavoError, match="quantized no layer"):
        benchmark(model, quantize_model(model, Options(keep_float="*")), scene())


def test_another_models_speed_is_not_credited_to_octavo():
    made = models.random_models
    deeper = made.load(made.random_weights(made.flux(256, 2, 2, 256), torch.bfloat16), torch.float32)
    prompt = models.conditioning(deeper)
    shared = Scene(prompt, prompt, {"samples": torch.zeros(1, 16, 12, 12)})
    assert benchmark(deeper, models.load(), shared, steps=2).verdict().startswith("Two different models")
    with pytest.raises(OctavoError, match="different latents"):
        benchmark(models.load("wan"), deeper, shared)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    for folder in ("diffusion_models", "checkpoints"):
        monkeypatch.setitem(folder_paths.folder_names_and_paths, folder, ([str(tmp_path)], set()))
    return tmp_path / "model.safetensors"


def stock_side(path, kind="OctavoLoadDiffusionModel", name="unet_name"):
    """The inputs of the loader that Benchmark puts in place of ours."""
    graph = GraphBuilder()
    without_octavo(DynamicPrompt({"1": {"class_type": kind, "inputs": {name: path.name}}}), ["1", 0], graph)
    (loader,) = graph.finalize().values()
    return loader["inputs"]


def without_metadata(path):
    return write(path, models.state_dict(), DIALECTS["untagged int8"])


def saved_for_octavo(path):
    write(path, models.state_dict(), DIALECTS["pre_quant_scale"])
    smoothed = load_diffusion_model(str(path), Options("as_saved"))
    return save_model(smoothed, "exact", stock=False).rename(path.with_stem("exact"))


def in_shards(path):
    state, weight_map = list(models.state_dict().items()), {}
    for half in (0, 1):
        tensors, shard = dict(state[half::2]), path.with_stem(f"model-0000{half + 1}-of-00002")
        save_file(tensors, shard)
        weight_map |= dict.fromkeys(tensors, shard.name)
    path.with_name("model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return shard


@pytest.mark.parametrize(
    ("make", "cause"),
    [(without_metadata, "no metadata"), (saved_for_octavo, "octavo_"), (in_shards, "2 shards")],
)
def test_a_file_that_only_octavo_reads_is_refused_with_the_cause(path, make, cause):
    with pytest.raises(OctavoError, match=f"Only Octavo reads .*{cause}.*stock_model"):
        stock_side(make(path))


@pytest.mark.parametrize("dialect", ["int8 convrot", "legacy e4m3", "prefix on the tensors only"])
def test_a_quantized_file_that_stock_reads_is_compared_with(path, dialect, caplog):
    write(path, models.state_dict(), DIALECTS[dialect])
    (stock,) = comfy_nodes.UNETLoader().load_unet(**stock_side(path))
    # In stock's own dtype: this model in bfloat16 is only 13 dB from float32.
    in_float = models.load(dtype=stock.model.get_dtype_inference())
    assert snr(models.sample(stock), models.sample(in_float)) > 15
    assert "stock_model" not in caplog.text


def test_a_file_that_stock_reads_only_under_dynamic_vram_is_tried_with_a_warning(path, caplog):
    save_file(models.state_dict(), path)
    path.write_bytes(path.read_bytes() + b"x" * 17)
    assert stock_side(path)["unet_name"] == path.name
    assert re.search("may fail .*17 bytes.*stock_model", caplog.text)


def test_a_file_that_only_load_checkpoint_misreads_is_warned_of_there(path, caplog):
    write(path, models.state_dict(), DIALECTS["prefix on the tensors only"])
    stock_side(path, "OctavoLoadCheckpoint", "ckpt_name")
    assert re.search("another prefix.*stock_model", caplog.text)


def test_weights_that_torch_holds_are_not_counted_again_as_dynamic_vram():
    model = models.load()
    models.sample(model)
    assert model.loaded_size() > 0 == compat.dynamic_vram_bytes(model.load_device)


@pytest.mark.gpu
def test_vram_covers_the_weights_while_another_program_frees_memory():
    holder = f"import torch; held = torch.empty({GIGABYTE}, dtype=torch.uint8, device='cuda'); print(); input()"
    with subprocess.Popen([sys.executable, "-uc", holder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline()

        def end_the_other(executor, *args, **kwargs):
            other.kill()
            other.wait()
            return executor(*args, **kwargs)

        model = families.load("flux", torch.bfloat16)
        model.add_wrapper(WrappersMP.APPLY_MODEL, end_the_other)
        result = benchmark(model, model, scene())
    for run in (result.stock, result.octavo):
        assert run.weights < run.vram < GIGABYTE / 4


def with_highvram():
    model = families.load("flux", torch.bfloat16)
    model.offload_device = model.load_device
    model.model.to(model.load_device)
    return model


def test_weights_that_unloading_leaves_on_the_device_are_found():
    stock = with_highvram()
    for model in (stock, quantize_model(stock, Options())):
        assert _weights_in_place(model) == model.model_size()
        model.load_device = torch.device("meta")
        assert _weights_in_place(model) == 0
        model.load_device = model.offload_device


@pytest.mark.gpu
def test_vram_covers_the_weights_with_highvram():
    model = with_highvram()
    result = benchmark(model, model, scene())
    assert result.stock.vram > result.stock.weights and result.octavo.vram > result.octavo.weights
