"""The first-use checks: the kernels that a call will really run, on a small made-up picture, against the reference."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels import hardware
from ...kernels.allocation import lasting_allocations
from ...kernels.conv.operands import (
    VECTORS,
    Border,
    Int8Filter,
    Int8Pixels,
    PixelOps,
    empty_int8_pixels,
    empty_pixels,
    passed_shape,
)
from ...kernels.conv.tiles import Tile
from ...kernels.reference import conv_torch
from ...system.availability import triton_ops
from ...system.device import device_state
from ..accuracy import require_close
from ..compile_queue import is_precompiling

_BATCH, _FRAMES, _HEIGHT, _WIDTH = 2, 2, 11, 19  # more pixels than any tile has
_TOLERANCE = 0.02  # twice what a last bit of bfloat16 or of the codes can cost, and more


class PassCall(NamedTuple):
    x: Tensor
    ops: PixelOps
    out: Tensor | Int8Pixels
    border: Border


class ConvCall(NamedTuple):
    x: Int8Pixels
    weight: Int8Filter
    bias: Tensor | None
    out: Tensor


class Probe:
    """Makes up operands."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator(device).manual_seed(0)

    def picture(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return empty_pixels(shape, dtype, self.device).normal_(0.5, 2, generator=self.generator)

    def near_one(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device).uniform_(0.5, 1.5, generator=self.generator)

    def ops(self, like: PixelOps, shape: tuple[int, ...]) -> PixelOps:
        present = {name: vector for name in VECTORS if (vector := getattr(like, name)) is not None}
        vectors: dict[str, Any] = {name: self.near_one(shape[:2], vector.dtype) for name, vector in present.items()}
        residual = None if like.residual is None else self.picture(shape, like.residual.dtype)
        return like._replace(residual=residual, **vectors)

    def int8_operands(self, shape: tuple[int, ...], filter_shape: tuple[int, ...]) -> tuple[Int8Pixels, Int8Filter]:
        """Their convolution is about 1 in size. Gaussian, because a GPU's clocks depend on its data."""
        x = Int8Pixels(self._codes(shape), self.near_one((shape[0], 1, *shape[2:])).div_(24))
        *_, outputs, channels = filter_shape
        codes = self._codes((1, channels, 1, 1, torch.Size(filter_shape[:4]).numel())).movedim(1, -1).view(filter_shape)
        return x, Int8Filter(codes, self.near_one((outputs,)).div_(24 * (codes.numel() / outputs) ** 0.5))

    def _codes(self, shape: tuple[int, ...]) -> Tensor:
        return self.picture(shape, torch.float16).mul_(12).to(torch.int8)


def _dtypes(*tensors: Tensor | None) -> Hashable:
    return tuple([None if tensor is None else tensor.dtype for tensor in tensors])


def _once(device: torch.device, name: str, variant: Hashable, check: Callable[[], None]) -> None:
    def checked() -> None:
        with lasting_allocations():
            check()

    if not is_precompiling() and not hardware.is_capturing(device):
        device_state(device).check_once(name, variant, checked)


def check_pass(call: PassCall) -> None:
    """Raise if the pixel pass fails, or is wrong, on calls like this one. The call's own tensors are not changed."""
    x, ops, out, border = call

    def result(run: Callable[..., None]) -> Tensor:
        probe = Probe(x.device)
        shape = (_BATCH, x.shape[1], _FRAMES, _HEIGHT + max(border[2:4]), _WIDTH + max(border[:2]))
        padded = passed_shape(shape, ops, border)
        target = probe.picture(padded, out.dtype) if isinstance(out, Tensor) else empty_int8_pixels(padded, x.device)
        run(probe.picture(shape, x.dtype), probe.ops(ops, shape), target, border)
        return target if isinstance(target, Tensor) else target.codes * target.scale

    def check() -> None:
        require_close(result(triton_ops().pixel_pass), result(conv_torch.pixel_pass), _TOLERANCE)

    floats = out if isinstance(out, Tensor) else None
    dtypes = _dtypes(x, floats, ops.residual, ops.bias, ops.gain, ops.offset, ops.scale, ops.shift)
    _once(x.device, "pixel pass", (x.shape[1], dtypes, ops.norm, ops.groups, ops.silu, ops.upsample, border), check)


def check_filter(weight: Tensor) -> None:
    """As `check_pass`, for rounding a weight."""

    def check() -> None:
        made_up = Probe(weight.device).picture((4, 96, 3, 3, 3), weight.dtype).contiguous()
        result, truth = triton_ops().quantize_filter(made_up), conv_torch.quantize_filter(made_up)
        require_close(result.codes * result.scale[:, None], truth.codes * truth.scale[:, None], _TOLERANCE)

    _once(weight.device, "filter", weight.dtype, check)


def check_conv(call: ConvCall, tile: Tile) -> None:
    """As `check_pass`, for the int8 convolution with this tile."""
    _, weight, bias, out = call

    def check() -> None:
        probe = Probe(out.device)
        *taps, outputs, channels = weight.codes.shape
        outputs = min(outputs, 2 * tile.n + outputs % tile.n)  # no kernel has their number compiled in
        shape = (_BATCH, outputs, _FRAMES, _HEIGHT, _WIDTH)
        padded = (_BATCH, channels, *(side + size - 1 for side, size in zip(shape[2:], taps, strict=True)))
        biases = None if bias is None else probe.near_one(shape[:2], bias.dtype)
        args = (*probe.int8_operands(padded, (*taps, outputs, channels)), biases)
        result, truth = probe.picture(shape, out.dtype), probe.picture(shape, torch.float32)
        triton_ops().conv_int8(*args, result, tile)
        conv_torch.conv_int8(*args, truth)
        require_close(result, truth, _TOLERANCE)

    shape = weight.codes.shape
    _once(out.device, "int8 convolution", (tile, shape[1:3], shape[4], _dtypes(bias, out)), check)
