"""The first-use check catches a back end that is wrong in any part of a call."""

import pytest
import torch

from comfyui_octavo.kernels import launch
from comfyui_octavo.kernels.operands import Epilogue, Prologue, RowOp
from comfyui_octavo.quant.formats import Int8
from comfyui_octavo.runtime import backends
from comfyui_octavo.runtime.call import Call
from comfyui_octavo.runtime.check import load_reference_kernels
from comfyui_octavo.runtime.linear import linear, multiply
from support import DEVICE
from support.backends import (
    break_backend,
    chosen,
    correct_product,
    failures,
    own_device_state,  # noqa: F401  (every test uses it)
    random_layer,
)

LOSSES = {
    "bias": lambda call: call._replace(epilogue=call.epilogue._replace(bias=None)),
    "gate": lambda call: call._replace(epilogue=call.epilogue._replace(gate=None)),
    "residual": lambda call: call._replace(epilogue=call.epilogue._replace(residual=None)),
    "LoRA": lambda call: call._replace(lora=None),
    "smoothing": lambda call: call._replace(weight=call.weight._replace(smooth=None)),
    "prologue": lambda call: call._replace(prologue=Prologue(call.prologue.ops[:1])),
}


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
def test_a_kernel_that_is_wrong_in_one_part_is_caught_after_the_bare_product_passed(monkeypatch, lose):
    """The real operands are such that the fault hardly shows in them."""
    break_backend(monkeypatch, "triton_int8_hopper", lambda _, call: backends.BACKENDS["torch_int8"].run(lose(call)))
    x, (weight, lora) = torch.randn(40, 320, device=DEVICE), random_layer(Int8(64))
    linear(x, weight._replace(smooth=None))
    assert not failures()
    weight, lora = weight._replace(smooth=torch.ones_like(weight.smooth)), lora._replace(up=lora.up * 1e-4)
    prologue = Prologue((RowOp("silu"), RowOp("mul", operand=x.new_ones(1, 320))))
    epilogue = Epilogue(x.new_zeros(96), gate=x.new_ones(96), residual=x.new_zeros(40, 96))
    multiply(Call(x, weight, x.dtype, lora, prologue, epilogue))
    assert "away from the reference" in chosen(Int8(64))


def test_a_weight_of_zeros_does_not_let_a_wrong_backend_through(monkeypatch):
    break_backend(monkeypatch, "triton_int8_hopper", lambda *args: correct_product(*args) * 0)
    linear(torch.randn(40, 320, device=DEVICE), Int8(64).quantize(torch.zeros(96, 320, device=DEVICE)))
    assert "away from the reference" in chosen(Int8(64))


def test_loading_the_reference_kernels_launches_none_of_tritons_and_draws_no_random_numbers(monkeypatch):
    """It runs on another thread than the sampler's, perhaps at the same time."""
    monkeypatch.setattr(launch, "_start", lambda *_: pytest.fail("a kernel was launched"))
    generator = torch.cuda if DEVICE.type == "cuda" else torch
    state = generator.get_rng_state()
    load_reference_kernels(DEVICE)
    assert torch.equal(generator.get_rng_state(), state)
