"""The kinds of model that Octavo works on, and where each is entered."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from .protocols import Clip, Patcher


class Target(NamedTuple):
    """A patcher names each layer by its path under `patcher.model`. Files and plans name it from the network on."""

    entry: str  # the path of the network under `patcher.model`
    spares_ram: bool = False  # its loader reads no layer ahead, and leaves a weight-only one as stored

    @property
    def prefix(self) -> str:
        """Starts the patcher's name for each of the network's layers."""
        return f"{self.entry}." if self.entry else ""

    def network(self, model: nn.Module) -> Any:
        return model.get_submodule(self.entry)

    def modules(self, model: nn.Module) -> Iterator[tuple[str, Any]]:
        """The network's modules, by the patcher's names."""
        return self.network(model).named_modules(prefix=self.entry)


DIFFUSION = Target("diffusion_model")
TEXT_ENCODER = Target("", spares_ram=True)
VAE_DECODER = Target("decoder")


def target_of(model: nn.Module) -> Target:
    if hasattr(model, DIFFUSION.entry):
        return DIFFUSION
    return VAE_DECODER if VAE_DECODER.entry in model._modules and hasattr(model, "decode") else TEXT_ENCODER


def short_name(name: str) -> str:
    """A layer's name as files, plans and `keep_float` have it."""
    return name.removeprefix(DIFFUSION.prefix)


def with_patcher(clip: Clip, patcher: Patcher) -> Clip:
    """Make a CLIP run this patcher's model."""
    clip.patcher, clip.cond_stage_model = patcher, patcher.model
    return clip
