"""A wheel and an install from git each hold all of Octavo, which runs the demo far from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from comfyui_octavo import __version__
from comfyui_octavo.cli import main
from comfyui_octavo.cli.support.linking import FOLDER_NAME, PACKAGE
from comfyui_octavo.host.locate import find_comfyui
from comfyui_octavo.quant.formats import PRECISIONS
from support import link_or_skip

NOT_SHIPPED = ("tests", "scripts", "benchmarks", "docs", "build", "dist")
SHIPPED_KINDS = (".py", ".safetensors", ".json", ".jpg", ".js", ".md")


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(verb, *words):
    run(sys.executable, "-m", "pip", verb, "--no-deps", "--no-index", "--no-build-isolation", *words)


def shipped(root):
    files = (path.relative_to(root) for path in root.rglob("*") if path.suffix in SHIPPED_KINDS)
    return {path for path in files if path.parts[0] not in (*NOT_SHIPPED, "README.md", "CHANGELOG.md")}


def left_behind(folder, names):
    at_the_top = NOT_SHIPPED if os.path.samefile(folder, PACKAGE) else ()
    return shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", *at_the_top)(folder, names)


def install(route, tmp_path):
    """Returns the copy of the checkout that was installed, and where it went."""
    pytest.importorskip("setuptools", minversion="77")
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(PACKAGE, source, ignore=left_behind)
    if route == "wheel":
        pip("wheel", "--wheel-dir", tmp_path, source)
        pip("install", "--target", site, *tmp_path.glob(f"comfyui_octavo-{__version__}-py3-none-any.whl"))
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        for words in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
            run("git", *words, cwd=source)
        pip("install", "--target", site, f"git+{source.as_uri()}")
    return source, site


def octavo(site, folder, *words):
    """The installed command's output, when it is run in `folder`."""
    search_path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": search_path, "COMFYUI_PATH": str(find_comfyui())}
    return run(site / "bin" / "octavo", *words, cwd=folder, env=env)


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_holds_every_file_and_links_itself(route, tmp_path):
    source, site = install(route, tmp_path)
    package, comfyui = site / "comfyui_octavo", tmp_path / "comfyui"
    assert shipped(package) == shipped(source), "list the difference in pyproject.toml"
    assert all((package / path).read_bytes() == (source / path).read_bytes() for path in shipped(source))

    link_or_skip(tmp_path / "probe", site)
    (comfyui / "custom_nodes").mkdir(parents=True)
    octavo(site, comfyui, "link", comfyui)
    assert (comfyui / "custom_nodes" / FOLDER_NAME).resolve() == package.resolve()


def test_an_install_runs_the_demo_from_an_empty_folder(tmp_path):
    _, site = install("wheel", tmp_path)
    empty = tmp_path / "empty"
    empty.mkdir()
    said = octavo(site, empty, "demo")
    assert [path.name for path in empty.iterdir()] == ["octavo-demo.png"]
    assert Image.open(empty / "octavo-demo.png").width > 5 * 192
    assert [line.split(":")[0] for line in said.splitlines() if "PSNR" in line] == list(PRECISIONS)


@pytest.mark.parametrize("out", ["missing/sheet.png", "sheet.txt"])
def test_the_demo_refuses_a_sheet_it_could_not_write_before_it_starts(out, tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path / out)]) == 1
    printed = capsys.readouterr()
    assert "--out" in printed.err
    assert not printed.out
