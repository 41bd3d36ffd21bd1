"""What is installed, what each precision runs on here, and the remedy for what is missing."""

import importlib.metadata
import platform
import sys
from collections.abc import Iterator

import torch

from ... import __version__
from ...errors import first_line
from ...kernels.hardware import Gpu, gpu_of
from ...quant.formats import PRECISIONS, format_for
from ...runtime import autotune
from ...runtime.accuracy import relative_error
from ...runtime.dispatch import describe
from ...runtime.linear import linear
from ...system.availability import quantizer_ops, triton_ops, triton_unsupported
from ...system.windows import setup_problems
from ...units import decibels

_LEAST_DECIBELS = 20  # w4a8, the coarsest, has 23


def _installed(*distributions: str) -> str:
    for distribution in distributions:
        try:
            return importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
    return "not installed"


def versions() -> dict[str, str]:
    return {
        "Octavo": __version__,
        "Python": f"{platform.python_version()} on {platform.system()}",
        "torch": torch.__version__,
        "Triton": _installed(*autotune.TRITON_PACKAGES),
        "comfy-kitchen": _installed("comfy-kitchen"),
    }


def devices() -> list[torch.device]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return gpus or [torch.device("mps" if torch.backends.mps.is_available() else "cpu")]


def trials(device: torch.device) -> Iterator[tuple[str, bool, str]]:
    """Run a small Linear in each precision: its name, whether the result is right, and the path or the fault."""
    generator = torch.Generator().manual_seed(0)
    x, values = (torch.randn(256, 512, generator=generator).half() for _ in range(2))
    truth = x.float() @ values.float().T
    for precision, weight_only in [*((precision, False) for precision in PRECISIONS), ("int8", True)]:
        name = precision + (", float activations" if weight_only else "")
        try:
            weight = format_for(precision, 512).quantize(values.to(device))
            snr = decibels(relative_error(linear(x.to(device), weight, None, weight_only).cpu(), truth))
        except Exception as fault:
            yield name, False, first_line(fault)
            continue
        backend = describe(device, weight.format, weight_only)
        yield name, snr > _LEAST_DECIBELS, f"{backend}, {snr:.0f} dB"


def race_results(device: torch.device) -> Iterator[str]:
    """Each race that has been run on this GPU: its winner, and every contender's time."""
    results = autotune.results(gpu_of(device))
    if results:
        yield f"Races, kept in {autotune.path()}. `octavo bench --tune` runs them again."
    for race, (winner, times) in results.items():
        yield f"  {race}"
        for name, time in sorted(times.items(), key=lambda item: item[1]):
            shown = "failed" if time >= autotune.FAILED else f"{time:.0f} us"
            yield f"    {name:<44}{shown:>10}{'  won' if name == winner else ''}"


def _triton_remedy(gpu: Gpu) -> str:
    if not gpu.has_int8_dot:
        return "The memory is still halved. The speed needs an RTX 30, an RX 7000 or a later GPU."
    if sys.platform == "win32":
        return "Install triton-windows again with install.py, and delete the folder .triton in your user folder."
    return "Install the triton release that your torch asks for (3.6 or later), a C compiler and Python's headers."


def remedies(device: torch.device) -> Iterator[str]:
    """What would make Octavo faster on this device."""
    gpu = gpu_of(device)
    if problems := setup_problems(device):
        yield from problems
    elif not gpu.is_triton_target:
        if device.type == "cpu":
            yield "torch sees no GPU. If this machine has one, install the CUDA or ROCm build of torch, and its driver."
        yield "Here Octavo halves the memory through torch, and may be slower than float."
    elif reason := triton_unsupported(gpu):
        yield f"{reason}. {_triton_remedy(gpu)}"
    elif quantizer_ops(device) is not triton_ops():
        yield f"Triton imports, but its kernels fail. {_triton_remedy(gpu)}"
    elif not gpu.has_e4m3:
        yield f"{gpu.arch} has no fp8 tensor cores, so fp8 and mxfp8 run no faster than bf16. Pick int8."
