"""Convolutions through the runtime: against torch's own, and with kernels that fail."""

import pytest
import torch
import torch.nn.functional as F

from comfyui_octavo.runtime import conv
from comfyui_octavo.system.device import device_state
from support import DEVICE, snr
from support.kernels import randn, triton_ops

BORDER = conv.Border(1, 1, 1, 1)


@pytest.fixture(autouse=True)
def state():
    """A device that runs the kernels, in the interpreter if need be, and has checked none."""
    device_state.cache_clear()
    device_state(DEVICE).quantizer_ops = triton_ops
    yield device_state(DEVICE)
    device_state.cache_clear()


def normed_and_convolved():
    """The SNR of a group norm, SiLU and an int8 convolution."""
    x, weight, bias = randn(2, 32, 3, 5), randn(32, 32, 3, 3).half(), randn(32)
    ops = conv.PixelOps(norm="group", groups=4, eps=1e-6, silu=True)
    pixels = conv.pixel_pass(x, ops, conv.empty_int8_pixels(conv.passed_shape(x.shape, ops, BORDER), DEVICE), BORDER)
    result = conv.convolve_int8(pixels, conv.quantize_filter(weight), x.dtype, bias, x)
    return snr(result, x + F.conv2d(F.silu(F.group_norm(x, 4, eps=1e-6)), weight.float(), bias, padding=1))


def test_int8_is_close_to_float(state):
    assert normed_and_convolved() > 38
    assert not state.failures


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("taps", [(3, 3), (3, 3, 3), (1, 3, 3)])
def test_a_float_convolution_is_torchs_in_channels_last(taps, dtype):
    sides = (3, 6, 7)[-len(taps) :]
    x, weight, bias = (randn(*shape, dtype=dtype) for shape in ((2, 5, *sides), (3, 5, *taps), (3,)))
    stride, padding = [size // 2 + 1 for size in taps], [size // 2 for size in taps]
    truth = (F.conv2d if len(sides) == 2 else F.conv3d)(x, weight, bias, stride, padding)
    result = conv.convolve(x, weight, bias, truth, stride, padding)
    assert snr(result, 2 * truth) > 55 and result.movedim(1, -1).is_contiguous()


@pytest.mark.parametrize(("kernel", "operand"), [("pixel_pass", 1), ("conv_int8", 3)])
def test_a_wrong_kernel_is_caught_before_it_is_used(kernel, operand, state, monkeypatch, caplog):
    real = getattr(triton_ops, kernel)

    def forgetful(*args):
        without = args[operand]._replace(silu=False) if kernel == "pixel_pass" else None
        real(*args[:operand], without, *args[operand + 1 :])

    monkeypatch.setattr(triton_ops, kernel, forgetful)
    assert normed_and_convolved() > 38
    assert len(state.failures) == 1 and "away from the reference" in caplog.text


def test_running_out_of_memory_is_the_callers_to_handle(state, monkeypatch):
    def exhausted(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(triton_ops, "conv_int8", exhausted)
    with pytest.raises(torch.OutOfMemoryError):
        normed_and_convolved()
    assert not state.failures


def test_an_output_of_another_shape_is_refused():
    x = randn(1, 8, 3, 5)
    with pytest.raises(ValueError, match="the pass gives"):
        conv.pixel_pass(x, conv.PixelOps(), x, BORDER)
