"""The model under calibration, and how its Linears are stood in for during one run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..formats import Weight
from ..linear import linear

Run = Callable[[], Tensor]
"""Runs the model on one input and returns its output."""

StandIn = Callable[[str, Tensor, Run], Tensor]
"""Gives a Linear's output from its name, its input, and a way to get its float output."""


class Quantized(NamedTuple):
    weight: Weight
    weight_only: bool = False


@dataclass(frozen=True)
class Subject:
    """A float model. Its parameters are read through functions, because a host may stream or patch them."""

    modules: Mapping[str, Any]  # Linears, with `in_features`, `out_features` and `forward`
    weight: Callable[[str], Tensor]  # [N, K], on the device that computes
    bias: Callable[[str], Tensor | None]

    @classmethod
    def of(cls, model: nn.Module) -> "Subject":
        """An ordinary torch module."""
        found = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
        return cls(found, lambda name: found[name].weight, lambda name: found[name].bias)

    def output(self, name: str, x: Tensor, layer: Quantized) -> Tensor:
        """What a Linear gives once it is quantized, by the path that the finished model takes."""
        bias = self.bias(name)
        return linear(x, layer.weight.to(x.device), None if bias is None else bias.to(x), layer.weight_only)

    @contextmanager
    def standing_in(self, names: Iterable[str], stand_in: StandIn) -> Iterator[None]:
        """Send these layers' calls to `stand_in`. The modules are as they were afterwards, whatever happens."""

        def forward(name: str, original: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            in_float = partial(original, input, *args, **kwargs)
            return stand_in(name, input, in_float) if input.numel() else in_float()

        keys = ("forward", "comfy_force_forward")  # without the second, newer ComfyUI may go around the first
        own = {name: {key: value for key, value in vars(self.modules[name]).items() if key in keys} for name in names}
        try:
            for name in own:
                module = self.modules[name]
                vars(module).update(forward=partial(forward, name, module.forward), comfy_force_forward=True)
            yield
        finally:
            for name, previous in own.items():
                for key in keys:
                    vars(self.modules[name]).pop(key, None)
                vars(self.modules[name]).update(previous)
