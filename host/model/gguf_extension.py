"""Reading the tensors and layers of the extension ComfyUI-GGUF, which Octavo does not import."""

from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.gguf_types import BLOCK_TYPES
from ...quant.formats import Weight
from ...quant.formats.gguf import Gguf
from ...system.availability import quantizer_ops

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def is_gguf_tensor(tensor: object) -> bool:
    return type(tensor).__name__ == "GGMLTensor"


def type_name(tensor: Any) -> str | None:
    """Such as Q4_K. None for a tensor that has the class only because it was computed from one."""
    return getattr(getattr(tensor, "tensor_type", None), "name", None)


def is_float(tensor: Any) -> bool:
    """Whether one of the extension's tensors holds plain values, and no blocks."""
    return type_name(tensor) in (None, *_FLOAT_TYPES)


def is_readable(tensor: Any) -> bool:
    return is_gguf_tensor(tensor) and type_name(tensor) in (None, *_FLOAT_TYPES, *BLOCK_TYPES)


def _raw(tensor: Tensor) -> Tensor:
    """The same memory, without the class that misstates its shape."""
    with torch._C.DisableTorchFunctionSubclass():
        return Tensor.detach(tensor).as_subclass(Tensor)


def block_weight(tensor: Any) -> Weight | None:
    """A quantized matrix over the very same bytes. None for floats, and for rows that are not whole blocks."""
    name = type_name(tensor) if is_gguf_tensor(tensor) else None
    if name not in BLOCK_TYPES or len(tensor.shape) != 2 or not Gguf(name, tensor.shape[1]).fits(tensor.shape):
        return None
    rows, width = tensor.shape
    codes = _raw(tensor).view(torch.int8).view(rows, -1)
    return Weight(Gguf(name, width), codes, torch.ones((), device=codes.device), (rows, width))


def readable(tensor: Any, dtype: torch.dtype) -> Tensor:
    """Any other tensor as it is. For one of the extension's, a plain copy, with blocks decoded to `dtype`."""
    if not is_gguf_tensor(tensor):
        return tensor
    name, raw, shape = type_name(tensor), _raw(tensor), tuple(tensor.shape)
    if name in BLOCK_TYPES:
        blocks = raw.view(torch.int8).view(-1, BLOCK_TYPES[name].nbytes)
        return quantizer_ops(raw.device).decode_gguf(blocks, name, BLOCK_TYPES[name].values, dtype).view(shape)
    return (raw.view(_FLOAT_TYPES[name]) if name and not raw.is_floating_point() else raw).view(shape).clone()


def is_its_patcher(patcher: object) -> bool:
    return type(patcher).__name__ == "GGUFModelPatcher"


def stock_class(module: nn.Module) -> type | None:
    """For one of the extension's layers, the class of ComfyUI's that it extends. None for any other module."""
    bases = type(module).__mro__
    if not any(base.__name__ == "GGMLLayer" for base in bases):
        return None
    return next((base for base in bases if base.__module__ == "comfy.ops"), None)
