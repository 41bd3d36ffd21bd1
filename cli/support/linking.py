"""Making this copy of Octavo, wherever it is installed, one of a ComfyUI's custom nodes."""

import contextlib
import errno
import os
import shutil
import sys
from pathlib import Path

from ...errors import OctavoError, quoted

PACKAGE = Path(__file__).resolve().parents[2]
FOLDER_NAME = "comfyui-octavo"

_DATA_FOLDERS = ("web", "workflows")


def _make_link(link: Path, target: Path) -> None:
    if sys.platform == "win32":
        import _winapi

        _winapi.CreateJunction(str(target), str(link))
    else:
        link.symlink_to(target, target_is_directory=True)


def link_folder(link: Path, target: Path) -> None:
    """A symbolic link, or on Windows a junction, which needs no administrator. A failure leaves nothing behind."""
    if os.path.lexists(link):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(link))
    try:
        _make_link(link, target)
        link.stat()  # a junction to a network drive can be made, but not followed
    except OSError:
        with contextlib.suppress(OSError):
            (link.unlink if link.is_symlink() else link.rmdir)()  # a junction starts as an empty folder
        raise


def _is_part_of_package(entry: Path) -> bool:
    """A clone may also hold gigabytes of virtual environment, ComfyUI and models."""
    if entry.name.startswith(".") or entry.name == "tests":
        return False
    return entry.suffix == ".py" or entry.name in _DATA_FOLDERS or any(entry.glob("*.py"))


def link_or_copy(place: Path) -> None:
    """Put Octavo at a temporary `place`: a link, or a copy on a drive that has no links, such as exFAT."""
    try:
        link_folder(place, PACKAGE)
    except OSError:
        place.mkdir()
        for entry in filter(_is_part_of_package, PACKAGE.iterdir()):
            if entry.is_dir():
                shutil.copytree(entry, place / entry.name, copy_function=shutil.copyfile)
            else:
                shutil.copyfile(entry, place / entry.name)


def link_into(custom_nodes: Path) -> Path:
    """The entry of `custom_nodes` that leads to this package, made if there is none. Nothing is overwritten."""
    link = custom_nodes / FOLDER_NAME
    try:
        for entry in sorted(custom_nodes.iterdir()):
            if entry.name.endswith(".disabled"):
                continue
            if entry.resolve() == PACKAGE:
                return entry
            if (entry / "web" / "docs" / "OctavoQuantizeModel.md").is_file():
                raise OctavoError(f"{quoted(entry)} is another copy of Octavo. Remove it, then link this one.")
        if os.path.lexists(link):
            raise OctavoError(f"{quoted(link)} is in the way. Remove or rename it.")
        link_folder(link, PACKAGE)
    except OSError as error:
        raise OctavoError(
            f"Cannot link into {quoted(custom_nodes)}: {error.strerror}. Name a custom_nodes folder that you can "
            "write. On a drive without links, such as an exFAT or network drive, clone Octavo into that folder."
        ) from error
    return link
