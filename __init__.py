"""Octavo: int8 and MXFP8 Linear layers for ComfyUI.

Importing this package touches neither torch nor ComfyUI.
"""

from typing import Any

__version__ = "0.1.0"

WEB_DIRECTORY = "./web"


async def comfy_entrypoint() -> Any:
    """What ComfyUI calls to find the nodes."""
    from .host.compat import check_comfyui

    check_comfyui()
    from .nodes import OctavoExtension

    return OctavoExtension()
