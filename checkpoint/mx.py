"""Stored MXFP8, whose files say neither whether the scales are swizzled nor how much is padding."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.encoding import MX_BLOCK, round_up, swizzle, unswizzle
from ..quant.formats import MxFp8, Weight
from .reader import CPU
from .stored import Stored

_SAMPLE_ROWS = 128  # the swizzle stays within bands of this many rows
_SURE = 6.0  # standard errors
UNSWIZZLED = "its MXFP8 scales are not swizzled, so stock applies them to the wrong blocks"


def swizzled_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return round_up(shape[0], 128), round_up(-(-shape[1] // MX_BLOCK), 4)


@dataclass(kw_only=True)
class BlockScaled(Stored):
    """`shape` leaves out the padding, as far as it can be told."""

    scale_part: str
    grid: tuple[int, int]  # the scales' shape
    swizzled: bool | None  # None until `settle` has looked at the values

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.file.entries[f"{self.key}.weight"].shape

    @property
    def padded(self) -> bool:
        return self.shape != self.stored_shape

    def scale(self, device: torch.device) -> Tensor:
        """The swizzled bytes."""
        scale = self.file.read(f"{self.key}.{self.scale_part}").view(torch.uint8).reshape(self.grid)
        rows, columns = self.stored_shape
        used = (unswizzle(scale) if self.swizzled else scale)[:rows, : -(-columns // MX_BLOCK)]
        if int(used.max()) > 246:  # 255 is NaN, and 448 times the others overflows
            raise self.file.error_for(self.key, "has MXFP8 scales that are not finite (NaN or infinity)")
        return swizzle(used).to(device)

    def weight(self, device: torch.device) -> Weight:
        codes = self.share("weight", torch.float8_e4m3fn).view(torch.uint8)
        if codes.shape[0] % MX_BLOCK or codes.shape[1] % MX_BLOCK:
            codes = F.pad(codes, (0, -codes.shape[1] % MX_BLOCK, 0, -codes.shape[0] % MX_BLOCK))
        shape = (self.shape[0], self.shape[1])
        return Weight(MxFp8(), codes.to(device), self.scale(device), shape, self.smooth(device))

    def for_device(self, weight: Weight, device: torch.device) -> Weight:
        """Folding is tried on a copy. Mapped codes are kept if it changes nothing, and are otherwise never touched."""
        key = f"{self.key}.weight"
        if key not in self.file.mapped or weight.codes.shape != self.stored_shape:
            return super().for_device(weight, device)
        best = super().for_device(weight._replace(codes=self.file.read(key).view(torch.uint8)), device)
        return best._replace(codes=weight.codes) if torch.equal(best.scale, weight.scale) else best

    def values(self, device: torch.device) -> Tensor:
        return self.weight(device).dequantize().contiguous()

    def sample(self) -> Tensor:
        """The magnitudes of the first rows' codes."""
        return self.file.read(f"{self.key}.weight", CPU, _SAMPLE_ROWS).view(torch.uint8) & 0x7F


def _without_margins(table: Tensor) -> Tensor:
    """What is left once each row and each column has had its own level taken out."""
    table = table - table.mean(1, keepdim=True)
    return table - table.mean(0)


def _votes(layer: BlockScaled, sample: Tensor) -> Tensor:
    """[2, rows]: two kinds of evidence from each sampled row, positive if the scales are in plain order.

    In the right order a block's largest code runs against its scale, and their product varies least. Either
    sign alone can be faked by structured weights.
    """
    largest = F.pad(sample, (0, -sample.shape[1] % MX_BLOCK)).unflatten(1, (-1, MX_BLOCK)).amax(2)
    used = largest > 0
    scale = layer.file.read(f"{layer.key}.{layer.scale_part}", CPU, _SAMPLE_ROWS).view(torch.uint8)

    def centred(logs: Tensor) -> Tensor:
        logs = logs[: len(used), : used.shape[1]].float()
        return _without_margins(torch.where(used, logs - logs[used].median(), 0).clamp(-8, 8))

    code, labelled, plain = centred(largest / 8), centred(unswizzle(scale)), centred(scale)
    return torch.stack(((code * (labelled - plain)).mean(1), ((code + labelled) ** 2 - (code + plain) ** 2).mean(1)))


def _verdict(votes: Tensor) -> bool | None:
    """Whether the scales are swizzled, or None if the evidence is weak."""
    score = votes.sum(1) / votes.square().sum(1).sqrt().clamp(min=1e-3)
    return False if bool((score > _SURE).all()) else True if bool((score < -_SURE).any()) else None


def _trim_padding(layer: BlockScaled, sample: Tensor) -> None:
    """Rows past the bias are padding, and so are a few columns of zeros at the end."""
    rows, columns = layer.stored_shape
    bias = layer.file.entries.get(f"{layer.key}.bias")
    if bias and round_up(bias.numel, MX_BLOCK) == rows:
        rows = bias.numel
    filled = sample.amax(0).nonzero()
    spare = columns - 1 - int(filled[-1]) if len(filled) else 0
    layer.shape = (rows, columns - spare if spare < MX_BLOCK and not (columns % MX_BLOCK or spare % 4) else columns)


def settle(layers: Iterable[BlockScaled]) -> None:
    """Fix each layer's shape and scale order from its first rows, then the whole file's, and last its metadata."""
    unsure, votes = [], []
    for layer in layers:
        sample = layer.sample()
        _trim_padding(layer, sample)
        if layer.swizzled is None:
            votes.append(_votes(layer, sample))
            layer.swizzled = _verdict(votes[-1])
        if layer.swizzled is None:
            unsure.append(layer)
        elif not layer.swizzled:
            layer.problems.append(UNSWIZZLED)
    swizzled = not unsure or _verdict(torch.cat(votes, 1)) is not False
    for layer in unsure:
        layer.swizzled = swizzled
        if not swizzled:
            layer.problems.append(UNSWIZZLED)
