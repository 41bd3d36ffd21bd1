"""A patch from before Octavo's node that holds the parent's modules runs the new model's, with their LoRAs."""

import copy
import functools
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

from support import models, snr  # isort: skip  (starts ComfyUI)

import comfy.model_management
from comfy.patcher_extension import CallbacksMP, PatcherInjection, WrappersMP

from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host.accelerate import accelerate, status
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.quant.plan import Options

NODES = {
    "Quantize Model": lambda model: quantize_model(model, Options()),
    "Accelerate": lambda model: accelerate(model, precision="int8"),
    "both": lambda model: accelerate(quantize_model(model, Options("mxfp8")), precision="int8"),
}
IN_A_GLOBAL = {}


@pytest.fixture(autouse=True)
def _as_nodes_run():
    with torch.inference_mode():
        yield


def run_block(block, args, extra):
    img, txt = block(**{name: args[name] for name in ("img", "txt", "vec", "pe", "transformer_options")})
    return {"img": img, "txt": txt}


def replacing(make):
    """`make` gets the patcher and its first block, and gives the function that replaces the block."""

    def patch(model):
        model.set_model_patch_replace(
            make(model, model.model.diffusion_model.double_blocks[0]), "dit", "double_block", 0
        )

    return patch


class Holder:
    def __init__(self, block):
        self.parts, self.lock, self.me = {"blocks": [block]}, threading.Lock(), self

    def __call__(self, args, extra):
        return run_block(self.me.parts["blocks"][0], args, extra)


@dataclass(frozen=True, slots=True)
class Slotted:
    block: torch.nn.Module

    def run(self, args, extra):
        return run_block(self.block, args, extra)


def recursive(model, block):
    def patch(args, extra, again=True):
        return patch(args, extra, False) if again else run_block(block, args, extra)

    return patch


def object_patch(model):
    linear = model.model.diffusion_model.double_blocks[0].img_attn.qkv
    forward = linear.forward
    model.add_object_patch("diffusion_model.double_blocks.0.img_attn.qkv.forward", lambda x: forward(x) * 0.9)


def wrapper(model):
    network = model.model.diffusion_model
    model.add_wrapper(WrappersMP.DIFFUSION_MODEL, lambda executor, *args, **kwargs: network._forward(*args, **kwargs))


def function_wrapper(model):
    whole = model.model
    model.set_model_unet_function_wrapper(
        lambda apply, call: whole.apply_model(call["input"], call["timestep"], **call["c"])
    )


def _hooking(model):
    mlp, handles = model.model.diffusion_model.double_blocks[0].img_mlp, []
    return (
        lambda *_: handles.append(mlp.register_forward_hook(lambda module, inputs, output: -output)),
        lambda *_: handles and handles.pop().remove(),
    )


def callbacks(model):
    add, remove = _hooking(model)
    model.add_callback(CallbacksMP.ON_PRE_RUN, add)
    model.add_callback(CallbacksMP.ON_CLEANUP, remove)


def injection(model):
    model.set_injections("another node's", [PatcherInjection(*_hooking(model))])


def local_class(model, block):
    class Patch(Holder):
        def __call__(self, args, extra):
            super().__init__(block)
            return super().__call__(args, extra)

    return Patch(None)


def temporary_hook(get):
    """`get` gives a function that gives the module."""

    def patch(model):
        module = get(model.model.diffusion_model.double_blocks[0].img_mlp)

        def wrapper(executor, *args, **kwargs):
            with module().register_forward_hook(lambda module, inputs, output: 3 * output):
                return executor(*args, **kwargs)

        model.add_wrapper(WrappersMP.APPLY_MODEL, wrapper)

    return patch


PATCHES = {
    "local class": replacing(local_class),
    "weak reference": temporary_hook(weakref.ref),
    "closure": replacing(lambda model, block: lambda args, extra: run_block(block, args, extra)),
    "default": replacing(lambda model, block: lambda args, extra, block=block: run_block(block, args, extra)),
    "partial": replacing(lambda model, block: functools.partial(run_block, block.forward)),
    "object": replacing(lambda model, block: Holder(block)),
    "method": replacing(lambda model, block: Slotted(block).run),
    "recursive": replacing(recursive),
    "patcher": replacing(
        lambda model, _: lambda *args: run_block(model.get_model_object("diffusion_model.double_blocks")[0], *args)
    ),
    **{patch.__name__: patch for patch in (object_patch, wrapper, function_wrapper, callbacks, injection)},
}


def patched(patch):
    model = models.load()
    model = models.with_lora(model, models.lora(model, 0.5))
    patch(model)
    return model


@pytest.mark.parametrize("patch", PATCHES)
@pytest.mark.parametrize("node", ["Quantize Model", "Accelerate"])
def test_it_runs_the_new_models_modules(patch, node):
    model = patched(PATCHES[patch])
    truth = models.sample(model)
    assert snr(models.sample(NODES[node](model)), truth) > 33
    assert torch.equal(models.sample(model), truth)


def test_through_two_of_our_nodes_and_fused():
    model = patched(PATCHES["closure"])
    truth, ours = models.sample(model), NODES["both"](model)
    assert snr(models.sample(ours), truth) > 25
    assert any(line.startswith("double_blocks 0: fused") for line in status(ours))


def test_a_patchs_own_state_is_shared_with_its_node():
    calls = []
    model = patched(replacing(lambda model, block: lambda *args: calls.append(1) or run_block(block, *args)))
    models.sample(NODES["Accelerate"](model), steps=3)
    assert len(calls) == 3


def saved_in_a_global(method):
    def patch(model):
        key = f"diffusion_model.double_blocks.0.img_attn.proj.{method}"
        IN_A_GLOBAL["method"] = model.get_model_object(key)
        model.add_object_patch(key, lambda x: IN_A_GLOBAL["method"](x))

    return patch


def replace_in_the_model(model):
    model.model.diffusion_model.double_blocks[0].img_mlp.forward = lambda x: global_blocks()[0].txt_mlp(x)


OUT_OF_REACH = {
    "saved a Linear's forward": saved_in_a_global("forward"),
    "saved its inner method": saved_in_a_global("forward_comfy_cast_weights"),
    "is in the model, not the patcher": replace_in_the_model,
    "runs a block": replacing(lambda *_: lambda *args: run_block(global_blocks()[0], *args)),
    "hooks a module": temporary_hook(lambda _: lambda: global_blocks()[0].img_mlp),
    "runs the model": lambda model: model.set_model_unet_function_wrapper(
        lambda _, call: IN_A_GLOBAL["model"].apply_model(call["input"], call["timestep"], **call["c"])
    ),
}


def global_blocks():
    return IN_A_GLOBAL["model"].diffusion_model.double_blocks


@pytest.mark.parametrize("patch", OUT_OF_REACH)
@pytest.mark.parametrize("node", NODES)
def test_a_module_out_of_reach_is_refused_with_the_remedy(patch, node, monkeypatch):
    monkeypatch.setitem(IN_A_GLOBAL, "method", None)  # so that it is taken out afterwards
    model = patched(OUT_OF_REACH[patch])
    monkeypatch.setitem(IN_A_GLOBAL, "model", model.model)
    truth = models.sample(model)
    with pytest.raises(OctavoError, match=r"still uses 'diffusion_model\..*straight after the loader"):
        models.sample(NODES[node](model))
    assert torch.equal(models.sample(model), truth)


def test_the_parent_may_be_unloaded_to_make_room():
    """Taking its object patches off leaves a `forward` on each module that had one, which is no new hook."""
    model = models.load()
    mlp = model.get_model_object("diffusion_model.double_blocks.0.img_mlp")
    halved = types.MethodType(lambda self, x: type(self).forward(self, x) / 2, mlp)
    model.add_object_patch("diffusion_model.double_blocks.0.img_mlp.forward", halved)
    ours, truth = NODES["Accelerate"](model), models.sample(model)

    def make_room(executor, *args, **kwargs):
        comfy.model_management.unload_all_models()
        return executor(*args, **kwargs)

    ours.add_wrapper(WrappersMP.PREPARE_SAMPLING, make_room)
    assert snr(models.sample(ours), truth) > 33


def test_two_gpus_may_be_in_a_step_at_once():
    """ComfyUI gives each a thread, and the same wrappers. The first to start may end first."""
    model = patched(PATCHES["closure"])
    ours, linear = NODES["Quantize Model"](model), model.get_model_object("diffusion_model.img_in")
    (guard,), attributes = ours.get_all_wrappers(WrappersMP.APPLY_MODEL), dict(vars(linear))
    entered, may_end = threading.Event(), threading.Event()

    def second_step():
        may_end.set()
        first.result(timeout=60)
        with pytest.raises(OctavoError, match="still uses"):
            linear(torch.zeros(1, linear.in_features))

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(guard, lambda: (entered.set(), may_end.wait(60)))
        assert entered.wait(60)
        guard(second_step)
    assert vars(linear).keys() == attributes.keys() and not linear.weight_function


def test_a_sampler_may_copy_its_options():
    ours = NODES["Quantize Model"](patched(PATCHES["closure"]))
    truth = models.sample(ours)
    ours.wrappers = copy.deepcopy(ours.wrappers)
    assert torch.equal(models.sample(ours), truth)
