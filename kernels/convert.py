"""Device functions that the kernels share: number conversions, MXFP8 scale offsets, a 16-bit dot and a maximum.

Triton's interpreter gets some of these wrong, and older GPUs lack instructions for others, so each is written once.
`NATIVE` says whether the GPU converts e4m3 in hardware.
"""

import os

import triton
import triton.language as tl

from .operands import NVFP4_HEADER

INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")

_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer, ties to even, in the low bits
_NVFP4_HEADER = tl.constexpr(NVFP4_HEADER)


@triton.jit
def to_int8(x: tl.tensor) -> tl.tensor:
    """Round float32 values, which must lie in [-127, 127], to the nearest int8."""
    return (x + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def to_e4m3(x: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Round float32 to e4m3 bytes, saturating."""
    if NATIVE:
        return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(x), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        subnormal = (size * 512.0 + _ROUNDER).to(tl.int32, bitcast=True) & 15
        code = tl.where(x != x, 0x7F, tl.where(size < 0.015625, subnormal, normal))
        return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """int8 codes, e4m3 bytes or e5m2 as float16, which holds each exactly. 16-bit codes stay as they are."""
    if codes.dtype == tl.uint8:
        if NATIVE:
            return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:
            # Shift the bits into float16's fields. Its exponent bias is 8 larger, so then multiply by 2**8.
            bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
            return bits.to(tl.float16, bitcast=True) * 256.0
    elif codes.dtype == tl.int8:
        # Build the float16 1024 + 128 + code from bits, and subtract: the conversion instruction is 8 times slower.
        return (codes.to(tl.uint8, bitcast=True).to(tl.int16) ^ 0x6480).to(tl.float16, bitcast=True) - 1152.0
    elif codes.dtype == tl.float8e5:  # it is float16's upper byte
        return (codes.to(tl.uint8, bitcast=True).to(tl.int16) << 8).to(tl.float16, bitcast=True)
    else:
        return codes


@triton.jit
def from_e4m3(byte: tl.tensor) -> tl.tensor:
    """An e4m3 byte, sign-extended to int32, as float32."""
    # Shift its bits into float32's fields. The exponent bias there is 120 larger, so then multiply by 2**120.
    return ((byte << 20) & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def from_e2m1(word: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    """The 4-bit float that starts at bit BIT of an int32, as float16."""
    # Shift its bits into float16's fields. The exponent bias there is 14 larger, so then multiply by 2**14.
    bits = ((word << (28 - BIT)) >> 19) & 0x8E00
    return bits.to(tl.int16).to(tl.float16, bitcast=True) * 16384.0


@triton.jit
def nvfp4_scale(scale: tl.tensor) -> tl.tensor:
    """The whole tensor's scale, from a pointer to NVFP4's scales."""
    return tl.load(scale.to(tl.pointer_type(tl.float32)))


@triton.jit
def nvfp4_blocks(scale: tl.tensor) -> tl.tensor:
    """A pointer to the first block's scale."""
    return scale + _NVFP4_HEADER


@triton.jit
def from_e8m0(exponent: tl.tensor) -> tl.tensor:
    """2 ** (byte - 127) as float32."""
    return tl.maximum(exponent.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def swizzled(row: tl.tensor, block: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Offset of the scale of 32-value block `block` of `row`, in the swizzled scales of a matrix `width` wide."""
    return ((row // 128) * ((width + 127) // 128) + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4


@triton.jit
def dot16(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + a @ b` for 16-bit floats. `total` may be None."""
    if INTERPRETED:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total)
    else:
        return tl.dot(a, b, total)


@triton.jit
def largest(sizes: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Maximum of non-negative float32s along AXIS. They are compared as integers, so that a NaN propagates."""
    return tl.max(sizes.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS).to(tl.float32, bitcast=True)
