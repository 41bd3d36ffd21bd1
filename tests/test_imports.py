"""The layers of the package import one way."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    "kernels",
    "system",
    "quant",
    "runtime",
    "checkpoint",
    "calibration",
    "fusion",
    "host",
    "report",
    "cli",
    "nodes",
]
COMFYUI = {"comfy", "comfy_api", "comfy_extras", "folder_paths", "nodes", "execution", "latent_preview"}


def imports(path):
    """The first part of each name: of a module outside, or with a dot before it, of a part of ours."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]
        elif isinstance(node, ast.ImportFrom):
            start = [*package[: len(package) - node.level + 1], *(node.module or "").split(".")]
            yield from ("." + (start[0] or alias.name) for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    forbidden = {f".{above}" for above in LAYERS[LAYERS.index(layer) + 1 :]} | {"comfyui_octavo"}
    forbidden |= set() if layer in ("host", "cli", "nodes") else COMFYUI
    forbidden |= set() if layer == "kernels" else {"triton"}
    found = {(str(path.relative_to(ROOT)), name) for path in (ROOT / layer).rglob("*.py") for name in imports(path)}
    assert found and not {(path, name) for path, name in found if name in forbidden}


def test_the_package_imports_without_torch_and_works_without_triton(tmp_path):
    (tmp_path / "comfyui_octavo").symlink_to(ROOT)
    program = """if True:
        import sys, comfyui_octavo.cli
        assert not {"torch", "comfy"} & sys.modules.keys()
        sys.modules["triton"] = None
        sys.exit(comfyui_octavo.cli.main(["doctor"]))
    """
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "FAILED" not in done.stdout, done.stdout + done.stderr
