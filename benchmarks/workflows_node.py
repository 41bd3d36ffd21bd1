"""The ComfyUI extension in workflows.py's servers: cuDNN's attention for stock, and the stand-in for Octavo."""

import importlib
import os
import sys
from typing import Any

from patches import with_cudnn
from server import PromptServer

from comfyui_octavo.cli.support.linking import FOLDER_NAME


class WithCudnn:
    RETURN_TYPES, FUNCTION = ("MODEL",), "patch"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}}

    def patch(self, model: Any) -> tuple[Any]:
        return (with_cudnn(model),)


async def _stand_in(_: object) -> None:
    """ComfyUI has imported Octavo by now, under the name of its folder."""
    package = next(name for name in sys.modules if name.endswith(FOLDER_NAME))
    importlib.import_module(".cli.benchmarks.stand_in", package).stand_in_for_rtx()


if os.environ.get("STAND_IN"):
    PromptServer.instance.app.on_startup.insert(0, _stand_in)

NODE_CLASS_MAPPINGS = {"WithCudnn": WithCudnn}
