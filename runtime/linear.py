"""A Linear with a quantized weight, on any device."""

import functools

import torch
from torch import Tensor

from ..kernels.operands import Epilogue
from ..quant.formats import Weight
from .call import Call
from .dispatch import backend_for, fall_back
from .lora import Lora
from .replay import replayed


def multiply(call: Call, weight_only: bool = False) -> Tensor:
    """Run one call on the best back end that works."""
    x, weight, epilogue = call.x, call.weight, call.epilogue
    if (width := call.prologue.width(x)) != weight.shape[1]:
        raise ValueError(f"An input {width} wide cannot go into a Linear of {weight.shape[1]} input features.")
    if epilogue.bias is not None and epilogue.bias.shape != weight.shape[:1]:
        raise ValueError(f"A bias of shape {tuple(epilogue.bias.shape)} does not fit {weight.shape[0]} outputs.")
    if call.lora is not None and (len(call.lora.up), call.lora.down.shape[1]) != weight.shape:
        raise ValueError(f"The LoRA's factors do not fit a weight of shape {weight.shape}.")
    if weight.codes.device != x.device:
        raise ValueError(f"The input is on {x.device}, and the Linear's weight on {weight.codes.device}.")
    if len(x) == 0:
        return x.new_empty((0, weight.shape[0]), dtype=call.dtype)
    name, backend = backend_for(call, weight_only, len(x))
    try:
        return backend.run(call)
    except Exception as error:
        in_place = epilogue.out is not None and epilogue.out is epilogue.residual
        return fall_back(x.device, name, error, functools.partial(multiply, call, weight_only), in_place)


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    weight_only: bool = False,
    lora: Lora | None = None,
) -> Tensor:
    """`F.linear` with a quantized weight. With a gradient to carry, it is `F.linear` on the dequantized one."""
    if x.requires_grad and torch.is_grad_enabled():
        return torch.nn.functional.linear(x, dense(weight, lora).to(x.dtype), bias)
    if not x.is_contiguous() and x.dim() > 2:
        x = x.contiguous()

    def run() -> Tensor:
        call = Call(x.reshape(-1, x.shape[-1]), weight, x.dtype, lora, epilogue=Epilogue(bias))
        return multiply(call, weight_only).view(*x.shape[:-1], weight.shape[0])

    format, codes, scale, shape, smooth = weight
    tensors = (x, codes, scale, smooth, bias, *(lora or ()))
    return replayed(x.device, (format, shape, weight_only), tensors, run)


def dense(weight: Weight, lora: Lora | None) -> Tensor:
    """The float32 matrix that a weight and its LoRA amount to."""
    values = weight.dequantize()
    if lora is None:
        return values
    return torch.addmm(values, *lora.to(values.device).plain(weight))
