"""A Linear with a quantized weight, on any device."""

import torch
from torch import Tensor

from ..kernels.operands import NO_EPILOGUE, NO_PROLOGUE, Epilogue, Prologue
from ..kernels.replay import replayed
from .branch import Branch
from .dispatch import restore, route_for, step_down
from .formats import Weight

FEW_ROWS = 16
"""Up to here reading the weight is all the cost, so quantizing the activations would lose accuracy for nothing."""


def multiply(
    x: Tensor,
    weight: Weight,
    weight_only: bool = False,
    branch: Branch | None = None,
    prologue: Prologue = NO_PROLOGUE,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Tensor:
    """`epilogue(prologue(x) @ (weight + branch).T)` for a matrix x, in x's dtype."""
    rows, width = x.shape
    if width + (0 if prologue.head is None else prologue.head.shape[1]) != weight.shape[1]:
        raise ValueError(f"An input {width} wide cannot go into a Linear of {weight.shape[1]} input features.")
    if epilogue.bias is not None and epilogue.bias.shape != weight.shape[:1]:
        raise ValueError(f"A bias of shape {tuple(epilogue.bias.shape)} does not fit {weight.shape[0]} outputs.")
    if weight.codes.device != x.device:
        raise ValueError(f"The input is on {x.device}, and the Linear's weight on {weight.codes.device}.")
    if rows == 0:
        return x.new_empty((0, weight.shape[0]))
    blamed: list[str] = []
    while True:
        name, route = route_for(x, weight, weight_only or rows <= FEW_ROWS)
        try:
            return route.run(x, weight, branch, prologue, epilogue)
        except Exception as error:  # another tile or prologue is another compilation, which may fail
            try:
                step_down(name, x.device, error)
            except Exception:
                restore(blamed, x.device)
                raise
            if epilogue.accumulate:  # some rows may have been added already
                raise RuntimeError("One of Octavo's kernels failed, and is now switched off. Run again.") from error
            blamed.append(name)


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    weight_only: bool = False,
    branch: Branch | None = None,
) -> Tensor:
    """`F.linear` with a quantized weight. With a gradient to carry, it is `F.linear` on the dequantized one."""
    if x.requires_grad and torch.is_grad_enabled():
        return torch.nn.functional.linear(x, dense(weight, branch).to(x.dtype), bias)
    if not x.is_contiguous() and x.dim() > 2:
        x = x.contiguous()

    def run() -> Tensor:
        y = multiply(x.reshape(-1, x.shape[-1]), weight, weight_only, branch, NO_PROLOGUE, Epilogue(bias))
        return y.view(*x.shape[:-1], weight.shape[0])

    format, codes, scale, shape, smooth = weight
    return replayed((format, shape, weight_only), (x, codes, scale, smooth, bias, *(branch or ())), run)


def dense(weight: Weight, branch: Branch | None) -> Tensor:
    """The float32 matrix that a weight and its branch amount to."""
    values = weight.dequantize()
    if branch is None:
        return values
    branch = branch.to(values.device)
    return torch.addmm(values, branch.up.float(), branch.plain_down(weight))
