"""The blocks of one diffusion model, by name, and the report's lines on how they ran."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from torch import nn

from ...quant.blocks import find_blocks
from .. import compat
from .blocks import Block


def _ranges(numbers: list[int]) -> str:
    """Ascending numbers as in "0-3, 7"."""
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))


def submodules(root: nn.Module, paths: Iterable[str]) -> Iterator[tuple[str, nn.Module]]:
    """Each path with its module, unless an object patch has removed that. It is asked for every block at every step."""
    for path in paths:
        module: nn.Module | None = root
        for name in path.split("."):
            module = None if module is None else module._modules.get(name)
        if module is not None:
            yield path, module


class ModelBlocks:
    """It holds no module, so that it can be cached against a weak reference to the model."""

    def __init__(self, diffusion_model: nn.Module) -> None:
        self.blocks = {path.removeprefix("."): Block() for path in find_blocks(diffusion_model, "")}
        self.unfused: str | None = None  # why no block is fused
        modules = diffusion_model.named_modules()
        self._choosers = [path for path, module in modules if compat.can_choose_attention(module)]

    def attention_choices(self, diffusion_model: nn.Module) -> list[bool]:
        """For each module that can have one, whether the model's file or a LoRA names an attention for it."""
        return [compat.has_chosen_attention(module) for _, module in submodules(diffusion_model, self._choosers)]

    def status(self) -> list[str]:
        """Lines for the report."""
        if self.unfused:
            return [f"Fused blocks: none, because {self.unfused}"]
        stacks = defaultdict(list)
        ran = {path: block for path, block in self.blocks.items() if block.has_run}  # others run outside the steps
        for path, block in (ran or self.blocks).items():
            stack, _, number = path.rpartition(".")
            stacks[stack, block.status].append(int(number))
        return [f"{stack} {_ranges(numbers)}: {how}" for (stack, how), numbers in stacks.items()]
