"""Running a text encoder's quantized layers on our kernels, whichever loader opened it. Nothing is rounded."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ...errors import collect_warnings, warn_once
from ...quant.formats.rerounded import Rerounded
from ...system.availability import runs_triton
from ...units import counted
from .. import compat
from ..protocols import Clip, Patcher
from ..targets import with_patcher
from . import gguf_extension
from .int8_layers import as_stored
from .linear import Layer, OctavoLinear
from .outline import linears
from .state import ModelState, layers_of, state_of
from .swap import Base, base_if_any
from .takeover import may_be_stored, on_shared_base


def _others(patcher: Patcher) -> dict[str, Any]:
    """The Linears that are not ours."""
    modules = linears(patcher, with_gguf=True)
    return {name: module for name, module in modules.items() if not isinstance(module, OctavoLinear)}


def _is_float(module: Any) -> bool:
    is_gguf = gguf_extension.is_gguf_tensor(module.weight)
    return gguf_extension.is_float(module.weight) if is_gguf else not may_be_stored(module)


def _new_base(parent: Patcher, weight_only: bool) -> Base | None:
    before, layers, reasons = state_of(parent) or ModelState(), {}, {}
    for name, module in _others(parent).items():
        if _is_float(module):
            reasons[name] = before.reasons.get(name, "float in the file")
        elif compat.has_its_own_gemv(module):
            reasons[name] = "ComfyUI has a kernel of its own for this model's tokens"
        elif layer := as_stored(module):
            layers[name] = Layer(layer.weight, weight_only or layer.weight_only)  # the file may ask for it too
        else:
            reasons[name] = "already in a format that ComfyUI runs itself"
    return base_if_any(parent, layers, replace(before, reasons=reasons))


@collect_warnings()
def take_over_clip(clip: Clip, weight_only: bool = True) -> Clip:
    """A CLIP whose quantized layers are ours, over the same bytes. The parent's LoRAs run beside the weights."""
    parent, result = clip.patcher, clip.clone()
    if all(map(_is_float, _others(parent).values())):
        return result
    if parent.load_device.type != "cpu" and not runs_triton(parent.load_device):
        warn_once(
            "the text encoder runs as before, because Triton's kernels do not run on this device. "
            "`octavo doctor` says why."
        )
        return result
    patcher = on_shared_base(parent, ("encoder", weight_only), lambda: _new_base(parent, weight_only))
    return result if patcher is parent else with_patcher(result, patcher)


def _our_format(module: OctavoLinear) -> str:
    weight, weight_only = module.layer()
    name = weight.format.source if weight_only and isinstance(weight.format, Rerounded) else weight.format.precision
    return f"{name}, with {'float' if weight_only else 'quantized'} activations"


def _other_format(module: Any) -> str:
    if _is_float(module):
        return "float"
    name = gguf_extension.type_name(module.weight) or getattr(module, "quant_format", None) or module.weight.dtype
    return str(name).removeprefix("torch.") + (" with AWQ scales" if compat.scales_its_input(module) else "")


def _listed(formats: Iterable[str]) -> str:
    return "; ".join(f"{counted(count, 'layer')} in {name}" for name, count in Counter(formats).items())


def takeover_lines(parent: Patcher, result: Patcher) -> list[str]:
    """What `take_over_clip` took and what it left."""
    before, ours, others = layers_of(parent), layers_of(result), _others(result).values()
    groups = {
        "Taken": _listed(_our_format(module) for name, module in ours.items() if name not in before) or "nothing",
        "As an earlier Octavo node set them": _listed(map(_our_format, before.values())),
        "Left as they were": _listed(map(_other_format, others)),
    }
    lines = [f"{title}: {layers}" for title, layers in groups.items() if layers]
    if others and not ours and all(map(_is_float, others)):
        lines.append("Only quantized layers are taken. To quantize these, use Load CLIP (Octavo).")
    return lines
