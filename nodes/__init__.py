"""The nodes: V3 schemas, and thin methods that call `host`."""

from comfy_api.latest import ComfyExtension, io

from . import load, quantize, save

MODULES = (load, save, quantize,)


class OctavoExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [node for module in MODULES for node in module.NODES]
