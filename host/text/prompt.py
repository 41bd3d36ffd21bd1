"""Encoding a prompt: each quantized block as two replayed calls, with ComfyUI's attention between them."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import comfy.ops
import torch
from torch import Tensor

from ...errors import collect_warnings
from ...runtime.replay import replayed
from ...system.device import device_state
from .block import Block
from .check import require_same_block
from .modules import NotInVram, are_in_vram, linears_of, read_block, rope_matrices, why_not_fused
from .precompile import precompile_prompt

_NAME = "prompt's block"  # among the device's checks and failures
_ARGUMENTS = {"x", "attention_mask", "freqs_cis", "optimized_attention", "past_key_value"}
_MOST_ROWS = 512  # beyond, the GPU takes longer than Python does, and a replay's temporaries all need VRAM at once


def _run_block(block: Block, x: Tensor, rope: Tensor, mask: Tensor | None, attention: Callable[..., Tensor]) -> Tensor:
    rows, kind, (before, after) = x.flatten(0, 1).contiguous(), block.kind, block.tensors
    qkv = replayed(x.device, ("qkv", kind), (rows, rope, *before), lambda: block.rotated(rows, rope))
    heads = [part.view(*x.shape[:2], -1, block.dim).transpose(1, 2) for part in qkv]
    grouped = {"enable_gqa": True} if block.heads != block.key_heads else {}
    attended = attention(*heads, block.heads, mask=mask, skip_reshape=True, **grouped).flatten(0, 1).contiguous()
    operands = (rows, attended, *after)
    return replayed(x.device, ("mlp", kind), operands, lambda: block.finish(rows, attended)).view(x.shape)


class _Prompt:
    """Stands in for each block's `forward` during one call of a decoder."""

    def __init__(self, config: Any) -> None:
        self._config, self._model = config, repr(config)
        self._ropes: dict[int | None, Tensor] = {}

    def _fused(self, layer: Any, call: dict[str, Any], expected: Tensor | None) -> Tensor | None:
        x = call["x"]
        with contextlib.ExitStack() as held, contextlib.suppress(NotInVram):
            block = read_block(layer, self._config, x, held)
            if block.rope not in self._ropes:
                self._ropes[block.rope] = rope_matrices(call["freqs_cis"], block).repeat(len(x), 1, 1, 1, 1)
            result = _run_block(block, x, self._ropes[block.rope], call["attention_mask"], call["optimized_attention"])
            if expected is not None:
                require_same_block(x, result, expected)
            return result
        return None

    def forward(self, layer: Any, *args: Any, **call: Any) -> Any:
        def on_host(**changes: Any) -> Any:
            return type(layer).forward(layer, *args, **call | changes)

        if args or call.keys() != _ARGUMENTS or call["past_key_value"] is not None:
            return on_host()
        x, window = call["x"], getattr(layer, "sliding_attention", False)
        if 0 < window < x.shape[1] or not are_in_vram(linears_of(layer), x.device):
            return on_host()
        comfy.ops.run_every_op()
        state, variant = device_state(x.device), (self._model, window, x.dtype)
        is_due = not state.has_passed(_NAME, variant) and (_NAME, variant) not in state.failures
        expected = on_host(x=x.clone())[0] if is_due else None
        warning = "a prompt is encoded layer by layer, which is slower, because Octavo's fused block failed"
        fused = functools.partial(self._fused, layer, call, expected)
        result = state.failures.attempt((_NAME, variant), fused, lambda: None, warning)
        if result is None:
            return on_host()
        state.check_once(_NAME, variant, lambda: None)
        return result, None


def encode(decoder: Any, *args: Any, **kwargs: Any) -> Any:
    """The decoder's own `forward`. Without a cache, its quantized blocks are fused meanwhile."""
    x: Any = kwargs.get("embeds")
    layers = []
    if x is not None and x.shape[:-1].numel() <= _MOST_ROWS and kwargs.get("past_key_values") is None:
        layers = [layer for layer in decoder.layers if why_not_fused(layer, takes_floats=False) is None]
    if not layers or torch.is_grad_enabled():
        return type(decoder).forward(decoder, *args, **kwargs)
    precompile_prompt(decoder, layers, x)
    prompt = _Prompt(decoder.config)
    for layer in layers:
        vars(layer)["forward"] = functools.partial(prompt.forward, layer)
    try:
        with collect_warnings():
            return type(decoder).forward(decoder, *args, **kwargs)
    finally:
        for layer in layers:
            del vars(layer)["forward"]
