"""Tensors in RAM of their own."""

import pytest
import safetensors.torch
import torch

from comfyui_octavo.kernels.encoding import round_up
from comfyui_octavo.quant.formats import Int8
from comfyui_octavo.system.ram import STAGING_BYTES, copy_to_ram, copy_with_room, whole_buffer
from support import DEVICE

SHAPES = [(), (0, 3), (5, 7), (1031, 1033), (3, STAGING_BYTES // 2 + 1)]


def random_bytes(shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_copy_has_the_same_bytes_and_memory_of_its_own(shape, dtype):
    expected = random_bytes((*shape, dtype.itemsize))
    source = expected.to(DEVICE, copy=True).view(dtype).squeeze(-1)
    copy = copy_to_ram(source)
    source.unsqueeze(-1).view(torch.uint8).zero_()
    assert (copy.device.type, copy.dtype, copy.shape) == ("cpu", dtype, shape)
    assert torch.equal(copy.flatten().view(torch.uint8), expected.flatten())


def test_a_strided_tensor_is_copied_by_its_values():
    values = random_bytes((4099, 1033))
    for view in (lambda x: x[::3], lambda x: x.T):
        assert torch.equal(copy_to_ram(view(values.to(DEVICE))), view(values))


def test_what_is_in_ram_already_is_not_copied():
    weight = Int8().quantize(torch.randn(2048, 1024))
    assert weight.to("cpu").codes is weight.codes


@pytest.mark.parametrize("rows", [3, 2051])
def test_a_copy_with_room_starts_its_buffer_and_can_be_saved(rows):
    codes = random_bytes((rows, 1033))
    copy = copy_with_room(codes.to(DEVICE), (4, 5000))
    whole = whole_buffer(copy)
    assert whole.data_ptr() == copy.data_ptr() and len(whole) == round_up(rows * 1033, 1024) + 1024 + 5120
    assert torch.equal(safetensors.torch.load(safetensors.torch.save({"codes": copy}))["codes"], codes)
    assert whole_buffer(codes) is None
