"""Getting the right Triton on Windows, and saying what is missing. The installs are folders laid out as there."""

import dataclasses
import subprocess
import sys
import sysconfig
from importlib import metadata

import pytest
import torch
from packaging.requirements import Requirement

from comfyui_octavo import install
from comfyui_octavo.cli.support import diagnosis
from comfyui_octavo.kernels.hardware import Gpu
from comfyui_octavo.system import windows


@pytest.fixture
def portable(tmp_path):
    """ComfyUI's portable Python, with the right Triton."""
    home = tmp_path / "Comfy UI" / "python_embeded"
    home.mkdir(parents=True)
    return windows.Python(home / "python.exe", "3.13", home, "2.11.0+cu130", "3.6.0.post26")


def add(python, *files):
    for name in files:
        (python.home / name).parent.mkdir(exist_ok=True)
        (python.home / name).touch()
    return python


@pytest.fixture
def complete(portable):
    return add(portable, "include/Python.h", "include/pyconfig.h", "libs/python313.lib")


@pytest.mark.parametrize(
    ("torch_version", "taken"),
    [("2.9.1+cu128", "3.5.1.post24"), ("2.10.0a0+rocm7.1", "3.6.0.post26"), ("2.99.0.dev20300101", "3.8.0.post29")],
)
def test_pip_takes_the_release_for_the_installed_torch(torch_version, taken):
    published = ["3.5.0.post21", "3.5.1.post24", "3.6.0.post26", "3.7.1.post27", "3.8.0.post29"]
    *options, requirement = install.pip_arguments(torch_version)
    assert max(Requirement(requirement).specifier.filter(published)) == taken
    assert "--no-deps" in options


def test_the_table_agrees_with_the_installed_torch():
    pins = [pin for pin in map(Requirement, metadata.requires("torch")) if pin.name == "triton"]
    match = install.matching_triton(torch.__version__)
    if not (pins and match):
        pytest.skip("this torch pins no Triton, or is newer than the table")
    assert install.release(next(iter(pins[0].specifier)).version) == match


def test_the_script_runs_pip_only_on_windows_and_for_a_torch_that_can_use_it(monkeypatch):
    commands = []
    monkeypatch.setattr(install, "install_headers", lambda *_: True)
    monkeypatch.setattr(subprocess, "run", lambda words: commands.append(words) or subprocess.CompletedProcess([], 7))
    monkeypatch.setattr(sysconfig, "get_platform", lambda: "linux-x86_64")
    assert install.main() == 0 and not commands
    monkeypatch.setattr(sysconfig, "get_platform", lambda: "win-amd64")
    for version in ("2.9.0+xpu", "2.9.0+cpu", "2.5.1+cu124"):  # Intel's torch brings a Triton of its own
        monkeypatch.setattr(metadata, "version", lambda _, version=version: version)
        assert install.main() == 0 and not commands
    monkeypatch.setattr(metadata, "version", lambda _: "2.11.0+cu130")
    assert install.main() == 7 and commands == [[sys.executable, *install.pip_arguments("2.11.0")]]


def test_a_complete_install_has_no_problem(complete):
    assert windows.problems_of(complete) == []
    assert windows.problems_of(dataclasses.replace(complete, torch="2.99.0")) == []


@pytest.mark.parametrize("triton", [None, "3.8.0.post29", "3.5.1.post24"])
def test_a_missing_or_mismatched_triton_gets_the_command(complete, triton):
    (problem,) = windows.problems_of(dataclasses.replace(complete, triton=triton))
    assert (triton or "not installed") in problem
    assert problem.endswith(f'"{complete.executable}" "{install.__file__}"')


@pytest.mark.parametrize(
    ("present", "missing"),
    [
        ((), "Python.h"),
        (("include/Python.h", "include/pyconfig.h", "libs/python312.lib"), "python313.lib"),
        (("include/Python.h", "libs/python313.lib"), "pyconfig.h"),
    ],
    ids=["as shipped", "of another Python", "from Python's source"],
)
def test_missing_headers_are_named_with_the_command_that_fetches_them(portable, present, missing):
    (problem,) = windows.problems_of(add(portable, *present))
    assert missing in problem and problem.endswith(f'"{portable.executable}" "{install.__file__}"')


@pytest.mark.parametrize(("arch", "told"), [("sm_86", True), ("gfx1100", True), ("sm_75", False), ("cpu", False)])
def test_doctor_gives_the_remedy_where_triton_would_use_the_gpu(monkeypatch, portable, arch, told):
    monkeypatch.setattr(sysconfig, "get_platform", lambda: "win-amd64")
    monkeypatch.setattr(windows.Python, "running", lambda: portable)
    for module in (windows, diagnosis):
        monkeypatch.setattr(module, "gpu_of", lambda _: Gpu(arch))
    assert (windows.problems_of(portable)[0] in diagnosis.remedies(torch.device("cpu"))) == told


def test_the_running_python_is_described():
    python = windows.Python.running()
    assert python.executable.is_file() and python.home.is_dir() and sys.version.startswith(python.version + ".")
    assert python.triton == diagnosis.versions()["Triton"]
