"""Which layers harm the output most for their size, found by running the model with their error turned up.

A layer's own SNR says little about its harm, and a host's models have no backward pass. But independent errors add
in power, so one run measures a whole group. Each kind of layer and each band of depth gets a run, the harm is shared
out to agree with them all, and the likeliest layers are then measured alone.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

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


class Promotion(NamedTuple):
    floats: list[str]
    weight_only: list[str]
    harm: dict[str, float]  # each layer's estimated share of the output's error, before any was promoted


def _groups(names: Sequence[str]) -> list[list[str]]:
    kinds, blocks = defaultdict(list), defaultdict(list)
    for name in names:
        kinds[re.sub(r"\.\d+\.", ".", name, count=1)].append(name)
        blocks[re.sub(r"(\.\d+\.).*", r"\1", name)].append(name)
    bands: dict[int, list[str]] = defaultdict(list)
    for position, members in enumerate(blocks.values()):
        bands[position * _BANDS // len(blocks)] += members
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


def choose(
    layers: Mapping[str, Candidate], total: float, budget: float, probe: Probe, progress: Callable[[float], None]
) -> Promotion:
    """Promote at most `budget` of the weights, adding at most `budget` to the Linears' time.

    `total` is the output's relative error power with every layer quantized.
    """
    cost = {name: max(layer.weights, layer.work * _EXTRA_TIME[False]) for name, layer in layers.items()}
    affordable = [name for name in layers if cost[name] <= budget]
    if not affordable or not total:
        return Promotion([], [], {})
    total = total if total < 1 else 1.0  # also when it is not a number
    errors = {name: max(layer.error, 1e-12) if layer.error < 1 else 1.0 for name, layer in layers.items()}
    scale = total / sum(errors.values())
    harm = prior = {name: error * scale for name, error in errors.items()}

    def measure(names: Sequence[str], weight_only: bool = False) -> float:
        wanted = _LOUDNESS * total / sum(harm[name] for name in names)
        power = max(1.0, min(wanted, _LOUDEST_LAYER / max(errors[name] for name in names)))
        found = probe(names, math.sqrt(power), weight_only) / power
        return max(found, total * 1e-9) if found < 1 else 1.0

    def ranked() -> list[str]:
        return sorted(affordable, key=lambda name: -harm[name] / cost[name])

    measured: list[tuple[Sequence[str], float]] = []
    groups = _groups(list(layers))
    for group in groups:
        measured.append((group, measure(group)))
        harm = _share_out(prior, measured)
        progress(0.4 * len(measured) / len(groups))
    alone: list[str] = []
    while len(alone) < min(_MOST_ALONE, len(affordable)) and sum(cost[name] for name in alone) < _SHORTLIST * budget:
        alone.append(next(name for name in ranked() if name not in alone))
        measured.append((alone[-1:], measure(alone[-1:])))
        harm = _share_out(prior, measured)
        progress(0.4 + 0.4 * len(alone) / _MOST_ALONE)

    whole = sum(harm.values())
    result = Promotion([], [], {name: value / whole for name, value in harm.items()})
    weights = time = budget * (1 + 1e-9)
    for name in ranked():
        layer = layers[name]
        fits = layer.weights <= weights and layer.work * _EXTRA_TIME[False] <= time
        if not fits or result.harm[name] < _HARMLESS * layer.weights:
            continue
        # Weight-only is the slower of the two but takes no memory, so it is chosen where it does nearly as well.
        enough = name in alone and layer.work * _EXTRA_TIME[True] <= time
        enough = enough and measure([name], weight_only=True) <= _WEIGHT_ONLY_LEAVES * harm[name]
        (result.weight_only if enough else result.floats).append(name)
        weights -= layer.weights
        time -= layer.work * _EXTRA_TIME[enough]
        progress(1 - 0.2 * max(0.0, weights) / budget)
    return result
