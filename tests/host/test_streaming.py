"""What Octavo hands to dynamic VRAM, read back by ComfyUI's own functions. tests/server runs it on a GPU."""

import pytest
import torch

from support import models  # noqa: F401  isort: skip  (starts ComfyUI)

import comfy.memory_management as memory
import comfy.pinned_memory

from comfyui_octavo.host import compat
from comfyui_octavo.host.model.layouts import unwrap
from comfyui_octavo.host.model.linear import Layer, OctavoLinear
from comfyui_octavo.quant.formats import Fp8, Int8, quantize_smoothed
from comfyui_octavo.quant.formats.rerounded import Rerounded
from comfyui_octavo.system.ram import copy_with_room

N, K = 300, 320


def from_a_gpu(weight):
    """As `Weight.to` lays it out in RAM."""
    return weight._replace(codes=copy_with_room(weight.codes, (4 * N, 4 * K, 4 * N)))


def streamed(weight, bias):
    """A layer for which dynamic VRAM has set a place aside."""
    module = OctavoLinear(Layer(weight), bias, torch.bfloat16)
    module._v, module._v_signature = (None, 0, memory.vram_aligned_size([module.weight, module.bias])), "resident"
    return module


@pytest.mark.parametrize("smoothed", [False, True])
@pytest.mark.parametrize("bias_dtype", [None, torch.bfloat16, torch.float32])
def test_a_rounded_layers_own_memory_serves_as_its_pinned_copy(smoothed, bias_dtype):
    weight = quantize_smoothed(Int8.rotated(K), torch.randn(N, K), torch.rand(K) + 0.5 if smoothed else None)
    module = streamed(from_a_gpu(weight), bias_dtype and torch.randn(N, dtype=bias_dtype))
    whole = compat.stream_in_place(module)
    pin = comfy.pinned_memory.get_pin(module)
    assert pin.data_ptr() == whole.data_ptr() == module.weight._qdata.data_ptr() and len(pin) == module._v[2]
    arrived, bias = memory.interpret_gathered_like([module.weight, module.bias], pin.clone())
    assert torch.equal(unwrap(arrived).dequantize(), weight.dequantize())
    assert bias is None if bias_dtype is None else torch.equal(bias, module.bias)


def test_a_weight_that_was_replaced_is_not_streamed_from_the_old_ones_memory():
    module = streamed(from_a_gpu(Int8.rotated(K).quantize(torch.randn(N, K))), None)
    compat.stream_in_place(module)
    module.hold(Layer(Int8.rotated(K).quantize(torch.randn(N, K))))
    assert compat.stream_in_place(module) is None and comfy.pinned_memory.get_pin(module) is None


def test_a_layer_that_a_merge_made_larger_gets_a_new_place():
    module = streamed(Rerounded.of_weight(Fp8().quantize(torch.randn(N, K))), None)
    compat.drop_outgrown_vram(module)
    assert compat.is_in_its_own_vram(module)
    module.hold(Layer(Int8.rotated(K).quantize(torch.randn(N, K))))
    compat.drop_outgrown_vram(module)
    assert not compat.is_streamed(module) and not hasattr(module, "_v_signature")


def test_a_change_of_lora_fetches_only_the_layers_into_which_a_patch_was_merged():
    plain, patched = modules = [streamed(Int8.rotated(K).quantize(torch.randn(N, K)), None) for _ in range(2)]
    patched.bias_lowvram_function = lambda bias: bias
    with compat.staying_in_vram(modules):
        plain._v_signature = patched._v_signature = None  # what ComfyUI's load does when the patches have changed
    assert compat.is_in_its_own_vram(plain) and not compat.is_in_its_own_vram(patched)
