"""A second load by dynamic VRAM keeps the small weights that are in place, and ends as a whole load would.

ComfyUI's own `load` runs here on the CPU, where it copies the same weights and streams none. tests/server has a GPU.
"""

import copy
import gc
import weakref

import pytest
import torch

from support import models  # isort: skip  (starts ComfyUI)

from comfy.model_patcher import ModelPatcher, ModelPatcherDynamic
from comfy.patcher_extension import CallbacksMP
from torch import nn

from comfyui_octavo.host.model.patcher import adopt
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.quant.plan import Options

PLAIN, PATCHED = (f"diffusion_model.blocks.{index}.self_attn.norm_q" for index in range(2))
CPU = torch.device("cpu")
LARGE = "diffusion_model.blocks.0.self_attn.q"


class DynamicOnTheCpu(ModelPatcherDynamic):
    def __new__(cls, *args, **kwargs):
        return object.__new__(cls)

    def register_load_device(self, device):
        """Pinned RAM needs a GPU."""
        self.model.dynamic_pins.setdefault(device, {"hostbufs_initialized": True})

    def unpin_all_weights(self):
        pass

    def partially_unload(self, *args, **kwargs):
        return self.restore_loaded_backups()


@pytest.fixture
def patcher():
    static = quantize_model(models.load("wan"), Options())
    dynamic = DynamicOnTheCpu(static.model, CPU, CPU)
    adopt(dynamic)
    add_to(dynamic, PATCHED, 1)
    with torch.inference_mode():
        yield dynamic


def add_to(patcher, name, amount):
    patcher.add_patches({f"{name}.weight": ("diff", (torch.full((256,), float(amount)),))})


def load(patcher):
    patcher.partially_load(patcher.load_device)


def weight(patcher, name):
    return patcher.model.get_submodule(name).weight


def state(patcher):
    """The values of the copied weights, their backups, and the memory that ComfyUI counts for them."""
    values = {key: patcher.model.get_parameter(key).tolist() for key in patcher.backup}
    originals = {key: backup.weight.data_ptr() for key, backup in patcher.backup.items()}
    return values, originals, patcher.model.model_loaded_weight_memory


def test_a_repeated_load_keeps_plain_weights_and_patches_the_others_once(patcher, monkeypatch):
    original = weight(patcher, PATCHED).clone()
    load(patcher)
    whole, plain = state(patcher), weight(patcher, PLAIN)
    monkeypatch.setattr(ModelPatcher, "_load_list", lambda *_, **__: pytest.fail("the layers were sized up again"))
    for _ in range(3):
        load(patcher)
        assert state(patcher) == whole and weight(patcher, PLAIN) is plain
    assert torch.equal(weight(patcher, PATCHED), original + 1)


def test_the_kept_weights_can_be_unloaded_and_are_then_freed(patcher):
    original = weight(patcher, PLAIN)
    load(patcher)
    load(patcher)
    on_the_device = weakref.ref(weight(patcher, PLAIN))
    patcher.partially_unload(None, 1e32)
    gc.collect()
    assert on_the_device() is None and weight(patcher, PLAIN).data_ptr() == original.data_ptr()


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_repeated_load_still_prepares_the_layers_that_are_streamed(patcher, is_replaced):
    load(patcher)
    layer = patcher.model.get_submodule(LARGE)
    if is_replaced:
        patcher.add_object_patch(LARGE, layer := copy.copy(layer))
    layer.weight_function = [torch.neg]  # ComfyUI clears these as it prepares a layer
    load(patcher)
    assert layer.weight_function == []


def test_a_clone_that_has_loaded_does_not_keep_its_merged_weights(patcher):
    clone = patcher.clone()
    clone.add_patches({f"{LARGE}.weight": ("diff", (torch.ones(256, 256),))})
    load(clone)
    merged = weakref.ref(weight(clone, LARGE)._qdata.untyped_storage())
    load(patcher)
    gc.collect()
    assert merged() is None


def load_a_clone_with_a_patch(patcher):
    clone = patcher.clone()
    add_to(clone, PLAIN, 5)
    load(clone)


def replace_a_weight(patcher):
    patcher.model.get_submodule(PLAIN).weight = nn.Parameter(torch.zeros(256), False)


def replace_a_weights_memory(patcher):
    weight(patcher, PLAIN).data = torch.zeros(256)


def take_the_patch_off(patcher):
    patcher.patches.clear()


CHANGES = {
    "an unload": lambda patcher: patcher.partially_unload(None, 1e32),
    "a clone's load": load_a_clone_with_a_patch,
    "a new patch": lambda patcher: add_to(patcher, PLAIN, 2),
    "a replaced weight": replace_a_weight,
    "a weight in other memory": replace_a_weights_memory,
    "a patch taken off": take_the_patch_off,
    "a new layer": lambda patcher: patcher.model.diffusion_model.add_module("adapter", nn.Linear(4, 4)),
    "an object patch": lambda patcher: patcher.add_object_patch("diffusion_model.head.head", nn.Linear(4, 4)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_after_a_change_the_load_is_whole(patcher, change):
    load(patcher)
    load(patcher)
    CHANGES[change](patcher)
    load(patcher)
    after = state(patcher)
    load(patcher.clone())
    assert after == state(patcher)


def test_another_nodes_callback_gets_fresh_weights_at_each_load(patcher):
    doubled = weight(patcher, PLAIN) * 2
    patcher.add_callback(CallbacksMP.ON_LOAD, lambda loaded, *_: weight(loaded, PLAIN).mul_(2))
    for _ in range(2):
        load(patcher)
        assert torch.equal(weight(patcher, PLAIN), doubled)


def test_another_nodes_list_of_layers_is_used_and_left_in_place(patcher):
    load(patcher)
    patcher._load_list = theirs = lambda **_: []
    load(patcher)
    assert patcher._load_list is theirs and not patcher.backup


def test_a_load_that_fails_loses_no_backup(patcher, monkeypatch):
    load(patcher)
    whole = state(patcher)
    with monkeypatch.context() as failing, pytest.raises(ZeroDivisionError):
        failing.setattr(ModelPatcher, "patch_weight_to_device", lambda *_, **__: 1 / 0)
        patcher.load(patcher.load_device)
    load(patcher)
    assert state(patcher) == whole
