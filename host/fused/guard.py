"""Deciding, for each call of a block, between our description and the host's own code."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...errors import warn_once
from ...kernels import torch_ops
from ...quant.card import first_line, quantizer_ops
from ..linear import OctavoLinear
from .parts import Description, NotHandled, is_patched

FUSED = "fused"

_OUTSIDE_BLOCKS = {"post_input", "double_block"}  # patches that the model applies between its blocks
_CHECKED_TOKENS = 1024
_NUDGE = 2**-7  # one step of bfloat16
_NOISE_ALLOWED = 1.5

_signature = functools.cache(inspect.signature)


def _quantized_parts(module: Any, path: str = "") -> int:
    """How many of its Linears are ours. A description goes around the other parts, so they must be untouched."""
    count = 0
    for name, part in module._modules.items():
        if part is None or "in_features" in vars(part):  # `project` calls a patched Linear
            count += type(part) is OctavoLinear
        elif is_patched(part):
            raise NotHandled(f"another node has patched or hooked its {path}{name}")
        else:
            count += _quantized_parts(part, f"{path}{name}.")
    return count


def _handled(description: Description, block: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The call's arguments by name, if we handle them all."""
    if not _quantized_parts(block):
        raise NotHandled("it has no quantized layer")
    signature, known = _signature(type(block).forward), _signature(description.run).parameters
    bound = signature.bind(block, *args, **kwargs)
    given = {name: value for name, value in bound.arguments.items() if value is not None and value is not block}
    for name in given.keys() - known.keys():
        raise NotHandled(f"it is given {name}")
    bound.apply_defaults()
    arguments = {name: value for name, value in bound.arguments.items() if name in known}
    for name, patches in arguments["transformer_options"].get("patches", {}).items():
        if patches and name not in _OUTSIDE_BLOCKS:
            raise NotHandled(f"the model has a patch of the kind {name}")
    streams = [arguments[name] for name in description.streams]
    if any(x.dim() != 3 or not x.numel() or x.dtype != streams[0].dtype or x.requires_grad for x in streams):
        raise NotHandled("its input is empty, is being trained, or has an unknown shape")
    if streams[0].device.type != "cpu" and quantizer_ops(streams[0].device) is torch_ops:
        raise NotHandled("Triton's kernels do not run on this device")
    return arguments


def _agrees(description: Description, block: Any, arguments: dict[str, Any]) -> bool:
    """Whether we are as close to the host's block as it is to itself, when its input moves by one rounding step.

    That noise depends on the format, the dtype and the channel, so it is measured and not assumed.
    """
    arguments = {**arguments, **description.shorten(arguments, _CHECKED_TOKENS)}
    options = arguments["transformer_options"]  # another node's attention may count its calls, or need every token
    arguments["transformer_options"] = {key: options[key] for key in options.keys() - {"optimized_attention_override"}}

    def change(forward: Callable[..., Any], nudge: float) -> list[Tensor]:
        inputs = {}
        for name in description.streams:
            x = arguments[name]
            signs = torch.randint(2, x.shape[-1:], generator=torch.Generator().manual_seed(0)) * 2.0 - 1
            inputs[name] = (x * (1 + nudge * signs.to(x.device))).to(x.dtype)
        outputs = forward(block, **{**arguments, **{name: x.clone() for name, x in inputs.items()}})
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return [after.float() - before for after, before in zip(outputs, inputs.values(), strict=True)]

    ours = change(description.run, 0)
    for fused, host, nudged in zip(
        ours, change(type(block).forward, 0), change(type(block).forward, _NUDGE), strict=True
    ):
        error, noise = ((other - host).square().mean((0, 1)) for other in (fused, nudged))
        if not (error / (noise + noise.median() + 1e-30)).mean() <= _NOISE_ALLOWED:
            return False
    return True


class Guard:
    """Runs one block, and remembers how that went."""

    def __init__(self, description: Description) -> None:
        self.description = description
        self.status = "not run yet"
        self._verdicts: dict[tuple[Any, ...], str | None] = {}

    def step_back(self, reason: str) -> None:
        self.status = reason
        warn_once(f"some {self.description.block.__name__} blocks run unfused, because {reason}.")

    def _verdict(self, block: Any, arguments: dict[str, Any]) -> str | None:
        x = arguments[self.description.streams[0]]
        key = (x.device, x.dtype, len(x) > 1, type(block).forward)
        if key not in self._verdicts:
            try:
                agrees = _agrees(self.description, block, arguments)
                self._verdicts[key] = None if agrees else "its fused result differs from this ComfyUI's"
            except (NotHandled, torch.OutOfMemoryError):
                raise
            except Exception as error:  # the host's block has changed under the description
                self._verdicts[key] = f"its description does not fit this ComfyUI ({first_line(error)})"
        return self._verdicts[key]

    def __call__(self, block: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            try:
                arguments = _handled(self.description, block, args, kwargs)
                if reason := self._verdict(block, arguments):
                    raise NotHandled(reason)
                result = self.description.run(block, **arguments)
            except NotHandled as reason:
                self.step_back(str(reason))
            else:
                self.status = FUSED
                return result
        return type(block).forward(block, *args, **kwargs)
