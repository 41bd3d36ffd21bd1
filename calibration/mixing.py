"""Fitting a size: start from the widest precision that fits, and widen the layers where that removes the most harm.

No layer is narrowed to pay for another. Two bits fewer make its error eleven times larger, so one underestimate of harm
costs more than such trades gain.
"""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..quant.formats import Format, Narrow
from ..quant.plan import layer_format
from .promotion import Candidate

MEASURED_AT = "w6a8"
"""The precision in which harm is measured. At 4 bits a model no longer answers an error in proportion."""

_PRECISIONS = ("w4a8", "w6a8", "int8")
_HARM = {4: 1.0, 6: 0.09, 8: 0.03}  # of one calibrated layer, by its bits; activations' rounding is included


class _Option(NamedTuple):
    format: Format | None  # None: the layer is not quantized
    nbytes: int
    harm: float  # relative to the layer's other options


@dataclass(frozen=True)
class SizeLimit:
    """The bytes that the planned layers may take together: `smallest` or more."""

    nbytes: int
    shapes: Mapping[str, tuple[int, int]]
    unquantized: Mapping[str, int]  # each layer's bytes if it is left as it is

    def _options(self, name: str) -> list[_Option]:
        """One for each of the precisions, and then the layer as it is. They have room for smoothing factors."""
        rows, columns = self.shapes[name]
        options = []
        for format in (layer_format(name, columns, precision) for precision in _PRECISIONS):
            nbytes = format.nbytes((rows, columns)) if isinstance(format, Narrow) else rows * (columns + 4)
            options.append(_Option(format, nbytes + 2 * columns, _HARM[format.bits]))
        return [*options, _Option(None, self.unquantized[name], 0.0)]

    @property
    def smallest(self) -> int:
        """The least that the layers can take."""
        return sum(self._options(name)[0].nbytes for name in self.shapes)

    def formats(
        self, harm: Mapping[str, float], candidates: Mapping[str, Candidate], budget: float
    ) -> dict[str, Format | None]:
        """Each layer's format, or None to leave it. `budget` bounds the layers that are left, as in promotion.

        `harm` was measured with the layers in `MEASURED_AT`. A layer that it lacks did not run, and is not widened.
        """
        options = {name: self._options(name) for name in self.shapes}
        totals = [sum(each[index].nbytes for each in options.values()) for index in range(len(_PRECISIONS))]
        start = max(index for index, total in enumerate(totals) if total <= self.nbytes)
        chosen = dict.fromkeys(options, start)
        free, budget = self.nbytes - totals[start], budget * (1 + 1e-9)

        def next_step(name: str) -> tuple[float, str]:
            now, wider = options[name][chosen[name] : chosen[name] + 2]
            if wider == now:  # a layer that cannot be packed has int8 for several precisions
                return -math.inf, name
            sensitivity = harm[name] / _HARM[layer_format(name, self.shapes[name][1], MEASURED_AT).bits]
            return -sensitivity * (now.harm - wider.harm) / max(1, wider.nbytes - now.nbytes), name

        steps = sorted(map(next_step, harm))
        while steps:
            _, name = heapq.heappop(steps)
            now, wider = options[name][chosen[name] : chosen[name] + 2]
            cost = 0.0 if wider.format else candidates[name].cost
            if wider.nbytes - now.nbytes <= free and cost <= budget:
                free, budget = free - (wider.nbytes - now.nbytes), budget - cost
                chosen[name] += 1
                if wider.format:
                    heapq.heappush(steps, next_step(name))
        return {name: options[name][index].format for name, index in chosen.items()}
