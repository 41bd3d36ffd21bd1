"""The Linears of a model that is built. `files/outline.py` finds a file's."""

from typing import Any

from torch import nn

from ..protocols import Patcher
from ..targets import target_of
from . import gguf_extension
from .linear import OctavoLinear, is_stock_linear


def linears(patcher: Patcher, with_gguf: bool = False) -> dict[str, Any]:
    """ComfyUI's own Linears and ours, and if asked ComfyUI-GGUF's."""

    def is_wanted(module: nn.Module) -> bool:
        if isinstance(module, OctavoLinear) or is_stock_linear(module):
            return getattr(module, "weight", None) is not None
        return with_gguf and isinstance(module, nn.Linear) and gguf_extension.stock_class(module) is not None

    return {name: module for name, module in target_of(patcher.model).modules(patcher.model) if is_wanted(module)}


def shape_of(module: Any) -> tuple[int, int]:
    return module.out_features, module.in_features
