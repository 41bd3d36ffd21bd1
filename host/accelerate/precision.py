"""What an accelerated model's block Linears run in, and whether `int8` would be faster on this GPU."""

import weakref
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import nn

from ...kernels.hardware import gpu_of
from ...system.availability import runs_triton
from ...units import counted
from ..model import gguf_extension
from ..model.int8_layers import becomes_int8, has_int8, runs_natively, why_left
from ..model.linear import OctavoLinear, is_quantized
from ..model.outline import linears
from ..model.quantize import is_calibrated_model
from ..model.state import ModelState, state_of
from ..protocols import Patcher


def _format(module: Any, is_on_trial: bool, device: torch.device) -> str:
    if isinstance(module, OctavoLinear):
        weight, weight_only = module.layer()
        return weight.format.precision + (" weight-only" if weight_only and not is_on_trial else "")
    if runs_natively(module, device):
        return "nvfp4, which is quicker than int8 on this GPU"
    if gguf_extension.is_gguf_tensor(module.weight):
        return f"{gguf_extension.type_name(module.weight)} on ComfyUI-GGUF's layers"
    name = getattr(module, "quant_format", None) or str(module.weight.dtype).removeprefix("torch.")
    return f"{name} on ComfyUI's kernels"


def _would_gain(module: Any, floats_stay: bool, is_calibrated: bool, device: torch.device) -> bool:
    """Hopper's and the data centre Blackwell's tensor cores are as quick in fp8 as in int8. A GeForce's are half so."""
    if isinstance(module, OctavoLinear):
        weight, weight_only = module.layer()
        is_fp8 = weight.format.code_dtype != torch.int8
        return (weight_only and not is_calibrated) or (is_fp8 and gpu_of(device).sm // 10 not in (9, 10))
    if is_quantized(module):
        return becomes_int8(module) and not runs_natively(module, device)
    return not floats_stay


class _Planned(NamedTuple):
    linears: list[str]  # all that the model had, which an object patch may change
    in_blocks: list[str]
    is_calibrated: bool


_planned: weakref.WeakKeyDictionary[nn.Module, _Planned] = weakref.WeakKeyDictionary()
"""By model: the lines are made after every run, and planning reads each name and the file's header."""


def precision_lines(patcher: Patcher, is_as_saved: bool) -> list[str]:
    """Lines for the report."""
    device, state, modules = patcher.load_device, state_of(patcher) or ModelState(), linears(patcher, with_gguf=True)
    if patcher.model not in _planned or _planned[patcher.model].linears != list(modules):
        left = why_left(modules, state)
        in_blocks = [name for name in modules if name not in left]
        _planned[patcher.model] = _Planned(list(modules), in_blocks, is_calibrated_model(patcher))
    _, in_blocks, is_calibrated = _planned[patcher.model]
    formats = Counter(_format(modules[name], name in state.on_trial, device) for name in in_blocks)
    lines = [f"Block layers: {'; '.join(f'{count} in {name}' for name, count in formats.items())}"] if formats else []
    if is_as_saved and runs_triton(device):
        ours = (modules[name].layer() for name in in_blocks if isinstance(modules[name], OctavoLinear))
        floats_stay = is_calibrated or has_int8(ours)
        if slower := sum(_would_gain(modules[name], floats_stay, is_calibrated, device) for name in in_blocks):
            lines.append(f"Set precision to int8: on this GPU, {counted(slower, 'layer')} would run faster in it")
    return lines
