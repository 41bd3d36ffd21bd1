"""One call of a quantized Linear, and its input once that is ready for the product."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.operands import NO_EPILOGUE, NO_PROLOGUE, Epilogue, Prologue
from ..quant.formats import Weight
from .lora import Lora


class Call(NamedTuple):
    """`epilogue(prologue(x) @ (weight + lora).T)` for a matrix x [M, K], computed and returned in `dtype`."""

    x: Tensor
    weight: Weight
    dtype: torch.dtype
    lora: Lora | None = None
    prologue: Prologue = NO_PROLOGUE
    epilogue: Epilogue = NO_EPILOGUE


class Activations(NamedTuple):
    """A Linear's input after the prologue, [M, K]: codes with one scale a row, or plain floats."""

    values: Tensor
    scale: Tensor | None

    def rows(self, rows: slice) -> "Activations":
        return Activations(self.values[rows], None if self.scale is None else self.scale[rows])
