"""The tensor that stands for a quantized weight in a state dict.

ComfyUI and other extensions take a state dict's tensors for float weights: Control-LoRA and difference ControlNets,
model-as-LoRA hooks, LoRA extraction. They also ask for state dicts often, only to list keys and add up sizes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...errors import OctavoError
from ...quant.formats import Weight
from ...runtime.linear import dense
from ...runtime.lora import Lora

_NO_VALUES_NEEDED = {
    *("__get__", "__set__", "__hash__", "__len__", "size", "dim", "numel", "nelement", "element_size"),
    *("is_floating_point", "is_inference", "is_contiguous", "requires_grad_"),
}
_VALUE_PROPERTIES = (Tensor.T, Tensor.mT)
_RAW_MEMORY = {"data_ptr", "untyped_storage", "storage"}
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class DenseView(Tensor):
    """A read-only float tensor that holds no memory: an operation on it dequantizes the weight, with its LoRA."""

    _weight: Weight
    _lora: Lora | None
    _kept: Tensor | None = None

    def __new__(cls, weight: Weight, lora: Lora | None, dtype: torch.dtype) -> "DenseView":
        view = Tensor._make_wrapper_subclass(cls, weight.shape, dtype=dtype, device=weight.codes.device)
        view._weight, view._lora = weight, lora
        return view

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """Of the quantized weight. ComfyUI sizes a model by this."""
        return self._weight.nbytes

    def detach(self) -> "DenseView":
        """`nn.Parameter` needs the same type back."""
        return DenseView(self._weight, self._lora, self.dtype)

    def _dense(self) -> Tensor:
        return dense(self._weight, self._lora).to(self.dtype).contiguous() if self._kept is None else self._kept

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__" and func.__self__ is Tensor.data:  # a write to a dequantized copy would be lost
            return args[0].detach()
        if name in _NO_VALUES_NEEDED and getattr(func, "__self__", None) not in _VALUE_PROPERTIES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        written = args[0] if in_place and args else (kwargs or {}).get("out")
        if isinstance(written, cls):
            raise OctavoError("A node tried to change a quantized weight in place. Put that node before Octavo's.")
        if name in _RAW_MEMORY:  # an address must stay valid, as when safetensors writes the tensor
            args[0]._kept = args[0]._dense()
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._dense, (args, kwargs or {}))
        return func(*args, **kwargs)
