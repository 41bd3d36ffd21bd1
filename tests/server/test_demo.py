"""The demo model on a real ComfyUI server: on the GPU, with dynamic VRAM, if there is one."""

import functools
import itertools
import re
import socket

import pytest
import torch

from comfyui_octavo.cli.support import server as server_module
from comfyui_octavo.cli.support.demo_run import demo_prompt, node_id
from comfyui_octavo.cli.support.server import api_workflow, serve
from comfyui_octavo.demo import MODEL, SUBJECTS
from comfyui_octavo.errors import OctavoError
from comfyui_octavo.quant.formats import PRECISIONS
from support import snr
from support.server import draw_demo, pixels, shared_server

# Decibels of picture over error. Another subject scores under 18, even in the same colours.
CLOSE = 25


@functools.cache
def drawn(precision, subject="sailboat"):
    return draw_demo(shared_server(), precision, subject)


def test_stock_nodes_draw_each_subject_as_a_smooth_picture_of_its_own():
    assert MODEL.stat().st_size <= 13e6
    pictures = [drawn(None, subject) for subject in SUBJECTS]
    for picture in pictures:
        assert picture.shape == (64, 64, 3)
        assert picture.diff(dim=1).abs().median() < 0.2 * picture.std()
    assert all(snr(one, other) < 18 for one, other in itertools.combinations(pictures, 2))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_precision_draws_nearly_the_float_picture(precision):
    assert (20 if precision == "w4a8" else CLOSE) < snr(drawn(precision), drawn(None)) < 80
    assert f"layers in {precision}," in shared_server().log()


def test_the_comparison_shows_a_picture_and_its_figures():
    prompt = api_workflow("octavo_compare")
    shown = shared_server().run(prompt)[node_id(prompt, "OctavoCompare")]
    assert "PSNR" in shown["text"][0]
    assert len(shared_server().pictures(shown)) == 1


def from_file(name, loader="UNETLoader"):
    """The demo's picture from a saved file."""
    server, prompt = shared_server(), demo_prompt(None, "sailboat")
    inputs = {"unet_name": name} | ({"weight_dtype": "default"} if loader == "UNETLoader" else {"precision": "int8"})
    prompt[node_id(prompt, "UNETLoader")] = {"class_type": loader, "inputs": inputs}
    return pixels(server.pictures(server.run(prompt)[node_id(prompt, "SaveImage")])[0])


def test_the_calibrate_template_reloads_to_the_picture_that_it_showed():
    server, prompt = shared_server(), api_workflow("octavo_calibrate")
    prompt[node_id(prompt, "ImageScaleBy")]["inputs"]["scale_by"] = 1
    outputs = server.run(prompt)
    assert "int8" in outputs[node_id(prompt, "OctavoReport")]["text"][0]
    shown = pixels(server.pictures(outputs[node_id(prompt, "PreviewImage")])[0])
    assert snr(shown, drawn(None)) > CLOSE
    name, *said = outputs[node_id(prompt, "OctavoSaveModel")]["text"]
    assert "keeps all" in said[1]
    assert snr(from_file(name, "OctavoLoadDiffusionModel"), shown) > 60
    assert snr(from_file(name), shown) > CLOSE + 10  # ComfyUI's own kernels round a little differently


def test_a_bad_prefix_is_refused_before_calibration_runs():
    prompt = api_workflow("octavo_calibrate")
    prompt[node_id(prompt, "OctavoSaveModel")]["inputs"]["filename_prefix"] = "../up"
    answer = shared_server().json("/stand_in/validate", prompt)
    assert "is not a name inside" in answer["errors"][node_id(prompt, "OctavoSaveModel")]["errors"][0]["details"]


@pytest.mark.parametrize("through_octavo", [True, False])
def test_benchmark_compares_with_the_same_workflow_without_octavo(through_octavo):
    """A node after ours changes the output a lot, so a loss this small shows that stock's side has it too."""
    before = drawn(None, "planet")
    server, prompt = shared_server(), api_workflow("octavo_benchmark")
    key, model = node_id(prompt, "OctavoBenchmark"), node_id(prompt, "OctavoAccelerate")
    if not through_octavo:
        prompt[model] = {"class_type": "UNETLoader", "inputs": {"unet_name": MODEL.name, "weight_dtype": "default"}}
    inputs = {"model": [model, 0], "shift": 9}
    prompt["shift"] = {"class_type": "ModelSamplingSD3", "inputs": inputs}
    prompt[key]["inputs"] |= {"model": ["shift", 0], "steps": 2}
    (shown,) = server.run(prompt).values()
    assert 30 < float(re.search(r"Loss: (\S+) dB", shown["text"][0])[1]) < 80
    assert ("as connected" if through_octavo else "Accelerate at int8") in shown["text"][0]
    assert len(server.pictures(shown)) == 1
    assert snr(draw_demo(server, None, "planet"), before) > 60  # the shift has not stayed in the loader's model
    if torch.cuda.is_available():  # torch does not see the weights that dynamic VRAM holds
        sizes = re.findall(r"VRAM (\S+) MB, weights (\S+) MB", shown["text"][0])
        assert len(sizes) == 2 and all(float(vram) > float(weights) for vram, weights in sizes), shown["text"][0]


def test_a_bad_file_is_named_and_the_server_lives_on():
    server, prompt = shared_server(), demo_prompt("int8", "planet")
    folder = server.base / "models" / "diffusion_models"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cut_short.safetensors").write_bytes(MODEL.read_bytes()[:1_000_000])
    prompt[node_id(prompt, "OctavoLoadDiffusionModel")]["inputs"]["unet_name"] = "cut_short.safetensors"
    with pytest.raises(OctavoError, match=r"OctavoLoadDiffusionModel: .*cut_short\.safetensors"):
        server.run(prompt)
    assert snr(draw_demo(server, None, "planet"), drawn(None, "planet")) > 60


def test_a_server_that_cannot_start_shows_its_log(tmp_path):
    with pytest.raises(OctavoError, match=r"(?s)did not start.*--no-such-flag"), serve(tmp_path, ["--no-such-flag"]):
        pass


def test_a_server_whose_port_is_taken_as_it_starts_takes_another(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports, free_port = [taken.getsockname()[1]], server_module._free_port
        monkeypatch.setattr(server_module, "_free_port", lambda: ports.pop() if ports else free_port())
        with serve(tmp_path) as server:
            assert not ports and server.json("/object_info/OctavoAccelerate")


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="dynamic VRAM is the default only on NVIDIA")
def test_on_a_gpu_every_precision_runs_triton_under_dynamic_vram_and_matches_the_cpu(tmp_path):
    server = shared_server()
    assert "DynamicVRAM support detected and enabled" in server.log()
    with serve(tmp_path, ["--cpu"]) as on_cpu:
        for precision in PRECISIONS:
            assert snr(drawn(precision), draw_demo(on_cpu, precision)) > CLOSE, precision
            lines = [line for line in server.log().splitlines() if f"layers in {precision}," in line]
            assert lines and all(" on Triton " in line for line in lines), lines
    assert "prepared for dynamic VRAM loading" in server.log()
