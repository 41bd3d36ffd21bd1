"""What Save Model and Benchmark give when ComfyUI has their result in its cache."""

from contextlib import nullcontext

import pytest

from comfyui_octavo.cli.support.demo_run import node_id
from comfyui_octavo.cli.support.server import api_workflow, serve
from comfyui_octavo.demo import MODEL
from support.server import shared_server

LOADER = "OctavoLoadDiffusionModel"


@pytest.fixture(scope="module", params=[[], ["--cache-lru", "50"], ["--cache-classic"]], ids=str)
def server(request, tmp_path_factory):
    flags = request.param
    with serve(tmp_path_factory.mktemp("server"), flags) if flags else nullcontext(shared_server()) as running:
        yield running


def test_save_model_writes_again_only_when_its_own_file_has_gone(server):
    folder = server.base / "output" / "diffusion_models"

    def saved(precision, ids="ab"):
        loader = {"class_type": LOADER, "inputs": {"unet_name": MODEL.name, "precision": precision}}
        save = {"class_type": "OctavoSaveModel", "inputs": {"model": [ids[0], 0], "filename_prefix": "cached/toy"}}
        return folder / server.run(dict(zip(ids, (loader, save), strict=True)))[ids[1]]["text"][0]

    other, path = saved("mxfp8"), saved("int8")
    whole = path.read_bytes()
    other.unlink()
    assert saved("int8") == path and list(path.parent.iterdir()) == [path]
    for ids in ("ab", "ab", "cd"):  # ComfyUI's cache takes no notice of ids
        path.unlink()
        path = saved("int8", ids)
        assert path.read_bytes() == whole
        assert saved("int8", ids) == path and list(path.parent.iterdir()) == [path]
    path.write_bytes(b"another file of that name")
    assert saved("int8").read_bytes() == whole


def test_benchmark_shows_each_precisions_own_figures_on_a_cached_run(server):
    prompt = api_workflow("octavo_benchmark")
    prompt[node_id(prompt, "OctavoBenchmark")]["inputs"]["steps"] = 2
    loader = prompt[node_id(prompt, "UNETLoader")]
    loader |= {"class_type": LOADER, "inputs": {"unet_name": loader["inputs"]["unet_name"]}}
    for node in prompt.values():
        if node["class_type"] == "OctavoAccelerate":
            node["inputs"]["precision"] = "as_saved"

    def figures(precision):
        prompt[node_id(prompt, LOADER)]["inputs"]["precision"] = precision
        (shown,) = server.run(prompt).values()
        assert f"Linears ({precision})" in shown["text"][0] and server.pictures(shown)
        return shown["text"]

    assert figures("int8") == figures("int8")  # to the millisecond: it was not timed again
    figures("mxfp8")
    figures("int8")
