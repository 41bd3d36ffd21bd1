"""Convolutions on channels-last pictures, exact or in int8, and the one pass over memory that lies between two."""

from ...kernels.conv.operands import (
    Border,
    Int8Filter,
    Int8Pixels,
    PixelOps,
    empty_int8_pixels,
    empty_pixels,
    passed_shape,
)
from .convolve import channels_last, convolve, convolve_int8, convolve_upsampled, fits_int8, quantize_filter
from .pixels import pixel_pass

__all__ = [
    "Border",
    "Int8Filter",
    "Int8Pixels",
    "PixelOps",
    "channels_last",
    "convolve",
    "convolve_int8",
    "convolve_upsampled",
    "empty_int8_pixels",
    "empty_pixels",
    "fits_int8",
    "passed_shape",
    "pixel_pass",
    "quantize_filter",
]
