"""One convolution: torch's on floats, or ours on int8."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels.conv.operands import CHANNEL_STEP, Int8Filter, Int8Pixels, PixelOps, empty_pixels
from ...kernels.reference import conv_torch
from .pixels import optional_frames, pixel_pass, with_frames


def channels_last(tensor: Tensor) -> Tensor:
    """A picture or a weight, dense and channels last. It is copied only if it is not so already."""
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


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
    ones, zeros = [1] * (x.ndim - 2), [0] * (x.ndim - 2)
    x, weight = channels_last(x), channels_last(weight)
    y = channels_last(torch.convolution(x, weight, None, stride or ones, padding or zeros, ones, False, zeros, 1))
    return y if bias is None and residual is None else pixel_pass(y, PixelOps(bias, residual), y)


def fits_int8(weight_shape: Sequence[int], stride: Sequence[int] = (1,)) -> bool:
    """Whether there is an int8 kernel for a convolution without groups or dilation."""
    outputs, channels, *_ = weight_shape
    return channels % CHANNEL_STEP == 0 and outputs % CHANNEL_STEP == 0 and all(step == 1 for step in stride)


def quantize_filter(weight: Tensor) -> Int8Filter:
    """Round a weight [N, C, (kT,) kH, kW] that `fits_int8`, on its own device."""
    return conv_torch.quantize_filter(with_frames(weight))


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
        conv_torch.conv_int8(with_frames(x), weight, bias, optional_frames(residual), with_frames(out))
    return out
