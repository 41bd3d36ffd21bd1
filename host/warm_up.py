"""Load what the first prompt would wait 2 s for, while the server is idle after its start: Triton, cuDNN and fusion."""

import importlib
import threading

import comfy.model_management
import torch

from ..errors import first_line, log
from ..kernels.hardware import gpu_of
from ..kernels.windows import setup_problems
from ..runtime.rehearsal import rehearse_first_launch
from .ui.screen import prompt_server


def _load_cudnn_attention(device: torch.device) -> None:
    try:
        with torch.cuda.device(device):
            x = torch.zeros(1, 1, 128, 128, dtype=torch.bfloat16, device=device)
            torch._scaled_dot_product_cudnn_attention(x, x, x, None, False)
    except RuntimeError as error:  # Accelerate meets it again, and says so
        log.debug("Octavo: cuDNN's attention did not load (%s).", first_line(error))


def _warm_up(device: torch.device) -> None:
    if not setup_problems(device):
        rehearse_first_launch(device)
    if gpu_of(device).sm >= 80 and torch.backends.cudnn.enabled:
        _load_cudnn_attention(device)
    try:
        importlib.import_module(".accelerate", __package__)
    except Exception as error:  # Accelerate meets it again, and says so
        log.debug("Octavo: Accelerate did not load (%s).", first_line(error))


def warm_up_with_the_server() -> None:
    """It runs on another thread, once every extension has been imported."""
    device, server = comfy.model_management.get_torch_device(), prompt_server()

    async def start(_: object) -> None:
        threading.Thread(target=_warm_up, args=(device,), daemon=True).start()

    if server and device.type == "cuda":
        server.app.on_startup.append(start)
