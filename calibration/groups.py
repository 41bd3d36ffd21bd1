"""A model's blocks, and the Linears in each that read the same input: q, k and v, or gate and up."""

from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor, nn

from .subject import Run, Subject


def _blocks_of(subject: Subject) -> dict[str, list[str]]:
    """The Linears of each block. A block is the innermost entry of a ModuleList that holds several Linears."""
    entries: dict[str, list[str]] = defaultdict(list)
    for name in subject.modules:
        parts = name.split(".")
        for end in range(1, len(parts)):
            if isinstance(subject.root.get_submodule(".".join(parts[: end - 1])), nn.ModuleList):
                entries[".".join(parts[:end])].append(name)
    innermost = {name: entry for entry, names in entries.items() if len(names) > 1 for name in names}
    blocks = defaultdict(list)
    for name, entry in innermost.items():
        blocks[entry].append(name)
    return blocks


def input_groups(subject: Subject, run: Run, planned: Collection[str]) -> list[list[str]]:
    """Each planned layer, with the other Linears of its block that got equal inputs on every call of one run."""
    block = {name: entry for entry, names in _blocks_of(subject).items() for name in names}
    inputs: dict[str, list[bytes]] = defaultdict(list)

    def observe(name: str, x: Tensor, in_float: Run) -> Tensor:
        sums = x.reshape(-1, x.shape[-1]).contiguous().sum(0, dtype=torch.float32)
        inputs[name].append(sums.cpu().numpy().tobytes())
        return in_float()

    with subject.standing_in(subject.modules, observe):
        run()
    groups = defaultdict(list)
    for name in subject.modules:
        groups[(block.get(name), *inputs[name]) if name in inputs else name].append(name)
    return [group for group in groups.values() if any(name in planned for name in group)]
