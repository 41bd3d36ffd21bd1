"""The ways to run a quantized Linear, and what each needs of the machine. `dispatch` picks among them.

Each has two stages, so that Linears with the same input can share the first: it prepares the activations, and then
multiplies them by the weight.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import first_line
from ..kernels.availability import hopper_unsupported, quantizer_ops, triton_ops, triton_unsupported
from ..kernels.encoding import MX_BLOCK, e8m0_value, unswizzle
from ..kernels.gemm.scaled_mm import scaled_mm
from ..kernels.hardware import Gpu
from ..kernels.operands import E4M3, NO_EPILOGUE, NO_PROLOGUE, Epilogue, Prologue, RowOp
from ..kernels.reference import torch_ops
from ..quant.formats import Weight
from .lora import LoraBranch

_HEADROOM = 256  # a branch's `down` has values up to 1, so its product could pass float16's largest


class Call(NamedTuple):
    """`epilogue(prologue(x) @ (weight + branch).T)` for a matrix x, computed and returned in `dtype`."""

    x: Tensor
    weight: Weight
    dtype: torch.dtype
    lora: LoraBranch | None = None
    prologue: Prologue = NO_PROLOGUE
    epilogue: Epilogue = NO_EPILOGUE


class Activations(NamedTuple):
    """A Linear's input after the prologue, [M, K]: codes with one scale a row, or plain floats."""

    values: Tensor
    scale: Tensor | None

    def rows(self, rows: slice) -> "Activations":
        return Activations(self.values[rows], None if self.scale is None else self.scale[rows])


class Backend(NamedTuple):
    description: str
    unsupported_reason: Callable[[Gpu], str | None]  # decided before any launch: a wrong kernel can hang a GPU
    product: Callable[[Activations, Call], Tensor]
    code_dtype: Callable[[Weight], torch.dtype] | None = None  # None: the product takes plain floats
    kernel: str | None = None  # which of our Triton GEMMs it runs, if any
    meant_for: Callable[[Gpu], bool] = lambda gpu: gpu.is_triton_target  # passing over it elsewhere is no fallback

    def prepare(self, call: Call, out: Activations | None = None) -> Activations:
        """The first stage. It fills `out` if that is given."""
        x, weight, prologue = call.x, call.weight, call.prologue
        if self.code_dtype is not None:
            ops = triton_ops() if self.kernel else torch_ops
            codes = self.code_dtype(weight)
            return Activations(*ops.quantize_rows(x, codes, weight.format.rotation, weight.smooth, prologue, out))
        if out is None and not prologue.ops and prologue.head is None and x.dtype == call.dtype:
            return Activations(x, None)
        values = x.new_empty((len(x), weight.shape[1]), dtype=call.dtype) if out is None else out.values
        return Activations(quantizer_ops(x.device).transform_rows(x, prologue, values), None)

    def run(self, call: Call) -> Tensor:
        return self.product(self.prepare(call), call)


def _codes(weight: Weight) -> Tensor:
    codes = weight.codes
    return codes if codes.shape == weight.shape else codes[: weight.shape[0], : weight.shape[1]]


def _gemm_arguments(ops: ModuleType, activations: Activations, call: Call) -> tuple:
    """What every GEMM on codes takes, with the first half of the branch already computed."""
    epilogue = call.epilogue
    if call.lora is not None:
        epilogue = epilogue._replace(low=ops.project_down(*activations, call.lora.down), up=call.lora.up)
    return (*activations, _codes(call.weight), call.weight.scale, call.dtype, epilogue)


def _triton_gemm(kernel: str, activations: Activations, call: Call) -> Tensor:
    return triton_ops().gemm(*_gemm_arguments(triton_ops(), activations, call), kernel)


def _triton_weight_only(activations: Activations, call: Call) -> Tensor:
    return triton_ops().weight_only_gemm(*_gemm_arguments(triton_ops(), activations, call))


def _torch_gemm(activations: Activations, call: Call) -> Tensor:
    return torch_ops.gemm(*_gemm_arguments(torch_ops, activations, call))


def _torch_weight_only(activations: Activations, call: Call) -> Tensor:
    return torch_ops.weight_only_gemm(*_gemm_arguments(torch_ops, activations, call))


def _library(linear: Callable[[Tensor, Weight, Tensor | None], Tensor], activations: Activations, call: Call) -> Tensor:
    """A library's `x @ weight.T + bias`, with the smoothing before it and the rest of the epilogue after it."""
    x, weight, (bias, _, _, gate, out, residual) = activations.values, call.weight, call.epilogue
    smoothed = x if weight.smooth is None else x * weight.smooth.to(x.dtype)
    y = linear(smoothed, weight, None if bias is None else bias.to(x.dtype))
    if call.lora is not None:
        low = F.linear(x, (call.lora.plain_down(weight) / _HEADROOM).to(x.dtype))
        y.addmm_(low, (call.lora.up * _HEADROOM).to(x.dtype).T)
    ops = [] if gate is None else [RowOp("mul", operand=gate[None])]
    ops += [] if residual is None else [RowOp("add", operand=residual)]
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
    rows, columns = weight.shape
    if rows % 16 or columns % 16:  # beyond torch's fp8 product
        return _decoded(x, weight, bias)
    codes, scale = quantizer_ops(x.device).quantize_rows(x, E4M3)
    if weight.scale.dtype == torch.uint8:
        row_scale = e8m0_value(unswizzle(weight.scale)[:rows, 0])
    else:
        row_scale = weight.scale.expand(rows, 1).contiguous()
    return scaled_mm(codes, _codes(weight), scale, row_scale, "row", x.dtype, bias, fast_accumulation=True)


def _decoded(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """Decode an unrotated weight to x's dtype, and use torch's float GEMM."""
    if weight.scale.dtype == torch.uint8:
        values = quantizer_ops(x.device).dequantize_mx(weight.codes, weight.scale, x.dtype)
    else:
        values = weight.codes.view(weight.format.disk_dtype).to(x.dtype).mul_(weight.scale.reshape(-1, 1))
    return F.linear(x, values[: weight.shape[0], : weight.shape[1]], bias)


def _kitchen_int8(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    import comfy_kitchen

    group = weight.format.rotation
    return comfy_kitchen.int8_linear(
        x.contiguous(), weight.codes, weight.scale, bias, x.dtype, convrot=group > 0, convrot_groupsize=group or 256
    )


def _kitchen_unsupported(gpu: Gpu) -> str | None:
    try:
        from comfy_kitchen.registry import registry
    except ImportError as error:
        return first_line(error)
    usable = gpu.sm >= 75 and registry.is_available("cuda")
    return None if usable else f"comfy-kitchen has no CUDA back end for {gpu.arch} here"


def _needs(feature: str, what: str, then: Callable[[Gpu], str | None], gpu: Gpu) -> str | None:
    return then(gpu) if getattr(gpu, feature) else f"{gpu.arch} has no {what}"


def _never(gpu: Gpu) -> None:
    return None


def _eight_bits(weight: Weight) -> torch.dtype:
    return weight.format.code_dtype


def _sixteen_bits(weight: Weight) -> torch.dtype:
    """Block scales are applied before the product, and need bfloat16's range."""
    return torch.bfloat16 if weight.scale.dtype == torch.uint8 else torch.float16


_needs_e4m3 = partial(_needs, "has_e4m3", "fp8 tensor cores")
_tma_unsupported = partial(_needs, "has_tma", "tensor memory accelerator", triton_unsupported)


def _triton_backends(kind: str, unsupported_reason: Callable[[Gpu], str | None]) -> dict[str, Backend]:
    def backend(description: str, unsupported_reason: Callable[[Gpu], str | None], kernel: str) -> Backend:
        return Backend(description, unsupported_reason, partial(_triton_gemm, kernel), _eight_bits, kernel)

    hopper = backend(f"Triton {kind} GEMM for Hopper", hopper_unsupported, "hopper")
    tma = backend(f"Triton {kind} GEMM with TMA", _tma_unsupported, "tma")
    return {
        f"triton_{kind}_hopper": hopper._replace(meant_for=lambda gpu: gpu.sm == 90),
        f"triton_{kind}_tma": tma._replace(meant_for=lambda gpu: gpu.has_tma),
        f"triton_{kind}": backend(f"Triton {kind} GEMM", unsupported_reason, "pointer"),
    }


BACKENDS = {
    **_triton_backends("int8", triton_unsupported),
    **_triton_backends("fp8", partial(_needs_e4m3, triton_unsupported)),
    "kitchen_int8": Backend("comfy-kitchen's CUDA int8 GEMM", _kitchen_unsupported, partial(_library, _kitchen_int8)),
    "torch_int8": Backend("torch int8", _never, _torch_gemm, _eight_bits),
    "scaled_mm_blocks": Backend(
        "native MXFP8 through torch's scaled_mm",
        partial(_needs, "has_block_scales", "block-scaled tensor cores", _never),
        partial(_library, _block_scaled),
        meant_for=lambda gpu: gpu.has_block_scales,
    ),
    "scaled_mm_rows": Backend(
        "fp8 through torch's scaled_mm", partial(_needs_e4m3, _never), partial(_library, _row_scaled)
    ),
    "triton_weight_only": Backend(
        "Triton weight-only GEMM", triton_unsupported, _triton_weight_only, _sixteen_bits, "weight_only"
    ),
    "torch_weight_only": Backend("torch weight-only", _never, _torch_weight_only, lambda weight: torch.float32),
}

WEIGHT_ONLY_BACKENDS = ("triton_weight_only", "torch_weight_only")
"""They run any format, and end every format's list."""

DECODED = BACKENDS["triton_weight_only"]._replace(product=partial(_library, _decoded), code_dtype=None, kernel=None)
"""Stands in for the Triton weight-only GEMM where there are many rows: decoding the weight once then costs little."""
