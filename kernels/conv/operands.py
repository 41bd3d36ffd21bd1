"""What the convolution kernels take. It needs no Triton.

Pictures have torch's shapes, [B, C, H, W] or [B, C, T, H, W], and are stored channels last. Kernels take only the
second shape.
"""

import functools
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..allocation import lasting_allocations

ROTATION = 32
"""So many adjacent channels are rotated together. An int8 convolution's channels are a multiple of it."""

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
"""By the number of dimensions."""

Norm = Literal["group", "rms", "l2", "layer"]
BorderMode = Literal["zeros", "replicate", "reflect"]


class PixelOps(NamedTuple):
    """The arithmetic of one pixel pass, in float32 and in the order of the fields. Every part is optional:

        y = norm(x + bias + residual) * factor * gain + offset
        y = upsample(silu(y * (1 + scale) + shift))

    `bias`, `gain`, `offset`, `scale` and `shift` are [C], or [B, C] for a value for each sample. They may have more
    dimensions of size 1, and any float dtype.
    """

    bias: Tensor | None = None
    residual: Tensor | None = None  # of x's shape
    norm: Norm | None = None
    """A group norm takes all pixels and frames of a sample. The others take one pixel, and "l2" is `F.normalize`."""
    eps: float = 0.0
    groups: int = 1
    factor: float = 1.0
    gain: Tensor | None = None
    offset: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    silu: bool = False
    upsample: tuple[int, int, int] = (1, 1, 1)  # nearest, in T, H and W


VECTORS = ("bias", "gain", "offset", "scale", "shift")


class Border(NamedTuple):
    """Padding around each frame, in `F.pad`'s order."""

    left: int = 0
    right: int = 0
    top: int = 0
    bottom: int = 0
    mode: BorderMode = "zeros"


NO_OPS = PixelOps()
NO_BORDER = Border()


class Int8Pixels(NamedTuple):
    """A picture whose channels were rotated, and then rounded with one scale for each pixel.

    It has those methods of a tensor that pick the frames for a pixel pass to fill.
    """

    codes: Tensor  # int8 [B, C, (T,) H, W], channels last
    scale: Tensor  # float32 [B, 1, (T,) H, W]

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def narrow(self, dim: int, start: int, length: int) -> "Int8Pixels":
        """Along any dimension but the channels."""
        return Int8Pixels(self.codes.narrow(dim, start, length), self.scale.narrow(dim, start, length))

    def unsqueeze(self, dim: int) -> "Int8Pixels":
        return Int8Pixels(self.codes.unsqueeze(dim), self.scale.unsqueeze(dim))


class Int8Filter(NamedTuple):
    """A convolution's weight, rotated as `Int8Pixels` are, with one scale for each output channel."""

    codes: Tensor  # int8 [kT, kH, kW, N, C], contiguous. kT is 1 for two dimensions.
    scale: Tensor  # float32 [N]


@functools.cache
@lasting_allocations()
def rotation_signs(device: torch.device, dtype: torch.dtype) -> Tensor:
    """A Hadamard matrix of ones and minus ones. `x @ signs / sqrt(ROTATION)` is the rotation.

    Its rows have fixed, irregular signs. Otherwise one column would be all ones, and gather the mean that SiLU leaves.
    """
    indices = range(ROTATION)
    rows = [[(-1) ** ((i & j).bit_count() + pow(3, i + 7, 257)) for j in indices] for i in indices]
    return torch.tensor(rows, dtype=dtype, device=device)


def passed_shape(shape: tuple[int, ...], ops: PixelOps, border: Border = NO_BORDER) -> tuple[int, ...]:
    """The shape of a pixel pass's result."""
    batch, channels, *frames, height, width = shape
    height = height * ops.upsample[1] + border.top + border.bottom
    width = width * ops.upsample[2] + border.left + border.right
    return batch, channels, *(count * ops.upsample[0] for count in frames), height, width


def empty_pixels(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialized picture, channels last."""
    return torch.empty(shape, dtype=dtype, device=device, memory_format=CHANNELS_LAST[len(shape)])


def empty_int8_pixels(shape: tuple[int, ...], device: torch.device) -> Int8Pixels:
    scale = empty_pixels((shape[0], 1, *shape[2:]), torch.float32, device)
    return Int8Pixels(empty_pixels(shape, torch.int8, device), scale)
