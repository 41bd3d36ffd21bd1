"""The model under calibration, and how its Linears are stood in for during one run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..checkpoint.layer import Layer
from ..runtime.linear import linear

Run = Callable[[], Tensor]
"""Runs the model on one input and returns its output."""

StandIn = Callable[[str, Tensor, Run], Tensor]
"""Gives a Linear's output from its name, its input, and a way to get its float output."""


@dataclass(frozen=True)
class Subject:
    """A float model. Its parameters are read through functions, because a host may stream or patch them."""

    root: nn.Module  # the modules' names are paths under it
    modules: Mapping[str, Any]  # Linears, with `in_features`, `out_features` and `forward`
    weight: Callable[[str], Tensor]  # [N, K], on the device that computes
    bias: Callable[[str], Tensor | None]

    @classmethod
    def of(cls, model: nn.Module) -> "Subject":
        """An ordinary torch module."""
        found = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
        return cls(model, found, lambda name: found[name].weight, lambda name: found[name].bias)

    def output(self, name: str, x: Tensor, layer: Layer) -> Tensor:
        """What a Linear gives once it is quantized, by the path that the finished model takes."""
        bias = self.bias(name)
        return linear(x, layer.weight.to(x.device), None if bias is None else bias.to(x), layer.weight_only)

    def standing_in(self, names: Iterable[str], stand_in: StandIn) -> AbstractContextManager[None]:
        """Send these layers' calls to `stand_in`."""

        def forward(name: str, original: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            in_float = partial(original, input, *args, **kwargs)
            return stand_in(name, input, in_float) if input.numel() else in_float()

        return _wrapping_forward({self.modules[name]: partial(forward, name) for name in names})


@contextmanager
def _wrapping_forward(wrappers: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Call each wrapper with its module's `forward` and arguments. The modules are restored, whatever happens."""
    keys = ("forward", "comfy_force_forward")  # without the second, newer ComfyUI may go around the first
    own = {module: {key: value for key, value in vars(module).items() if key in keys} for module in wrappers}
    try:
        for module, wrapper in wrappers.items():
            vars(module).update(forward=partial(wrapper, module.forward), comfy_force_forward=True)
        yield
    finally:
        for module, previous in own.items():
            for key in keys:
                vars(module).pop(key, None)
            vars(module).update(previous)
