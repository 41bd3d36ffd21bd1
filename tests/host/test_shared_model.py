"""The Accelerate nodes on one loader share one model, as ComfyUI's clones do."""

import gc
import weakref

import pytest
import torch

from support import models, published, snr  # isort: skip  (starts ComfyUI)

import comfy.model_management

from comfyui_octavo.host.accelerate import accelerate
from comfyui_octavo.host.model import takeover
from support.published import sample

every_way = pytest.mark.parametrize(("kind", "precision"), [("bf16", "int8"), ("fp8", "int8"), ("int8", "as_saved")])


@pytest.fixture(autouse=True)
def _as_nodes_run():
    with torch.inference_mode():
        yield


@every_way
def test_each_node_has_its_own_patches_on_the_one_model(kind, precision):
    stock = published.load(kind)
    lora = models.lora(stock, 0.3)
    patched = accelerate(models.with_lora(stock, lora), precision=precision)
    with_lora = sample(patched)
    plain = accelerate(stock, precision=precision)
    assert plain.model is patched.model is not stock.model and plain.is_clone(patched)

    alone = accelerate(published.load(kind), precision=precision)
    assert alone.model is not plain.model
    assert torch.equal(sample(plain), sample(alone)) and not torch.equal(sample(plain), with_lora)
    assert torch.equal(sample(patched), with_lora)


@every_way
def test_the_model_stays_loaded_when_a_nodes_result_is_dropped(kind, precision, monkeypatch):
    """ComfyUI's cache drops Accelerate's old result before it runs the node with a changed LoRA."""
    stock = published.load(kind)
    first = accelerate(models.with_lora(stock, models.lora(stock)), precision=precision)
    sample(first)
    model = weakref.ref(first.model)
    del first
    gc.collect()
    assert [each.model for each in comfy.model_management.loaded_models() if each].count(model()) == 1
    monkeypatch.setattr(takeover, "base_if_any", None)
    assert accelerate(models.with_lora(stock, models.lora(stock, seed=1)), precision=precision).model is model()


@every_way
def test_it_is_freed_with_the_loaders_model_and_holds_no_lora(kind, precision):
    stock = published.load(kind)
    lora = models.lora(stock)
    ours = accelerate(models.with_lora(stock, lora), precision=precision)
    model, factor = weakref.ref(ours.model), weakref.ref(next(iter(lora.values())))
    del ours, lora
    gc.collect()
    assert model() is not None and factor() is None
    del stock
    gc.collect()
    gc.collect()
    assert model() is None


def test_each_precision_has_its_own():
    stock = published.load("fp8")
    as_saved, int8 = accelerate(stock), accelerate(stock, precision="int8")
    assert as_saved.model is not int8.model and accelerate(stock).model is as_saved.model


def _set_attribute(network):
    network.blocks[0].attn.heads_override = 3


def _replace_forward(network):
    network.blocks[0].mlp.forward = lambda x: x


def _add_hook(network):
    network.blocks[0].mlp.register_forward_hook(lambda module, inputs, output: -output)


def _replace_weight(network):
    network.blocks[0].mlp.down.weight = torch.nn.Parameter(-network.blocks[0].mlp.down.weight, False)


def _write_in_place(network):
    network.blocks[0].mlp.down.weight.mul_(3)


@pytest.mark.parametrize("change", [_write_in_place, _set_attribute, _replace_forward, _add_hook, _replace_weight])
def test_a_node_that_alters_the_loaders_model_itself_is_not_missed(change):
    stock = published.load("bf16")
    before = accelerate(stock, precision="int8")
    change(stock.model.diffusion_model)
    after = accelerate(stock, precision="int8")
    assert after.model is not before.model and snr(sample(after), sample(stock)) > 20
