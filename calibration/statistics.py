"""What is kept of a Linear's inputs, in memory that does not grow with the tokens or the steps."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ..kernels.encoding import round_up
from .rounding import in_blocks

MEMORY = 2 << 30
"""The most bytes that statistics take at once."""

_WIDTHS = (1024, 512, 256)  # of a block of the Gram matrix; the narrowest costs about 0.2 dB
_TOKENS = 2048  # taken from one call
_FLOOR = 0.25  # of the mean power, so that a channel that the samples left quiet is not turned up far


def _blocks(features: int, widest: int) -> tuple[int, int]:
    """The number and width of the blocks. A block holds whole rotation groups."""
    count = -(-features // widest)
    return count, round_up(-(-features // count), _WIDTHS[-1])


def passes(features: Mapping[str, int], memory: int) -> tuple[int, list[list[str]]]:
    """The widest blocks with which all layers fit in `memory`; failing that, the narrowest and several passes."""
    for widest in _WIDTHS:
        batches: list[list[str]] = []
        free = 0
        for name, size in features.items():
            count, width = _blocks(size, widest)
            needed = 4 * count * width * width
            if needed > free:
                batches.append([])
                free = memory
            batches[-1].append(name)
            free -= needed
        if len(batches) <= 1:
            break
    return widest, batches


class Statistics:
    """The block diagonal of `x.T @ x` over the tokens that a layer has seen."""

    def __init__(self, features: int, widest: int, store: torch.device) -> None:
        count, width = _blocks(features, widest)
        self.gram = torch.zeros(count, width, width, device=store)
        self.rows = 0  # seen in all
        self._generator = torch.Generator().manual_seed(0)

    def add(self, x: Tensor) -> None:
        x = x.reshape(-1, x.shape[-1])
        self.rows += len(x)
        stands_for = max(1.0, len(x) / _TOKENS)
        if len(x) > _TOKENS:
            x = x[torch.randperm(len(x), generator=self._generator)[:_TOKENS].to(x.device)]
        x = x.float()
        # A few tokens are hundreds of times larger than the rest and matter no more: none counts above the median.
        norms = x.norm(dim=1, keepdim=True)
        median = norms.where(norms > 0, torch.nan).nanquantile(0.5, interpolation="lower")
        x = (x * (median / norms).clamp(max=1)).nan_to_num_(0, 0, 0)
        blocks = in_blocks(x, *self.gram.shape[:2])
        self.gram.add_((blocks.mT @ blocks).to(self.gram.device), alpha=stands_for)

    def smoothing(self, readers: Iterable[Tensor]) -> Tensor:
        """bfloat16 factors that balance each input channel's power against that of all the weights that read it."""
        powers = [torch.linalg.vector_norm(weight, dim=0, dtype=torch.float32).square() for weight in readers]
        weights = torch.stack([(power / power.mean()).nan_to_num(0) for power in powers]).mean(0)
        inputs = self.gram.diagonal(dim1=1, dim2=2).flatten()[: len(weights)].to(weights.device)
        factors = ((weights / weights.mean() + _FLOOR) / (inputs / inputs.mean() + _FLOOR)) ** 0.25
        return factors.nan_to_num(1).to(torch.bfloat16)
