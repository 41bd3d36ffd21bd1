"""What is still to be done to a frame: as many operators as one pixel pass computes, in that pass's order."""

from typing import Any, NamedTuple

from torch import Tensor

from ...kernels.conv.operands import NO_BORDER, NO_OPS, Border, PixelOps

_ORDER = ("bias", "norm", "factor", "gain", "offset", "scale", "shift", "silu", "upsample", "border")
_RANKS = {name: rank for rank, name in enumerate(_ORDER, 1)}


class Recipe(NamedTuple):
    """Each method gives the recipe with one more operator, or None if the pass has no place left for it."""

    ops: PixelOps = NO_OPS
    border: Border = NO_BORDER
    rank: int = 0  # of the last operator
    before_upsampling: "Recipe | None" = None  # if that is the last

    @staticmethod
    def of_bias(bias: Tensor | None) -> "Recipe":
        return Recipe(PixelOps(bias), NO_BORDER, _RANKS["bias"])

    def has_room_for(self, name: str) -> bool:
        return self.rank < _RANKS[name]

    def then(self, **fields: Any) -> "Recipe | None":
        """With these fields of `PixelOps`."""
        ranks = [_RANKS[name] for name in fields if name in _RANKS]
        return Recipe(self.ops._replace(**fields), self.border, max(ranks)) if self.rank < min(ranks) else None

    def times(self, vector: Tensor) -> "Recipe | None":
        if self.has_room_for("gain"):
            return self.then(gain=vector)
        return self.then(scale=vector.float() - 1)

    def plus(self, vector: Tensor) -> "Recipe | None":
        if self.has_room_for("norm"):
            return Recipe.of_bias(summed(self.ops.bias, vector))
        return self.then(offset=vector) or self.then(shift=vector)

    def upsampled(self) -> "Recipe | None":
        doubled = self.then(upsample=(1, 2, 2))
        return doubled and doubled._replace(before_upsampling=self)

    def padded(self, border: Border) -> "Recipe | None":
        return Recipe(self.ops, border, _RANKS["border"]) if self.has_room_for("border") else None


PLAIN = Recipe()


def summed(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Of two biases, each [1, C] or [B, C], if there is either."""
    if first is None or second is None:
        return second if first is None else first
    return first.float() + second
