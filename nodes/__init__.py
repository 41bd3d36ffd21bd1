"""The nodes: V3 schemas, and thin methods that call `host`."""

import folder_paths
from comfy_api.latest import ComfyExtension, io

from .. import demo
from . import accelerate, calibrate, compare, load, quantize, report, save

MODULES = (load, quantize, save, calibrate, report, compare, accelerate)


class OctavoExtension(ComfyExtension):
    async def on_load(self) -> None:
        folder_paths.add_model_folder_path("diffusion_models", str(demo.MODEL.parent))

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [node for module in MODULES for node in module.NODES]
