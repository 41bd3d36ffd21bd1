"""Steps that are replayed as one call follow their weights wherever those go."""

import pytest
import torch

from support import DEVICE, families, models

from support.fusion import make_arguments, make_block  # isort: skip  (starts ComfyUI)

import comfy.model_management

from comfyui_octavo.fusion.fuser import Fuser
from comfyui_octavo.fusion.run import launch_group
from comfyui_octavo.host.accelerate import accelerate, blocks, unet
from comfyui_octavo.host.accelerate.comfy_host import ComfyHost
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.system.device import device_state

STEPS = 10  # enough for launches to be recorded, replayed, and then run as graphs


@pytest.fixture(autouse=True)
def _without_a_graph_of_the_whole_unet(monkeypatch):
    monkeypatch.setattr(unet, "can_capture", lambda device: False)


class OneBufferHost(ComfyHost):
    """It streams some layers through one buffer, as ComfyUI does, and counts the loans."""

    def __init__(self, streamed):
        self.streamed, self.borrowed, self.returned = streamed, [], []
        self.buffer = torch.empty(1 << 20, dtype=torch.int8, device=DEVICE)

    def borrow(self, module, like):
        layer = super().borrow(module, like)._replace(give_back=lambda: self.returned.append(module))
        self.borrowed.append(module)
        if module not in self.streamed:
            return layer
        codes = self.buffer[: layer.weight.codes.numel()].view_as(layer.weight.codes).copy_(layer.weight.codes)
        return layer._replace(weight=layer.weight._replace(codes=codes), is_resident=False)


@pytest.mark.parametrize("streamed", ["", "a", "bc", "abc"])
@torch.inference_mode()
def test_layers_that_share_a_buffer_are_borrowed_once_and_in_turn(streamed):
    block = make_block("siblings")
    host = OneBufferHost([getattr(block, name) for name in streamed])
    expected = Fuser(ComfyHost()).prepare(block, make_arguments(), {})[1]()
    plan, run = Fuser(host).prepare(block, make_arguments(), {})
    groups = [step for step, _ in plan.whole.grouped_steps if isinstance(step, launch_group.LaunchGroup)]
    assert [len(group.linears) for group in groups] == [3]
    for _ in range(STEPS):
        host.borrowed.clear()
        host.returned.clear()
        assert all(map(torch.equal, run(), expected))
        assert host.borrowed == host.returned == [block.a, block.b, block.c]


@pytest.fixture
def graph_replays(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    return replays


def _without_groups(monkeypatch, run):
    with monkeypatch.context() as patch:
        patch.setattr(blocks, "fuser", Fuser(ComfyHost()))
        patch.setattr(launch_group, "_MOST_BYTES", 0)
        return run()


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "precision"), [("sdxl", "int8"), ("klein", "w4a8")])
def test_graphs_follow_a_change_of_lora_and_a_move_of_the_weights(name, precision, graph_replays, monkeypatch):
    model = families.load(name, torch.bfloat16)
    plain = accelerate(quantize_model(model, Options(precision)))
    loras = [models.with_lora(plain, models.lora(model, 0.2, rank, seed)) for rank, seed in ((8, 0), (8, 1), (80, 2))]
    patchers = [plain, *loras, plain]

    def sample(patcher):
        return families.sample(name, patcher, steps=STEPS)

    expected = _without_groups(monkeypatch, lambda: list(map(sample, patchers)))
    assert not graph_replays and not torch.equal(expected[1], expected[2])
    rubbish = []
    for moved in (False, True):
        for patcher, truth in zip(patchers, expected, strict=True):
            if moved:  # other tensors take the memory that the weights had
                comfy.model_management.unload_all_models()
                rubbish += [torch.full((1 << 16,), 77, dtype=torch.int8, device=DEVICE) for _ in range(64)]
            graph_replays.clear()
            assert torch.equal(sample(patcher), truth) and graph_replays


@pytest.mark.gpu
def test_only_the_graphs_of_the_latest_run_are_kept():
    fused = accelerate(quantize_model(families.load("sdxl", torch.bfloat16), Options()))
    earlier = set()
    for tokens in (24, 48):
        families.sample("sdxl", fused, steps=STEPS, tokens=tokens)
        kept = set(device_state(DEVICE).graphs)
        assert kept and not kept & earlier
        earlier = kept


@pytest.mark.gpu
def test_a_graph_that_cannot_be_made_costs_only_one_runs_time(graph_replays, monkeypatch, caplog):
    def refuse(*_, **__):
        raise RuntimeError("no capture today")

    fused = accelerate(quantize_model(families.load("sdxl", torch.bfloat16), Options()))
    expected = _without_groups(monkeypatch, lambda: families.sample("sdxl", fused, steps=STEPS))
    monkeypatch.setattr(blocks, "fuser", Fuser(ComfyHost()))
    device_state.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda.CUDAGraph, "capture_begin", refuse)
        assert torch.equal(families.sample("sdxl", fused, steps=STEPS), expected) and not graph_replays
    assert torch.equal(families.sample("sdxl", fused, steps=STEPS), expected) and graph_replays
    assert caplog.text.count("launched one by one") == 1
