"""Making this copy of Octavo, wherever it is installed, one of a ComfyUI's custom nodes."""

import os
import sys
from pathlib import Path

from ...errors import OctavoError, quoted

PACKAGE = Path(__file__).resolve().parents[2]
FOLDER_NAME = "comfyui-octavo"


def link_folder(link: Path, target: Path) -> None:
    """A symbolic link, or on Windows a junction, which needs no administrator."""
    if sys.platform == "win32":
        import _winapi

        _winapi.CreateJunction(str(target), str(link))
    else:
        link.symlink_to(target, target_is_directory=True)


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
            f"Cannot link into {quoted(custom_nodes)}: {error.strerror}. Name a custom_nodes folder that you can write."
        ) from error
    return link
