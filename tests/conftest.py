"""Loads the checkout as `comfyui_octavo` and, for tests that ask, a real ComfyUI beside it."""

import gc
import importlib.util
import os
import sys
import uuid
from pathlib import Path

import pytest
import torch
from hypothesis import settings

ROOT = Path(__file__).resolve().parents[1]
DEFAULT_LANE = "not slow"

# With the root on the path, our nodes/ would hide ComfyUI's nodes.py.
sys.path[:] = [str(ROOT / "tests"), *(entry for entry in sys.path if Path(entry).resolve() != ROOT)]
_spec = importlib.util.spec_from_file_location("comfyui_octavo", ROOT / "__init__.py")
sys.modules["comfyui_octavo"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["comfyui_octavo"])

# Parallel workers share the cores, and so do the servers that they start.
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    threads = max(1, os.cpu_count() // int(workers))
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)

# A mapped weight lies wherever its file puts it. Without this, MKL's last bits depend on that address.
os.environ["MKL_CBWR"] = "AUTO"

# Without a GPU the kernels run in Triton's interpreter. Tests that compile them start a process of their own.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if hasattr(torch.library, "get_kernel"):  # since torch 2.9
        importlib.import_module("support.cpu_products").install()
    if importlib.util.find_spec("triton"):
        importlib.import_module("support.quick_interpreter").install()

gc.disable()  # until the tests have been imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests that support/lanes.py marks as slow")


def pytest_configure(config):
    """Whoever picks tests by marker or by name gets those tests."""
    if not (config.getoption("long") or config.option.markexpr or any("::" in word for word in config.args)):
        config.option.markexpr = DEFAULT_LANE


def pytest_terminal_summary(terminalreporter, config):
    if config.option.markexpr == DEFAULT_LANE:
        terminalreporter.write_line("This was the default lane. Add --long for the slow tests too.")


@pytest.hookimpl(tryfirst=True)  # before `-m` picks tests by their markers
def pytest_collection_modifyitems(items):
    from support.lanes import slow_tests

    for item in slow_tests(items):
        item.add_marker(pytest.mark.slow)
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    """The imports leave a million objects, which each later garbage collection would go through again."""
    gc.collect()
    gc.freeze()
    gc.enable()


@pytest.fixture(autouse=True)
def _fresh_start(monkeypatch, tmp_path_factory):
    from comfyui_octavo.errors import forget_warnings
    from comfyui_octavo.runtime import autotune

    races = tmp_path_factory.getbasetemp() / uuid.uuid4().hex / "winners.json"  # and not the user's own
    monkeypatch.setattr(autotune, "path", lambda: races)
    if folder_paths := sys.modules.get("folder_paths"):
        folder_paths.filename_list_cache.clear()  # it may list an earlier test's folder, which has gone
    torch.manual_seed(0)
    forget_warnings()


@pytest.fixture
def own_fuser(monkeypatch):
    """Accelerate starts with no recording."""
    from comfyui_octavo.host.accelerate import blocks

    monkeypatch.setattr(blocks, "fuser", blocks.Fuser(blocks.ComfyHost()))


@pytest.fixture
def recordings(monkeypatch):
    """A list that gets an entry for each recording of a block."""
    from comfyui_octavo.fusion.trace.leaves import Recorder

    seen, record = [], Recorder.record
    monkeypatch.setattr(Recorder, "record", lambda *args: seen.append(1) or record(*args))
    return seen
