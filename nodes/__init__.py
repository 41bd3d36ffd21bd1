"""The nodes: V3 schemas, and thin methods that call `host`."""

import importlib
from types import ModuleType

import folder_paths
from comfy_api.latest import ComfyExtension, io

from .. import demo
from ..errors import log, warning_listeners
from ..host.routes import add_workflow_routes
from ..host.ui.endpoints import add_routes
from ..host.ui.screen import show_warning
from ..host.warm_up import warm_up_with_the_server

_MODULE_NAMES = (
    *("load", "load_clip", "quantize", "save", "calibrate", "report", "compare"),
    *("accelerate", "accelerate_clip", "accelerate_vae", "benchmark"),
)
"""Each is a module of this package with a list `NODES`."""

_ADVICE = "Its other nodes still work. Update Octavo and ComfyUI."


def _imported(name: str) -> ModuleType | None:
    """A module of nodes, or None if it does not import with this ComfyUI."""
    try:
        return importlib.import_module(f".{name}", __name__)
    except Exception:
        log.exception("Octavo: the %s nodes cannot be loaded. %s", name, _ADVICE)
        return None


def _has_schema(node: type[io.ComfyNode]) -> bool:
    """ComfyUI stops registering an extension's nodes at the first whose schema fails."""
    try:
        node.GET_SCHEMA()
    except Exception:
        log.exception("Octavo: the node %s cannot be loaded. %s", node.__name__, _ADVICE)
        return False
    return True


MODULES = tuple(module for module in map(_imported, _MODULE_NAMES) if module is not None)


class OctavoExtension(ComfyExtension):
    async def on_load(self) -> None:
        folder_paths.add_model_folder_path("diffusion_models", str(demo.MODEL.parent))
        add_routes()
        add_workflow_routes()
        warning_listeners.add(show_warning)
        warm_up_with_the_server()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [node for module in MODULES for node in module.NODES if _has_schema(node)]
