"""The pixel pass and the int8 convolution in plain torch. Pictures are [B, C, T, H, W]."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..conv.operands import ROTATION, Border, Int8Filter, Int8Pixels, PixelOps, rotation_signs
from ..operands import SMALLEST_AMAX

_CHUNK = 1 << 22  # values in a float32 temporary


def _per_channel(vector: Tensor, channels: int) -> Tensor:
    return vector.reshape(-1, 1, 1, 1, channels).float()


def _summed(x: Tensor, ops: PixelOps) -> Tensor:
    """A new float32 tensor, with the channels as its last dimension."""
    y = x.movedim(1, -1).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if ops.bias is not None:
        y += _per_channel(ops.bias, y.shape[-1])
    if ops.residual is not None:
        y += ops.residual.movedim(1, -1)
    return y


def _group_statistics(y: Tensor, ops: PixelOps) -> tuple[Tensor, Tensor]:
    """For each channel of each sample, its group's mean and one over its standard deviation."""
    size = y.shape[-1] // ops.groups

    def averaged(values: Tensor) -> Tensor:
        by_group = values.mean((1, 2, 3)).view(len(y), ops.groups, size).mean(2)
        return _per_channel(by_group.repeat_interleave(size, 1), y.shape[-1])

    mean = averaged(y)
    return mean, (averaged((y - mean).square_()) + ops.eps).rsqrt()


def _normalized(y: Tensor, ops: PixelOps) -> Tensor:
    if ops.norm == "group":
        mean, inverse_deviation = _group_statistics(y, ops)
        return y.sub_(mean).mul_(inverse_deviation)
    if ops.norm == "l2":
        return F.normalize(y, dim=-1, eps=ops.eps)
    if ops.norm == "rms":
        return F.rms_norm(y, y.shape[-1:], eps=ops.eps)
    return F.layer_norm(y, y.shape[-1:], eps=ops.eps) if ops.norm == "layer" else y


def _activated(y: Tensor, ops: PixelOps) -> Tensor:
    """All that follows the sum, in place where it can be. Channels are the last dimension."""
    y, channels = _normalized(y, ops), y.shape[-1]
    if ops.factor != 1:
        y *= ops.factor
    if ops.gain is not None:
        y *= _per_channel(ops.gain, channels)
    if ops.offset is not None:
        y += _per_channel(ops.offset, channels)
    if ops.scale is not None:
        y *= 1 + _per_channel(ops.scale, channels)
    if ops.shift is not None:
        y += _per_channel(ops.shift, channels)
    return F.silu(y, inplace=True) if ops.silu else y


def _upsampled(y: Tensor, ops: PixelOps) -> Tensor:
    for dim, times in enumerate(ops.upsample, 1):
        y = y if times == 1 else y.repeat_interleave(times, dim)
    return y


def _store_padded(out: Tensor, y: Tensor, border: Border) -> None:
    out = out.movedim(1, -1)
    left, right, top, bottom, mode = border
    out[:, :, top : top + y.shape[2], left : left + y.shape[3]] = y
    for dim, before, after in ((2, top, bottom), (3, left, right)):
        last = out.shape[dim] - after - 1
        for index in (*range(before), *range(last + 1, out.shape[dim])):
            edge = before if index < before else last
            if mode == "zeros":
                out.select(dim, index).zero_()
            else:
                out.select(dim, index).copy_(out.select(dim, edge if mode == "replicate" else 2 * edge - index))


def rotate(y: Tensor) -> Tensor:
    """Rotate the last dimension of float32 values."""
    return (y.reshape(-1, ROTATION) @ rotation_signs(y.device, y.dtype)).view(y.shape).mul_(ROTATION**-0.5)


def _rounded(y: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    scale = y.abs().amax(dims, keepdim=True).clamp(min=SMALLEST_AMAX) / 127
    return y.div_(scale).round_().to(torch.int8), scale


def quantize_filter(weight: Tensor) -> Int8Filter:
    """Round a weight [N, C, kT, kH, kW]."""
    parts = weight.split(max(1, _CHUNK // weight[0].numel()))
    codes, scales = zip(*(_rounded(rotate(part.movedim(1, -1).float()), (1, 2, 3, 4)) for part in parts), strict=True)
    return Int8Filter(torch.cat(codes).movedim(0, 3).contiguous(), torch.cat(scales).flatten())


def pixel_pass(x: Tensor, ops: PixelOps, out: Tensor | Int8Pixels, border: Border) -> None:
    """Store `ops(x)` in `out`, with a border. `runtime.conv.pixel_pass` says what the arguments are."""
    y = _activated(_summed(x, ops), ops)
    if isinstance(out, Int8Pixels):
        for part, values in zip(out, _rounded(rotate(y), (-1,)), strict=True):
            _store_padded(part, _upsampled(values, ops), border)
    else:
        _store_padded(out, _upsampled(y, ops), border)


def conv_int8(x: Int8Pixels, weight: Int8Filter, bias: Tensor | None, out: Tensor) -> None:
    """Store `conv(x, weight) + bias` in `out`, with stride 1 and no padding.

    It multiplies the decoded values in float32, a few rows at a time.
    """
    depth, rows, _, outputs, channels = weight.codes.shape
    kernel = (weight.codes * weight.scale[:, None]).permute(3, 0, 4, 1, 2).flatten(1, 2)  # frames become channels
    kernel = kernel.contiguous(memory_format=torch.channels_last)
    biases = None if bias is None else bias.reshape(-1, outputs, 1, 1).expand(len(out), -1, -1, -1)
    step = math.ceil(_CHUNK / (x.shape[4] * max(depth * channels, outputs)))
    for sample, frame, top in itertools.product(range(len(out)), range(out.shape[2]), range(0, out.shape[3], step)):
        source = (sample, slice(None), slice(frame, frame + depth), slice(top, top + step + rows - 1))
        target = (sample, slice(None), frame, slice(top, top + step))
        decoded = (x.codes[source] * x.scale[source]).permute(2, 3, 1, 0).flatten(2)
        y = F.conv2d(decoded[None].movedim(-1, 1), kernel)[0]
        if biases is not None:
            y += biases[sample]
        out[target] = y
