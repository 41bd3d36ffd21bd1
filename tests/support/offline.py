"""Compiles what the launchers would launch, for a GPU that is not here."""

import contextlib
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import mangle_type

from comfyui_octavo.kernels import hardware, launch

KIB = 1024
GPUS = {
    gpu.arch: gpu
    for gpu in (
        hardware.Gpu("sm_80", "A100", 108, 163 * KIB),
        hardware.Gpu("sm_86", "RTX 3090", 82, 99 * KIB),
        hardware.Gpu("sm_89", "RTX 4090", 128, 99 * KIB),
        hardware.Gpu("sm_90", "H100", 132, 227 * KIB),
        hardware.Gpu("sm_100", "B200", 148, 227 * KIB),
        hardware.Gpu("sm_120", "RTX 5090", 170, 99 * KIB),
        hardware.Gpu("gfx1100", "RX 7900 XTX", 48, 64 * KIB),
    )
}


def _compile(kernel, args, options, gpu):
    signature, constants, attributes = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, args, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = "i32" if isinstance(value, int) else mangle_type(value)
        if isinstance(value, torch.Tensor) or (
            isinstance(value, int) and value % 16 == 0 and not parameter.do_not_specialize
        ):
            attributes[(index,)] = [["tt.divisibility", 16]]
    target = GPUTarget("cuda", gpu.sm, 32) if gpu.sm else GPUTarget("hip", gpu.arch, 32)
    source = GluonASTSource if kernel.is_gluon() else ASTSource
    return triton.compile(source(kernel, signature, constants, attributes), target, options)


@contextlib.contextmanager
def compiling_for(arch):
    """Inside, calls on tensors of the device that is yielded compile their kernels into the list, and run nothing."""
    compiled, gpu = [], GPUS[arch]

    def start(kernel, _device, _grid, args, options):
        compiled.append(_compile(kernel, args, options, gpu))

    with mock.patch.object(hardware, "gpu_of", lambda _: gpu), mock.patch.object(launch, "_start", start):
        yield torch.device("meta"), compiled
