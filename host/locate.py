"""Finding a ComfyUI, and starting it inside this process, for commands that run outside its server."""

import os
import sys
from pathlib import Path

from ..errors import OctavoError, quoted

_PACKAGE = Path(__file__).absolute().parents[1]


def _is_comfyui(folder: Path) -> bool:
    return (folder / "comfy" / "model_patcher.py").is_file()


def find_comfyui() -> Path:
    """`COMFYUI_PATH`, else the ComfyUI that encloses this package, else the copy that the set-up script got."""
    if named := os.environ.get("COMFYUI_PATH"):
        if not _is_comfyui(Path(named)):
            raise OctavoError(f"COMFYUI_PATH is {quoted(named)}, which holds no ComfyUI. Name the folder of main.py.")
        return Path(named).absolute()
    for folder in (*_PACKAGE.parents, _PACKAGE / ".comfyui"):
        if _is_comfyui(folder):
            return folder
    raise OctavoError("No ComfyUI was found. Set COMFYUI_PATH to the folder that holds its main.py.")


def start_comfyui() -> Path:
    """Make ComfyUI importable here, on the CPU if there is no GPU. Only its server has dynamic VRAM."""
    import torch

    folder = find_comfyui()
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    from comfy.cli_args import args

    if "comfy.model_management" not in sys.modules:
        args.cpu = not (torch.cuda.is_available() or torch.backends.mps.is_available())
        args.disable_cuda_malloc, args.cuda_malloc = True, False
    return folder
