"""ComfyUI as fusion's `Host`: its Linears, its way of fetching weights, and its attention calls."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn

from ...fusion.graph import Attention
from ...fusion.host import Borrowed, RecordAttention
from ...quant.formats import Weight
from .. import compat
from ..model.layouts import is_weight_only, unwrap
from ..model.linear import OctavoLinear
from .attention import OVERRIDE, FastestAttention, Override, attention_options, hand_over

default_override: ContextVar[Override | None] = ContextVar("default_override", default=None)
"""For the fused blocks of a model that passes no options to its attention, as a VAE does."""


def _nothing() -> None:
    pass


class ComfyHost:
    """See `fusion.host.Host` for what each member means."""

    package = "comfy"
    libraries = frozenset({"comfy_kitchen", "einops", "numpy"})
    forwards: tuple[str, ...] = compat.FORWARDS
    patch_lists: tuple[str, ...] = ("weight_function",)

    def is_linear(self, module: nn.Module) -> bool:
        state = vars(module)
        return "in_features" in state and "out_features" in state and not module._modules

    def is_quantized(self, module: nn.Module) -> bool:
        """A `weight_function` is another node's patch, under which ComfyUI hands over the weight as floats."""
        ours = type(module) is OctavoLinear and OctavoLinear.has_its_own_forward()
        return ours and not module.weight_function

    def stored_weight(self, module: nn.Module) -> Weight | None:
        return module.layer().weight if isinstance(module, OctavoLinear) else None

    def borrow(self, module: Any, like: Tensor) -> Borrowed:
        weight, bias, token = module.acquire(like)
        give_back = _nothing if token is None else functools.partial(module.release, weight, bias, token)
        params, lora = weight._params, module.slot.lora and module.slot.on(like.device)
        is_resident = token is None or compat.is_in_its_own_vram(module)
        trial = module.slot.trial if module.slot.trial is not None and module.slot.trial.is_due else None
        weight_only = is_weight_only(weight)
        return Borrowed(unwrap(weight), params.format_key, weight_only, bias, lora, give_back, is_resident, trial)

    def keep(self, module: Any, like: Tensor) -> Borrowed:
        layer = self.borrow(module, like)
        if layer.give_back is _nothing:
            return layer
        try:
            format, codes, scale, shape, smooth = layer.weight
            weight = Weight(format, codes.clone(), scale.clone(), shape, None if smooth is None else smooth.clone())
            bias = None if layer.bias is None else layer.bias.clone()
            return layer._replace(weight=weight, bias=bias, give_back=_nothing, is_resident=True)
        finally:
            layer.give_back()

    def manages(self, module: nn.Module) -> bool:
        return compat.is_managed(module)

    def stand_in_attributes(self, fetched: Callable[[str, Tensor], Tensor]) -> dict[str, Any]:
        return {
            **compat.CAST_WEIGHTS,
            **compat.FORCE_FORWARD,
            "weight_function": [functools.partial(fetched, "weight")],
            "bias_function": [functools.partial(fetched, "bias")],
        }

    def fetch(self, module: Any, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor | None]:
        weight, bias = module._parameters["weight"], module._parameters.get("bias")
        is_patched = module.weight_function or module.bias_function
        if weight.device == device and not is_patched and not compat.is_streamed(module):
            return weight, bias
        weight, bias, token = comfy.ops.cast_bias_weight(module, None, dtype, device, dtype, offloadable=True)
        try:
            return weight.clone(), None if bias is None else bias.clone()
        finally:
            comfy.ops.uncast_bias_weight(module, weight, bias, token)

    def intercept(self, frame: FrameType, record: RecordAttention) -> None:
        """Put an override into the keyword arguments that ComfyUI's attention wrapper is about to read.

        That catches calls that were given no options too, and keeps the call as it was made, with its containers.
        """
        call = compat.attention_call(frame)
        if call is None:
            return
        function, (q, *_), live = call
        kwargs, containers = dict(live), issubclass(type(q), compat.attention_container())

        def describe(args: tuple) -> Attention:
            options = attention_options(args[3:], kwargs)
            split_input, split_output = bool(options.get("skip_reshape")), bool(options.get("skip_output_reshape"))
            return Attention(function, options["heads"], split_input, split_output, containers)

        def override(_: Any, *args: Any, **__: Any) -> Tensor:
            return record(lambda: describe(args), args, kwargs)

        live.pop(compat.PREFERRED_ATTENTION, None)
        live["transformer_options"] = {OVERRIDE: override}

    def attend(self, call: Attention, qkv: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        override = (kwargs.get("transformer_options") or {}).get(OVERRIDE) or default_override.get()
        if isinstance(override, Override):
            result = override.attempt(call.function, qkv, attention_options(args, kwargs), call.repeat)
            if result is not None:
                return result
            kwargs = {**kwargs, compat.INSIDE_WRAPPER: True}  # or ComfyUI would hand the call to the override again
        dim = qkv[0].shape[-1] if call.split_input else qkv[0].shape[-1] // call.heads
        hand_over(qkv, call.repeat, dim, compat.attention_container() if call.containers else None)
        return call.function(*qkv, *args, **kwargs)

    def with_heads(
        self, call: Attention, qkv: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any], heads: int
    ) -> tuple[Sequence[Any], dict[str, Any]] | None:
        """A mask may differ by head, and another node's override may count its calls or mix the heads."""
        override = (kwargs.get("transformer_options") or {}).get(OVERRIDE)
        has_tensors = any(isinstance(value, Tensor) for value in (*args, *kwargs.values()))
        if has_tensors or not isinstance(override, Override | None):
            return None
        if override is not None:
            override = override.for_call(call.function, qkv, attention_options(args, kwargs))
            kwargs = {**kwargs, "transformer_options": {**kwargs["transformer_options"], OVERRIDE: override}}
        return ((heads, *args[1:]), kwargs) if args else (args, {**kwargs, "heads": heads})

    @contextlib.contextmanager
    def without_side_effects(self, modules: Sequence[nn.Module], values: Sequence[Any]) -> Iterator[None]:
        """Take off, for the duration, what must not run more often than the model does.

        That is 8-bit attention and the layers' trials, another node's attention and its hooks on Linears, which count
        their calls, and the patches that dynamic VRAM would add to a prefetched weight a second time.
        """
        hidden: list[tuple[dict[Any, Any], Any]] = []
        for options in {id(value): value for value in values}.values():  # after a leaf, one may come twice
            if type(options) is dict and type(options.get(OVERRIDE)) not in (FastestAttention, type(None)):
                hidden.append((options, OVERRIDE))
        for linear in filter(self.is_linear, modules):
            hidden += [(hooks, key) for hooks in (linear._forward_hooks, linear._forward_pre_hooks) for key in hooks]
            hidden += [(vars(linear), name) for name in self.forwards if name in vars(linear)]
        hidden += [(vars(module), name) for module in modules for name in compat.repeated_patches(module)]
        kept = [entries.pop(key) for entries, key in hidden]
        trials = (module.slot.trial for module in modules if isinstance(module, OctavoLinear))
        due = [trial for trial in trials if trial is not None and trial.is_due]
        for trial in due:
            trial.is_due = False
        default = default_override.get()
        token = default_override.set(default if type(default) is FastestAttention else None)
        try:
            yield
        finally:
            default_override.reset(token)
            for trial in due:
                trial.is_due = True
            for (entries, key), value in zip(hidden, kept, strict=True):
                entries[key] = value
