"""The matrix product of each back end. All take prepared activations [M, K] and a call, and return [M, N]."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.encoding import MX_BLOCK
from ..kernels.gemm.scaled_mm import scaled_mm
from ..kernels.hardware import gpu_of
from ..kernels.operands import CODE_MAX, E4M3, NO_PROLOGUE, SMALLEST_AMAX, Epilogue, Prologue, RowOp, StoredWeight
from ..kernels.reference import torch_ops
from ..quant.formats import Int8, Weight
from ..system.availability import quantizer_ops, triton_ops
from .call import Activations, Call
from .replay import replayed
from .requirements import kitchen_cuda

_HEADROOM = 256  # a LoRA's `down` has values up to 1, so its product could pass float16's largest


def _unpadded(codes: Tensor, weight: Weight) -> Tensor:
    return codes if codes.shape == weight.shape else codes[: weight.shape[0], : weight.shape[1]]


# Our own GEMMs, which take codes and do the whole epilogue


def _with_lora(ops: ModuleType, activations: Activations, call: Call) -> Epilogue:
    """The call's epilogue, with the first half of its LoRA computed."""
    if call.lora is None:
        return call.epilogue
    low, low_scale = ops.project_down(*activations, call.lora.down)
    return call.epilogue._replace(low=low, low_scale=low_scale, up=call.lora.up, up_scale=call.lora.up_scale)


def gemm_arguments(ops: ModuleType, activations: Activations, call: Call) -> tuple:
    """What each of our 8-bit GEMMs takes."""
    epilogue = _with_lora(ops, activations, call)
    return (*activations, *call.weight.format.operands(call.weight, ops), call.dtype, epilogue)


def _weight_only_arguments(ops: ModuleType, activations: Activations, call: Call) -> tuple:
    format, for_lora = call.weight.format, activations
    if call.lora is not None and format.weight_only_rotation != format.rotation:  # the LoRA is rotated all the same
        values, scale = activations
        assert scale is not None, "weight-only GEMMs take scaled activations"
        unscale = Prologue((RowOp("mul", operand=scale[:, None]),))
        for_lora = Activations(*ops.quantize_rows(values, values.dtype, format.rotation, prologue=unscale))
    return (*activations, *format.weight_only_operands(call.weight, ops), call.dtype, _with_lora(ops, for_lora, call))


def triton_gemm(kernel: str, activations: Activations, call: Call) -> Tensor:
    return triton_ops().gemm(*gemm_arguments(triton_ops(), activations, call), kernel)


def weight_only_gemm(activations: Activations, call: Call) -> Tensor:
    return triton_ops().weight_only_gemm(*_weight_only_arguments(triton_ops(), activations, call))


def reference_gemm(activations: Activations, call: Call) -> Tensor:
    return torch_ops.gemm(*gemm_arguments(torch_ops, activations, call))


def reference_weight_only_gemm(activations: Activations, call: Call) -> Tensor:
    return torch_ops.weight_only_gemm(*_weight_only_arguments(torch_ops, activations, call))


# Our GEMV, which takes floats and can do the prologue too


def fused_gemv(call: Call) -> Tensor:
    """The whole call in one launch, after another for the first half of a LoRA."""
    x, weight, lora, epilogue, gemv = call.x, call.weight, call.lora, call.epilogue, triton_ops().gemv
    if lora is not None:
        factor = lora.down if lora.down.dtype == torch.int8 else lora.down.half()
        down = StoredWeight("plain", factor, (len(factor), weight.shape[1]), rotation=weight.format.rotation)
        low = gemv(x, down, torch.float32, weight.smooth, call.prologue)
        epilogue = epilogue._replace(low=low, up=lora.up, up_scale=lora.up_scale)
    return gemv(x, weight.format.stored(weight), call.dtype, weight.smooth, call.prologue, epilogue)


def gemv(activations: Activations, call: Call) -> Tensor:
    return fused_gemv(call._replace(x=activations.values, prologue=NO_PROLOGUE))


# Libraries' GEMMs, which take floats and add only the bias


def _library_gemm_with_epilogue(
    linear: Callable[[Tensor, Weight, Tensor | None], Tensor], x: Tensor, call: Call
) -> Tensor:
    """A library's `x @ weight.T + bias`, with the smoothing before it and the rest of the epilogue after it."""
    weight, epilogue, out = call.weight, call.epilogue, call.epilogue.out
    smoothed = x if weight.smooth is None else x * weight.smooth.to(x.dtype)
    y = linear(smoothed, weight, None if epilogue.bias is None else epilogue.bias.to(x.dtype))
    if call.lora is not None:
        up, down = call.lora.plain(weight)
        y.addmm_(F.linear(x, (down / _HEADROOM).to(x.dtype)), (up * _HEADROOM).to(x.dtype).T)
    ops = [] if epilogue.gate is None else [RowOp("mul", operand=epilogue.gate[None])]
    ops += [] if epilogue.residual is None else [RowOp("add", operand=epilogue.residual)]
    if not ops and out is None:
        return y
    return quantizer_ops(x.device).transform_rows(y, Prologue(tuple(ops)), y if out is None else out)


def _block_scaled(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    codes, scale = quantizer_ops(x.device).quantize_mx(x)
    if bias is not None and len(bias) % MX_BLOCK:
        bias = F.pad(bias, (0, -len(bias) % MX_BLOCK))
    y = scaled_mm(codes, weight.codes, scale, weight.scale, "block", x.dtype, bias)
    return y[: len(x), : weight.shape[0]].contiguous()


def _row_scaled(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    if weight.shape[0] % 16 or weight.shape[1] % 16:  # beyond torch's fp8 product
        return _decoded(x, weight, bias)
    import comfy_kitchen

    # This runs where Triton does not, and torch has no fused quantizer. Stock's has one scale, which e4m3 can afford.
    scale = torch.linalg.vector_norm(x, torch.inf).float().clamp_(min=SMALLEST_AMAX).div_(CODE_MAX[E4M3])
    codes, weight_codes = comfy_kitchen.quantize_per_tensor_fp8(x.contiguous(), scale), _unpadded(weight.codes, weight)
    if weight.format.scale_kind == "tensor":
        return scaled_mm(codes, weight_codes, scale, weight.scale, "tensor", x.dtype, bias, fast_accumulation=True)
    scale, weight_scale = scale.repeat(len(x)), weight.format.scales(weight).contiguous()
    return scaled_mm(codes, weight_codes, scale, weight_scale, "row", x.dtype, bias, fast_accumulation=True)


def _decoded(x: Tensor, weight: Weight, bias: Tensor | None, ops: ModuleType | None = None) -> Tensor:
    format, codes, scale = weight.format, weight.codes, weight.scale

    def decode() -> Tensor:
        unpacked = format.unpack(weight, ops or quantizer_ops(x.device)) if format.unpacks_exactly else weight
        return unpacked.format.decode(unpacked.codes, unpacked.scale, x.dtype, ops)

    # Torch's GEMM keeps the whole call from being replayed, but the launches that decode its weight can be.
    values = replayed(x.device, ("decode", format, x.dtype, ops), (codes, scale), decode)
    return F.linear(x, _unpadded(values, weight), bias)


def _kitchen_decoded(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """Stock ComfyUI's own int8 weight-only Linear."""
    from comfy_kitchen.tensor import TensorWiseINT8Layout as Layout

    group = weight.format.rotation
    params = Layout.Params(weight.scale, x.dtype, weight.shape, convrot=group > 0, convrot_groupsize=group or 256)
    return F.linear(x, Layout.dequantize(weight.codes, params), bias)


def kitchen_linear(x: Tensor, weight: Weight, bias: Tensor | None, **fused: Any) -> Tensor:
    """Stock ComfyUI's own int8 Linear. `fused` are its arguments for an activation and a residual."""
    import comfy_kitchen

    weight = weight.format.unpack(weight, torch_ops)
    group = weight.format.rotation
    return comfy_kitchen.int8_linear(
        x.contiguous(), weight.codes, weight.scale, bias, x.dtype, group > 0, group or 256, **fused
    )


def block_scaled_mm(activations: Activations, call: Call) -> Tensor:
    """MXFP8 on Blackwell's block-scaled tensor cores."""
    return _library_gemm_with_epilogue(_block_scaled, activations.values, call)


def row_scaled_mm(activations: Activations, call: Call) -> Tensor:
    """e4m3 with one scale for the weight or one a row, through torch."""
    return _library_gemm_with_epilogue(_row_scaled, activations.values, call)


def decoded_gemm(activations: Activations, call: Call) -> Tensor:
    """Decode the weight once, and use torch's float GEMM."""
    return _library_gemm_with_epilogue(_decoded, activations.values, call)


def reference_decoded_gemm(activations: Activations, call: Call) -> Tensor:
    """The same, without Triton. comfy-kitchen decodes int8 in one pass, where torch takes several."""
    if isinstance(call.weight.format, Int8) and kitchen_cuda(gpu_of(call.x.device)) is None:
        return _library_gemm_with_epilogue(_kitchen_decoded, activations.values, call)
    return _library_gemm_with_epilogue(partial(_decoded, ops=torch_ops), activations.values, call)


def kitchen_int8_gemm(activations: Activations, call: Call) -> Tensor:
    """comfy-kitchen's int8 Linear, which quantizes and rotates the activations itself."""
    return _library_gemm_with_epilogue(kitchen_linear, activations.values, call)
