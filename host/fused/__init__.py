"""OctavoAccelerate: fused blocks and faster attention, in place only while this patcher's model runs."""

import functools
from collections import defaultdict
from typing import Any

from comfy.patcher_extension import WrappersMP

from ...errors import log
from ..attention import FastestAttention, preference
from . import flux, wan
from .guard import Guard
from .parts import is_patched

_KEY = "octavo_accelerate"
_DESCRIPTIONS = {description.block: description for family in (flux, wan) for description in family.DESCRIPTIONS}
_OPTIONS_ARGUMENT = 5  # of the host's apply_model


class _Accelerator:
    """An `apply_model` wrapper. It knows blocks by name and holds none, so it serves deep clones too."""

    def __init__(self, guards: dict[str, Guard], attention: FastestAttention | None, choosers: list[str]) -> None:
        self.guards, self.attention = guards, attention
        self.choosers = choosers  # modules for which a model file or a LoRA may choose the attention

    def __call__(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        options = args[_OPTIONS_ARGUMENT]
        chosen = any(preference(executor.class_obj.get_submodule(name)) for name in self.choosers)
        if self.attention and not chosen and "optimized_attention_override" not in options:
            options = {**options, "optimized_attention_override": self.attention}
            args = (*args[:_OPTIONS_ARGUMENT], options, *args[_OPTIONS_ARGUMENT + 1 :])
        compiled = options.get("wrappers", {}).get(WrappersMP.APPLY_MODEL, {}).get("torch.compile")
        fused = []
        try:
            for name, guard in self.guards.items():
                block: Any = None if compiled else executor.class_obj.get_submodule(name)
                if _DESCRIPTIONS.get(type(block)) is not guard.description:
                    guard.step_back("torch.compile or another node has taken it over")
                elif is_patched(block):
                    guard.step_back("another node has patched or hooked its forward")
                else:
                    fused.append(vars(block))
                    fused[-1]["forward"] = functools.partial(guard, block)
            return executor(*args, **kwargs)
        finally:
            for attributes in fused:
                attributes.pop("forward", None)


def accelerate(parent: Any, fuse_blocks: bool = True, attention: bool = True) -> Any:
    """A clone with fused blocks, where its family is described, and with the fastest exact attention."""
    modules = parent.model.named_modules() if fuse_blocks else ()
    guards = {name: Guard(_DESCRIPTIONS[type(block)]) for name, block in modules if type(block) in _DESCRIPTIONS}
    if fuse_blocks and not guards:
        log.info("Octavo: no fused blocks are described for %s, so its own run.", type(parent.model).__name__)
    patcher = parent.clone()
    patcher.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, _KEY)
    choosers = [name for name, module in parent.model.named_modules() if hasattr(module, "comfy_attention")]
    accelerator = _Accelerator(guards, FastestAttention() if attention else None, choosers)
    patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, _KEY, accelerator)
    return patcher


def status(patcher: Any) -> list[str]:
    """Lines for the report: the attention, and what each block did when it last ran. None if not accelerated."""
    lines = []
    for accelerator in patcher.get_wrappers(WrappersMP.APPLY_MODEL, _KEY):
        lines.append(f"Attention: {accelerator.attention.status() if accelerator.attention else 'unchanged'}")
        stacks = defaultdict(list)
        for name, guard in accelerator.guards.items():
            stack, _, number = name.removeprefix("diffusion_model.").rpartition(".")
            stacks[stack, guard.status].append(number)
        lines += [f"{stack} {', '.join(numbers)}: {how}" for (stack, how), numbers in stacks.items()]
        if not stacks:
            lines.append("Fused blocks: none, as they are switched off or not described for this family")
    return lines
