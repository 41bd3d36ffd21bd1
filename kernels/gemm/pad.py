"""Widen a matrix of codes with zeros, so that the fast GEMMs, which read 16 bytes at a time, can take it."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..encoding import round_up
from ..launch import launch


@dataclass(frozen=True)
class Spec:
    width: int
    stride: int
    padded: int
    block: int


@triton.jit
def octavo_pad_columns(codes: tl.tensor, out: tl.tensor, S: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * S.block + tl.arange(0, S.block)
    values = tl.load(codes + row * S.stride + columns, columns < S.width, 0)
    tl.store(out + row * S.padded + columns, values, columns < S.padded)


def pad_columns(codes: Tensor) -> Tensor:
    """A copy of int8 or e4m3 codes [M, K] with dense rows, whose width is a multiple of 16."""
    rows, width = codes.shape
    spec = Spec(width, codes.stride(0), round_up(width, 16), block=1024)
    out = codes.new_empty((rows, spec.padded), dtype=torch.uint8)
    grid = (rows, triton.cdiv(spec.padded, spec.block))
    launch(octavo_pad_columns, codes.device, grid, codes.view(torch.uint8), out, spec=spec, num_warps=4)
    return out.view(codes.dtype)
