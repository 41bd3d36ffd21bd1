"""A real server validates every shipped workflow, and runs those whose models come in a small size."""

import copy
import json
import subprocess
import sys

import pytest
from safetensors.torch import save_file

from comfyui_octavo.demo import MODEL
from comfyui_octavo.host.link import FOLDER_NAME, PACKAGE
from comfyui_octavo.host.server import api_workflow
from support import models, snr
from support.server import WORKFLOWS, pixels, shared_server

FOLDERS = {
    "unet_name": "diffusion_models",
    "ckpt_name": "checkpoints",
    "clip_name": "text_encoders",
    "vae_name": "vae",
    "lora_name": "loras",
}
# The family that stands in, and the width of its text. Z-Image and Qwen-Image have fixed widths.
STAND_INS = {
    "octavo_flux1": ("flux", 256),
    "octavo_lora": ("flux", 256),
    "octavo_flux2_klein": ("flux2", 256),
    "octavo_wan22": ("wan", 4096),
    "octavo_sdxl": ("sd15", 768),
}


def model_files(prompt):
    """(input name, where that file would be on the shared server)"""
    for node in prompt.values():
        for name, value in node["inputs"].items():
            if str(value).endswith(".safetensors") and value != MODEL.name:
                path = shared_server().base / "models" / FOLDERS[name.rstrip("12")] / value
                path.parent.mkdir(parents=True, exist_ok=True)
                yield name, path


def shrunk(prompt, text_width):
    """The workflow at a small size, with stand-ins for its text encoder, and its latent shown as the picture."""
    prompt["vae"] = {"class_type": "VAELoader", "inputs": {"vae_name": "pixel_space"}}
    for key, node in list(prompt.items()):
        inputs = node["inputs"]
        inputs |= {name: small for name, small in {"width": 128, "height": 128, "length": 5}.items() if name in inputs}
        if node["class_type"] == "CLIPTextEncode":
            prompt[key] = {"class_type": "StandInText", "inputs": {"text": inputs["text"], "width": text_width}}
        elif node["class_type"] == "VAEDecode":
            prompt["decode"] = {"class_type": "VAEDecode", "inputs": inputs | {"vae": ["vae", 0]}}
            prompt[key] = {"class_type": "SplitImageWithAlpha", "inputs": {"image": ["decode", 0]}}
            prompt["shown"] = {"class_type": "PreviewImage", "inputs": {"images": [key, 0]}}
    return prompt


def in_float(prompt):
    prompt = copy.deepcopy(prompt)
    for node in prompt.values():
        if node["class_type"] == "OctavoLoadDiffusionModel":
            node.update(class_type="UNETLoader", inputs=node["inputs"] | {"weight_dtype": "default"})
        elif node["class_type"] == "OctavoLoadCheckpoint":
            node.update(class_type="CheckpointLoaderSimple")
        elif node["class_type"] == "OctavoAccelerate":
            node.update(class_type="ModelComputeDtype", inputs=node["inputs"] | {"dtype": "default"})
    return prompt


@pytest.mark.parametrize("name", WORKFLOWS)
def test_the_server_accepts_the_workflow(name):
    server, prompt = shared_server(), api_workflow(name)
    for _, path in model_files(prompt):
        path.touch()
    assert server.json("/stand_in/validate", prompt) == {"valid": True, "errors": {}}


@pytest.mark.parametrize("name", STAND_INS)
def test_the_workflow_runs_on_small_models_and_stays_close_to_float(name):
    server, (family, text_width) = shared_server(), STAND_INS[name]
    prompt = shrunk(api_workflow(name), text_width)
    for input_name, path in model_files(prompt):
        if input_name == "lora_name":
            save_file(models.lora(models.load(family), share=0.3), path)
        elif input_name in ("unet_name", "ckpt_name"):
            prefix = "model.diffusion_model." if input_name == "ckpt_name" else ""
            save_file({prefix + key: weight for key, weight in models.state_dict(family).items()}, path)
    ours, theirs = (pixels(server.pictures(server.run(each)["shown"])[0]) for each in (prompt, in_float(prompt)))
    assert theirs.std() > 0.1
    assert 15 < snr(ours, theirs) < 80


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
    assert set(ours) == {name for name in used if name.startswith("Octavo")}
    assert set(ours) == {path.stem for path in (PACKAGE / "web" / "docs").iterdir()}
    for name, info in ours.items():
        assert info["display_name"].endswith(" (Octavo)") and info["description"] and info["category"] == "octavo"
        inputs = info["input"]["required"] | info["input"].get("optional", {})
        assert all(options.get("tooltip") for _, options in inputs.values()), name
        assert all(info["output_tooltips"]), name
        assert info["description"] in server.read(f"/extensions/{FOLDER_NAME}/docs/{name}.md").decode()


def test_the_help_pages_match_the_schemas():
    script = PACKAGE / "scripts" / "build_node_docs.py"
    done = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
