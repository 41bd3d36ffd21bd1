"""A Linear with an activation before it and a gated residual after it, as newer ComfyUI releases ask for it."""

import functools
import inspect
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.allocation import lasting_allocations
from ..kernels.hardware import is_capturing
from ..kernels.operands import Epilogue, Prologue, RowOp
from ..quant.formats import Weight
from ..system.availability import quantizer_ops
from ..system.device import device_state
from .accuracy import require_close
from .backends import BACKENDS, WEIGHT_ONLY_BACKENDS
from .call import Call
from .dispatch import FEW_ROWS, runs_stock_kernel, warn_of_fallback
from .linear import multiply
from .lora import Lora
from .passes import run_pass
from .products import kitchen_linear
from .replay import replayed

INPUT_ACTS = (None, "gelu_tanh", "swiglu", "situ", "rms_norm")
"""ComfyUI's names for the activations."""

_KITCHEN_FUSED = "kitchen_fused"  # among the device's checks and failures
_PROBE_ROWS = 512
_TOLERANCE = 0.04  # as for any int8 back end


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


class _KitchenCall(NamedTuple):
    """A call of comfy-kitchen's int8 Linear with what it fuses. The last two are both given, or neither."""

    x: Tensor
    weight: Weight
    bias: Tensor | None
    act: str | None
    gain: Tensor | None
    eps: float
    residual: Tensor | None = None
    residual_scale: Tensor | None = None

    def run(self) -> Tensor:
        fused = {"input_act": self.act, "input_act_weight": self.gain, "input_act_eps": self.eps}
        if self.residual is not None:
            fused |= {"residual": self.residual, "residual_scale": self.residual_scale}
        return kitchen_linear(self.x, self.weight, self.bias, **fused)

    def truth(self) -> Tensor:
        rows, ops = _prologue(self.x.reshape(-1, self.x.shape[-1]), self.act, self.gain, self.eps)
        call = Call(rows, self.weight, torch.float32, None, Prologue(ops), Epilogue(self.bias))
        y = BACKENDS[WEIGHT_ONLY_BACKENDS[-1]].run(call).view(*self.x.shape[:-1], -1)
        if self.residual is None or self.residual_scale is None:
            return y
        return y * self.residual_scale + self.residual

    def variant(self) -> Hashable:
        """Calls of one variant need one check."""
        tensors = (self.x, self.bias, self.gain, self.residual, self.residual_scale)
        kinds = tuple(None if tensor is None else (tensor.dtype, tensor.dim()) for tensor in tensors)
        has_few_rows = self.x.numel() <= FEW_ROWS * self.x.shape[-1]
        return self.weight.format, self.weight.shape, self.act, self.eps, kinds, has_few_rows

    @lasting_allocations()
    def check(self) -> None:
        """Raise if it fails or is wrong on a call like this, in which every operand matters enough to show a fault."""
        x, weight, generator = self.x, self.weight, torch.Generator(self.x.device).manual_seed(0)
        rows = (*[1] * (x.dim() - 2), min(x.numel() // x.shape[-1], _PROBE_ROWS))

        def normal(like: Tensor | None, size: float, shape: tuple[int, ...] = ()) -> Tensor | None:
            return None if like is None else like.new_empty(shape or like.shape).normal_(0, size, generator=generator)

        def near_one(like: Tensor | None) -> Tensor | None:
            return None if like is None else torch.empty_like(like).uniform_(0.5, 1.5, generator=generator)

        x = x.new_empty((*rows, x.shape[-1])).normal_(0, 2, generator=generator)  # not 1, or a norm would do nothing
        probe = _KitchenCall(x, weight, None, self.act, near_one(self.gain), self.eps)
        size = probe.truth().square().mean().sqrt().item()
        if not 1e-3 < size < 1e3:  # beyond float16, or NaN: this weight would prove nothing
            values = torch.randn(weight.shape, generator=generator, device=x.device) * weight.shape[1] ** -0.5
            probe, size = probe._replace(weight=weight.format.example(values)), 1.0
        residual, scale = normal(self.residual, size, (*rows, weight.shape[0])), near_one(self.residual_scale)
        probe = probe._replace(bias=normal(self.bias, size), residual=residual, residual_scale=scale)
        truth = probe.truth()
        require_close(probe.run(), truth, _TOLERANCE)


def _through_kitchen(call: _KitchenCall, residual: Tensor | None, scale: Tensor | None) -> Tensor:
    """It fuses a residual of the output's shape with one scale a channel. Any other is added afterwards."""
    if residual is not None and scale is not None:
        width = call.weight.shape[0]
        if residual.shape != (*call.x.shape[:-1], width) or scale.shape[-1:] != (width,) or scale.numel() != width:
            return torch.addcmul(residual, _through_kitchen(call, None, None), scale)
        call = call._replace(residual=residual, residual_scale=scale)
    if not is_capturing(call.x.device):
        device_state(call.x.device).check_once(_KITCHEN_FUSED, call.variant(), call.check)
    return call.run()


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
    shape, device = (*x.shape[:-1], weight.shape[0]), x.device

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
        run_pass(quantizer_ops(x.device), ("gate and add", y.dtype, shape[-1]), y, gate_and_add, y)
        return y.view(shape)

    operands = (x, weight.codes, weight.scale, weight.smooth, bias, gain, residual, residual_scale, *(lora or ()))
    key = (weight.format, weight.shape, weight_only, act, eps)
    is_plain = lora is None and weight.smooth is None and x.numel()
    if not (is_plain and runs_stock_kernel(device, weight.format, weight_only) and _kitchen_fuses()):
        return replayed(device, key, operands, run)
    warn_of_fallback(device, weight.format, weight_only)
    return device_state(device).failures.attempt(
        _KITCHEN_FUSED,
        lambda: _through_kitchen(_KitchenCall(x, weight, bias, act, gain, eps), residual, residual_scale),
        lambda: replayed(device, key, operands, run),
        "an activation runs apart from comfy-kitchen's int8 Linear, which failed",
    )
