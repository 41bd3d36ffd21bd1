"""Tensors in RAM of their own."""

import pytest
import torch

from comfyui_octavo.kernels.ram import STAGING_BYTES, copy_to_ram, to_ram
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
    tensor = random_bytes((1 << 21,))
    assert to_ram(tensor) is tensor
