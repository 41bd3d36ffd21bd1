"""Finding a ComfyUI, and starting it inside this process, for commands that run outside its server."""

import os
import pkgutil
import sys
from pathlib import Path

from ..errors import OctavoError, quoted

_PACKAGE = Path(__file__).absolute().parents[1]
_NEEDED = (
    "comfy_api.latest:ComfyExtension",
    "comfy_kitchen.tensor:TensorWiseINT8Layout",
    "comfy.ops:mixed_precision_ops",
    "comfy.model_management:unload_model_and_clones",
    "comfy.model_patcher:ModelPatcher.get_clone_model_override",
    "comfy.model_patcher:ModelPatcher.model_state_dict_for_saving",
    "comfy.weight_adapter:BypassInjectionManager",
)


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


def check_comfyui() -> None:
    """Refuse a ComfyUI that lacks something we build on."""
    for name in _NEEDED:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise OctavoError(
                f"Octavo needs ComfyUI 0.30 or later, and this one has no {name.replace(':', '.')}. "
                "Update ComfyUI, then install its requirements.txt again."
            ) from error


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
