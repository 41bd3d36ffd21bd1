"""Whether Triton can be used on a device, and the quantizers to use there."""

import functools
from types import ModuleType

import torch

from ..errors import first_line, is_out_of_memory
from ..kernels.hardware import Gpu, gpu_of
from ..kernels.reference import torch_ops
from .device import device_state

_TRITON = "Triton"  # among the device's checks and failures


@functools.cache
def triton_ops() -> ModuleType:
    """Import the `triton_ops` module on first use, so that the package loads without Triton."""
    from ..kernels import triton_ops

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


def _trial_launch(device: torch.device) -> None:
    """Windows without Python's headers, for one, fails at the first launch."""
    x = torch.randn(32, 256, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    codes, _ = triton_ops().quantize_rows(x, torch.int8, 256)
    expected, _ = torch_ops.quantize_rows(x, torch.int8, 256)
    if (codes.int() - expected.int()).abs().max() > 1:
        raise ArithmeticError("they gave a wrong result")


def _working_ops(device: torch.device) -> ModuleType:
    if triton_unsupported(gpu_of(device)):
        return torch_ops
    state = device_state(device)

    def tried() -> ModuleType:
        state.check_once(_TRITON, None, lambda: _trial_launch(device))
        return triton_ops()

    warning = "quantizing with torch, not Triton's kernels. Run `octavo doctor` for the remedy"
    return state.failures.attempt(_TRITON, tried, lambda: torch_ops, warning)


def quantizer_ops(device: torch.device) -> ModuleType:
    """The module to quantize with: `triton_ops` if a trial launch matches the reference, otherwise `torch_ops`."""
    state = device_state(device)
    if state.quantizer_ops is None:
        state.quantizer_ops = _working_ops(device)
    return state.quantizer_ops


def runs_triton(device: torch.device) -> bool:
    """Whether it is a GPU on which our Triton kernels have passed their trial launch."""
    return device.type == "cuda" and quantizer_ops(device) is not torch_ops
