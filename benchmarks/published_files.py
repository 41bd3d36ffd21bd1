"""A model's tensors as publishers save them: in each kind of file that ComfyUI opens by itself."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from comfyui_octavo.checkpoint.layer_metadata import metadata_tensor
from comfyui_octavo.checkpoint.writer import write_file
from comfyui_octavo.cli.benchmarks.contenders import stock_entries
from comfyui_octavo.quant.formats import Format
from comfyui_octavo.quant.plan import Options, plan_layers

Entries = Iterator[tuple[str, Tensor]]

_MOST_PARTS = 6  # tensors that a quantized weight becomes
_MARKED_SHARES = {"marked fp8": 1.0, "part-marked fp8": 0.41}  # the second is reported of Krea 2's official file
KINDS = ("bf16", "int8", "fp8", *_MARKED_SHARES, "plain fp8", "e5m2", "mxfp8", "nvfp4", "w4a8")
"""fp8 has a scale for each layer, and marked layers ask for full precision. Plain fp8 is a cast of every tensor."""


def chosen_formats(model: nn.Module, precision: str = "int8") -> dict[str, Format]:
    """By the weight's name, for the layers that Octavo would pick."""
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    shapes = {name: (module.out_features, module.in_features) for name, module in linears.items()}
    plan = plan_layers(shapes, Options(precision))
    return {f"{name}.weight": choice.format for name, choice in plan.items() if choice.format}


def _marked(entries: dict[str, Tensor]) -> dict[str, Tensor]:
    metadata = json.loads(entries["comfy_quant"].numpy().tobytes())
    return entries | {"comfy_quant": metadata_tensor(metadata | {"full_precision_matrix_mult": True})}


def as_published(model: nn.Module, weights: Iterable[tuple[str, Tensor]], kind: str) -> Entries:
    """The entries of a file of this kind, rounded by comfy-kitchen. `model` gives the layers, and needs no memory."""
    chosen = list(chosen_formats(model))
    marked = chosen[: round(len(chosen) * _MARKED_SHARES.get(kind, 0))]
    for key, weight in weights:
        if kind == "plain fp8":
            yield key, weight.to(torch.float8_e4m3fn)
        elif kind == "bf16" or key not in chosen:
            yield key, weight
        else:
            entries = stock_entries(weight, "fp8" if kind in _MARKED_SHARES else kind)
            entries = _marked(entries) if key in marked else entries
            yield from ((key.removesuffix("weight") + part, tensor) for part, tensor in entries.items())


def write_entries(path: Path, model: nn.Module, entries: Entries) -> None:
    """Write a model's file as its entries come, with room in the header for any kind."""
    write_file(path, list(model.state_dict()) * _MOST_PARTS, entries, {})
