"""What the browser asks the server: how wide a model file's weights are, and what the install lacks."""

import asyncio
from collections import Counter

import comfy.model_management
import folder_paths
from aiohttp import web

from ...checkpoint.reader import TensorFile
from ...errors import OctavoError, log
from ...kernels.windows import setup_problems
from ..model.state import model_entries
from .screen import prompt_server

_FOLDERS = {"unet_name": ["diffusion_models"], "ckpt_name": ["checkpoints"]}
_QUANTIZED_SHARE = 0.1  # of the matrices' values


def weights_of(input_name: str, file_name: str) -> str:
    """For a file in a loader's list: "float", "quantized", or "unknown" if it is absent or not safetensors."""
    for folder in _FOLDERS.get(input_name, ["diffusion_models", "checkpoints"]):
        if file_name in folder_paths.get_filename_list(folder):
            try:
                entries = model_entries(TensorFile(folder_paths.get_full_path_or_raise(folder, file_name)))
            except (OctavoError, OSError):
                break
            values: Counter[bool] = Counter()
            for entry in (entry for entry in entries if len(entry.shape) == 2):
                values[entry.dtype.itemsize == 1 or not entry.dtype.is_floating_point] += entry.numel
            return "quantized" if values[True] > _QUANTIZED_SHARE * values.total() else "float"
    return "unknown"


async def _weights(request: web.Request) -> web.Response:
    found = await asyncio.to_thread(weights_of, request.query.get("input", ""), request.query.get("name", ""))
    return web.json_response({"weights": found})


def add_routes() -> None:
    """Also log what the install lacks, for those who run without a browser."""
    problems = setup_problems(comfy.model_management.get_torch_device())
    for problem in problems:
        log.warning("Octavo: %s", problem)

    async def setup(_: web.Request) -> web.Response:
        return web.json_response({"problems": problems})

    if server := prompt_server():
        server.routes.get("/octavo/setup")(setup)
        server.routes.get("/octavo/weights")(_weights)
