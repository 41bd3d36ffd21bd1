"""The Linears in each block that read the same input: q, k and v, or gate and up."""

from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor

from ..quant.blocks import find_blocks, position
from .subject import Run, Subject


def input_groups(subject: Subject, run: Run, planned: Collection[str]) -> list[list[str]]:
    """Each planned layer, with the other Linears of its block that got equal inputs on every call of one run."""
    blocks = [f"{path[1:]}." for path in find_blocks(subject.root, "")]
    block = {name: next(filter(name.startswith, blocks), position(name)) for name in subject.modules}
    inputs: dict[str, list[bytes]] = defaultdict(list)

    def observe(name: str, x: Tensor, in_float: Run) -> Tensor:
        sums = x.reshape(-1, x.shape[-1]).contiguous().sum(0, dtype=torch.float32)
        inputs[name].append(sums.cpu().numpy().tobytes())
        return in_float()

    with subject.standing_in(subject.modules, observe):
        run()
    groups = defaultdict(list)
    for name in subject.modules:
        groups[(block[name], *inputs[name]) if name in inputs else name].append(name)
    return [group for group in groups.values() if any(name in planned for name in group)]
