"""Layers, broken back ends and a fresh device state, for the tests of `runtime/`."""

import pytest
import torch

from comfyui_octavo.quant.formats import MxFp8, quantize_smoothed
from comfyui_octavo.runtime import backends, dispatch
from comfyui_octavo.runtime.lora import Lora
from comfyui_octavo.system.device import device_state
from support import DEVICE

FOLDED = MxFp8(folded=True)


@pytest.fixture(autouse=True)
def own_device_state():
    device_state.cache_clear()
    yield
    device_state.cache_clear()


@pytest.fixture
def with_triton(monkeypatch):
    """Weight-only calls take Triton's kernels even on a CPU, where the interpreter runs them."""
    pytest.importorskip("triton")
    for name in ("triton_weight_only", backends.GEMV):
        monkeypatch.setitem(backends.BACKENDS, name, backends.BACKENDS[name]._replace(needs=()))


def failures():
    return device_state(DEVICE).failures


def chosen(format):
    return dispatch.describe(DEVICE, format, False)


def random_layer(format, shape=(96, 320)):
    smooth, up, down = (torch.randn(size, device=DEVICE) for size in (shape[1], (shape[0], 5), (5, shape[1])))
    weight = quantize_smoothed(format, torch.randn(shape, device=DEVICE), (smooth / 4).exp().bfloat16())
    return weight, Lora.beside(weight, up, down / 4)


def break_backend(monkeypatch, name, product):
    """Replace a back end by one that every device supports, and whose second stage is `product`."""
    broken = backends.BACKENDS["torch_int8"]._replace(description=backends.BACKENDS[name].description, product=product)
    monkeypatch.setitem(backends.BACKENDS, name, broken)


correct_product = backends.BACKENDS["torch_int8"].product


def raises(*_):
    raise RuntimeError("Python.h: No such file")
