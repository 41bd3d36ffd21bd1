"""On Windows, install the Triton that matches the installed torch. Elsewhere torch brings its own.

ComfyUI-Manager runs this after requirements.txt, which cannot make one version depend on another. It needs only the
standard library, and never changes torch.
"""

import subprocess
import sys
import sysconfig
from importlib import metadata

# Each torch's Triton, as its Linux wheel pins it. With another, torch.compile and other extensions' kernels fail.
_TRITON_FOR_TORCH = {
    (2, 6): (3, 2),
    (2, 7): (3, 3),
    (2, 8): (3, 4),
    (2, 9): (3, 5),
    (2, 10): (3, 6),
    (2, 11): (3, 6),
    (2, 12): (3, 7),
    (2, 13): (3, 7),
    (2, 14): (3, 8),
}


def release(version: str) -> tuple[int, int]:
    """The first two numbers of a version such as "2.11.0+cu130"."""
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


def matching_triton(torch_version: str) -> tuple[int, int] | None:
    """The Triton release for a torch; None for a torch that this file does not know."""
    return _TRITON_FOR_TORCH.get(release(torch_version))


def pip_arguments(torch_version: str) -> list[str]:
    """What follows `python` to install the matching triton-windows, or the newest for an unknown torch."""
    match = matching_triton(torch_version)
    requirement = f"triton-windows=={match[0]}.{match[1]}.*" if match else "triton-windows"
    return ["-m", "pip", "install", "--upgrade", "--no-deps", requirement]


def has_triton_windows() -> bool:
    """Whether triton-windows is built for this system."""
    return sysconfig.get_platform() == "win-amd64"


def main() -> int:
    if not has_triton_windows():
        return 0
    try:
        torch_version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        sys.exit(f"{sys.executable} has no torch. Run this with the Python that runs ComfyUI.")
    if torch_version.endswith(("+cpu", "+xpu")) or release(torch_version) < min(_TRITON_FOR_TORCH):
        print(f"triton-windows is not for torch {torch_version}, so nothing was installed.")
        return 0
    return subprocess.run([sys.executable, *pip_arguments(torch_version)]).returncode


if __name__ == "__main__":
    sys.exit(main())
