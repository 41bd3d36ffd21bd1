"""Modules that raise an error when called, because their file lacked their weights."""

from dataclasses import dataclass
from typing import NoReturn

from torch import nn


@dataclass(frozen=True)
class Refusal:
    """A pre-hook. It holds no error, since a raised one would keep its frames, and their tensors, in memory."""

    kind: type[Exception]
    message: str

    def __call__(self, *_: object) -> NoReturn:
        raise self.kind(self.message)


def refuse_to_run(module: nn.Module, error: Exception) -> None:
    """Have a module raise this error whenever it is called."""
    module.register_forward_pre_hook(Refusal(type(error), str(error)))


def keep_refusals(old: nn.Module, new: nn.Module) -> None:
    """Have the layer that replaces another refuse as that one did."""
    for hook in old._forward_pre_hooks.values():
        if isinstance(hook, Refusal):
            new.register_forward_pre_hook(hook)
