"""Whether Triton can be used on a device, and the quantizers to use there."""

import functools
from types import ModuleType

import torch

from ..errors import first_line, is_out_of_memory, warn_once
from ..fallback import Failures
from .hardware import Gpu, gpu_of
from .reference import torch_ops


@functools.cache
def triton_ops() -> ModuleType:
    """Import the `triton_ops` module on first use, so that the package loads without Triton."""
    from . import triton_ops

    return triton_ops


@functools.cache
def _import_failure() -> str | None:
    """Python does not remember an import that failed, and each new attempt takes longer than most Linears."""
    try:
        triton_ops()
    except Exception as error:  # a broken install raises all kinds
        if is_out_of_memory(error):
            raise
        return f"Triton cannot be imported ({first_line(error)})"
    return None


def triton_unsupported(gpu: Gpu) -> str | None:
    """The reason that our Triton kernels cannot run on this GPU, or None if they can."""
    if not gpu.is_triton_target:
        return f"Triton does not run on {gpu.arch}"
    if not gpu.has_int8_dot:
        return f"Triton has no working int8 dot on {gpu.arch}"
    return _import_failure()


@functools.cache
def quantizer_ops(device: torch.device) -> ModuleType:
    """The module to quantize with: `triton_ops` if a trial launch matches the reference, otherwise `torch_ops`."""
    if triton_unsupported(gpu_of(device)):
        return torch_ops
    if device in _failures:
        return torch_ops
    x = torch.randn(32, 256, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    try:
        codes, _ = triton_ops().quantize_rows(x, torch.int8, 256)
        expected, _ = torch_ops.quantize_rows(x, torch.int8, 256)
        is_wrong = bool((codes.int() - expected.int()).abs().max() > 1)
        problem = "they gave a wrong result" if is_wrong else None
    except Exception as error:  # Windows without Python's headers, for one, fails at the first launch
        if is_out_of_memory(error):
            raise
        is_wrong, problem = False, first_line(error)
    if problem is None:
        return triton_ops()
    _failures.add(device, problem, for_good=is_wrong)
    warn_once(f"quantizing with torch, not Triton's kernels: {problem}. Run `octavo doctor` for the remedy.")
    return torch_ops


_failures = Failures(quantizer_ops.cache_clear)


def runs_triton(device: torch.device) -> bool:
    """Whether it is a GPU on which our Triton kernels have passed their trial launch."""
    return device.type == "cuda" and quantizer_ops(device) is not torch_ops
