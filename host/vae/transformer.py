"""A decoder that is a transformer: its Linears on our kernels, its blocks fused, and its tiles as CUDA graphs."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import comfy.ldm.modules.attention
import torch
from torch import nn

from ...kernels.hardware import gpu_of
from ...quant.blocks import find_blocks
from ...quant.formats import AS_SAVED
from ...runtime.trial import Trial
from .. import compat
from ..accelerate.attention import FastestAttention, is_host_default
from ..accelerate.attention_8bit import EightBitAttention
from ..accelerate.blocks import Runner, fusing
from ..accelerate.comfy_host import default_override
from ..accelerate.graphs import Graphs, can_capture
from ..accelerate.model_blocks import ModelBlocks, submodules
from ..model.outline import linears
from ..model.swap import Base, base_if_any
from ..model.takeover import in_int8, may_be_stored, on_shared_base, take_over
from ..protocols import Patcher
from ..targets import VAE_DECODER

_FEWEST_SMS = 80  # on a smaller GPU a tile's kernels take longer than Python does
_TILES_BEFORE_GRAPH = 4  # a picture of so few would not repay one


def is_transformer(decoder: nn.Module) -> bool:
    """Some convolutional decoders have a few Linears too."""
    has_convolutions = any(isinstance(module, nn.Conv2d | nn.Conv3d) for module in decoder.modules())
    return not has_convolutions and bool(find_blocks(decoder, ""))


def _rounded(parent: Patcher) -> Base | None:
    """The float Linears in int8. They are weight-only unless a decode's trial gives them int8 activations."""
    layers, state = in_int8(parent)
    rounded = {name for name, module in linears(parent).items() if name in layers and not may_be_stored(module)}
    layers |= {name: layers[name]._replace(weight_only=True) for name in rounded}
    return base_if_any(parent, layers, replace(state, on_trial=state.on_trial | rounded))


def with_our_linears(parent: Patcher, precision: str) -> Patcher:
    if precision == AS_SAVED:
        return take_over(parent)
    return on_shared_base(parent, ("decoder", precision), lambda: _rounded(parent))


class _Tiles:
    """The runner of the decoder itself, which its VAE calls for each tile."""

    def __init__(self, graphs: Graphs | None, eight_bit: EightBitAttention | None) -> None:
        self._graphs, self._eight_bit, self._count = graphs, eight_bit, 0

    def run(self, module: nn.Module, patch: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
        def forward(args: tuple, kwargs: dict[str, Any]) -> Any:
            return patch(*args, **kwargs) if patch else type(module).forward(module, *args, **kwargs)

        self._count, attention = self._count + 1, self._eight_bit
        with attention.forward(None, is_compiled=False) if attention else contextlib.nullcontext():
            if self._graphs is None or self._count < _TILES_BEFORE_GRAPH or not (args and torch.is_tensor(args[0])):
                return forward(args, kwargs)
            is_due = attention is not None and attention.is_check_due
            return self._graphs.call(module, forward, (args, kwargs), lambda: attention and attention.refused, is_due)


class TransformerDecoder:
    def __init__(self, model: Any, device: torch.device) -> None:
        self._decoder, self._device = VAE_DECODER.network(model), device
        self._blocks, self._graphs = ModelBlocks(self._decoder), Graphs()
        self._exact, self._eight_bit = FastestAttention(), EightBitAttention()
        self._attention: FastestAttention | EightBitAttention = self._exact
        self._layers = model.octavo_adapters.layers if hasattr(model, "octavo_adapters") else {}
        self.candidates: dict[str, Any] = model.octavo_adapters.on_trial if self._layers else {}
        """The layers that must earn int8."""
        is_int8_file = len(self._layers) > len(self.candidates)
        self._is_eight_bit_as_saved = is_int8_file and compat.has_int8_attention_when_quantized(self._decoder)

    def _runners(self) -> Iterator[tuple[Runner, nn.Module]]:
        eight_bit = self._eight_bit if self._attention is self._eight_bit else None
        for path, module in submodules(self._decoder, self._blocks.blocks):
            yield self._blocks.blocks[path], module
            if eight_bit:
                yield eight_bit.marker(path), module
        is_paced_by_python = can_capture(self._device) and gpu_of(self._device).sms >= _FEWEST_SMS
        yield _Tiles(self._graphs if is_paced_by_python else None, eight_bit), self._decoder

    @contextlib.contextmanager
    def running(self, in_int8: Collection[str]) -> Iterator[None]:
        """Around some decoding, with these of the candidates in int8."""
        self._graphs = Graphs()
        self._eight_bit.start_sampling()
        self._attention = self._eight_bit if in_int8 or self._is_eight_bit_as_saved else self._exact
        is_chosen = not is_host_default(comfy.ldm.modules.attention.optimized_attention)
        token = default_override.set(self._attention if self._attention.is_wanted(self._device, is_chosen) else None)
        for name in in_int8:
            self.candidates[name].slot.trial = Trial()
        try:
            with fusing(self._runners()):
                yield
        finally:
            for name in in_int8:
                self.candidates[name].slot.trial = None
            default_override.reset(token)
            self._graphs.release()

    def status(self) -> list[str]:
        """Lines for the report."""
        layers = [f"Linears: {len(self._layers)} on Octavo's kernels"] if self._layers else []
        return [*layers, *self._attention.status(), *self._blocks.status(), *self._graphs.status()]
