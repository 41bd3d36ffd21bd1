"""A model's large Linears as random GGUF blocks, for Octavo and for ComfyUI-GGUF. Start ComfyUI first.

Only the time and memory of such a model mean anything.
"""

import functools
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import comfy.sd
import gguf
import torch

from comfyui_octavo.host.model.linear import Layer
from comfyui_octavo.host.model.outline import linears
from comfyui_octavo.host.model.state import ModelState
from comfyui_octavo.host.model.swap import swap_layers
from comfyui_octavo.host.targets import short_name
from comfyui_octavo.quant.formats import Weight
from comfyui_octavo.quant.formats.gguf import Gguf
from comfyui_octavo.quant.plan import Options, plan_layers

_DISTINCT_ROWS = 256  # random blocks are made on the CPU, so a weight draws its rows from this many
_PEER = "comfyui_gguf"


def chosen_linears(model: Any) -> dict[str, Any]:
    """The Linears that Octavo would quantize, by name."""
    modules = linears(model)
    choices = plan_layers({short_name(name): tuple(module.weight.shape) for name, module in modules.items()}, Options())
    return {name: module for name, module in modules.items() if choices[short_name(name)].format}


@functools.cache
def _distinct_rows(type_name: str, width: int) -> Weight:
    like = torch.randn(_DISTINCT_ROWS, width, generator=torch.Generator().manual_seed(0)) * width**-0.5
    return Gguf(type_name, width).example(like)


def random_blocks(type_name: str, shape: Sequence[int], device: torch.device) -> Weight | None:
    """A weight of about the size of a random model's. None if its rows would not be whole blocks."""
    rows, width = shape
    if not Gguf(type_name, width).fits(shape):
        return None
    example = _distinct_rows(type_name, width).to(device)
    drawn = torch.randint(_DISTINCT_ROWS, (rows,), generator=torch.Generator().manual_seed(0)).to(device)
    return example._replace(codes=example.codes.view(_DISTINCT_ROWS, -1)[drawn], shape=(rows, width))


def _random_blocks(model: Any, type_name: str) -> dict[str, Weight]:
    weights = {name: module.weight for name, module in chosen_linears(model).items()}
    blocks = {name: random_blocks(type_name, weight.shape, weight.device) for name, weight in weights.items()}
    return {name: weight for name, weight in blocks.items() if weight}


def for_octavo(model: Any, type_name: str) -> Any:
    layers = {name: Layer(weight) for name, weight in _random_blocks(model, type_name).items()}
    return swap_layers(model, layers, ModelState())


def _peer_ops(folder: Path | None) -> ModuleType:
    """ComfyUI-GGUF's `ops` module, without its nodes."""
    if folder is None or not (folder / "ops.py").is_file():
        raise SystemExit("The ComfyUI-GGUF contenders need --comfyui-gguf FOLDER, with a clone of that extension.")
    package = importlib.machinery.ModuleSpec(_PEER, None, is_package=True)
    package.submodule_search_locations = [str(folder)]
    sys.modules.setdefault(_PEER, importlib.util.module_from_spec(package))
    return importlib.import_module(f"{_PEER}.ops")


def for_comfyui_gguf(model: Any, type_name: str, folder: Path | None) -> Any:
    """The same blocks in ComfyUI-GGUF's tensors and layers, with its loader's default settings."""
    ops, weights = _peer_ops(folder), dict(model.model.diffusion_model.state_dict())
    kind = gguf.GGMLQuantizationType[type_name]
    for name, weight in _random_blocks(model, type_name).items():
        blocks, shape = weight.codes.view(torch.uint8), torch.Size(weight.shape)
        weights[f"{short_name(name)}.weight"] = ops.GGMLTensor(blocks, tensor_type=kind, tensor_shape=shape)
    options = {"custom_operations": ops.GGMLOps(), "dtype": torch.bfloat16}
    return comfy.sd.load_diffusion_model_state_dict(weights, options)
