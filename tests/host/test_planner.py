"""Living with the allocation planner of newer ComfyUI releases, which only a server on a GPU has."""

import contextlib
import threading
import types

import pytest
import torch

from support import comfy  # noqa: F401  # isort: skip  (starts ComfyUI)

from comfy import model_prefetch

from comfyui_octavo.fusion.run import chunking
from comfyui_octavo.host.compat import planner
from comfyui_octavo.kernels.allocation import lasting_allocations
from comfyui_octavo.system.vram import vram

GPU = torch.device("cuda", 0)


class MallocGraph:
    """As comfy-aimdo's: it plans one stream's allocations, and its pause is one boolean."""

    _comfy_active, physical_bytes, is_paused = True, 700, False

    def __init__(self):
        self._stream = self.samplers_stream = types.SimpleNamespace(device=GPU)

    @property
    def is_planning(self):
        return not self.is_paused and self._stream is self.samplers_stream

    @contextlib.contextmanager
    def use_stream(self, stream):
        previous, self._stream = self._stream, stream
        yield
        self._stream = previous

    def __enter__(self):
        self.is_paused = True

    def __exit__(self, *_):
        self.is_paused = False


@pytest.fixture
def graph(monkeypatch):
    graph = MallocGraph()
    monkeypatch.setattr(model_prefetch, "MALLOC_GRAPHS", {threading.get_ident(): graph}, raising=False)
    monkeypatch.setattr(planner, "_unused_stream", lambda: types.SimpleNamespace(device=GPU))
    kitchen = types.SimpleNamespace(allocation_context=lambda: graph)
    monkeypatch.setitem(planner.sys.modules, "comfy_kitchen.allocation", kitchen)
    return graph


@pytest.mark.parametrize("is_paused", [False, True])
def test_lasting_allocations_leave_the_planner_as_the_model_had_it(graph, is_paused):
    graph.is_paused = is_paused
    with lasting_allocations():
        with lasting_allocations():
            assert not graph.is_planning
        assert not graph.is_planning
    assert graph.is_planning != is_paused


def test_a_pause_of_comfy_kitchens_does_not_end_ours(graph):
    with lasting_allocations():
        with graph:
            pass
        assert not graph.is_planning


def test_the_planners_pages_count_as_room_for_a_block_and_as_used(graph, monkeypatch):
    stats = {"reserved_bytes.all.current": 50, "allocated_bytes.all.current": 30, "allocated_bytes.all.peak": 40}
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda _: stats)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (100, 1000))
    assert vram(GPU) == (820, 740) and vram(torch.device("cuda", 1)) == (120, 40)
    assert not chunking.is_short_of_memory(GPU, 400) and chunking.is_short_of_memory(GPU, 420)
