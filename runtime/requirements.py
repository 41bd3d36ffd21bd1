"""What a back end can need of a device. Each function says why the device lacks it, or returns None.

They launch nothing, because a kernel that a GPU cannot run may hang it.
"""

from ..errors import first_line
from ..kernels.hardware import Gpu
from ..system.availability import triton_unsupported


def triton(gpu: Gpu) -> str | None:
    return triton_unsupported(gpu)


def hopper(gpu: Gpu) -> str | None:
    return None if gpu.sm == 90 else f"{gpu.arch} is not Hopper"


def tma(gpu: Gpu) -> str | None:
    return None if gpu.has_tma else f"{gpu.arch} has no tensor memory accelerator"


def mma_sync(gpu: Gpu) -> str | None:
    return None if gpu.sm >= 80 and gpu.sm != 90 else f"mma.sync is not the tensor instruction of {gpu.arch}"


def fp8(gpu: Gpu) -> str | None:
    return None if gpu.has_e4m3 else f"{gpu.arch} has no fp8 tensor cores"


def block_scales(gpu: Gpu) -> str | None:
    return None if gpu.has_block_scales else f"{gpu.arch} has no block-scaled tensor cores"


def kitchen(gpu: Gpu) -> str | None:
    if not gpu.is_triton_target:
        return f"{gpu.arch} is no NVIDIA or AMD GPU"
    try:
        import comfy_kitchen  # noqa: F401
    except ImportError as error:
        return first_line(error)
    return None


def kitchen_cuda(gpu: Gpu) -> str | None:
    try:
        from comfy_kitchen.registry import registry
    except ImportError as error:
        return first_line(error)
    usable = gpu.sm >= 75 and registry.is_available("cuda")
    return None if usable else f"comfy-kitchen has no CUDA back end for {gpu.arch} here"
