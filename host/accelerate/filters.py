"""The int8 weights of a model's convolutions.

They are rounded from the weight that each call got, so a LoRA that ComfyUI has merged into it is in them.
"""

import math
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor, nn

from ...kernels.allocation import lasting_allocations
from ...runtime import conv
from ...system.vram import vram

_SHARE = 1 / 4  # of free VRAM, since ComfyUI does not know of them
_MOST_BYTES = 512 << 20


def int8_convolutions(network: nn.Module) -> dict[str, nn.Module]:
    """Those that have an int8 kernel, by name. A 1 x 1 convolution is bound by memory, and would gain nothing."""

    def gains(module: nn.Module) -> bool:
        if not isinstance(module, nn.Conv2d | nn.Conv3d) or module.groups != 1 or set(module.dilation) != {1}:
            return False
        shape = (module.out_channels, module.in_channels, *module.kernel_size)
        return math.prod(module.kernel_size) > 1 and conv.fits_int8(shape, module.stride)

    return {name: module for name, module in network.named_modules() if gains(module)}


def room_for_filters(device: torch.device) -> float:
    return min(_MOST_BYTES, vram(device).free * _SHARE) if device.type == "cuda" else _MOST_BYTES


class Filters:
    """The `int8` argument of a `ConvFuser`."""

    def __init__(self, chosen: Iterable[nn.Module] = (), room: float = 0) -> None:
        """Up to `room` bytes are kept, so the weights must then not change. The rest are rounded at each call."""
        self.chosen = set(chosen)
        """The convolutions that run in int8."""
        self.used: set[nn.Module] = set()
        """Those that have."""
        self._kept: dict[Hashable, conv.Int8Filter] = {}
        self._room = room

    def __call__(self, module: nn.Module, weight: Tensor) -> conv.Int8Filter | None:
        if module not in self.chosen:
            return None
        self.used.add(module)
        key = module, weight.shape  # for a video's first frame, ComfyUI may take only a weight's last tap in time
        if key in self._kept:
            return self._kept[key]
        if weight.numel() > self._room:
            return conv.quantize_filter(weight)
        with lasting_allocations():
            self._kept[key] = conv.quantize_filter(weight)
        self._room -= weight.numel()
        return self._kept[key]
