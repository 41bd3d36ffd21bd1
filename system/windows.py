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


def _package_problem(python: Python) -> str | None:
    *arguments, requirement = install.pip_arguments(python.torch)
    remedy = f'Close ComfyUI, and run in a Command Prompt: "{python.executable}" {" ".join(arguments)} "{requirement}"'
    if python.triton is None:
        return f"Octavo's fast kernels need Triton, which is not installed. {remedy}"
    if install.matching_triton(python.torch) not in (None, install.release(python.triton)):
        return f"Triton {python.triton} is not the release for torch {python.torch}. {remedy}"
    return None


def _header_problem(python: Python) -> str | None:
    """Triton compiles a C extension at its first launch, and ComfyUI's portable Python lacks the files for that."""
    library = f"python{python.version.replace('.', '')}.lib"
    needed = (Path("include", "Python.h"), Path("libs", library))
    missing = [str(path) for path in needed if not (python.home / path).is_file()]
    if not missing:
        return None
    return (
        f"Octavo's fast kernels cannot be compiled, because this Python has no {' or '.join(missing)}. "
        f"Install Python {python.version} from python.org, copy its folders include and libs (not Lib) "
        f'into "{python.home}", and restart ComfyUI.'
    )


def problems_of(python: Python) -> list[str]:
    """Each fault of a Windows Python, with its remedy."""
    return list(filter(None, (_package_problem(python), _header_problem(python))))


def setup_problems(device: torch.device) -> list[str]:
    """The running Python's faults, with remedies. Empty outside Windows, or if our kernels cannot use this GPU."""
    return problems_of(Python.running()) if install.has_triton_windows() and gpu_of(device).has_int8_dot else []
