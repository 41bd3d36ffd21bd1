"""What an accelerated model's block Linears run in, and whether `int8` would be faster on this GPU."""

from collections import Counter
from typing import Any

import torch

from ...kernels.hardware import gpu_of
from ...system.availability import runs_triton
from ...units import counted
from ..model import gguf_extension
from ..model.int8_layers import becomes_int8, keeps_floats, planned_layers, runs_natively
from ..model.linear import OctavoLinear, is_quantized
from ..model.quantize import is_calibrated_model
from ..model.state import ModelState, state_of
from ..model.takeover import all_linears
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


def precision_lines(patcher: Patcher, is_as_saved: bool) -> list[str]:
    """Lines for the report."""
    device, state, modules = patcher.load_device, state_of(patcher) or ModelState(), all_linears(patcher)
    planned = {name: modules[name] for name in planned_layers(modules, state)}
    formats = Counter(_format(module, name in state.on_trial, device) for name, module in planned.items())
    lines = [f"Block layers: {'; '.join(f'{count} in {name}' for name, count in formats.items())}"] if formats else []
    if is_as_saved and runs_triton(device):
        floats_stay = keeps_floats(patcher, (m.layer() for m in planned.values() if isinstance(m, OctavoLinear)))
        is_calibrated = is_calibrated_model(patcher)
        if slower := sum(_would_gain(module, floats_stay, is_calibrated, device) for module in planned.values()):
            lines.append(f"Set precision to int8: on this GPU, {counted(slower, 'layer')} would run faster in it")
    return lines
