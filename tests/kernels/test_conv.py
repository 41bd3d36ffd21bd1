"""The int8 convolution, against torch's convolution of the same values in float64."""

import pytest
import torch
import torch.nn.functional as F

from comfyui_octavo.kernels import hardware
from comfyui_octavo.kernels.conv import tiles
from comfyui_octavo.kernels.conv.operands import Int8Filter, empty_int8_pixels, empty_pixels
from comfyui_octavo.kernels.reference import conv_torch
from support import DEVICE, snr
from support.kernels import DTYPES, gpu, randn, triton_ops

on_hopper = pytest.mark.skipif(hardware.gpu_of(DEVICE).sm != 90, reason="needs Hopper")
KERNELS = ["torch", "portable", pytest.param("hopper", marks=[gpu, on_hopper])]


def operands(batch, channels, outputs, taps, sides):
    """Neighbouring pixels differ in scale by up to a hundred times."""
    shape = (batch, channels, *(side + size - 1 for side, size in zip(sides, taps, strict=True)))
    x = empty_int8_pixels(shape, DEVICE)
    x.codes.random_(-127, 128)
    x.scale.copy_(100 ** torch.rand(x.scale.shape) / 3000)
    codes = torch.randint(-127, 128, (*taps, outputs, channels), dtype=torch.int8, device=DEVICE)
    return x, Int8Filter(codes, (torch.rand(outputs, device=DEVICE) + 0.5) / 2000)


def exact(x, weight):
    kernel = (weight.codes.double() * weight.scale[:, None]).permute(3, 4, 0, 1, 2)
    return F.conv3d(x.codes.double() * x.scale, kernel)


def results(kernel, x, weight, bias, shape, dtype):
    """With each tile that these channels may get."""
    for tile in [None] if kernel == "torch" else tiles.candidates(hardware.gpu_of(DEVICE), kernel, shape[1]):
        out = empty_pixels(shape, dtype, DEVICE).fill_(torch.nan)
        if tile is None:
            conv_torch.conv_int8(x, weight, bias, out)
        else:
            triton_ops.conv_int8(x, weight, bias, out, tile)
        yield out


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("batch", "channels", "outputs", "taps", "sides"),
    [
        (1, 96, 96, (3, 3, 3), (2, 3, 5)),
        (2, 256, 128, (1, 3, 3), (1, 2, 1)),
        (1, 32, 32, (1, 3, 3), (1, 17, 15)),
        (1, 160, 160, (3, 1, 1), (1, 1, 3)),
        (1, 320, 320, (1, 1, 1), (1, 4, 3)),
        (1, 64, 64, (1, 2, 3), (2, 3, 3)),
        pytest.param(2, 192, 384, (3, 3, 3), (3, 45, 83), marks=gpu),  # several tiles for each program
    ],
)
def test_with_a_bias_for_each_sample(kernel, batch, channels, outputs, taps, sides):
    x, weight = operands(batch, channels, outputs, taps, sides)
    bias = randn(batch, outputs, dtype=torch.float16)
    truth = exact(x, weight) + bias[..., None, None, None]
    for out in results(kernel, x, weight, bias, truth.shape, torch.float16):
        assert (out - truth).abs().max() < 1e-3 * truth.abs().max()
        assert snr(out, truth) > 68


@pytest.mark.parametrize("kernel", KERNELS[:2])
def test_float32_from_some_frames(kernel):
    x, weight = operands(2, 32, 32, (1, 3, 3), (3, 3, 4))
    x = x.narrow(2, 1, 2)
    truth = exact(x, weight)
    for out in results(kernel, x, weight, None, truth.shape, torch.float32):
        assert snr(out, truth) > (60 if kernel == "torch" and out.is_cuda else 110)  # cuDNN may use TF32


@pytest.mark.parametrize("ops", [triton_ops, conv_torch], ids=["triton", "torch"])
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("frames", [3, 1])
def test_a_filter_is_rounded_to_the_nearest_code(ops, dtype, frames):
    weight = randn(3, 96, 3, 3, 3, dtype=dtype)[:, :, -frames:]
    weight[0, 70] *= 50
    weight[1] = 0
    codes, scale = ops.quantize_filter(weight)
    rotated = conv_torch.rotate(weight.double().permute(2, 3, 4, 0, 1))
    assert ((codes * scale[:, None] - rotated).abs() <= 0.501 * scale[:, None]).all()
    assert codes.abs().amax((0, 1, 2, 4)).tolist() == [127, 0, 127]


@gpu
@pytest.mark.parametrize("kernel", KERNELS[1:])
def test_a_picture_of_more_than_two_billion_values(kernel):
    frame, weight = operands(1, 128, 128, (1, 3, 3), (1, 256, 256))
    x = empty_int8_pixels((1, 128, 258, 258, 258), DEVICE)
    x.codes.copy_(frame.codes)
    x.scale.copy_(frame.scale)
    out = next(results(kernel, x, weight, None, (1, 128, 258, 256, 256), torch.bfloat16))
    assert snr(out[:, :, -1:], exact(frame, weight)) > 50
