"""Find what keeps Triton from working on Windows, and give the remedy, without importing Triton or compiling."""

import sys
import sysconfig
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

from .. import install
from ..kernels.hardware import gpu_of


@dataclass(frozen=True)
class Python:
    """The Python that runs ComfyUI."""

    executable: Path
    version: str  # as in "3.13"
    home: Path  # where `include` and `libs` belong: python_embeded, or the install that a venv was made from
    torch: str
    triton: str | None  # its version

    @classmethod
    def running(cls) -> "Python":
        installed = (found for name in ("triton-windows", "triton") for found in metadata.distributions(name=name))
        triton = next((found.version for found in installed), None)
        home = Path(sys.base_exec_prefix)
        return cls(Path(sys.executable), sysconfig.get_python_version(), home, torch.__version__, triton)


def _package_fault(python: Python) -> str | None:
    if python.triton is None:
        return "Triton is not installed"
    if install.matching_triton(python.torch) not in (None, install.release(python.triton)):
        return f"Triton {python.triton} is not the release for torch {python.torch}"
    return None


def problems_of(python: Python) -> list[str]:
    """What is wrong with a Windows Python, and the one command that mends it all. Empty if nothing is."""
    missing = install.missing_files(python.home, python.version)
    header_fault = f"this Python has no {missing[0]}" if missing else None
    faults = ", and ".join(filter(None, (_package_fault(python), header_fault)))
    if not faults:
        return []
    command = f'"{python.executable}" "{Path(install.__file__).absolute()}"'
    return [f"Octavo's fast kernels cannot run: {faults}. Close ComfyUI, and run in a Command Prompt: {command}"]


def setup_problems(device: torch.device) -> list[str]:
    """The running Python's faults, with remedies. Empty outside Windows, or if our kernels cannot use this GPU."""
    return problems_of(Python.running()) if install.has_triton_windows() and gpu_of(device).has_int8_dot else []
