"""MXFP8's codes and scales, byte for byte."""

import comfy_kitchen
import pytest
import torch

from comfyui_octavo.kernels.encoding import e8m0_value, swizzle, unswizzle
from support import DEVICE, with_outliers
from support.kernels import DTYPES, both_ops, values


@both_ops
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(33, 70), (160, 256)])
def test_bytes_equal_comfy_kitchens(ops, dtype, shape):
    x = with_outliers(*shape, dtype)
    x[1], x[2, :32] = 0, -0.0
    theirs = comfy_kitchen.quantize_mxfp8(x, pad_32x=True)
    for ours, expected in zip(ops.quantize_mx(x.to(DEVICE)), theirs, strict=True):
        assert torch.equal(ours.cpu(), expected.view(torch.uint8))


@both_ops
def test_every_code_and_every_tie_rounds_as_torch_does(ops):
    grid = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    middles = (grid[1:] + grid[:-1]) / 2
    x = torch.cat([grid, middles, middles * 1.0001, middles * 0.9999])
    x = torch.stack([x, -x, torch.full_like(x, 448)], 1)
    codes, _ = ops.quantize_mx(x.to(DEVICE))
    assert torch.equal(codes[: len(x), :3].cpu(), x.to(torch.float8_e4m3fn).view(torch.uint8))


@both_ops
def test_the_scale_steps_just_above_448(ops):
    x = torch.tensor([[448.0], [448.00004], [3e38], [1e-45]], device=DEVICE)
    assert unswizzle(ops.quantize_mx(x)[1])[:4, 0].tolist() == [127, 128, 247, 0]


@both_ops
def test_dequantizing_is_exact_over_a_huge_range(ops):
    x = with_outliers(70, 96, device=DEVICE) * torch.logspace(-25, 25, 70, device=DEVICE)[:, None]
    codes, scales = ops.quantize_mx(x)
    back = ops.dequantize_mx(codes, scales, torch.float32)
    assert torch.equal(back.double(), values(codes, scales))
    # Half a step of e4m3: 2**-4 of a normal value, and 2**-10 of the block's scale among the subnormals.
    block_scale = e8m0_value(unswizzle(scales))[:70, :3].repeat_interleave(32, 1)
    assert ((back[:70] - x).abs() <= torch.maximum(x.abs() / 2**4, block_scale / 2**10)).all()


def test_the_swizzle_follows_the_published_formula():
    scales = torch.randint(0, 255, (130, 5), dtype=torch.uint8)
    r, c = torch.meshgrid(torch.arange(130), torch.arange(5), indexing="ij")
    places = ((r // 128) * 2 + c // 4) * 512 + (r % 32) * 16 + ((r % 128) // 32) * 4 + c % 4
    assert torch.equal(swizzle(scales).flatten()[places], scales)
    assert torch.equal(unswizzle(swizzle(scales))[:130, :5], scales)
