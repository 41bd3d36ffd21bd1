"""Quantize to and from MXFP8, byte for byte as comfy-kitchen and cuBLAS lay it out."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import hardware
from ..convert import decode, from_e8m0, largest, swizzled, to_e4m3
from ..encoding import MX_BLOCK, round_up
from ..launch import aligned, launch


@dataclass(frozen=True)
class Spec:
    width: int
    stride: int
    native_e4m3: bool


@triton.jit
def _place() -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A program takes 32 rows of four blocks: rows [32, 1, 1], blocks [1, 4, 1] and columns [1, 4, 32]."""
    rows = tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32)[:, None, None]
    blocks = tl.program_id(1) * 4 + tl.arange(0, 4)[None, :, None]
    return rows, blocks, blocks * 32 + tl.arange(0, 32)[None, None, :]


@triton.jit(do_not_specialize=["m"])
def octavo_quantize_mx(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, m: tl.int32, S: tl.constexpr) -> None:
    PADDED: tl.constexpr = (S.width + 31) // 32 * 32
    rows, blocks, columns = _place()
    values = tl.load(x + rows * S.stride + columns, (rows < m) & (columns < S.width), 0.0).to(tl.float32)
    amax = largest(tl.abs(values), 2)[:, :, None]
    above = (amax.to(tl.uint32, bitcast=True) + 0x1FFFFF) >> 23  # as `encoding.e8m0_exponent`: 448 is 1.75 * 2**8
    exponent = tl.minimum(tl.maximum(above.to(tl.int32) - 8, 0), 254)
    tl.store(scales + swizzled(rows, blocks, S.width), exponent.to(tl.uint8))
    scaled = tl.where(amax == 0, 0.0, values * from_e8m0(254 - exponent))
    inside = (rows < (m + 31) // 32 * 32) & (columns < PADDED)
    tl.store(codes + rows * PADDED + columns, to_e4m3(scaled, S.native_e4m3), inside)


@triton.jit(do_not_specialize=["m"])
def octavo_dequantize_mx(codes: tl.tensor, scales: tl.tensor, out: tl.tensor, m: tl.int32, S: tl.constexpr) -> None:
    rows, blocks, columns = _place()
    inside = (rows < m) & (columns < S.width)
    values = decode(tl.load(codes + rows * S.stride + columns, inside, 0), S.native_e4m3).to(tl.float32)
    scale = from_e8m0(tl.load(scales + swizzled(rows, blocks, S.width)))
    tl.store(out + rows * S.width + columns, values * scale, inside)


def _spec(matrix: Tensor) -> Spec:
    return Spec(matrix.shape[1], matrix.stride(0), hardware.gpu_of(matrix.device).has_e4m3)


def quantize_mx(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize floats x [M, K] to MXFP8: e4m3 codes with a power-of-two scale for each 32 values of a row.

    Returns two uint8 tensors: the codes, [M, K] zero-padded to multiples of 32, and the E8M0 scales, [M, K / 32] padded
    to multiples of 128 and 4, in cuBLAS's swizzled order.
    """
    x = aligned(x)
    rows, width = x.shape
    codes = x.new_empty((round_up(rows, MX_BLOCK), round_up(width, MX_BLOCK)), dtype=torch.uint8)
    scales = x.new_empty((round_up(rows, 128), round_up(width, 128) // MX_BLOCK), dtype=torch.uint8)
    grid = len(scales) // 32, scales.shape[1] // 4
    launch(octavo_quantize_mx, x.device, grid, x, codes, scales, rows, spec=_spec(x))
    return codes, scales


def dequantize_mx(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Dequantize MXFP8 to [M, K] in `dtype`.

    `codes` [M, K] are e4m3 and `scales` are swizzled E8M0, both as uint8, as `quantize_mx` returns them.
    Any padding in `codes` is kept.
    """
    codes = aligned(codes)
    out = codes.new_empty(codes.shape, dtype=dtype)
    grid = triton.cdiv(len(codes), 32), triton.cdiv(codes.shape[1], 128)
    launch(octavo_dequantize_mx, codes.device, grid, codes, scales.contiguous(), out, len(codes), spec=_spec(codes))
    return out
