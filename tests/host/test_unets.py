"""A UNet's convolutions in int8, and its CUDA graph, which must change no picture."""

import functools
import subprocess
import sys

import pytest
import torch

from support import child_environment, families, models, snr  # isort: skip  (starts ComfyUI)

from comfy.ldm.modules.diffusionmodules import openaimodel

from comfyui_octavo.host.accelerate import accelerate, graphs, layer_status, unet
from comfyui_octavo.host.accelerate.blocks import Block, fusing
from comfyui_octavo.host.accelerate.watch import Watches
from comfyui_octavo.kernels.hardware import Gpu

STEPS = 8


def sample(patcher, **options):
    return models.sample(patcher, STEPS, cfg=3.0, side=32, **options)


def line(patcher, start):
    [found] = (text for text in layer_status(patcher) if text.startswith(start))
    return found


def graph_line(patcher):
    return line(patcher, "CUDA graph")


def locon(patcher, seed):
    """A LoRA of only the 3 x 3 convolutions, which changes each by a third."""
    tensors, generator = {}, torch.Generator().manual_seed(seed)
    for name, module in patcher.model.named_modules():
        if isinstance(module, torch.nn.Conv2d) and module.kernel_size == (3, 3):
            down = torch.randn(4, *module.weight.shape[1:], generator=generator) * module.weight[0].numel() ** -0.5
            tensors[f"{name}.lora_down.weight"] = down
            tensors[f"{name}.lora_up.weight"] = torch.randn(module.out_channels, 4, 1, 1, generator=generator) / 6
    return tensors


def one_step(patcher):
    """On a side that cannot be halved evenly."""
    family = families.FAMILIES["sdxl"]
    return models.random_models.sample(patcher, torch.zeros(1, 4, 9, 11), family.conditioning(family.small), 1)


def assert_follows(change, parent, fast):
    """The change to the int8 model's picture is the one to the float model's."""
    truth = one_step(change(parent))
    assert snr(one_step(change(fast)), truth) > snr(one_step(parent), truth) + 10


@pytest.fixture(scope="module")
def _sdxl():
    parent = families.load("sdxl", torch.float32)
    return parent, accelerate(parent, precision="int8")


@pytest.fixture
def sdxl(_sdxl, monkeypatch):
    """As on a GPU that the picture keeps busy."""
    monkeypatch.setattr(unet, "_MOST_PIXELS", 0)
    monkeypatch.setattr(unet, "_gains_from_int8", lambda device: True)
    return _sdxl


def test_convolutions_run_in_int8_only_when_asked(sdxl):
    parent, fast = sdxl
    assert snr(one_step(fast), one_step(parent)) > 25
    assert line(fast, "Convolutions") == "Convolutions: 15 in int8"  # of seven ResBlocks and an Upsample
    as_saved = accelerate(parent)
    assert snr(one_step(as_saved), one_step(parent)) > 60 and not any(
        "Convolutions" in x for x in layer_status(as_saved)
    )


@pytest.mark.parametrize(("arch", "gains"), [("sm_89", True), ("sm_90", True), ("sm_100", False), ("gfx1100", False)])
def test_only_some_gpus_get_int8_convolutions(arch, gains, monkeypatch):
    monkeypatch.setattr(unet, "gpu_of", lambda device: Gpu(arch))
    assert unet._gains_from_int8(torch.device("cuda", 0)) == gains


@pytest.mark.parametrize("seed", [0, 1])
def test_a_lora_of_the_convolutions_is_in_their_int8_weights(sdxl, seed):
    assert_follows(lambda patcher: models.with_lora(patcher, locon(sdxl[0], seed)), *sdxl)


def test_a_controlnets_residuals_and_a_patch_that_takes_a_view(sdxl):
    def wrapper(apply_model, call):
        x = call["input"]
        control = {"output": [torch.linspace(-3, 3, 128 * 99, device=x.device).view(1, 128, 9, 11), None, None, None]}
        return apply_model(x, call["timestep"], **{**call["c"], "control": control})

    def change(patcher):
        patcher = patcher.clone()
        patcher.set_model_unet_function_wrapper(wrapper)
        patcher.set_model_input_block_patch(lambda h, options: h.view(len(h), -1).view(h.shape))
        return patcher

    assert_follows(change, *sdxl)


def test_weights_that_a_wrapper_changes_in_place_after_the_first_call(sdxl):
    def change(patcher):
        patcher = patcher.clone()
        layers = [module for name, module in patcher.model.named_modules() if name.endswith("out_layers.3")]

        def negate():
            for layer in layers:
                layer.weight.neg_()

        def wrapper(apply_model, call):
            apply_model(call["input"], call["timestep"], **call["c"])
            negate()
            result = apply_model(call["input"], call["timestep"], **call["c"])
            negate()
            return result

        patcher.set_model_unet_function_wrapper(wrapper)
        return patcher

    assert_follows(change, *sdxl)


def test_a_hook_may_take_any_view_of_a_blocks_result(sdxl):
    block = sdxl[1].model.diffusion_model.input_blocks[1][0]
    with block.register_forward_hook(lambda _, __, h: h.view(len(h), -1).view(h.shape)):
        assert snr(one_step(sdxl[1]), one_step(sdxl[0])) > 25


@pytest.fixture
def without_graphs(monkeypatch):
    def run(function):
        with monkeypatch.context() as patch:
            patch.setattr(unet, "can_capture", lambda device: False)
            return function()

    return run


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["as_saved", "int8"])
def test_each_run_has_its_own_prompt_and_lora(precision, without_graphs):
    parent = models.load("sd15", torch.float16)
    fast = accelerate(parent, True, "8-bit", precision)
    for patcher, seed in ((fast, 0), (models.with_lora(fast, models.lora(parent)), 1), (fast, 2)):
        positive = models.random_models.conditioning(parent, 24, seed)
        expected = without_graphs(lambda: sample(patcher, positive=positive))  # noqa: B023
        assert torch.equal(sample(patcher, positive=positive), expected)
        assert "none" not in graph_line(patcher)


@pytest.mark.gpu
@pytest.mark.slow
def test_under_a_servers_allocator(tmp_path):
    """cudaMallocAsync must be chosen before torch starts."""
    test = f"{__file__}::test_each_run_has_its_own_prompt_and_lora[int8]"
    environment = child_environment(tmp_path) | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    done = subprocess.run([sys.executable, "-m", "pytest", test], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.gpu
def test_what_changes_during_a_run_is_noticed(without_graphs):
    """A weight that moves, then a ControlNet that starts, then another node's hook for one step."""
    fast = accelerate(models.load("sd15", torch.float16), True, "fastest", "int8")
    last, steps = fast.model.diffusion_model.out[2], []

    def wrapper(apply_model, call):
        steps.append(len(steps))
        step, x = steps[-1] % 16, call["input"]
        if step in (3, 12):
            last.weight.data = -last.weight.data
        control = {"output": [x.new_full((len(x), 320, 32, 32), step / 4).half()]} if step >= 5 else None
        hooks = [last.register_forward_hook(lambda _, __, y: y * 2)] if step == 9 else []
        result = apply_model(x, call["timestep"], **{**call["c"], "control": control})
        for hook in hooks:
            hook.remove()
        return result

    fast.set_model_unet_function_wrapper(wrapper)
    expected = without_graphs(lambda: models.sample(fast, 16, side=32))
    assert torch.equal(models.sample(fast, 16, side=32), expected)
    assert graph_line(fast) == "CUDA graph: 11 of 16 calls"


@pytest.mark.gpu
def test_a_patch_is_called_at_every_step():
    fast, calls = accelerate(models.load("sd15", torch.float16)), []
    fast.set_model_input_block_patch(lambda h, options: calls.append(options["block"]) or h)
    sample(fast)
    assert calls.count(("input", 0)) == STEPS and graphs.PATCHED in graph_line(fast)


class Pack:
    def __call__(self, *args):
        pass


def test_other_nodes_code_is_found_whenever_it_comes(monkeypatch):
    network, watches = models.random_models.sd15(), Watches()
    block = network.input_blocks[1][0]
    theirs = [lambda *_: None, Pack(), Pack().__call__, functools.partial(Pack.__call__, None)]
    changes = [
        *((vars(openaimodel), "apply_control", function) for function in theirs),
        (vars(block), "forward", Pack()),
        (vars(network.out[2]), "_conv_forward", Pack()),
        (block._forward_pre_hooks, 0, Pack()),
        (block._modules, "theirs", type("Theirs", (torch.nn.Module,), {})()),
        (type(block), "forward", staticmethod(Pack.__call__)),
    ]
    for owner, name, value in changes:
        with fusing([(Block(), block), (Block(), block)]):
            assert not watches.of(network).is_patched()
        with monkeypatch.context() as patch:
            (patch.setattr if isinstance(owner, type) else patch.setitem)(owner, name, value)
            with fusing([(Block(), block)]):
                assert watches.of(network).is_patched()


def test_a_change_of_a_layers_settings_is_noticed_and_a_run_is_no_change(sdxl, monkeypatch):
    one_step(sdxl[1])
    network, watches = sdxl[1].model.diffusion_model, Watches()
    before = watches.of(network)
    one_step(sdxl[1])
    assert watches.of(network) is before and not before.is_patched()
    monkeypatch.setattr(network.out[2], "padding_mode", "circular")
    assert watches.of(network) is not before
