"""A real server validates every shipped workflow, and runs each with a small model of its family."""

import copy
import json
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from comfyui_octavo.checkpoint.pipeline import on_disk
from comfyui_octavo.cli.support.demo_run import node_id
from comfyui_octavo.cli.support.linking import FOLDER_NAME, PACKAGE
from comfyui_octavo.cli.support.server import api_workflow
from comfyui_octavo.quant.formats import Fp8, Int8
from comfyui_octavo.quant.plan import Options, plan_layers
from support import child_environment, families, models, snr
from support.server import WORKFLOWS, official_template, official_templates, shared_server
from support.wiring import ADDED, without_accelerate

FAMILY = {
    "octavo_flux1": "flux",
    "octavo_flux2_klein": "klein",
    "octavo_flux3": "flux3",
    "octavo_krea2": "krea2",
    "octavo_lora": "krea2",
    "octavo_ltx2": "ltx2",
    "octavo_minimax_h3": "h3",
    "octavo_qwen_image": "qwen",
    "octavo_qwen_image21": "qwen21",
    "octavo_sdxl": "sdxl",
    "octavo_small_gpu": "z_image",
    "octavo_wan22": "wan",
    "octavo_z_image": "z_image",
}
NEWER = {  # than the oldest ComfyUI, with the official template that each follows
    "octavo_flux3": "image_flux3_klein_distilled_t2i",
    "octavo_qwen_image21": "image_qwen_image_2_1_t2i",
}
WITH_THE_DEMO_MODEL = {"octavo_benchmark", "octavo_calibrate", "octavo_compare", "octavo_demo"}  # test_demo.py
LOADERS = ("UNETLoader", "CheckpointLoaderSimple", "OctavoLoadCheckpoint")
SMALL = {"width": 128, "height": 128, "length": 9, "steps": 2, "sigmas": "1, 0.5, 0"}


def template(name):
    return json.loads((PACKAGE / "workflows" / f"{name}.json").read_text(encoding="utf-8"))


def nodes_of(workflow):
    graphs = [workflow, *workflow.get("definitions", {}).get("subgraphs", [])]
    return [node for graph in graphs for node in graph["nodes"]]


def downloads(workflow):
    return [file for node in nodes_of(workflow) for file in node.get("properties", {}).get("models", [])]


def note_of(name):
    [note] = (node["widgets_values"][0] for node in template(name)["nodes"] if node["type"] == "MarkdownNote")
    return note


def is_too_new(name):
    return name in NEWER and FAMILY[name] not in families.FAMILIES


def with_an_older_encoder(prompt):
    """The text encoder is all that keeps an older ComfyUI from accepting a newer family's workflow."""
    for key, node in prompt.items():
        inputs = node["inputs"]
        if node["class_type"] == "CLIPLoader":
            inputs["type"] = "flux2"
        elif node["class_type"] == "TextEncodeQwenImage21":
            prompt[key] = {"class_type": "CLIPTextEncode", "inputs": {"clip": inputs["clip"], "text": inputs["prompt"]}}
        elif node["class_type"] == "KSampler":
            inputs["negative"] = [inputs["negative"][0], 0]
    return prompt


def model_paths(name):
    """Where the files that a template offers to download would be on the shared server, by name."""
    folder = shared_server().base / "models"
    paths = {file["name"]: folder / file["directory"] / file["name"] for file in downloads(template(name))}
    for path in paths.values():
        path.parent.mkdir(parents=True, exist_ok=True)
    return paths


def write_small_model(family, path):
    """In the format that the file's name says."""
    weights = families.state_dict(family)
    shapes = {key.removesuffix(".weight"): tuple(value.shape) for key, value in weights.items() if value.dim() == 2}
    for layer, choice in plan_layers(shapes, Options()).items():
        if choice.format and f"{layer}.weight" in weights and ("int8" in path.name or "fp8" in path.name):
            format = Int8.rotated(shapes[layer][1]) if "int8" in path.name else Fp8()
            tensors = on_disk(format.quantize(weights[f"{layer}.weight"]), False)
            weights |= {f"{layer}.{part}": tensor for part, tensor in tensors.items()}
    save_file(weights, path)


def shrunk(name):
    """The workflow with a small model, at a small size, with stand-ins for its text encoder and VAE."""
    prompt, family, paths = api_workflow(name), FAMILY[name], model_paths(name)

    def put(key, class_type, **inputs):
        prompt[key] = {"class_type": class_type, "inputs": inputs}

    for key, node in list(prompt.items()):
        kind, inputs = node["class_type"], node["inputs"]
        inputs |= {field: small for field, small in SMALL.items() if not isinstance(inputs.get(field, []), list)}
        inputs |= {field: inputs[field] // 10 for field in ("start_at_step", "end_at_step") if field in inputs}
        if kind in LOADERS:
            path = paths[inputs.get("unet_name") or inputs["ckpt_name"]]
            write_small_model(family, path)
            if families.FAMILIES[family].undetected:
                put(key, "StandInLoader", path=str(path), family=family)
                if kind.startswith("Octavo"):
                    prompt["float"] = prompt[key]
                    put(key, "OctavoQuantizeModel", model=["float", 0], precision=inputs["precision"])
        elif "lora_name" in inputs:
            save_file(models.lora(families.load(family), share=0.3), paths[inputs["lora_name"]])
        elif kind == "CLIPTextEncode":
            put(key, "StandInText", text=inputs["text"], family=family)
        elif kind == "TextEncodeQwenImage21":
            put(key, "StandInText", text=inputs["prompt"], family=family)
            sampler = prompt[node_id(prompt, "KSampler")]["inputs"]
            sampler["negative"] = sampler["positive"]  # the stand-in has one output
        elif kind == "MiniMaxH3ImageToVideo":
            put(key, "StandInText", text=inputs["prompt"], family=family)
            put("latent", "EmptyMiniMaxH3LatentAV", width=128, height=128, length=5)
        elif kind == "KSampler" and "latent" in prompt:
            inputs["latent_image"] = ["latent", 0]
        elif kind == "LTXVEmptyLatentAudio":
            put(key, "StandInAudioLatent", family=family)
        elif kind in ("VAEDecode", "VAEDecodeTiled"):
            put("shown", "StandInDecoder", samples=inputs["samples"])
        elif kind in ("SaveImage", "SaveVideo"):
            del prompt[key]
    return prompt


def without_octavo(prompt):
    prompt = copy.deepcopy(prompt)
    for node in prompt.values():
        if node["class_type"] in ("OctavoAccelerate", "OctavoQuantizeModel"):
            node.update(class_type="ModelComputeDtype", inputs=node["inputs"] | {"dtype": "default"})
    return prompt


@pytest.mark.parametrize("name", WORKFLOWS)
def test_the_server_accepts_the_workflow_once_the_files_that_it_offers_are_there(name):
    for path in model_paths(name).values():
        path.touch()
    prompt = with_an_older_encoder(api_workflow(name)) if is_too_new(name) else api_workflow(name)
    assert shared_server().json("/stand_in/validate", prompt) == {"valid": True, "errors": {}}


@pytest.mark.parametrize("name", sorted(set(WORKFLOWS) - {"octavo_calibrate"}))
def test_a_template_has_the_nodes_that_the_command_would_add(name):
    prompt = with_an_older_encoder(api_workflow(name)) if is_too_new(name) else api_workflow(name)
    answer = shared_server().json("/octavo/placement", {"prompt": without_accelerate(prompt)})
    advised = [(each["type"], {ADDED[each["type"]]: each["source"]} | each["values"]) for each in answer["insertions"]]
    present = [(node["class_type"], node["inputs"]) for node in prompt.values() if node["class_type"] in ADDED]
    assert len(advised) == len(present) and all(each in present for each in advised), "run scripts/build_workflows.py"


def test_every_download_is_one_that_an_official_template_offers():
    official = {
        (file["name"], file["url"].partition("?")[0], file["directory"])
        for name in official_templates()
        for file in downloads(official_template(name))
    }
    for name in FAMILY:
        ours = {(file["name"], file["url"], file["directory"]) for file in downloads(template(name))}
        assert ours and ours <= official, name


@pytest.mark.parametrize(("name", "source"), NEWER.items())
def test_a_newer_familys_template_has_the_official_ones_files_encoder_and_comfyui_version(name, source):
    ours, official = template(name), official_template(source)
    assert all(file in downloads(official) for file in downloads(ours))
    theirs = [(node["type"], node.get("widgets_values")) for node in nodes_of(official)]
    for node in ours["nodes"]:
        if node["type"].endswith("Loader"):
            assert (node["type"], node["widgets_values"]) in theirs
        elif "Encode" in node["type"] or "Latent" in node["type"]:
            assert (node["type"], len(node["widgets_values"])) in [(kind, len(values or [])) for kind, values in theirs]
    [entry] = (each for group in official_template("index") for each in group["templates"] if each["name"] == source)
    assert f"ComfyUI {entry['minComfyUIVersion'].removesuffix('.0')} or later" in note_of(name)


@pytest.mark.parametrize("name", sorted(set(WORKFLOWS) - WITH_THE_DEMO_MODEL))
def test_the_workflow_runs_accelerated_on_a_small_model_and_stays_close_to_stock(name):
    if is_too_new(name):
        pytest.skip("needs a newer ComfyUI")
    server, prompt = shared_server(), shrunk(name)
    accelerate = [key for key, node in prompt.items() if node["class_type"] == "OctavoAccelerate"]
    reports = {f"report{key}": {"class_type": "OctavoReport", "inputs": {"model": [key, 0]}} for key in accelerate}
    outputs = server.run(prompt | reports)
    assert reports and all(re.search(r"s a step|s for the only step", outputs[key]["text"][0]) for key in reports)
    assert all(re.search(r"Block layers: .*int8", outputs[key]["text"][0]) for key in reports)
    ours, theirs = (torch.load(each["shown"]["text"][0]) for each in (outputs, server.run(without_octavo(prompt))))
    assert theirs.std() > 0.1
    assert snr(ours, theirs) > 15


def test_the_template_browser_is_offered_every_workflow_with_a_thumbnail_and_a_note():
    server = shared_server()
    assert sorted(server.json("/workflow_templates")[FOLDER_NAME]) == WORKFLOWS
    assert sorted(path.stem for path in (PACKAGE / "workflows" / "api").iterdir()) == WORKFLOWS
    for name in WORKFLOWS:
        assert server.read(f"/api/workflow_templates/{FOLDER_NAME}/{name}.jpg").startswith(b"\xff\xd8")
        graph = json.loads(server.read(f"/api/workflow_templates/{FOLDER_NAME}/{name}.json"))
        kinds = {str(node["id"]): node["type"] for node in graph["nodes"]}
        assert kinds.pop(str(graph["last_node_id"])) == "MarkdownNote"
        assert kinds == {key: node["class_type"] for key, node in api_workflow(name).items()}


def test_every_node_is_in_a_workflow_and_explains_itself():
    server = shared_server()
    ours = {name: info for name, info in server.json("/object_info").items() if name.startswith("Octavo")}
    used = {node["class_type"] for name in WORKFLOWS for node in api_workflow(name).values()}
    only_for_generating = {"OctavoAccelerateCLIP"}  # which no template does
    assert set(ours) - only_for_generating == {name for name in used if name.startswith("Octavo")}
    assert set(ours) == {path.stem for path in (PACKAGE / "web" / "docs").iterdir()}
    for name, info in ours.items():
        assert info["display_name"].endswith(" (Octavo)") and info["description"] and info["category"] == "octavo"
        inputs = info["input"]["required"] | info["input"].get("optional", {})
        assert all(options.get("tooltip") for _, options in inputs.values()), name
        assert all(info["output_tooltips"]), name
        assert info["description"] in server.read(f"/extensions/{FOLDER_NAME}/docs/{name}.md").decode()


def test_the_help_pages_match_the_schemas(tmp_path):
    script = PACKAGE / "scripts" / "build_node_docs.py"
    done = subprocess.run([sys.executable, script, "--check"], env=child_environment(tmp_path), capture_output=True)
    assert done.returncode == 0, done.stderr


def test_the_sdxl_note_says_that_steps_gain_little():
    note = note_of("octavo_sdxl")
    assert "take about as long" in note and "Benchmark (Octavo)" in note
