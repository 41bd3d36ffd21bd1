"""The Linear that takes the place of ComfyUI's."""

import operator
from typing import Any

import comfy.ops
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ...checkpoint.layer import Layer
from ...checkpoint.narrow import CORRECTION
from ...errors import OctavoError, quoted
from ...quant.formats import BY_DISK_NAME, NEEDS_OCTAVO, Fp8, Narrow, Weight
from ...quant.formats.narrow import CODEBOOK_PART, GROUP_SCALES, ROW_SCALES
from ...runtime.dispatch import describe
from .. import compat
from ..targets import DIFFUSION
from .dense_view import DenseView
from .layouts import LoraSlot, apply_linear, is_ours, unwrap, wrap

COMPUTE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_StockLinear: Any = comfy.ops.mixed_precision_ops().Linear


class OctavoLinear(_StockLinear):
    """ComfyUI loads, offloads and streams it as one of its own quantized Linears; `forward` runs our kernels."""

    def __init__(self, layer: Layer, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(in_features=layer.weight.shape[1], out_features=layer.weight.shape[0], bias=False)
        self.factory_kwargs["dtype"] = dtype
        self.weight_function: list[Any] = []
        self.bias_function: list[Any] = []
        self.slot = LoraSlot()
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        self.hold(layer)

    def hold(self, layer: Layer) -> None:
        """Make this the stored weight."""
        self.weight = nn.Parameter(
            wrap(layer.weight, self.factory_kwargs["dtype"], layer.weight_only, self.slot), False
        )
        # Other extensions that find a stock name here run their own kernels on the codes.
        self.quant_format = NEEDS_OCTAVO + layer.weight.format.disk_name
        self.layout_type = self.weight._layout_cls  # type: ignore[attr-defined]

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self.hold(self.layer())  # a wrapper made outside inference mode cannot be moved inside it, nor the reverse
        return super()._apply(fn, recurse)

    def layer(self) -> Layer:
        weight: Any = self.weight
        return Layer(unwrap(weight), weight._params.weight_only)

    def path(self, device: torch.device) -> str:
        """The back end that it takes on a device, and why if that is a fallback."""
        weight, weight_only = self.layer()
        return describe(device, weight.format, weight_only)

    def state_dict(self, *args: Any, destination: Any = None, prefix: str = "", **kwargs: Any) -> Any:
        """The entries of a float Linear that does the same. Files get theirs from `Layer.tensors`."""
        entries = {} if destination is None else destination
        entries[prefix + "weight"] = DenseView(self.layer().weight, self.slot.lora, self.weight.dtype)
        if self.bias is not None:
            entries[prefix + "bias"] = self.bias
        return entries

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        if state_dict.keys() & {prefix + "weight", prefix + "bias"}:
            raise OctavoError(
                f"A node tried to load weights into quantized layer {quoted(prefix[:-1])}. Put it before Octavo's node."
            )

    def acquire(self, x: Tensor) -> tuple[Any, Tensor | None, Any]:
        """The weight and bias on x's device, and a token for `release`. Another node's patch makes the weight float."""
        weight, bias = self._parameters["weight"], self._parameters["bias"]
        in_place = weight._qdata.device == x.device and not (self.weight_function or self.bias_function)
        if in_place and (bias is None or bias.dtype == x.dtype) and not compat.is_streamed(self):
            return weight, bias, None
        return comfy.ops.cast_bias_weight(
            self,
            dtype=weight.dtype,  # any other would have it dequantized
            device=x.device,
            bias_dtype=x.dtype,
            offloadable=True,
            compute_dtype=x.dtype,
            want_requant=True,
        )

    def release(self, weight: Any, bias: Tensor | None, token: Any) -> None:
        if token is not None:
            comfy.ops.uncast_bias_weight(self, weight, bias, token)

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """It goes through the same two methods as ComfyUI's, because other nodes patch those."""
        comfy.ops.run_every_op()
        return self.forward_comfy_cast_weights(input)

    def forward_comfy_cast_weights(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        weight, bias, token = self.acquire(input)
        try:
            return self._forward(input, weight, bias)
        finally:
            self.release(weight, bias, token)

    def _forward(self, input: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        if is_ours(weight):
            return apply_linear(input, weight, bias, self.slot.on(input.device))
        return nn.functional.linear(input, weight.to(input.dtype), bias)

    @classmethod
    def has_its_own_forward(cls) -> bool:
        """False while another node has patched this class."""
        return _forwards(cls) == _OUR_FORWARDS


_forwards = operator.attrgetter(*compat.FORWARDS)
_OUR_FORWARDS = _forwards(OctavoLinear)


def compute_dtype(model: nn.Module, layer: Any) -> torch.dtype:
    """The dtype of the inputs that one of a model's layers will get."""
    weight = getattr(layer, "weight", None)
    is_plain = type(weight) in (nn.Parameter, QuantizedTensor)
    dtypes = (
        getattr(model, "manual_cast_dtype", None),
        compat.declared_dtype(layer, "weight"),
        getattr(weight if is_plain else getattr(model, DIFFUSION.entry, None), "dtype", None),
    )
    return next((dtype for dtype in dtypes if dtype in COMPUTE_DTYPES), torch.bfloat16)


def is_stock_linear(module: nn.Module) -> bool:
    """Whether it is one of ComfyUI's own Linears. A subclass from a model or an extension has a `forward` to keep."""
    return (type(module).__module__, type(module).__name__) == ("comfy.ops", "Linear")


def is_quantized(module: nn.Module) -> bool:
    """Whether a module's weight is codes with scales, ours or ComfyUI's. A weight merely cast to fp8 is not."""
    return isinstance(getattr(module, "weight", None), QuantizedTensor)


def _unscaled_fp8(module: Any) -> Layer | None:
    weight = module.weight
    if type(weight) is not nn.Parameter or weight.dtype != torch.float8_e4m3fn:
        return None
    scale = torch.ones((), dtype=torch.float32, device=weight.device)
    stored = Weight(Fp8(), weight.detach().view(torch.uint8), scale, (weight.shape[0], weight.shape[1]))
    return Layer(stored, weight_only=not isinstance(module, comfy.ops.fp8_ops.Linear))


def _narrow(module: Any, kind: type[Narrow]) -> Layer | None:
    params = compat.quantization_of(module.weight)
    fields = {GROUP_SCALES: "scale", ROW_SCALES: "s_channel", CODEBOOK_PART: "codebook", CORRECTION: "correction"}
    tensors = {part: params[field] for part, field in fields.items() if params.get(field) is not None}
    tensors["weight"] = compat.codes_of(module.weight)
    format = kind.from_stored(params, tensors)
    return None if format is None else Layer(format.assemble(tensors), compat.is_weight_only(module))


def stored_layer(module: nn.Module) -> Layer | None:
    """What a quantized Linear holds, ours or ComfyUI's, if our kernels can run it. The codes are not copied."""
    if isinstance(module, OctavoLinear):
        return module.layer()
    tensor: Any = getattr(module, "weight", None)
    if tensor is None or not is_stock_linear(module) or compat.scales_its_input(module):
        return None
    if not is_quantized(module):
        return _unscaled_fp8(module)
    kind = BY_DISK_NAME.get(getattr(module, "quant_format", ""))
    if kind and issubclass(kind, Narrow):
        return _narrow(module, kind)
    shape = (tensor.shape[0], tensor.shape[1])
    codes, scale = tensor.layout_cls.get_plain_tensors(tensor)[:2]
    format = kind.from_metadata(compat.quantization_of(tensor), scale.numel() == 1) if kind else None
    if format is None:
        return None
    return Layer(format.adopt(codes, scale, shape), compat.is_weight_only(module))
