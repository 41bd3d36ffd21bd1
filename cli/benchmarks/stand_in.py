"""Benchmark on a Hopper GPU as if it were an RTX 40, and as if an optional library were missing."""

import argparse
import os
import sys

from ...errors import OctavoError


def is_hopper() -> bool:
    import torch

    return torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)


def stand_in_for_rtx() -> None:
    """Give Octavo an RTX 40's instructions and shared memory. Call it before any kernel runs.

    Triton then emits mma.sync, as comfy-kitchen's GEMM does on every GPU, so the two compare as they would there.
    Bandwidth, L2, clocks and the kernels of cuBLAS and cuDNN stay Hopper's.
    """
    import torch

    from ...kernels import hardware

    if not is_hopper():
        raise OctavoError("--stand-in needs a Hopper GPU, such as an H100. On any other GPU, leave it out.")
    os.environ["DISABLE_MMA_V3"] = "1"  # part of the key of Triton's cache
    real = torch.cuda.get_device_properties()
    hardware.stand_ins[real.name] = hardware.Gpu("sm_89", f"{real.name} as an RTX 40", real.multi_processor_count)
    hardware.gpu_of.cache_clear()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--stand-in", action="store_true", help="on a Hopper GPU, use only an RTX 40's instructions and shared memory"
    )
    parser.add_argument(
        "--without",
        action="append",
        choices=("kitchen-cuda", "triton"),
        default=[],
        help="switch off comfy-kitchen's CUDA back end, as ComfyUI does on CUDA 12, or Octavo's Triton kernels",
    )


def apply(args: argparse.Namespace) -> None:
    """Act on the flags of `add_arguments`, before any kernel runs."""
    if args.stand_in:
        stand_in_for_rtx()
    if "kitchen-cuda" in args.without:
        import comfy_kitchen

        comfy_kitchen.registry.disable("cuda")
    if "triton" in args.without:
        from ... import kernels

        sys.modules[f"{kernels.__name__}.triton_ops"] = None  # type: ignore[assignment]  # importing it now fails


def describe(args: argparse.Namespace) -> str:
    """The current GPU's name, with what the flags changed."""
    import torch

    from ...kernels.hardware import gpu_of

    return ", without ".join([gpu_of(torch.device("cuda", torch.cuda.current_device())).name, *args.without])
