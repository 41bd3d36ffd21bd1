"""The layers of the package import one way, and so do the parts of `host`."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from comfyui_octavo.cli.support.linking import link_or_copy

ROOT = Path(__file__).parents[1]
LAYERS = ["kernels", "system", "quant", "runtime", "checkpoint", "calibration", "fusion", "host"]
LAYERS += ["report", "cli", "nodes"]
HOST = ["protocols", "replacing", "targets", "workflow", "compat", "ui", "lora", "model", "files", "accelerate"]
HOST += ["text", "vae", "measure", "wiring", "runs", "routes", "locate", "warm_up"]
COMFYUI = {"comfy", "comfy_api", "comfy_extras", "folder_paths", "nodes", "execution", "latent_preview"}


def nodes_in(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def imports(path, depth=1):
    """The first part of each name: of a module outside, or with a dot before it, `depth` parts of one of ours."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in nodes_in(path):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]
        elif isinstance(node, ast.ImportFrom):
            start = [*package[: len(package) - node.level + 1], *filter(None, (node.module or "").split("."))]
            yield from ("." + ".".join([*start, alias.name][:depth]) for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    forbidden = {f".{above}" for above in LAYERS[LAYERS.index(layer) + 1 :]} | {"comfyui_octavo"}
    forbidden |= set() if layer in ("host", "cli", "nodes") else COMFYUI
    forbidden |= set() if layer == "kernels" else {"triton"}
    found = {(str(path.relative_to(ROOT)), name) for path in (ROOT / layer).rglob("*.py") for name in imports(path)}
    assert found and not {(path, name) for path, name in found if name in forbidden}


def test_a_part_of_host_imports_only_those_below_it():
    for path in set((ROOT / "host").rglob("*.py")) - {ROOT / "host" / "__init__.py"}:
        part = path.relative_to(ROOT / "host").parts[0].removesuffix(".py")
        assert not {f".host.{above}" for above in HOST[HOST.index(part) + 1 :]} & set(imports(path, 2)), path


def test_only_the_targets_say_where_a_diffusion_model_is():
    """Below `host` the word is only a prefix in files, and in the patterns that users copy from them."""
    paths = (path for layer in LAYERS[LAYERS.index("calibration") :] for path in (ROOT / layer).rglob("*.py"))
    naming = {path for path in paths if re.search(r"[.\"']diffusion_model\b", path.read_text(encoding="utf-8"))}
    assert naming == {ROOT / "host" / "targets.py"}


def test_the_package_imports_without_torch_and_works_without_triton(tmp_path):
    link_or_copy(tmp_path / "comfyui_octavo")
    program = """if True:
        import sys, comfyui_octavo.cli
        assert not {"torch", "comfy"} & sys.modules.keys()
        sys.modules["triton"] = None
        sys.exit(comfyui_octavo.cli.main(["doctor"]))
    """
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "FAILED" not in done.stdout, done.stdout + done.stderr
