import pytest
import torch

from support import DEVICE
from support.kernels import both_ops, torch_ops, triton_ops


def operands(bits, rows, width, group, float_scales):
    """Any bytes as codes. The e4m3 scales include zero, subnormal, negative and clamping ones."""
    codes = torch.randint(-128, 128, (rows, width * bits // 8), dtype=torch.int8)
    scales = torch.randint(0, 256, (rows, width // group), dtype=torch.uint8)
    scales[scales & 0x7F == 0x7F] = 0
    if float_scales:
        scales = torch.rand(scales.shape) * (150 if bits == 4 else 5)
    return codes.to(DEVICE), scales.to(DEVICE), torch.randn(16).to(DEVICE) if bits == 4 else None


@pytest.mark.parametrize("float_scales", [False, True])
@pytest.mark.parametrize(
    ("bits", "rows", "width", "group"),
    [(4, 1, 16, 16), (4, 13, 1040, 8), (4, 9, 576, 32), (6, 1, 32, 16), (6, 13, 1056, 16), (6, 9, 576, 48)],
)
def test_the_kernel_matches_the_reference_bit_for_bit(bits, rows, width, group, float_scales):
    given = operands(bits, rows, width, group, float_scales)
    result = triton_ops.unpack_narrow(*given)
    assert result.shape == (rows, width) and torch.equal(result, torch_ops.unpack_narrow(*given))


@both_ops
def test_ties_go_to_even_and_large_values_are_clamped(ops):
    nibbles, top_bits = [0x31, 0xF5, 0x00, 0x00], [0b11101010, 0b10101000]  # levels 1, 3, 5, 31, -32, 0, 0, 0
    codes = torch.tensor([nibbles * 4 + top_bits * 4], dtype=torch.uint8).view(torch.int8).to(DEVICE)
    result = ops.unpack_narrow(codes, torch.tensor([[0.5, 5.0]], device=DEVICE), None)
    assert result.tolist() == [[0, 2, 2, 16, -16, 0, 0, 0] * 2 + [5, 15, 25, 127, -127, 0, 0, 0] * 2]


def test_codes_may_start_at_any_address():
    codes, *scales = operands(6, 5, 64, 16, False)
    shifted = torch.cat((codes.new_zeros(1), codes.flatten()))[1:].view(codes.shape)
    assert torch.equal(triton_ops.unpack_narrow(shifted, *scales), torch_ops.unpack_narrow(codes, *scales))
