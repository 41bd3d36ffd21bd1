"""On Windows, install the Triton that matches torch, and Python's headers if they are missing. Elsewhere do nothing.

ComfyUI-Manager runs this after requirements.txt, which cannot make one version depend on another. It never changes
torch. It is one file that needs only the standard library, since the portable Python imports nothing from beside it.
"""

import contextlib
import hashlib
import http.client
import io
import json
import platform
import re
import ssl
import subprocess
import sys
import sysconfig
import urllib.parse
import urllib.request
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

# The list that Python's own install manager reads: each Windows package, with its SHA-256 since Python 3.11.
PYTHON_INDEX = "https://www.python.org/ftp/python/index-windows.json"

_MOST_PAGES = 10
_MOST_BYTES = 200 << 20
_TIMEOUT_SECONDS = 60

# What is taken from the package. No name that matches can lead out of its folder.
_HEADER_OR_LIBRARY = re.compile(r"include(/\w[\w-]*)+\.h|libs/python\d+\.lib", re.ASCII | re.IGNORECASE)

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


def needed_files(python_version: str) -> list[str]:
    """Triton compiles a C extension at its first launch, with these and the headers beside them."""
    major, minor = release(python_version)
    return ["include/Python.h", "include/pyconfig.h", f"libs/python{major}{minor}.lib"]


def missing_files(home: Path, python_version: str) -> list[str]:
    """Those that the Python in `home` lacks. ComfyUI's portable one lacks all, and no triton-windows has them."""
    return [name for name in needed_files(python_version) if not (home / name).is_file()]


def _download(url: str) -> bytes:
    """A file from the index's own folder."""
    folder = urllib.parse.urljoin(PYTHON_INDEX, ".")
    if not url.startswith(folder):
        raise ValueError(f"{url!r} is not under {folder}")
    trusted = ssl.create_default_context()
    with contextlib.suppress(ImportError):  # a new Windows holds few root certificates; ComfyUI installs these
        import certifi

        trusted.load_verify_locations(certifi.where())
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS, context=trusted) as response:
        if not response.url.startswith(folder):
            raise ValueError(f"{url!r} leads to {response.url!r}, which is not under {folder}")
        return response.read(_MOST_BYTES)


def _listed_packages() -> Iterator[dict[str, Any]]:
    """The index's entries. Each page names the next, which holds older releases."""
    url = PYTHON_INDEX
    for _ in range(_MOST_PAGES):
        page = json.loads(_download(url))
        yield from page["versions"]
        if not page.get("next"):
            return
        url = urllib.parse.urljoin(url, page["next"])


def find_package(python_version: str) -> tuple[str, str]:
    """The address and SHA-256 of this release's package. If it has none, the newest of its series serves as well."""
    major, minor = release(python_version)
    chosen = None
    for package in _listed_packages():
        if package["id"] == f"pythoncore-{major}.{minor}-64" and "sha256" in package.get("hash", {}):
            chosen = chosen or package
            if package["sort-version"] == python_version:
                chosen = package
                break
    if chosen is None:
        raise ValueError(f"{PYTHON_INDEX} lists no Python {major}.{minor} with a SHA-256")
    return urllib.parse.urljoin(PYTHON_INDEX, chosen["url"]), chosen["hash"]["sha256"].lower()


def _unpack_headers(package: bytes, home: Path, python_version: str) -> None:
    """The files that `missing_files` looks for go in last and whole, so that a run cut short is not taken for done."""
    with zipfile.ZipFile(io.BytesIO(package)) as archive:
        files = {name: archive.read(name) for name in archive.namelist() if _HEADER_OR_LIBRARY.fullmatch(name)}
    needed = {name.lower() for name in needed_files(python_version)}
    if absent := needed - {name.lower() for name in files}:
        raise ValueError(f"the package has no {min(absent)}")
    for name in sorted(files, key=lambda name: name.lower() in needed):
        partial = home / f"{name}.partial"
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(files[name])
        partial.replace(home / name)


def install_headers(home: Path, python_version: str) -> bool:
    """Give the Python in `home` its headers, if it lacks any. False, with the manual steps printed, if that fails."""
    if not missing_files(home, python_version):
        return True
    try:
        url, sha256 = find_package(python_version)
        print(f"This Python lacks the headers that Triton compiles with. Fetching {url}", flush=True)
        package = _download(url)
        if hashlib.sha256(package).hexdigest() != sha256:
            raise ValueError("the download does not have the SHA-256 that python.org lists")
        _unpack_headers(package, home, python_version)
    except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException, zipfile.BadZipFile) as error:
        major, minor = release(python_version)
        print(
            f"Python's headers could not be installed: {error}. Run this again. Or install Python {major}.{minor} "
            f'from python.org, and copy its folders include and libs (not Lib) into "{home}".',
            file=sys.stderr,
        )
        return False
    print(f'Added the folders include and libs to "{home}".')
    return True


def main() -> int:
    if not has_triton_windows():
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):  # in Manager's pipe it cannot encode every folder's name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        torch_version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        sys.exit(f"{sys.executable} has no torch. Run this with the Python that runs ComfyUI.")
    if torch_version.endswith(("+cpu", "+xpu")) or release(torch_version) < min(_TRITON_FOR_TORCH):
        print(f"triton-windows is not for torch {torch_version}, so nothing was installed.")
        return 0
    status = subprocess.run([sys.executable, *pip_arguments(torch_version)]).returncode
    has_headers = install_headers(Path(sys.base_exec_prefix), platform.python_version())
    return status or (0 if has_headers else 1)


if __name__ == "__main__":
    sys.exit(main())
