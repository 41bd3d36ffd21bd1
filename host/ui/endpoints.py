"""What the browser asks the server: what the install lacks, and whether this machine can gain."""

import asyncio

import comfy.model_management
from aiohttp import web

from ...errors import log
from ...kernels.hardware import Gpu, gpu_of
from ...system.availability import triton_unsupported
from ...system.windows import setup_problems
from .screen import prompt_server


def obstacle(gpu: Gpu, problems: list[str]) -> str | None:
    """Why the int8 kernels cannot run, as far as that is known without a launch. `problems` are the install's."""
    if problems:
        return " ".join(problems)
    if gpu.arch == "cpu":
        return "ComfyUI runs on the CPU, where int8 is no faster and may be slower. It needs an NVIDIA or AMD GPU."
    if why := triton_unsupported(gpu):
        return f"{why}, so on {gpu.name} the model runs as it was saved. `octavo doctor` says more."
    return None


def add_routes() -> None:
    """Also log what the install lacks, for those who run without a browser."""
    device = comfy.model_management.get_torch_device()
    problems = setup_problems(device)
    for problem in problems:
        log.warning("Octavo: %s", problem)

    async def setup(_: web.Request) -> web.Response:
        return web.json_response({"problems": problems})

    async def machine(_: web.Request) -> web.Response:
        found = await asyncio.to_thread(obstacle, gpu_of(device), problems)  # importing Triton takes seconds
        return web.json_response({"obstacle": found})

    if server := prompt_server():
        server.routes.get("/octavo/setup")(setup)
        server.routes.get("/octavo/machine")(machine)
