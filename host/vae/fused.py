"""A VAE's `decode` and `encode` with their operators deferred. ComfyUI's tiled forms call these for each tile."""

import functools
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from ...fusion.pixels.fuser import ConvFuser, Int8
from ...kernels.hardware import gpu_of
from ..accelerate.watch import is_hooked
from ..compat.vae_strips import fuses_its_own_norms

# The most frames, rows and columns of a check. A video decoder's first, middle and last chunks all differ.
_SAMPLES = {"decode": (4, 4, 4), "encode": (9, 128, 128)}
_PARTS = {"decode": "decoder", "encode": "encoder"}

# Of a frame, for each multiprocessor. ComfyUI's code is bound by memory, and GDDR gives each a quarter of HBM's rate.
_FEWEST_PIXELS, _FEWEST_PIXELS_WITH_HBM = 200, 800
_HBM = (80, 90, 100, 103)

fuser = ConvFuser()
"""One for the process, so that a model is not checked again whenever its node runs."""


def _why_left(part: nn.Module, x: Tensor, is_int8: bool) -> str | None:
    modules = list(part.modules())
    if not any(isinstance(module, nn.Conv2d | nn.Conv3d) for module in modules):
        return "it has no convolutions"
    if any(module._compiled_call_impl or "_orig_mod" in module._modules for module in modules):
        return "another node has compiled it"
    if is_hooked(modules):
        return "another node's code runs inside it"
    if not is_int8 and x.is_cuda and not torch.backends.cudnn.enabled:  # as ComfyUI has it on recent AMD cards
        return "without cuDNN or MIOpen, torch's convolutions do not take channels last"
    if not is_int8 and fuses_its_own_norms(part, x):
        return "this ComfyUI fuses it too, and in less VRAM"
    return None


class FusedVAE:
    """It changes nothing in the model, and calls its class's methods, so ours may be put in their place."""

    def __init__(self, model: nn.Module, compression: int | None = None) -> None:
        """With the pixels along one side of a latent's cell, very small pictures in floats are left to ComfyUI."""
        self._model, self._compression = model, compression
        self._outcomes: dict[str, str] = {}

    def decode(self, latent: Tensor, *args: Any, int8: Int8 | None = None, **kwargs: Any) -> Any:
        return self._call("decode", (latent, *args), kwargs, int8)

    def encode(self, pixels: Tensor, *args: Any, int8: Int8 | None = None, **kwargs: Any) -> Any:
        """The latent has the channels first, since samplers and other nodes take views of it."""
        latent = self._call("encode", (pixels, *args), kwargs, int8)
        return latent.contiguous() if isinstance(latent, Tensor) else latent

    def forget(self, method: str) -> None:
        """Before a new picture, so that `summary` does not speak of the last one."""
        self._outcomes.pop(_PARTS[method], None)

    def summary(self) -> list[str]:
        """How the latest call of each went."""
        return [f"The {part} {outcome}." for part, outcome in self._outcomes.items()]

    def _is_too_small(self, method: str, x: Tensor, device: torch.device) -> bool:
        """Whether the GPU would wait for Python, of which a fused call runs about twice as much."""
        if self._compression is None or device.type != "cuda":
            return False
        gpu, cell = gpu_of(device), self._compression**2 if method == "decode" else 1
        fewest = _FEWEST_PIXELS_WITH_HBM if gpu.sm in _HBM else _FEWEST_PIXELS
        return len(x) * x.shape[-2] * x.shape[-1] * cell < gpu.sms * fewest

    def _call(self, method: str, args: tuple, kwargs: dict[str, Any], int8: Int8 | None) -> Any:
        model, part, x = self._model, _PARTS[method], args[0]
        function = functools.partial(getattr(type(model), method), model)
        device = torch.device(kwargs.get("device") or x.device)  # an encoder that takes one is given its pixels in RAM
        if int8 is None and self._is_too_small(method, x, device):  # a sliver of a tile does not speak for the rest
            self._outcomes.setdefault(part, "runs as ComfyUI wrote it, because so small a picture would not gain")
            return function(*args, **kwargs)
        if why := _why_left(getattr(model, part, model), x, int8 is not None):
            self._outcomes[part] = f"runs as ComfyUI wrote it, because {why}"
            return function(*args, **kwargs)
        options = {name: value for name, value in kwargs.items() if name != "output_buffer"}
        result = fuser.call(model, function, args, kwargs, int8, _SAMPLES[method], options, device)
        self._outcomes[part] = _described(fuser.latest)
        return result


def _described(outcome: Counter[str] | str) -> str:
    if isinstance(outcome, str):
        return f"is not fused, because {outcome}"
    return f"is fused ({', '.join(f'{count} {name}' for name, count in sorted(outcome.items()))})"
