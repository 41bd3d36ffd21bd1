"""One call of a quantized Linear, and its input once that is ready for the product."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.operands import NO_EPILOGUE, NO_PROLOGUE, Epilogue, Prologue
from ..quant.formats import Weight
from .lora import Lora


def _end(matrix: Tensor) -> int:
    """The address after a matrix's last element."""
    last = sum((size - 1) * stride for size, stride in zip(matrix.shape, matrix.stride(), strict=True))
    return matrix.data_ptr() + (last + 1) * matrix.element_size()


class Call(NamedTuple):
    """`epilogue(prologue(x) @ (weight + lora).T)` for a matrix x [M, K], computed and returned in `dtype`."""

    x: Tensor
    weight: Weight
    dtype: torch.dtype
    lora: Lora | None = None
    prologue: Prologue = NO_PROLOGUE
    epilogue: Epilogue = NO_EPILOGUE

    @property
    def overwrites_its_input(self) -> bool:
        """Whether the output may lie where x or an operand of the prologue does."""
        out, inputs = self.epilogue.out, (self.x, *(op.operand for op in self.prologue.ops))
        if out is None or out.is_meta:
            return False
        return any(each.data_ptr() < _end(out) and out.data_ptr() < _end(each) for each in inputs if each is not None)


class Activations(NamedTuple):
    """A Linear's input after the prologue, [M, K]: codes with one scale a row, or plain floats."""

    values: Tensor
    scale: Tensor | None

    def rows(self, rows: slice) -> "Activations":
        return Activations(self.values[rows], None if self.scale is None else self.scale[rows])
