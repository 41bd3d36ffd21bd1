"""The Linears to compare. Each is a module as a sampler would call it, made from the same bf16 weight and bias."""

import importlib.util
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import comfy.ops
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ...checkpoint.layer_metadata import metadata_tensor
from ...host.model.linear import Layer, OctavoLinear
from ...quant.formats import Fp8, format_for

Maker = Callable[[Tensor, Tensor], Callable[[Tensor], Tensor]]

_STOCK_FORMATS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {  # layer metadata, and quantizer options
    "int8": ({"format": "int8_tensorwise", "convrot": True}, {"convrot": True, "per_channel": True}),
    "fp8": ({"format": "float8_e4m3fn"}, {"scale": "recalculate"}),
    "e5m2": ({"format": "float8_e5m2"}, {"scale": "recalculate"}),
    "mxfp8": ({"format": "mxfp8"}, {}),
    "nvfp4": ({"format": "nvfp4"}, {}),
    "w4a8": ({"format": "asym_w4a8_int8", "convrot": True}, {}),  # from ComfyUI 0.33 on
}


def stock_entries(weight: Tensor, format: str) -> dict[str, Tensor]:
    """A layer's state dict, quantized by comfy-kitchen as stock files are."""
    metadata, options = _STOCK_FORMATS[format]
    if "convrot" in metadata:
        group = format_for("int8", weight.shape[1]).rotation
        rotation = {"convrot_groupsize": group} if group else {"convrot": False}
        metadata, options = metadata | rotation, options | rotation
    layout = comfy.ops.QUANT_ALGOS[metadata["format"]]["comfy_tensor_layout"]
    entries = QuantizedTensor.from_float(weight, layout, **options).state_dict("weight")
    return {**entries, "comfy_quant": metadata_tensor(metadata)}


def _stock(format: str, weight: Tensor, bias: Tensor) -> nn.Module:
    """What ComfyUI itself builds on this GPU for a file of that format."""
    config = SimpleNamespace(quant_config={"mixed_ops": True})
    operations = comfy.ops.pick_operations(None, weight.dtype, weight.device, model_config=config)
    module = operations.Linear(weight.shape[1], weight.shape[0], device=weight.device)
    module.load_state_dict({**stock_entries(weight, format), "bias": bias})
    return module


def _float(weight: Tensor, bias: Tensor, kind: Any = comfy.ops.disable_weight_init.Linear) -> nn.Module:
    module = kind(weight.shape[1], weight.shape[0], device="meta")
    module.weight, module.bias = nn.Parameter(weight, False), nn.Parameter(bias, False)
    return module


def _torchao(weight: Tensor, bias: Tensor) -> Any:
    """Row-scaled fp8, compiled for this one shape: uncompiled, torchao is slower than bf16."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    module = nn.Sequential(_float(weight, bias, nn.Linear))
    quantize_(module, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))
    torch.compiler.reset()
    return torch.compile(module, dynamic=False)


def _ours(precision: str, weight_only: bool, weight: Tensor, bias: Tensor) -> nn.Module:
    format = Fp8() if precision == "fp8" else format_for(precision, weight.shape[1])  # fp8 comes only from files
    return OctavoLinear(Layer(format.quantize(weight), weight_only), bias, weight.dtype)


def contenders() -> dict[str, Maker]:
    """By name, a function that builds each Linear from a weight [N, K] and a bias [N]."""
    return {
        "bf16": _float,
        **{f"stock {format}": partial(_stock, format) for format in ("int8", "fp8", "mxfp8")},
        **({"torchao fp8": _torchao} if importlib.util.find_spec("torchao") else {}),
        "octavo int8": partial(_ours, "int8", False),
        "octavo fp8": partial(_ours, "fp8", False),
        "octavo mxfp8": partial(_ours, "mxfp8", False),
        "octavo int8 weight-only": partial(_ours, "int8", True),
        "octavo mxfp8 weight-only": partial(_ours, "mxfp8", True),
    }
