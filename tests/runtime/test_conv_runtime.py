"""Convolutions through the runtime: against torch's own, and with kernels that fail."""

import pytest
import torch
import torch.nn.functional as F

from comfyui_octavo.kernels import hardware
from comfyui_octavo.kernels.conv import tiles
from comfyui_octavo.runtime import autotune, conv, race
from comfyui_octavo.runtime.conv import dispatch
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
    x, weight, bias = randn(2, 32, 3, 5), randn(32, 32, 3, 3).half(), randn(32) * 4
    ops = conv.PixelOps(norm="group", groups=4, eps=1e-6, silu=True)
    pixels = conv.pixel_pass(x, ops, conv.empty_int8_pixels(conv.passed_shape(x.shape, ops, BORDER), DEVICE), BORDER)
    result = conv.convolve_int8(pixels, conv.quantize_filter(weight), x.dtype, bias)
    return snr(result, F.conv2d(F.silu(F.group_norm(x, 4, eps=1e-6)), weight.float(), bias, padding=1))


def test_int8_is_close_to_float(state):
    assert normed_and_convolved() > 38
    assert not state.failures


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("taps", [(3, 3), (3, 3, 3), (1, 3, 3)])
def test_a_float_convolution_is_torchs_in_channels_last(taps, dtype):
    sides = (3, 6, 7)[-len(taps) :]
    x, weight = randn(2, 5, *sides, dtype=dtype), randn(3, 5, *taps, dtype=dtype)
    stride, padding = [size // 2 + 1 for size in taps], [size // 2 for size in taps]
    truth = (F.conv2d if len(sides) == 2 else F.conv3d)(x, weight, None, stride, padding)
    result = conv.convolve(x, weight, stride, padding)
    assert snr(result, truth) > 55 and result.movedim(1, -1).is_contiguous()


def test_upsampling_inside_a_convolution():
    x, weight = randn(2, 5, 3, 4), randn(6, 5, 3, 3)
    truth = F.conv2d(F.interpolate(x, scale_factor=2), weight, padding=1)
    assert snr(conv.convolve_upsampled(x, weight), truth) > 55


@pytest.mark.gpu
def test_float_convolutions_of_more_than_two_billion_values():
    """As in a decode of 4096 x 4096 pixels. The last rows lie beyond any 32-bit offset."""
    side, last = 2064, (..., slice(-4, None), slice(None))
    first, second = (randn(outputs, 128, 3, 3, dtype=torch.float16) / 34 for outputs in (128, 8))
    small = conv.empty_pixels((1, 128, side, side), torch.float16, DEVICE).normal_()
    x = conv.convolve_upsampled(small, first)
    doubled = F.interpolate(small[last].float(), scale_factor=2)
    assert snr(x[last], F.conv2d(doubled, first.float(), padding=1)[last]) > 50
    truth = F.conv2d(x[..., -8:, :].float(), second.float(), padding=1)
    assert snr(conv.convolve(x, second, padding=(1, 1))[last], truth[last]) > 50


@pytest.mark.gpu
def test_replays_take_each_calls_own_tensors_and_numbers(state):
    for eps, silu in [(1e-6, True), (9.0, True), (9.0, False)] * 4:
        x = conv.channels_last(randn(2, 96, 3, 9, 11, dtype=torch.float16))
        weight, gain, bias = (randn(*shape, dtype=x.dtype) for shape in ((96, 96, 3, 3, 3), (96,), (96,)))
        ops = conv.PixelOps(norm="group", groups=4, eps=eps, gain=gain, silu=silu)
        pixels = conv.empty_int8_pixels(conv.passed_shape(x.shape, ops, BORDER), DEVICE)
        result = conv.convolve_int8(
            conv.pixel_pass(x, ops, pixels, BORDER), conv.quantize_filter(weight), x.dtype, bias
        )
        normed = F.group_norm(x.float(), 4, gain.float(), eps=eps)
        truth = F.conv3d(F.silu(normed) if silu else normed, weight.float(), bias.float(), padding=(0, 1, 1))
        assert snr(result, truth) > 38
    assert len(state.replays) == 5 and all(cache._recording for cache in state.replays.values())


@pytest.mark.parametrize(("kernel", "operand"), [("pixel_pass", 1), ("conv_int8", 2)])
def test_a_wrong_kernel_is_caught_before_it_is_used(kernel, operand, state, monkeypatch, caplog):
    real = getattr(triton_ops, kernel)

    def forgetful(*args):
        without = args[operand]._replace(silu=False) if kernel == "pixel_pass" else None
        real(*args[:operand], without, *args[operand + 1 :])

    monkeypatch.setattr(triton_ops, kernel, forgetful)
    assert normed_and_convolved() > 38
    assert len(state.failures) == 1 and "away from the reference" in caplog.text


def test_a_large_picture_gets_the_tile_that_won_the_race(monkeypatch):
    """With made-up times, in which the last tile is the quickest."""
    gpu, used = hardware.Gpu("sm_89", "a GPU for this test"), []
    contenders = tiles.candidates(gpu, "portable", 128)
    monkeypatch.setattr(hardware, "gpu_of", lambda device: gpu)
    monkeypatch.setattr(race, "is_raced", lambda device: True)
    monkeypatch.setattr(dispatch, "check_conv", lambda call, tile: None)
    monkeypatch.setattr(dispatch, "_RACED_SIDE", 2)
    monkeypatch.setattr(triton_ops, "conv_int8", lambda *args: used.append(args[-1]))
    monkeypatch.setattr(autotune, "best_times", lambda _, calls: {name: 9 - i for i, name in enumerate(calls)})
    weight = conv.quantize_filter(randn(128, 32, 3, 3))
    for side in (4, 40):
        conv.convolve_int8(conv.empty_int8_pixels((1, 32, side, side), DEVICE), weight, torch.float16)
    assert used == [contenders[0], contenders[-1]]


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
