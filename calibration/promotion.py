"""Mixed precision: rank layers by output sensitivity per parameter, and keep the worst in float.

A layer's own SNR says little about its harm, and a host's models have no backward pass. But independent errors add
in power, so one run measures a whole group. Each kind of layer and each band of depth gets a run, the harm is shared
out to agree with them all, and the likeliest layers are then measured alone.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..quant.blocks import position

_BANDS = 16
_MOST_ALONE = 40  # layers that get a run of their own
_SHORTLIST = 3  # stop once the layers measured alone would fill the budget this often
_LOUDNESS = 4  # a run aims at this multiple of the whole model's error power, to rise above 16-bit rounding
_LOUDEST_LAYER = 0.03  # relative error power; beyond it the model no longer answers in proportion
_WEIGHT_ONLY_LEAVES = 0.15  # of a layer's harm at most, or it goes to float
_HARMLESS = 0.1  # of the mean harm for its size: such a layer is not promoted just to fill the budget
_EXTRA_TIME = {False: 0.7, True: 1.3}  # of a float and of a weight-only layer, over an int8 one, on an H100

Probe = Callable[[Sequence[str], float, bool], float]
"""The output's relative error power with these layers quantized (weight-only if told) and their error multiplied."""


class Candidate(NamedTuple):
    weights: float  # its share of the weights
    work: float  # its share of the multiplications
    error: float  # the relative error power of its own output

    @property
    def cost(self) -> float:
        """The share of the budget that it takes in float: of the weights or of the time, whichever is more."""
        return max(self.weights, self.work * _EXTRA_TIME[False])


class Promotion(NamedTuple):
    floats: list[str]
    weight_only: list[str]
    harm: dict[str, float]  # each layer's estimated share of the output's error, before any was promoted


def _groups(names: Sequence[str]) -> list[list[str]]:
    kinds, blocks = defaultdict(list), defaultdict(list)
    for name in names:
        kinds[re.sub(r"\.\d+\.", ".", name, count=1)].append(name)
        blocks[position(name) or name].append(name)
    bands: dict[int, list[str]] = defaultdict(list)
    for index, members in enumerate(blocks.values()):
        bands[index * _BANDS // len(blocks)] += members
    merged: dict[str, list[str]] = defaultdict(list)  # a U-Net has a hundred kinds: like endings share a run
    for kind, members in kinds.items():
        merged[kind if len(kinds) <= 2 * _BANDS else ".".join(kind.split(".")[-2:])] += members
    return [*merged.values(), *bands.values()]


def _share_out(prior: Mapping[str, float], measured: Sequence[tuple[Sequence[str], float]]) -> dict[str, float]:
    """Scale each measured group to its total in turn (iterative proportional fitting)."""
    harm = dict(prior)
    for _ in range(4):
        for names, total in measured:
            factor = total / sum(harm[name] for name in names)
            harm.update({name: harm[name] * factor for name in names})
    return harm


class _Survey:
    """Each layer's estimated part of the output's relative error power, refined by one run after another."""

    def __init__(self, layers: Mapping[str, Candidate], total: float, probe: Probe) -> None:
        self.probe = probe
        self.total = total if total < 1 else 1.0  # also when it is not a number
        self.errors = {name: max(layer.error, 1e-12) if layer.error < 1 else 1.0 for name, layer in layers.items()}
        scale = self.total / sum(self.errors.values())
        self.harm = self._prior = {name: error * scale for name, error in self.errors.items()}
        self.alone: list[str] = []  # the layers that had a run of their own
        self._measured: list[tuple[Sequence[str], float]] = []

    def measure(self, names: Sequence[str], weight_only: bool = False) -> float:
        """The harm of these layers together."""
        wanted = _LOUDNESS * self.total / sum(self.harm[name] for name in names)
        power = max(1.0, min(wanted, _LOUDEST_LAYER / max(self.errors[name] for name in names)))
        found = self.probe(names, math.sqrt(power), weight_only) / power
        return max(found, self.total * 1e-9) if found < 1 else 1.0

    def _refine(self, names: Sequence[str]) -> None:
        self._measured.append((names, self.measure(names)))
        self.harm = _share_out(self._prior, self._measured)

    def ranked(self, costs: Mapping[str, float]) -> list[str]:
        """These layers, from the most harm for the cost to the least."""
        return sorted(costs, key=lambda name: -self.harm[name] / costs[name])

    def run(self, costs: Mapping[str, float], enough: float, progress: Callable[[float], None]) -> None:
        """Measure every group, and then the worst of `costs` alone, until their costs add up to `enough`."""
        groups = _groups(list(self.harm))
        for done, group in enumerate(groups, 1):
            self._refine(group)
            progress(0.5 * done / len(groups))
        while len(self.alone) < min(_MOST_ALONE, len(costs)) and sum(costs[name] for name in self.alone) < enough:
            self.alone.append(next(name for name in self.ranked(costs) if name not in self.alone))
            self._refine(self.alone[-1:])
            progress(0.5 + 0.5 * len(self.alone) / _MOST_ALONE)

    def shares(self) -> dict[str, float]:
        whole = sum(self.harm.values())
        return {name: value / whole for name, value in self.harm.items()}


def measure_harm(
    layers: Mapping[str, Candidate], total: float, probe: Probe, progress: Callable[[float], None]
) -> dict[str, float]:
    """Each layer's estimated share of `total`, the output's relative error power with every layer quantized."""
    if not total:
        return {}
    survey = _Survey(layers, total, probe)
    survey.run({name: layer.weights for name, layer in layers.items()}, 1.0, progress)
    return survey.shares()


def choose(
    layers: Mapping[str, Candidate], total: float, budget: float, probe: Probe, progress: Callable[[float], None]
) -> Promotion:
    """Promote at most `budget` of the weights, adding at most `budget` to the Linears' time.

    `total` is the output's relative error power with every layer quantized.
    """
    affordable = {name: layer.cost for name, layer in layers.items() if layer.cost <= budget}
    if not affordable or not total:
        return Promotion([], [], {})
    survey = _Survey(layers, total, probe)
    survey.run(affordable, _SHORTLIST * budget, lambda done: progress(0.8 * done))

    result = Promotion([], [], survey.shares())
    weights = time = budget * (1 + 1e-9)
    for name in survey.ranked(affordable):
        layer = layers[name]
        fits = layer.weights <= weights and layer.work * _EXTRA_TIME[False] <= time
        if not fits or result.harm[name] < _HARMLESS * layer.weights:
            continue
        # Weight-only is the slower of the two but takes no memory, so it is chosen where it does nearly as well.
        enough = name in survey.alone and layer.work * _EXTRA_TIME[True] <= time
        enough = enough and survey.measure([name], weight_only=True) <= _WEIGHT_ONLY_LEAVES * survey.harm[name]
        (result.weight_only if enough else result.floats).append(name)
        weights -= layer.weights
        time -= layer.work * _EXTRA_TIME[enough]
        progress(1 - 0.2 * max(0.0, weights) / budget)
    return result
