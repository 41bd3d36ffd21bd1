"""The back ends: each way to run a quantized Linear, and what it needs of the device. `dispatch` picks among them.

A back end has two stages, so that Linears with the same input can share the first: it prepares the activations, and
then multiplies them by the weight.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..kernels.hardware import Gpu
from ..kernels.reference import torch_ops
from ..quant.formats import Format
from ..system.availability import quantizer_ops, triton_ops
from . import products, rivals
from .call import Activations, Call
from .requirements import block_scales, fp8, hopper, kitchen, kitchen_cuda, mma_sync, tma, triton

_ARCHITECTURES = (hopper, tma, mma_sync, block_scales)  # no warning if a back end is skipped only for lack of these


class Backend(NamedTuple):
    description: str
    needs: tuple[Callable[[Gpu], str | None], ...]
    activations: Literal["8-bit", "16-bit", "float32", "plain"]
    """What the product takes: codes of that width with a scale a row, or the plain floats."""
    product: Callable[[Activations, Call], Tensor]
    kernel: str | None = None
    """Which of our Triton GEMMs the product launches, if any."""
    fused: Callable[[Call], Tensor] | None = None
    """Both stages in one kernel, for a call that has no head and does not overwrite its input."""

    def unsupported_reason(self, gpu: Gpu) -> str | None:
        return next(filter(None, (need(gpu) for need in self.needs)), None)

    def is_meant_for(self, gpu: Gpu) -> bool:
        """Whether the device is of a kind that should run it, so that passing over it is a fallback."""
        return gpu.is_triton_target and not any(need(gpu) for need in self.needs if need in _ARCHITECTURES)

    def code_dtype(self, format: Format) -> torch.dtype | None:
        """The dtype of the activations' codes for a weight of this format; None for plain floats."""
        match self.activations:
            case "8-bit":
                return format.code_dtype
            case "16-bit":  # block scales are applied before the product, and need bfloat16's range
                return torch.bfloat16 if format.scale_kind == "mx" else torch.float16
            case "float32":
                return torch.float32
        return None

    def rotation(self, format: Format) -> int:
        """The group that those codes are rotated in."""
        return format.rotation if self.activations == "8-bit" else format.weight_only_rotation

    def prepare(self, call: Call, out: Activations | None = None) -> Activations:
        """The first stage: the prologue and, for codes, smoothing, rotation and quantization. It fills `out` if given."""
        x, weight, prologue = call.x, call.weight, call.prologue
        if (dtype := self.code_dtype(weight.format)) is not None:
            ops = triton_ops() if triton in self.needs else torch_ops
            group = self.rotation(weight.format)
            return Activations(*ops.quantize_rows(x, dtype, group, weight.smooth, prologue, out))
        is_ready = not prologue.ops and prologue.head is None and x.dtype == call.dtype
        if out is None and is_ready and not (self.fused and call.overwrites_its_input):
            return Activations(x, None)
        values = x.new_empty((len(x), weight.shape[1]), dtype=call.dtype) if out is None else out.values
        return Activations(quantizer_ops(x.device).transform_rows(x, prologue, values), None)

    def run(self, call: Call) -> Tensor:
        """Both stages."""
        if self.fused is not None and call.prologue.head is None and not call.overwrites_its_input:
            return self.fused(call)
        return self.product(self.prepare(call), call)


def _triton_gemm(description: str, needs: tuple[Callable[[Gpu], str | None], ...], kernel: str) -> Backend:
    return Backend(description, needs, "8-bit", partial(products.triton_gemm, kernel), kernel)


# The names are public: OCTAVO_SKIP_ROUTES takes them. Each format lists those that run it, best first.
# Those from `rivals` are in no list: they run only where they win a race.
# fmt: off
BACKENDS = {
    "triton_int8_hopper": _triton_gemm("Triton int8 GEMM for Hopper", (hopper, triton), "hopper"),
    "triton_int8_tma":    _triton_gemm("Triton int8 GEMM with TMA", (tma, triton), "tma"),
    "triton_int8_mma":    _triton_gemm("Triton int8 GEMM with mma.sync", (mma_sync, triton), "mma"),
    "triton_int8":        _triton_gemm("Triton int8 GEMM", (triton,), "pointer"),
    "triton_fp8_hopper":  _triton_gemm("Triton fp8 GEMM for Hopper", (hopper, triton), "hopper"),
    "triton_fp8_tma":     _triton_gemm("Triton fp8 GEMM with TMA", (tma, triton), "tma"),
    "triton_fp8_mma":     _triton_gemm("Triton fp8 GEMM with mma.sync", (mma_sync, fp8, triton), "mma"),
    "triton_fp8":         _triton_gemm("Triton fp8 GEMM", (fp8, triton), "pointer"),
    "kitchen_gemm":       Backend("comfy-kitchen's CUDA int8 GEMM", (kitchen_cuda, triton), "8-bit", rivals.kitchen_gemm),
    "cublas_int8":        Backend("torch's int8 GEMM", (triton,), "8-bit", rivals.cublas_gemm),
    "scaled_mm_codes":    Backend("torch's fp8 GEMM", (fp8, triton), "8-bit", rivals.scaled_mm_gemm),
    "kitchen_int8":       Backend("comfy-kitchen's int8 Linear", (kitchen,), "plain", products.kitchen_int8_gemm),
    "torch_int8":         Backend("torch int8", (), "8-bit", products.reference_gemm),
    "scaled_mm_blocks":   Backend("native MXFP8 through torch's scaled_mm, unfused", (block_scales,), "plain", products.block_scaled_mm),
    "scaled_mm_rows":     Backend("fp8 through torch's scaled_mm", (fp8, kitchen), "plain", products.row_scaled_mm),
    "triton_gemv":        Backend("Triton GEMV", (triton,), "plain", products.gemv, "gemv", products.fused_gemv),
    "triton_weight_only": Backend("Triton weight-only GEMM", (triton,), "16-bit", products.weight_only_gemm, "weight_only"),
    "torch_weight_only":  Backend("torch weight-only", (), "float32", products.reference_weight_only_gemm),
}
# fmt: on

WEIGHT_ONLY_BACKENDS = ("triton_weight_only", "torch_weight_only")
"""They run any format, and end every format's list."""

GEMV = "triton_gemv"
"""It takes the calls of very few rows from "triton_weight_only"."""

DECODED = {
    "triton_weight_only": Backend("Triton weight-only GEMM", (triton,), "plain", products.decoded_gemm),
    "torch_weight_only": Backend("torch weight-only", (), "plain", products.reference_decoded_gemm),
}
"""Replacements for the weight-only back ends, which decode the whole weight to floats and use torch's GEMM."""
