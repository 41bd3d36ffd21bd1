"""Load what the first prompt would wait for while the server is idle: Triton, cuDNN, fusion and torch's kernels."""

import importlib
import threading

import comfy.model_management
import torch

from ..errors import first_line, log
from ..kernels.hardware import gpu_of
from ..runtime.check import load_reference_kernels
from ..runtime.precompile import precompile_first_launch
from ..system.windows import setup_problems
from .ui.screen import prompt_server


def _load_triton(device: torch.device) -> None:
    if not setup_problems(device):
        precompile_first_launch(device)


def _load_cudnn_attention(device: torch.device) -> None:
    if gpu_of(device).sm >= 80 and torch.backends.cudnn.enabled:
        x = torch.zeros(1, 1, 128, 128, dtype=torch.bfloat16, device=device)
        torch._scaled_dot_product_cudnn_attention(x, x, x, None, False)


def _load_accelerate(_: torch.device) -> None:
    importlib.import_module(".accelerate", __package__)


def _warm_up(device: torch.device) -> None:
    for load in (_load_triton, _load_cudnn_attention, _load_accelerate, load_reference_kernels):
        try:
            with torch.cuda.device(device):
                load(device)
        except Exception as error:  # the first prompt meets it again, and says so
            log.debug("Octavo: %s failed at the start (%s).", load.__name__, first_line(error))


def warm_up_with_the_server() -> None:
    """It runs on another thread, once every extension has been imported."""
    device, server = comfy.model_management.get_torch_device(), prompt_server()

    async def start(_: object) -> None:
        threading.Thread(target=_warm_up, args=(device,), daemon=True).start()

    if server and device.type == "cuda":
        server.app.on_startup.append(start)
