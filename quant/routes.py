"""The ways to run a quantized Linear, and what each needs of the machine. `dispatch` picks among them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import torch_ops
from ..kernels.encoding import MX_BLOCK, e8m0_value, unswizzle
from ..kernels.hardware import Card
from ..kernels.operands import E4M3, NO_PROLOGUE, Epilogue, Prologue
from ..kernels.scaled_mm import scaled_mm
from .branch import Branch
from .card import first_line, hopper_refusal, quantizer_ops, triton_ops, triton_refusal
from .formats import Weight

Run = Callable[[Tensor, Weight, Branch | None, Prologue, Epilogue], Tensor]

_HEADROOM = 256  # a branch's `down` has values up to 1, so its product could pass float16's largest


class Route(NamedTuple):
    description: str
    refusal: Callable[[Card], str | None]  # decided before any launch: a wrong kernel can hang a card
    run: Run
    meant_for: Callable[[Card], bool] = lambda card: card.is_gpu  # passing over it elsewhere is no fallback


def _codes(weight: Weight) -> Tensor:
    codes = weight.codes
    return codes if codes.shape == weight.shape else codes[: weight.shape[0], : weight.shape[1]]


def _through_codes(triton: bool, kernel: str | None) -> Run:
    """Quantize the input by rows, and multiply with the GEMM of that name. None is the weight-only one."""

    def run(x: Tensor, weight: Weight, branch: Branch | None, prologue: Prologue, epilogue: Epilogue) -> Tensor:
        ops = triton_ops() if triton else torch_ops
        if kernel is not None:
            dtype = weight.format.code_dtype
        else:  # block scales are applied before the product, and need bfloat16's range
            dtype = torch.float32 if not triton else torch.bfloat16 if weight.scale.dtype == E4M3 else torch.float16
        codes, scale = ops.quantize_rows(x, dtype, weight.format.rotation, weight.smooth, prologue)
        if branch is not None:
            epilogue = epilogue._replace(low=ops.project_down(codes, scale, branch.down), up=branch.up)
        if kernel is None:
            return ops.weight_only_gemm(codes, scale, _codes(weight), weight.scale, x.dtype, epilogue)
        if triton:
            return ops.gemm(codes, scale, _codes(weight), weight.scale, x.dtype, epilogue, kernel)
        return ops.gemm(codes, scale, _codes(weight), weight.scale, x.dtype, epilogue)

    return run


def _around(product: Callable[[Tensor, Weight, Tensor | None], Tensor]) -> Run:
    """A route from a library's `x @ weight.T + bias`, with torch doing whatever comes before and after."""

    def run(x: Tensor, weight: Weight, branch: Branch | None, prologue: Prologue, epilogue: Epilogue) -> Tensor:
        if prologue is not NO_PROLOGUE:
            x = torch_ops.apply_prologue(x, prologue)
        bias = None if epilogue.bias is None else epilogue.bias.to(x.dtype)
        y = product(x if weight.smooth is None else x * weight.smooth.to(x.dtype), weight, bias)
        if branch is not None:
            epilogue = epilogue._replace(
                low=F.linear(x, (branch.plain_down(weight) / _HEADROOM).to(x.dtype)), up=branch.up * _HEADROOM
            )
        return torch_ops.apply_epilogue(y, epilogue._replace(bias=None), x.dtype)

    return run


def _block_scaled(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    codes, scale = quantizer_ops(x.device).quantize_mx(x)
    if bias is not None and len(bias) % MX_BLOCK:
        bias = F.pad(bias, (0, -len(bias) % MX_BLOCK))
    y = scaled_mm(codes, weight.codes, scale, weight.scale, "block", x.dtype, bias)
    return y[: len(x), : weight.shape[0]].contiguous()


def _row_scaled(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    rows, columns = weight.shape
    if rows % 16 or columns % 16:  # beyond torch's fp8 product
        return F.linear(x, weight._replace(smooth=None).dequantize().to(x.dtype), bias)
    codes, scale = quantizer_ops(x.device).quantize_rows(x, E4M3)
    if weight.scale.dtype == torch.uint8:
        row_scale = e8m0_value(unswizzle(weight.scale)[:rows, 0])
    else:
        row_scale = weight.scale.expand(rows, 1).contiguous()
    return scaled_mm(codes, _codes(weight), scale, row_scale, "row", x.dtype, bias, fast_accumulation=True)


def _kitchen_int8(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    import comfy_kitchen

    group = weight.format.rotation
    return comfy_kitchen.int8_linear(
        x.contiguous(), weight.codes, weight.scale, bias, x.dtype, convrot=group > 0, convrot_groupsize=group or 256
    )


def _kitchen_refusal(card: Card) -> str | None:
    try:
        from comfy_kitchen.registry import registry
    except ImportError as error:
        return first_line(error)
    usable = card.sm >= 75 and registry.is_available("cuda")
    return None if usable else f"comfy-kitchen has no CUDA back end for {card.arch} here"


def _needs(feature: str, what: str, then: Callable[[Card], str | None], card: Card) -> str | None:
    return then(card) if getattr(card, feature) else f"{card.arch} has no {what}"


def _never(card: Card) -> None:
    return None


_needs_e4m3 = partial(_needs, "has_e4m3", "fp8 tensor cores")
_tma_refusal = partial(_needs, "has_tma", "tensor memory accelerator", triton_refusal)


def _triton_routes(kind: str, refusal: Callable[[Card], str | None]) -> dict[str, Route]:
    return {
        f"triton_{kind}_hopper": Route(
            f"Triton {kind} GEMM for Hopper", hopper_refusal, _through_codes(True, "hopper"), lambda card: card.sm == 90
        ),
        f"triton_{kind}_tma": Route(
            f"Triton {kind} GEMM with TMA", _tma_refusal, _through_codes(True, "tma"), lambda card: card.has_tma
        ),
        f"triton_{kind}": Route(f"Triton {kind} GEMM", refusal, _through_codes(True, "pointer")),
    }


ROUTES = {
    **_triton_routes("int8", triton_refusal),
    **_triton_routes("fp8", partial(_needs_e4m3, triton_refusal)),
    "kitchen_int8": Route("comfy-kitchen's CUDA int8 GEMM", _kitchen_refusal, _around(_kitchen_int8)),
    "torch_int8": Route("torch int8", _never, _through_codes(False, "torch")),
    "scaled_mm_blocks": Route(
        "native MXFP8 through torch's scaled_mm",
        partial(_needs, "has_block_scales", "block-scaled tensor cores", _never),
        _around(_block_scaled),
        lambda card: card.has_block_scales,
    ),
    "scaled_mm_rows": Route("fp8 through torch's scaled_mm", partial(_needs_e4m3, _never), _around(_row_scaled)),
    "triton_weight_only": Route("Triton weight-only GEMM", triton_refusal, _through_codes(True, None)),
    "torch_weight_only": Route("torch weight-only", _never, _through_codes(False, None)),
}

WEIGHT_ONLY_ROUTES = ("triton_weight_only", "torch_weight_only")
"""They run any format, and end every format's list."""
