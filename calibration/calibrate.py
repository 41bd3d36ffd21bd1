"""The stages in order: gather statistics and fit each layer, promote the worst, check against the plain plan."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..errors import OctavoError, first_line, quoted, warn_once
from ..quant.formats import Format, Weight, quantize_smoothed
from ..quant.plan import Choice
from ..units import decibels
from . import promotion
from .error import relative_error, sampled_powers
from .fold_search import find_folds
from .folding import Fold, applied
from .groups import input_groups
from .rounding import compensate
from .statistics import MEMORY, Statistics, passes
from .subject import Quantized, Run, Subject

_CHEAP_RUN = 1e10  # multiplications; a model whose run takes fewer is probed on several inputs
_MOST_TRIALS = 4
_T = TypeVar("_T")


@dataclass(frozen=True)
class Settings:
    budget: float = 0.05  # the share of the quantized layers' weights that may be promoted
    smooth: bool = True
    memory: int = MEMORY  # bytes of statistics at once

    def __post_init__(self) -> None:
        if not 0 <= self.budget <= 1:
            raise OctavoError(f"A budget of {self.budget:.1%} is not a share of the weights. Give 0 to 100%.")


class StockForm(NamedTuple):
    """A smoothed model as a file for stock ComfyUI holds it, since stock applies no smoothing."""

    folds: list[Fold]
    unsmoothed: dict[str, Weight]  # the smoothed layers that no fold reaches, rounded with GPTQ for their own input
    snr: float


class Calibration(NamedTuple):
    """The better of the calibrated and the plain plan. SNRs are in dB, on the held-out inputs."""

    layers: dict[str, Quantized]  # a planned layer that is absent stays in float
    accepted: bool  # False: this is the plain plan
    snr: float
    plain_snr: float
    layer_snr: dict[str, float]  # of the layers that ran
    promoted: list[str]  # to float or to weight-only
    harm: dict[str, float]  # see `promotion.Promotion`; empty if nothing could be promoted
    stock_form: StockForm | None = None  # None if nothing is smoothed, or if it does no better than plain rounding


class _Calibrator:
    def __init__(self, subject: Subject, plan: Mapping[str, Choice], progress: Callable[[float], None]) -> None:
        self.subject, self.plan, self.progress = subject, plan, progress
        self.formats: dict[str, Format] = {name: choice.format for name, choice in plan.items() if choice.format}
        self.rows: dict[str, int] = {}  # over all the runs that were fitted on
        self.folds: list[Fold] = []
        self.unsmoothed: dict[str, Weight] = {}

    def tracked(self, items: Sequence[_T], start: float, end: float) -> Iterator[_T]:
        for done, item in enumerate(items):
            self.progress(start + (end - start) * done / len(items))
            yield item

    def plain(self, name: str) -> Quantized:
        return Quantized(self.formats[name].quantize(self.subject.weight(name)), self.plan[name].weight_only)

    def find_folds(self, run: Run, groups: Sequence[Sequence[str]]) -> list[Fold]:
        """Only a layer with a scale for each row can take factors on its outputs without being rounded again."""
        fixed = {name for name, format in self.formats.items() if format.scale_kind != "row"}
        try:
            return find_folds(self.subject, run, groups, fixed)
        except RuntimeError as error:
            warn_once(
                f"this model's blocks could not be run twice ({first_line(error)}), so a file for stock ComfyUI "
                "will keep the rounding but not the smoothing."
            )
            return []

    def rounded(self, name: str, smooth: Tensor | None, seen: Statistics) -> Weight:
        weight = self.subject.weight(name)
        fitted = compensate(quantize_smoothed(self.formats[name], weight, smooth), weight, seen.gram)
        if not bool(fitted.scale.isfinite().all() & weight.isfinite().all()):
            raise OctavoError(f"Layer {quoted(name)} has weights that are not finite. Check the file and LoRAs.")
        return fitted

    def fit(self, runs: Sequence[Run], settings: Settings, store: torch.device) -> dict[str, Quantized]:
        """Layers that read one input share its statistics and smoothing, and so can share its quantization."""
        middle_run = runs[len(runs) // 2]
        groups = input_groups(self.subject, lambda: _checked(middle_run()), self.formats)
        planned = {group[0]: [name for name in group if name in self.formats] for group in groups}
        smoothed = {
            first
            for first, names in planned.items()
            if settings.smooth and all(self.formats[name].gains_from_smoothing for name in names)
        }
        found = self.find_folds(middle_run, [group for group in groups if group[0] in smoothed]) if smoothed else []
        folds = {fold.readers[0]: fold for fold in found}

        features = {first: self.subject.modules[first].in_features for first in planned}
        widest, batches = passes(features, settings.memory)
        gathered: dict[str, Statistics] = {}

        def observe(name: str, x: Tensor, in_float: Run) -> Tensor:
            gathered[name].add(x)
            return in_float()

        layers = {}
        for number, batch in enumerate(batches):
            start, middle, end = (0.4 * (number + part) / len(batches) for part in (0, 0.4, 1))
            gathered.update({first: Statistics(features[first], widest, store) for first in batch})
            with self.subject.standing_in(batch, observe):
                for run in self.tracked(runs, start, middle):
                    _checked(run())
            for first in self.tracked(batch, middle, end):
                seen, names = gathered.pop(first), planned[first]
                smooth = seen.smoothing(map(self.subject.weight, names)) if first in smoothed and seen.rows else None
                if smooth is not None and first in folds:
                    self.folds.append(folds[first]._replace(factors=smooth.cpu()))
                for name in names:
                    layers[name] = Quantized(self.rounded(name, smooth, seen).to(store), self.plan[name].weight_only)
                    self.rows[name] = seen.rows
                    if smooth is not None and first not in folds:
                        self.unsmoothed[name] = self.rounded(name, None, seen).to("cpu")
        if not any(self.rows.values()):
            raise OctavoError("None of the model's Linears ran. Calibrate before any node that compiles or fuses it.")
        return {name: layers[name] for name in self.formats}

    def stock_form(self, layers: Mapping[str, Quantized], runs: Sequence[Run], truths: Sequence[Tensor]) -> StockForm:
        """The folds and unsmoothed weights of the layers that stayed quantized, measured on the whole model."""
        folds = [fold for fold in self.folds if any(name in layers for name in fold.readers)]
        unsmoothed = {name: weight for name, weight in self.unsmoothed.items() if name in layers}

        def layer(name: str) -> Quantized:
            return layers[name]._replace(weight=unsmoothed.get(name, layers[name].weight))

        def folded(run: Run) -> Tensor:
            with applied(self.subject, folds):
                return run()

        outputs = (self.run_quantized(partial(folded, run), layers, layer)[0] for run in self.tracked(runs, 0.95, 0.98))
        return StockForm(folds, unsmoothed, decibels(fmean(map(relative_error, outputs, truths))))

    def run_quantized(
        self, run: Run, names: Iterable[str], layer: Callable[[str], Quantized], measure: bool = False
    ) -> tuple[Tensor, dict[str, float]]:
        """The model's output and, if asked, each layer's relative error power on the input that reached it."""
        powers: dict[str, Tensor] = {}

        def quantized(name: str, x: Tensor, _: Run) -> Tensor:
            y = self.subject.output(name, x, layer(name))
            if measure:
                weight = self.subject.weight(name).to(x.device)
                powers[name] = sampled_powers(x, weight, self.subject.bias(name), y) + powers.get(name, 0)
            return y

        with self.subject.standing_in(names, quantized):
            output = run()
        return output, {name: float(error / signal.clamp(min=1e-30)) for name, (error, signal) in powers.items()}

    def promote(self, layers: Mapping[str, Quantized], runs: Sequence[Run], budget: float) -> promotion.Promotion:
        sizes = {name: math.prod(layer.weight.shape) for name, layer in layers.items()}
        weights, work = sum(sizes.values()), sum(size * self.rows[name] for name, size in sizes.items())
        count = max(1, min(_MOST_TRIALS, len(runs), int(_CHEAP_RUN * len(runs) / work)))
        trials = [runs[(2 * index + 1) * len(runs) // (2 * count)] for index in range(count)]
        truths = [trial() for trial in trials]
        output, errors = self.run_quantized(trials[count // 2], layers, layers.__getitem__, measure=True)

        def probe(names: Sequence[str], gain: float, weight_only: bool) -> float:
            def amplified(name: str, x: Tensor, in_float: Run) -> Tensor:
                layer = layers[name]._replace(weight_only=weight_only or layers[name].weight_only)
                exact = in_float()
                return self.subject.output(name, x, layer).sub_(exact).mul_(gain).add_(exact)

            with self.subject.standing_in(names, amplified):
                return fmean(relative_error(trial(), truth) for trial, truth in zip(trials, truths, strict=True))

        candidates = {
            name: promotion.Candidate(sizes[name] / weights, sizes[name] * self.rows[name] / work, error)
            for name, error in errors.items()
        }
        total = relative_error(output, truths[count // 2])
        return promotion.choose(candidates, total, budget, probe, lambda done: self.progress(0.4 + 0.45 * done))


def _checked(output: Tensor) -> Tensor:
    if not bool(output.isfinite().all()):
        raise OctavoError("The float model's own output is not finite. Check that it samples without Octavo.")
    return output


@torch.no_grad()
def calibrate(
    subject: Subject,
    plan: Mapping[str, Choice],
    fit_on: Sequence[Run],
    held_out: Sequence[Run],
    settings: Settings,
    store: torch.device,
    progress: Callable[[float], None] = lambda _: None,
) -> Calibration:
    """Quantize the layers that `plan` gives a format. The subject is left as it was.

    Statistics and finished weights are kept on `store`. `progress` hears the share done, and may raise to stop.
    """
    work = _Calibrator(subject, plan, progress)
    layers = work.fit(fit_on, settings, store)
    promoted = work.promote(layers, fit_on, settings.budget) if settings.budget else promotion.Promotion([], [], {})
    for name in promoted.floats:
        del layers[name]
    for name in promoted.weight_only:
        layers[name] = layers[name]._replace(weight_only=True)

    errors, truths = [], []
    for run in work.tracked(held_out, 0.85, 0.95):
        truths.append(truth := _checked(run()))
        ours, _ = work.run_quantized(run, layers, layers.__getitem__)
        plain, _ = work.run_quantized(run, work.formats, work.plain)  # made as needed, so one copy is held, not two
        errors.append((relative_error(ours, truth), relative_error(plain, truth)))
    snr, plain_snr = (decibels(fmean(column)) for column in zip(*errors, strict=True))
    accepted = snr > plain_snr
    smoothed = accepted and any(layer.weight.smooth is not None for layer in layers.values())
    stock_form = work.stock_form(layers, held_out, truths) if smoothed else None
    if stock_form and not stock_form.snr > plain_snr:
        stock_form = None
    if not accepted:
        snr, promoted = plain_snr, promotion.Promotion([], [], {})
        for name in work.tracked(list(work.formats), 0.98, 0.99):
            layer = work.plain(name)
            layers[name] = layer._replace(weight=layer.weight.to(store))
    _, measured = work.run_quantized(held_out[len(held_out) // 2], layers, layers.__getitem__, measure=True)
    progress(1.0)
    layer_snr = {name: decibels(error) for name, error in measured.items()}
    names = promoted.floats + promoted.weight_only
    return Calibration(layers, accepted, snr, plain_snr, layer_snr, names, promoted.harm, stock_form)
