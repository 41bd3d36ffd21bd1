"""The formats' arithmetic in torch: ConvRot's Hadamard rotation, e4m3 bytes, E8M0 scales and their swizzle."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from .allocation import lasting_allocations

MX_BLOCK = 32
_HAS_FLOAT8 = ("cpu", "cuda")


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


@functools.cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False), lasting_allocations():  # cached, so it must also serve a later training run
        matrix = torch.ones(1, 1)
        while len(matrix) < size:
            matrix = torch.kron(matrix, (1 - 2 * torch.eye(4).flip(0)) / 2)
        return matrix.to(device)


def rotate(x: Tensor, group: int) -> Tensor:
    """Multiply each `group` adjacent values of x [..., K] by ConvRot's Hadamard matrix, which is its own inverse.

    It is a normalized Kronecker power of the 4 x 4 matrix that has -1 on its anti-diagonal, and +1 elsewhere.
    `group` is a power of 4 that divides K, or 0 for no rotation. Returns x's shape in float32, or float64 if x is.
    """
    x = x if x.dtype == torch.float64 else x.float()
    if not group:
        return x
    inner = min(group, 16)
    y = x.reshape(-1, inner) @ _hadamard(inner, x.device).to(x.dtype)
    if group > inner:
        y = _hadamard(group // inner, x.device).to(x.dtype) @ y.view(-1, group // inner, inner)
    return y.reshape(x.shape)


def encode_e4m3(x: Tensor) -> Tensor:
    """Round to e4m3 bytes, saturating."""
    if x.device.type not in _HAS_FLOAT8:
        return encode_e4m3(x.cpu()).to(x.device)
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


@functools.cache
def _e4m3_values(device: torch.device) -> Tensor:
    return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().to(device)


def decode(codes: Tensor) -> Tensor:
    """int8, e4m3 (as uint8), e5m2 or float codes as float32. No scale is applied."""
    if codes.dtype != torch.uint8:
        return codes.float()
    if codes.is_cuda:
        return codes.view(torch.float8_e4m3fn).float()
    return _e4m3_values(codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


def decode_e2m1(codes: Tensor) -> Tensor:
    """Bytes [N, K / 2] of two 4-bit floats, the first in the high nibble, as float32 [N, K]."""
    nibbles = torch.stack((codes >> 4, codes & 15), dim=2).flatten(1)
    # As e4m3, the same fields stand for a value that is 2**6 times smaller.
    return decode(((nibbles & 8) << 4) | ((nibbles & 7) << 2)) * 64


def e8m0_exponent(amax: Tensor) -> Tensor:
    """The smallest E8M0 byte for which `amax / scale <= 448`. Computed on the bits, because log2 is inexact."""
    bits = amax.float().view(torch.int32)
    return (((bits + 0x1FFFFF) >> 23) - 8).clamp(0, 254).to(torch.uint8)  # 448 is 1.75 * 2**8


def e8m0_value(exponent: Tensor) -> Tensor:
    """2 ** (byte - 127) as float32."""
    return (exponent.int() << 23).clamp(min=1 << 22).view(torch.float32)


def swizzle(scales: Tensor) -> Tensor:
    """[rows, blocks] scale bytes in cuBLAS's order, padded to 128 rows and 4 columns.

    With C tiles of four columns, the byte of row r and block c is at
    `((r // 128) * C + c // 4) * 512 + (r % 32) * 16 + (r % 128 // 32) * 4 + c % 4`.
    """
    rows, columns = round_up(scales.shape[0], 128), round_up(scales.shape[1], 4)
    padded = F.pad(scales, (0, columns - scales.shape[1], 0, rows - scales.shape[0]))
    return padded.view(rows // 128, 4, 32, columns // 4, 4).transpose(1, 3).reshape(rows, columns)


def unswizzle(scales: Tensor) -> Tensor:
    """The inverse of `swizzle`, with the padding still on."""
    rows, columns = scales.shape
    return scales.view(rows // 128, columns // 4, 32, 4, 4).transpose(1, 3).reshape(rows, columns)
