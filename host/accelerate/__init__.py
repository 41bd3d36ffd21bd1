"""OctavoAccelerate: fused blocks and faster attention, in place only while this patcher's model runs."""

import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import comfy.ldm.modules.attention
import torch
from comfy.patcher_extension import WrappersMP
from torch import nn

from ...errors import collect_warnings, warn_once
from ...quant.formats import AS_SAVED
from ...runtime.cuda_graph import release_idle_graphs
from ...system.availability import runs_triton
from ..model.companions import companions
from ..model.takeover import take_over
from ..model.warnings import keep_warnings
from ..protocols import Executor, Patcher
from ..targets import DIFFUSION
from .attention import OVERRIDE, FastestAttention, choices_rule_out_ours, is_host_default
from .attention_8bit import EightBitAttention
from .blocks import Runner, fusing
from .model_blocks import ModelBlocks, submodules
from .precision import precision_lines
from .prompts import sample_with_prompts
from .trials import Trials
from .unet import UnetRun, is_unet

_KEY = "octavo_accelerate"
_OPTIONS_ARGUMENT = 5  # of the host's apply_model
_NO_BLOCKS = "the model has no repeated blocks"
_ATTENTIONS: dict[str, type[FastestAttention | EightBitAttention]] = {
    "fastest": FastestAttention,
    "8-bit": EightBitAttention,
}


class _Accelerator:
    """An `apply_model` wrapper. It may be handed a deep clone, a compiled model, or a guider's second model."""

    def __init__(self, model: Any, fuse_blocks: bool, attention: str, precision: str) -> None:
        self._fuse_blocks = fuse_blocks
        self._is_as_saved = precision == AS_SAVED
        self._trials = Trials()
        self.attention = _ATTENTIONS[attention]() if attention != "unchanged" else None
        self._known: weakref.WeakKeyDictionary[nn.Module, ModelBlocks] = weakref.WeakKeyDictionary()
        self._own = self._blocks_of(DIFFUSION.network(model))
        self._latest: list[ModelBlocks] = []  # of the models in the latest sampling run, as they first ran
        self._companions: list[str] = []  # of that run
        self._unets = self._new_unet_run()
        self._sampler: int | None = None  # its thread, during a run. Further GPUs have threads of their own.

    def _new_unet_run(self) -> UnetRun:
        return UnetRun(not self._is_as_saved, self._refused, self._is_check_due)

    def _refused(self) -> Hashable:
        return self._trials.refused, isinstance(self.attention, EightBitAttention) and self.attention.refused

    def _is_check_due(self) -> bool:
        attention = self.attention
        return self._trials.is_check_due or (isinstance(attention, EightBitAttention) and attention.is_check_due)

    def _blocks_of(self, network: nn.Module) -> ModelBlocks:
        if network not in self._known:
            found = self._known[network] = ModelBlocks(network)
            found.unfused = None if self._fuse_blocks else "fuse_blocks is off"
        return self._known[network]

    def _with_attention(self, chosen: bool, device: torch.device, options: dict[str, Any]) -> dict[str, Any]:
        """`chosen` says that the model names an attention of its own."""
        chosen = chosen or OVERRIDE in options or not is_host_default(comfy.ldm.modules.attention.optimized_attention)
        wanted = self.attention is not None and self.attention.is_wanted(device, chosen)
        return {**options, OVERRIDE: self.attention} if wanted else options

    def __call__(self, executor: Executor, *args: Any, **kwargs: Any) -> Any:
        model, device = executor.class_obj, args[0].device
        root = DIFFUSION.network(model)
        found = self._blocks_of(root)
        if found not in self._latest:
            self._latest.append(found)
        by_position = len(args) > _OPTIONS_ARGUMENT  # as ComfyUI passes them; another node's wrapper may name them
        options = args[_OPTIONS_ARGUMENT] if by_position else kwargs.get("transformer_options", {})
        is_compiled = _is_compiled(root, options)
        chosen = choices_rule_out_ours(found.attention_choices(root), is_compiled)
        options = self._with_attention(chosen, device, options)
        runners: list[tuple[Runner, nn.Module]] = []
        if self._fuse_blocks and self._sampler == threading.get_ident() and is_unet(root) and not is_compiled:
            runners += self._unets.runners(root, model.current_patcher, args[0], options) if has_kernels(device) else []
            options = self._unets.with_graph(options, model.current_patcher, device)
        if by_position:
            args = (*args[:_OPTIONS_ARGUMENT], options, *args[_OPTIONS_ARGUMENT + 1 :])
        else:
            kwargs["transformer_options"] = options

        if self._fuse_blocks:
            found.unfused = _why_not_fused(model, device, is_compiled) if found.blocks else _NO_BLOCKS
            if found.unfused and found.blocks:
                whose = "" if found is self._latest[0] else " of the second model"
                warn_once(f"no block{whose} is fused, because {found.unfused}.")
        blocks = [] if is_compiled else list(submodules(root, found.blocks))
        if not found.unfused:
            runners += [(found.blocks[path], module) for path, module in blocks]
        forward: AbstractContextManager[None] = nullcontext()
        whose = "" if found is self._latest[0] else "the second model's "
        if isinstance(attention := options.get(OVERRIDE), EightBitAttention):
            forward = attention.forward(options.get("sigmas"), is_compiled)
            runners += [(attention.marker(whose + path), module) for path, module in blocks]
        with forward, self._trials.forward(model, whose, options.get("sigmas"), is_compiled), fusing(runners):
            return executor(*args, **kwargs)

    def sample(self, executor: Executor, *args: Any, **kwargs: Any) -> Any:
        """An `outer_sample` wrapper."""
        self._latest, self._trials = [], Trials()
        self._companions = companions(executor.class_obj.model_patcher, executor.class_obj.conds)
        self._known.clear()  # the patchers that share this wrapper may have other object patches
        if isinstance(self.attention, EightBitAttention):
            self.attention.start_sampling()
        self._unets, self._sampler = self._new_unet_run(), threading.get_ident()
        try:
            return executor(*args, **kwargs)
        finally:
            self._sampler = None
            self._unets.finish()
            release_idle_graphs()

    def status(self) -> list[str]:
        first, *others = (found.status() for found in self._latest or [self._own])
        second = [f"Second model: {line}" for lines in others if lines != first for line in lines]
        attention = self.attention.status() if self.attention else ["Attention: unchanged"]
        return [*attention, *first, *second]

    def layer_status(self, patcher: Patcher) -> list[str]:
        lines = [*precision_lines(patcher, self._is_as_saved), *self._trials.status(), *self._unets.status()]
        if self._companions:
            lines.append(f"Other nodes' models, neither quantized nor fused: {', '.join(self._companions)}")
        return lines


def _why_not_fused(model: nn.Module, device: torch.device, is_compiled: bool) -> str | None:
    if not has_kernels(device):
        return "Triton's kernels do not run on this device"
    if not getattr(getattr(model, "octavo_adapters", None), "layers", None):
        return "the model has no 8-bit layer that Octavo runs. Set Accelerate's precision to int8"
    return "the model is compiled" if is_compiled else None


def _is_compiled(network: nn.Module, options: dict[str, Any]) -> bool:
    """By ComfyUI's TorchCompileModel, or by an object patch with what `torch.compile` returns."""
    wrappers = options.get("wrappers", {}).get(WrappersMP.APPLY_MODEL, {})
    return bool(wrappers.get("torch.compile")) or "_orig_mod" in network._modules


def has_kernels(device: torch.device) -> bool:
    """On a GPU, torch's stand-ins for our kernels would be slower than ComfyUI's own code."""
    return device.type == "cpu" or runs_triton(device)


@collect_warnings()
def accelerate(
    parent: Patcher, fuse_blocks: bool = True, attention: str = "fastest", precision: str = AS_SAVED
) -> Patcher:
    """A model that runs its layers on our kernels, as they are saved or in "int8", with fused blocks and faster
    attention.
    """
    if has_kernels(parent.load_device):
        parent = take_over(parent, precision)
    elif precision != AS_SAVED:
        warn_once(
            "the model runs as it was saved, because int8 needs Triton's kernels, which do not run on this device. "
            "`octavo doctor` says why."
        )
    patcher = parent.clone()
    accelerator = _Accelerator(patcher.model, fuse_blocks, attention, precision)
    wrappers: dict[str, Callable[..., Any]] = {
        WrappersMP.APPLY_MODEL: accelerator,
        WrappersMP.OUTER_SAMPLE: accelerator.sample,
        WrappersMP.SAMPLER_SAMPLE: sample_with_prompts,
    }
    for kind, wrapper in wrappers.items():
        patcher.remove_wrappers_with_key(kind, _KEY)
        patcher.add_wrapper_with_key(kind, _KEY, wrapper)
    return keep_warnings(patcher)


def status(patcher: Patcher) -> list[str]:
    """Lines for the report: the attention, and what each block did when it last ran. Empty if not accelerated."""
    return [line for wrapper in patcher.get_wrappers(WrappersMP.APPLY_MODEL, _KEY) for line in wrapper.status()]


def layer_status(patcher: Patcher) -> list[str]:
    """More such lines: what the blocks' Linears run in, and which models ran beside them as they were."""
    wrappers = patcher.get_wrappers(WrappersMP.APPLY_MODEL, _KEY)
    return [line for wrapper in wrappers for line in wrapper.layer_status(patcher)]
