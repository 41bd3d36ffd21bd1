"""A Linear with an activation before it and a gated residual after it, as newer ComfyUI releases ask for it."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from ..errors import first_line, is_out_of_memory, warn_once
from ..kernels.availability import quantizer_ops
from ..kernels.operands import Epilogue, Prologue, RowOp
from ..quant.formats import Weight
from .call import Call
from .dispatch import dispatcher_for
from .linear import multiply
from .lora import Lora
from .products import kitchen_linear

INPUT_ACTS = (None, "gelu_tanh", "swiglu", "situ", "rms_norm")
"""ComfyUI's names for the activations."""


def _soft_limit(limit: float) -> tuple[RowOp, ...]:
    """`limit * tanh(x / limit)` as row operations."""
    return RowOp("mul", 1 / limit), RowOp("tanh"), RowOp("mul", limit)


def _prologue(x: Tensor, act: str | None, gain: Tensor | None, eps: float) -> tuple[Tensor, tuple[RowOp, ...]]:
    """Express the activation `act` of x [M, width] as a prologue's input, x or half of it, and its operations."""
    if act == "swiglu":
        gate, up = x.chunk(2, dim=1)
        return gate, (RowOp("silu"), RowOp("mul", operand=up))
    if act == "situ":
        hidden, gate = x.chunk(2, dim=1)
        limited_gate = RowOp("mul", operand=gate, through=_soft_limit(4))
        sigmoid_gate = RowOp("mul", operand=gate, through=(RowOp("sigmoid"),))
        return hidden, (*_soft_limit(25), limited_gate, sigmoid_gate)
    if act == "rms_norm":
        norm = RowOp("rms_norm", eps)
        if gain is None:
            return x, (norm,)
        return x, (norm, RowOp("mul", operand=gain.reshape(1, -1)))
    if act is None:
        return x, ()
    return x, (RowOp(act),)


def _broadcast_mul(scale: Tensor, shape: tuple[int, ...]) -> RowOp:
    """A `RowOp` that multiplies by `scale`, broadcast to `shape`. Adjacent rows that share values form one group."""
    scale, period = scale.expand(shape), 1
    while scale.dim() > 1 and (scale.stride(-2) == 0 or scale.shape[-2] == 1):
        period *= scale.shape[-2]
        scale = scale.select(-2, 0)
    return RowOp("mul", operand=scale.reshape(-1, shape[-1]), period=period)


@functools.cache
def _kitchen_fuses() -> bool:
    """Whether comfy-kitchen's int8 Linear takes these operations itself, which beats doing them in torch."""
    import comfy_kitchen

    return "residual" in inspect.signature(comfy_kitchen.int8_linear).parameters


def activated_linear(
    x: Tensor,
    weight: Weight,
    weight_only: bool,
    lora: Lora | None,
    bias: Tensor | None,
    act: str | None,
    gain: Tensor | None,
    eps: float,
    residual: Tensor | None,
    residual_scale: Tensor | None,
) -> Tensor:
    """`residual + residual_scale * linear(act(x))`, as a new tensor [..., N] for a weight [N, K].

    x is [..., K], or [..., 2 * K] for "swiglu" and "situ". `act` is one of `INPUT_ACTS`; `gain` [K] and `eps` belong to
    "rms_norm". `residual` and `residual_scale` broadcast with the output, and are ignored unless both are given.
    """
    shape, dispatcher = (*x.shape[:-1], weight.shape[0]), dispatcher_for(x.device)
    is_plain = lora is None and weight.smooth is None and x.numel()
    if is_plain and dispatcher.runs_stock_kernel(weight.format, weight_only) and _kitchen_fuses():
        fused: dict[str, Any] = {"input_act": act, "input_act_weight": gain, "input_act_eps": eps}
        if residual is not None and residual_scale is not None:
            fused |= {"residual": residual, "residual_scale": residual_scale}
        dispatcher.warn_of_fallback(weight.format, weight_only)
        try:
            return kitchen_linear(x, weight, bias, **fused)
        except Exception as error:  # the path below finds out whether the kernel or the call is at fault
            if is_out_of_memory(error):
                raise
            warn_once(f"an activation runs apart from comfy-kitchen's int8 Linear, which failed ({first_line(error)}).")

    def run() -> Tensor:
        rows, ops = _prologue(x.reshape(-1, x.shape[-1]), act, gain, eps)
        call = Call(rows, weight, x.dtype, lora, Prologue(ops), Epilogue(bias))
        if residual is None or residual_scale is None:
            return multiply(call, weight_only).view(shape)
        if residual.shape != shape or not residual.dtype == residual_scale.dtype == x.dtype or not len(rows):
            return torch.addcmul(residual, multiply(call, weight_only).view(shape), residual_scale)
        gate = _broadcast_mul(residual_scale, shape)
        stream = residual.reshape(-1, shape[-1])
        # The GEMM's epilogue takes only a gate that every row shares. Any other needs a second pass.
        if gate.operand is not None and len(gate.operand) == 1 and stream.stride(1) == 1:
            epilogue = Epilogue(bias, gate=gate.operand[0], residual=stream)
            return multiply(call._replace(epilogue=epilogue), weight_only).view(shape)
        y = multiply(call, weight_only)
        gate_and_add = Prologue((gate, RowOp("add", operand=stream)))
        return quantizer_ops(x.device).transform_rows(y, gate_and_add, y).view(shape)

    operands = (x, weight.codes, weight.scale, weight.smooth, bias, gain, residual, residual_scale, *(lora or ()))
    return dispatcher.replayed((weight.format, weight.shape, weight_only, act, eps), operands, run)
