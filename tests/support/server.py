"""Real ComfyUI servers for tests and benchmarks.

    with serve(folder, ["--lowvram"], env={...}) as server:
        picture = draw_demo(server, "int8")
        server.log()

`shared_server()` is one server for the whole test run, since a start takes many seconds.
"""

import atexit
import functools
import json
import os
import shutil
import tempfile
from contextlib import ExitStack
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
import torch

from comfyui_octavo.cli.support.demo_run import demo_prompt, node_id
from comfyui_octavo.cli.support.linking import PACKAGE
from comfyui_octavo.cli.support.server import api_workflow, serve

WORKFLOWS = sorted(path.stem for path in (PACKAGE / "workflows").glob("*.json"))


@functools.cache
def shared_server():
    """With latent previews on, as most users have them, and the nodes of stand_in_nodes.py and other_packs.py."""
    stack = ExitStack()
    atexit.register(stack.close)
    base = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="octavo-tests-")))
    (base / "custom_nodes").mkdir()
    for name in ("stand_in_nodes.py", "other_packs.py"):
        shutil.copy(Path(__file__).with_name(name), base / "custom_nodes")
    return stack.enter_context(serve(base, ["--preview-method", "latent2rgb"]))


def lacks_a_node(name):
    """Whether a shipped workflow has one of the nodes that came after the oldest ComfyUI, and this one lacks it."""
    newer = {node["class_type"] for node in api_workflow(name).values()} & {"TextEncodeQwenImage21"}
    return any(not shared_server().json(f"/object_info/{kind}") for kind in newer)


def _official_folder():
    if not os.environ.get("CI"):  # there, a missing package is a failure
        pytest.importorskip("comfyui_workflow_templates_json")
    return resources.files("comfyui_workflow_templates_json") / "templates"


def official_templates():
    """The names of ComfyUI's own templates."""
    names = (path.name.removesuffix(".json") for path in _official_folder().iterdir() if path.name.endswith(".json"))
    return sorted(name for name in names if "nodes" in official_template(name))


def official_template(name):
    return json.loads((_official_folder() / f"{name}.json").read_text(encoding="utf-8"))


def pixels(picture):
    return torch.from_numpy(np.asarray(picture.convert("RGB"), dtype=np.float32) / 255)


def draw_demo(server, precision, subject="sailboat"):
    """The demo workflow's picture, from 0 to 1. A precision of None draws it with stock nodes alone."""
    prompt = demo_prompt(precision, subject)
    return pixels(server.pictures(server.run(prompt)[node_id(prompt, "SaveImage")])[0])
