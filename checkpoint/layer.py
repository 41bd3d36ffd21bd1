"""A quantized Linear as a value."""

from typing import NamedTuple

from torch import Tensor

from ..quant.formats import Weight
from .pipeline import on_disk


class Layer(NamedTuple):
    """A quantized Linear, apart from its bias."""

    weight: Weight
    weight_only: bool = False

    def tensors(self) -> dict[str, Tensor]:
        """Its tensors in a file, by the name that follows the layer's."""
        return on_disk(*self)
