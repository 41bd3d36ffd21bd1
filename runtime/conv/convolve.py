"""One convolution: torch's on floats, or ours on int8."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels.conv.operands import ROTATION, Int8Filter, Int8Pixels, PixelOps, empty_pixels
from ...kernels.reference import conv_torch
from ...system.availability import triton_ops
from .check import ConvCall, check_filter
from .dispatch import run_int8
from .kernel import run_kernel
from .pixels import optional_frames, pixel_pass, with_frames


def channels_last(tensor: Tensor) -> Tensor:
    """A picture or a weight, dense and channels last. It is copied only if it is not so already."""
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def _product(x: Tensor, weight: Tensor, stride: list[int], padding: list[int]) -> Tensor:
    if x.ndim == 5 and (weight.shape[2], stride[0], padding[0]) == (1, 1, 0):  # each frame on its own
        frames = _product(x.transpose(1, 2).flatten(0, 1), weight.squeeze(2), stride[1:], padding[1:])
        return frames.unflatten(0, (len(x), x.shape[2])).transpose(1, 2)
    ones, zeros = [1] * len(stride), [0] * len(stride)
    if x.ndim == 5 and x.element_size() == 2 and not torch.version.hip and torch.backends.cudnn.is_acceptable(x):
        # With some releases of cuDNN, torch would choose its own kernel, which needs several times the memory.
        choices = torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic
        return torch.cudnn_convolution(x, weight, padding, stride, ones, 1, *choices, True)
    return torch.convolution(x, weight, None, stride, padding, ones, False, zeros, 1)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    stride: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
) -> Tensor:
    """`conv(x, weight) + bias + residual` in two or three dimensions, padded with zeros, as a channels-last tensor.

    A bias or a residual costs a pass over the result, so leave them to the next `pixel_pass` if there is one. A weight
    that is not `channels_last` is copied at each call.
    """
    stride, padding = list(stride or [1] * (x.ndim - 2)), list(padding or [0] * (x.ndim - 2))
    y = channels_last(_product(channels_last(x), channels_last(weight), stride, padding))
    return y if bias is None and residual is None else pixel_pass(y, PixelOps(bias, residual), y)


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

    return run_kernel(weight.device, "filter", on_triton, lambda: conv_torch.quantize_filter(weight))


def convolve_int8(
    x: Int8Pixels, weight: Int8Filter, dtype: torch.dtype, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """`conv(x, weight) + bias + residual` with stride 1, as a channels-last tensor of `dtype`.

    It pads nothing: `x` is a whole result of `empty_int8_pixels`, which pixel passes have filled, border and earlier
    frames included. `bias` is [N], or [B, N] for one for each sample. It and the residual cost next to nothing.
    """
    taps = weight.codes.shape[5 - len(x.shape) : 3]
    sides = (side - size + 1 for side, size in zip(x.shape[2:], taps, strict=True))
    out = empty_pixels((x.shape[0], len(weight.scale), *sides), dtype, x.codes.device)
    if out.numel():
        run_int8(ConvCall(with_frames(x), weight, bias, optional_frames(residual), with_frames(out)))
    return out
