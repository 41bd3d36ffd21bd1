"""A layer made of rows of others, as when ComfyUI fuses the q, k and v of a model with diffusers names."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..quant.formats import Format, Weight
from .narrow import NarrowStored
from .stored import Stored

Piece = tuple[Stored, slice]


def _by_rows(layer: Stored) -> Format | None:
    """The format that holds the same values with a scale for each row, so that they can be moved about."""
    if layer.format is None or layer.smooth_part or layer.padded:
        return None
    return layer.format if layer.plain else layer.format.with_row_scales()  # a plain layer's one scale is 1


@dataclass(kw_only=True)
class Joined(Stored):
    pieces: list[Piece]

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes * (rows.stop - rows.start) // layer.shape[0] for layer, rows in self.pieces)

    def values(self, device: torch.device) -> Tensor:
        return torch.cat([layer.values(device)[rows] for layer, rows in self.pieces])

    def weight(self, device: torch.device) -> Weight:
        assert self.format is not None, "only a layer with a format has a Weight"
        return self.format.join_rows([(layer.weight(device), rows) for layer, rows in self.pieces])


def join_rows(pieces: list[Piece]) -> Stored:
    """The pieces' rows, one after another."""
    first = pieces[0][0]
    if pieces == [(first, slice(0, first.shape[0]))]:
        return first
    for layer, _ in pieces:
        if layer.shape[1:] != first.shape[1:]:
            raise layer.file.error_for(layer.key, f"has the shape {list(layer.shape)}, unlike the layers that it joins")
    shape = (sum(rows.stop - rows.start for _, rows in pieces), *first.shape[1:])
    formats = {_by_rows(layer) for layer, _ in pieces}
    codebooks = {layer.codebook() for layer, _ in pieces if isinstance(layer, NarrowStored)}
    format = formats.pop() if len(formats) == 1 and len(codebooks) <= 1 else None
    return Joined(
        file=first.file,
        key=first.key,
        parts=(),
        shape=shape,
        label=first.label,
        rounded=any(layer.rounded for layer, _ in pieces),
        plain=False,
        format=format if format and format.fits(shape) else None,
        weight_only=any(layer.weight_only for layer, _ in pieces),
        pieces=pieces,
    )
