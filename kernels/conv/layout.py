"""How the kernels address a picture [B, C, T, H, W]: by a stride for samples, one for frames and one for pixels."""

import math

from torch import Tensor

ALIGNMENT = 8
"""The values that a thread loads or stores at once."""


def has_even_pixels(x: Tensor, across_frames: bool = False) -> bool:
    """Whether the channels are adjacent, and the pixels of each frame, or of each sample, are evenly spaced."""
    _, channels, frames, height, width = x.shape
    _, channel_stride, frame_stride, row_stride, _ = x.stride()
    step = pixel_stride(x)
    has_even_frames = not across_frames or frames == 1 or frame_stride == height * width * step
    return (channels == 1 or channel_stride == 1) and (height == 1 or row_stride == width * step) and has_even_frames


def with_even_pixels(x: Tensor, across_frames: bool = False) -> Tensor:
    """The picture itself if it `has_even_pixels`, otherwise a channels-last copy."""
    return x if has_even_pixels(x, across_frames) else x.movedim(1, -1).contiguous().movedim(-1, 1)


def pixel_stride(x: Tensor) -> int:
    """The stride of a dimension of size 1 may be anything."""
    return x.stride(4 if x.shape[4] > 1 else 3 if x.shape[3] > 1 else 2 if x.shape[2] > 1 else 0)


def strides(x: Tensor | None) -> tuple[int, int, int]:
    """Of samples, frames and pixels."""
    if x is None:
        return 0, 0, 0
    return x.stride(0) * (x.shape[0] > 1), x.stride(2) * (x.shape[2] > 1), pixel_stride(x)


def alignment(*sizes: int) -> int:
    """The largest power of two that divides all of them, up to ALIGNMENT."""
    return math.gcd(ALIGNMENT, *sizes)


def per_channel(vector: Tensor | None, channels: int) -> tuple[Tensor | None, int]:
    """[C] or [B, C] with adjacent channels, and its stride for samples."""
    if vector is None:
        return None, 0
    if vector.numel() == channels:
        return vector.contiguous(), 0
    matrix = vector.reshape(-1, channels)
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    return matrix, matrix.stride(0)
