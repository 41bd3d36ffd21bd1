"""One convolution: torch's on floats, or ours on int8."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.allocation import lasting_allocations
from ...kernels.conv.operands import CHANNELS_LAST, ROTATION, Int8Filter, Int8Pixels, empty_pixels, rotation_signs
from ...kernels.reference import conv_torch
from ...system.availability import triton_ops
from .check import ConvCall, check_filter
from .dispatch import run_int8
from .kernel import run_kernel, run_replayed
from .pixels import with_frames

_CUDNN_CHANNELS = 8  # with other numbers of input channels, cuDNN may not use the tensor cores in three dimensions


def channels_last(tensor: Tensor) -> Tensor:
    """A picture or a weight, dense and channels last. It is copied only if it is not so already."""
    return tensor.contiguous(memory_format=CHANNELS_LAST[tensor.ndim])


def _has_cudnn(x: Tensor) -> bool:
    """`cudnn.is_acceptable` would refuse bfloat16."""
    return x.is_cuda and not torch.version.hip and torch.backends.cudnn.enabled and torch.backends.cudnn.is_available()


def _product(x: Tensor, weight: Tensor, stride: list[int], padding: list[int]) -> Tensor:
    if x.ndim == 5 and (weight.shape[2], stride[0], padding[0]) == (1, 1, 0):  # each frame on its own
        frames = _product(x.transpose(1, 2).flatten(0, 1), weight.squeeze(2), stride[1:], padding[1:])
        return frames.unflatten(0, (len(x), x.shape[2])).transpose(1, 2)
    ones, zeros = [1] * len(stride), [0] * len(stride)
    if x.ndim == 5 and x.element_size() == 2 and _has_cudnn(x):
        # With some releases of cuDNN, torch would choose its own kernel, which needs several times the memory.
        choices = torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic
        return torch.cudnn_convolution(x, weight, padding, stride, ones, 1, *choices, True)
    return torch.convolution(x, weight, None, stride, padding, ones, False, zeros, 1)


def convolve(
    x: Tensor, weight: Tensor, stride: Sequence[int] | None = None, padding: Sequence[int] | None = None
) -> Tensor:
    """`conv(x, weight)` in two or three dimensions, padded with zeros, as a channels-last tensor.

    A bias would cost a pass over the result, so it is left to the next `pixel_pass`. A weight that is not
    `channels_last` is copied at each call.
    """
    stride, padding = list(stride or [1] * (x.ndim - 2)), list(padding or [0] * (x.ndim - 2))
    if x.is_cuda and x.ndim == 5 and (missing := -x.shape[1] % _CUDNN_CHANNELS):
        x, weight = (F.pad(each.movedim(1, -1), (0, missing)).movedim(-1, 1) for each in (x, weight))
    return channels_last(_product(channels_last(x), channels_last(weight), stride, padding))


@functools.cache
@lasting_allocations()
def _tap_sums(device: torch.device, dtype: torch.dtype) -> Tensor:
    """[16, 9]: which taps of a 3 x 3 convolution add up to each of a transposed 4 x 4 one's."""
    along = torch.tensor([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]])
    return torch.kron(along, along).to(device, dtype)


def convolve_upsampled(x: Tensor, weight: Tensor) -> Tensor:
    """As `convolve` with a 3 x 3 weight and a padding of 1, after doubling the sides of x [B, C, H, W] by repetition.

    Taps that would read the same pixel are added up first, which leaves four products of nine and no larger input.
    """
    outputs, channels, *_ = weight.shape
    taps = weight.permute(1, 2, 3, 0).contiguous().view(channels, 9, outputs)
    summed = torch.bmm(_tap_sums(x.device, x.dtype).expand(channels, -1, -1), taps).view(channels, 4, 4, outputs)
    return channels_last(F.conv_transpose2d(channels_last(x), summed.movedim(-1, 1), stride=2, padding=1))


def fits_int8(weight_shape: Sequence[int], stride: Sequence[int] = (1,)) -> bool:
    """Whether there is an int8 kernel for a convolution without groups or dilation."""
    outputs, channels, *_ = weight_shape
    return channels % ROTATION == 0 and outputs % ROTATION == 0 and all(step == 1 for step in stride)


def quantize_filter(weight: Tensor) -> Int8Filter:
    """Round a weight [N, C, (kT,) kH, kW] that `fits_int8`, on its own device."""
    weight = with_frames(weight.detach())
    if weight.element_size() != 2:
        return conv_torch.quantize_filter(weight)

    def on_triton() -> Int8Filter:
        check_filter(weight)
        return triton_ops().quantize_filter(weight)

    def run() -> list[Tensor]:
        return list(run_kernel(weight.device, "filter", on_triton, lambda: conv_torch.quantize_filter(weight)))

    return Int8Filter(*run_replayed("filter", (weight, rotation_signs(weight.device, weight.dtype)), run))


def convolve_int8(x: Int8Pixels, weight: Int8Filter, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """`conv(x, weight) + bias` with stride 1, as a channels-last tensor of `dtype`.

    It pads nothing: `x` is a whole result of `empty_int8_pixels`, which pixel passes have filled, border and earlier
    frames included. `bias` is [N], or [B, N] for one for each sample, and costs next to nothing.
    """
    batch, channels, *sides = x.shape
    *taps, outputs, wanted = weight.codes.shape[3 - len(sides) :]
    if channels != wanted:
        raise ValueError(f"an input of {channels} channels cannot go into a convolution of {wanted}")
    sides = [side - size + 1 for side, size in zip(sides, taps, strict=True)]
    out = empty_pixels((batch, outputs, *sides), dtype, x.codes.device)

    def run() -> None:
        if out.numel():
            run_int8(ConvCall(with_frames(x), weight, bias, with_frames(out)))

    run_replayed("int8 convolution", (*x, *weight, bias, out), run)
    return out
