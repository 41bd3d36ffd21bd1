"""Our weights as comfy-kitchen tensors, which ComfyUI knows how to move, pin and stream.

The layout has its own name and no stock parent. Under a stock one, ComfyUI and comfy-kitchen call their own kernels
on the codes, which would skip our smoothing and the LoRA.
"""

import dataclasses
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedLayout, QuantizedTensor, register_layout_class, register_layout_op
from comfy_kitchen.tensor.base import BaseLayoutParams, dequantize_args
from torch import Tensor

from ...quant.formats import Format, Weight, quantize_smoothed
from ...runtime.activated import INPUT_ACTS, activated_linear
from ...runtime.call import Call
from ...runtime.compiled import format_key, opaque_linear
from ...runtime.linear import dense, linear
from ...runtime.lora import Lora
from ...runtime.trial import Trial

LAYOUT = "OctavoLayout"
_aten = torch.ops.aten


class LoraSlot:
    """Holds a layer's LoRA and its trial. The host's copies of a weight share the slot, so code that takes the weight
    and goes around `forward` gets them too.

    All slots compare equal: torch.compile must not tell layers apart by them.
    """

    lora: Lora | None = None
    trial: Trial | None = None
    """While there is one, it says whether the layer is weight-only."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LoraSlot)

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return LoraSlot, ()

    def __repr__(self) -> str:
        return "LoraSlot()"

    def on(self, device: torch.device) -> Lora | None:
        """The LoRA on a device. A copy to a GPU is queued on its current stream, ahead of the kernels that read it."""
        return self.lora and self.lora.to(device, non_blocking=device.type == "cuda")


class OctavoLayout(QuantizedLayout):
    @dataclasses.dataclass(frozen=True)
    class Params(BaseLayoutParams):
        format: Any = None
        format_key: str = ""
        smooth: Tensor | None = None  # here, because dynamic VRAM streams only a layer's weight and bias
        weight_only: bool = False
        slot: LoraSlot = dataclasses.field(default_factory=LoraSlot)
        transposed: bool = False

        def _tensor_fields(self) -> list[str]:
            return ["scale"] if self.smooth is None else ["scale", "smooth"]

    @classmethod
    def quantize(
        cls,
        tensor: Tensor,
        *,
        format: Format,
        smooth: Tensor | None = None,
        weight_only: bool = False,
        stochastic_rounding: int | None = None,
        **_: Any,
    ) -> tuple[Tensor, Params]:
        weight = quantize_smoothed(format, tensor, smooth, stochastic_rounding or None)
        return weight.codes, wrap(weight, tensor.dtype, weight_only)._params

    @classmethod
    def requantize_kwargs(cls, qtensor: QuantizedTensor) -> dict[str, Any]:
        return {name: getattr(qtensor._params, name) for name in ("format", "smooth", "weight_only")}

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Params) -> Tensor:
        return dense(_weight(qdata, params), params.slot.lora).to(params.orig_dtype)

    @classmethod
    def get_plain_tensors(cls, qtensor: QuantizedTensor) -> tuple[Tensor, Tensor]:
        return qtensor._qdata, qtensor._params.scale

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: Params) -> dict[str, Tensor]:
        return {name.removeprefix("weight"): tensor for name, tensor in _weight(qdata, params).tensors().items()}

    @classmethod
    def linear_input_act(
        cls,
        weight: QuantizedTensor,
        x: Tensor,
        bias: Tensor | None = None,
        input_act: str | None = None,
        input_act_weight: Tensor | None = None,
        input_act_eps: float = 0.0,
        residual: Tensor | None = None,
        residual_scale: Tensor | None = None,
    ) -> Any:
        """`residual + residual_scale * linear(act(x))` in our two kernels, for hosts that offer it."""
        params = weight._params
        if params.transposed or x.requires_grad or torch.compiler.is_compiling() or input_act not in INPUT_ACTS:
            return NotImplemented
        if residual is not None and residual_scale is None:
            return NotImplemented
        if params.slot.trial is not None and params.slot.trial.is_due:  # the host then calls the Linear by itself
            return NotImplemented
        layer = (unwrap(weight), is_weight_only(weight), params.slot.on(x.device), bias)
        return activated_linear(x, *layer, input_act, input_act_weight, input_act_eps, residual, residual_scale)


register_layout_class(LAYOUT, OctavoLayout)


def wrap(weight: Weight, dtype: torch.dtype, weight_only: bool = False, slot: LoraSlot | None = None) -> Any:
    """A weight as a tensor of `dtype`, sharing its storage."""
    params = OctavoLayout.Params(
        scale=weight.scale,
        orig_dtype=dtype,
        orig_shape=tuple(weight.shape),
        format=weight.format,
        format_key=format_key(weight.format),
        smooth=weight.smooth,
        weight_only=weight_only,
        slot=LoraSlot() if slot is None else slot,
    )
    return QuantizedTensor(weight.codes, LAYOUT, params)


def _weight(codes: Tensor, params: Any) -> Weight:
    shape = params.orig_shape[::-1] if params.transposed else params.orig_shape
    return Weight(params.format, codes, params.scale, shape, params.smooth)


def unwrap(tensor: Any) -> Weight:
    return _weight(tensor._qdata, tensor._params)


def is_ours(tensor: object) -> bool:
    return isinstance(tensor, QuantizedTensor) and tensor._layout_cls == LAYOUT


def is_weight_only(tensor: Any) -> bool:
    params = tensor._params
    return params.weight_only if params.slot.trial is None else params.slot.trial.weight_only


def apply_linear(x: Tensor, weight: Any, bias: Tensor | None, lora: Lora | None) -> Tensor:
    """`F.linear` for one of our tensors, taken in its stored orientation."""
    params = weight._params
    stored = _weight(weight._qdata, params)
    if torch.compiler.is_compiling():
        return opaque_linear(x, params.format_key, *stored[1:], bias, params.weight_only, *(lora or (None,) * 3))
    if params.slot.trial is not None and params.slot.trial.is_due:
        params.slot.trial.judge([Call(x.detach().reshape(-1, x.shape[-1]), stored, x.dtype)])
    return linear(x, stored, bias, is_weight_only(weight), lora)


def _product(op: Any, args: Any, kwargs: Any, x: Any, weight: Any, bias: Any, transposed: bool) -> Tensor:
    ours = is_ours(weight) and weight._params.transposed == transposed and not isinstance(x, QuantizedTensor)
    plain = all(value == 1 for value in kwargs.values()) and (bias is None or bias.dim() == 1)
    if ours and plain and (bias is None or len(bias) == unwrap(weight).shape[0]):
        return apply_linear(x, weight, bias, weight._params.slot.on(x.device))
    return op(*dequantize_args(args), **kwargs)


@register_layout_op(_aten.linear.default, OctavoLayout)
def _linear(_: Any, args: Any, kwargs: Any) -> Tensor:
    return _product(_aten.linear.default, args, kwargs, args[0], args[1], args[2] if len(args) > 2 else None, False)


@register_layout_op(_aten.mm.default, OctavoLayout)
def _mm(_: Any, args: Any, kwargs: Any) -> Tensor:
    return _product(_aten.mm.default, args, kwargs, args[0], args[1], None, True)


@register_layout_op(_aten.addmm.default, OctavoLayout)
def _addmm(_: Any, args: Any, kwargs: Any) -> Tensor:
    return _product(_aten.addmm.default, args, kwargs, args[1], args[2], args[0], True)


@register_layout_op(_aten.t.default, OctavoLayout)
def _t(tensor: Any, args: Any, kwargs: Any) -> Tensor:
    params = tensor._params
    turned = dataclasses.replace(params, orig_shape=params.orig_shape[::-1], transposed=not params.transposed)
    return QuantizedTensor(tensor._qdata, LAYOUT, turned)
