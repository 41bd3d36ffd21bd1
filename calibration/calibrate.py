"""The stages in order: gather statistics and fit each layer, widen the worst, check against the plain plan."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..checkpoint.layer import Layer
from ..errors import OctavoError, quoted
from ..quant.formats import Format, Weight, quantize_smoothed
from ..quant.plan import Choice
from ..runtime.accuracy import relative_error, sampled_powers
from ..units import decibels
from . import promotion
from .groups import input_groups
from .mixing import SizeLimit
from .rounding import compensate
from .statistics import MEMORY, Statistics, passes
from .subject import Run, Subject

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

    unsmoothed: dict[str, Weight]  # the smoothed layers, rounded with GPTQ for their own input instead
    snr: float


class Calibration(NamedTuple):
    """The better of the calibrated and the plain plan. SNRs are in dB, on the held-out inputs."""

    layers: dict[str, Layer]  # a planned layer that is absent stays in float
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
        self.groups: dict[str, list[str]] = {}  # the planned readers of each input, by its first reader
        self.to_smooth: set[str] = set()  # keys of `groups`, as are those of `smoothing`
        self.smoothing: dict[str, Tensor] = {}
        self.unsmoothed: dict[str, Weight] = {}
        self.layers: dict[str, Layer] = {}

    def tracked(self, items: Sequence[_T], start: float, end: float) -> Iterator[_T]:
        for done, item in enumerate(items):
            self.progress(start + (end - start) * done / len(items))
            yield item

    def plain(self, name: str) -> Layer:
        return Layer(self.formats[name].quantize(self.subject.weight(name)), self.plan[name].weight_only)

    def rounded(self, name: str, smooth: Tensor | None, seen: Statistics) -> Weight:
        weight = self.subject.weight(name)
        fitted = compensate(quantize_smoothed(self.formats[name], weight, smooth), weight, seen.gram)
        if not bool(fitted.scale.isfinite().all() & weight.isfinite().all()):
            raise OctavoError(f"Layer {quoted(name)} has weights that are not finite. Check the file and LoRAs.")
        return fitted

    def group(self, run: Run, settings: Settings) -> None:
        """Find the layers that read one input. They share its statistics and smoothing, and so its quantization."""
        groups = input_groups(self.subject, lambda: _checked(run()), self.formats)
        self.groups = {group[0]: [name for name in group if name in self.formats] for group in groups}
        self.to_smooth = {
            first
            for first, names in self.groups.items()
            if settings.smooth and all(self.formats[name].gains_from_smoothing for name in names)
        }

    def fit(self, runs: Sequence[Run], settings: Settings, store: torch.device, span: tuple[float, float]) -> None:
        """Fill `layers` with those that it lacks. `span` is this stage's part of the progress."""
        unfitted = {first: [name for name in names if name not in self.layers] for first, names in self.groups.items()}
        features = {first: self.subject.modules[first].in_features for first, names in unfitted.items() if names}
        widest, batches = passes(features, settings.memory)
        gathered: dict[str, Statistics] = {}

        def observe(name: str, x: Tensor, in_float: Run) -> Tensor:
            gathered[name].add(x)
            return in_float()

        for number, batch in enumerate(batches):
            shares = ((number + part) / len(batches) for part in (0, 0.4, 1))
            start, middle, end = (span[0] + (span[1] - span[0]) * share for share in shares)
            gathered.update({first: Statistics(features[first], widest, store) for first in batch})
            with self.subject.standing_in(batch, observe):
                for run in self.tracked(runs, start, middle):
                    _checked(run())
            for first in self.tracked(batch, middle, end):
                seen = gathered.pop(first)
                if first in self.to_smooth and first not in self.smoothing and seen.rows:
                    self.smoothing[first] = seen.smoothing(map(self.subject.weight, self.groups[first]))
                smooth = self.smoothing.get(first)
                for name in unfitted[first]:
                    self.layers[name] = Layer(self.rounded(name, smooth, seen).to(store), self.plan[name].weight_only)
                    self.rows[name] = seen.rows
                    if smooth is not None:
                        self.unsmoothed[name] = self.rounded(name, None, seen).to("cpu")
        if not any(self.rows.values()):
            raise OctavoError("None of the model's Linears ran. Calibrate before any node that compiles or fuses it.")
        self.layers = {name: self.layers[name] for name in self.formats}

    def stock_form(self, layers: Mapping[str, Layer], runs: Sequence[Run], truths: Sequence[Tensor]) -> StockForm:
        """The unsmoothed weights of the layers that stayed quantized, measured on the whole model."""
        unsmoothed = {name: weight for name, weight in self.unsmoothed.items() if name in layers}

        def layer(name: str) -> Layer:
            return layers[name]._replace(weight=unsmoothed.get(name, layers[name].weight))

        outputs = (self.run_quantized(run, layers, layer)[0] for run in self.tracked(runs, 0.95, 0.98))
        return StockForm(unsmoothed, decibels(fmean(map(relative_error, outputs, truths))))

    def run_quantized(
        self, run: Run, names: Iterable[str], layer: Callable[[str], Layer], measure: bool = False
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

    def probing(self, runs: Sequence[Run]) -> tuple[dict[str, promotion.Candidate], float, promotion.Probe]:
        """The layers that ran, the output's relative error power, and a way to measure their parts in it."""
        layers = self.layers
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
        return candidates, relative_error(output, truths[count // 2]), probe

    def promote(self, runs: Sequence[Run], settings: Settings, store: torch.device) -> promotion.Promotion:
        """Fit every layer in its planned format, and move the worst to float or weight-only."""
        self.fit(runs, settings, store, (0, 0.4))
        if not settings.budget:
            return promotion.Promotion([], [], {})
        candidates, total, probe = self.probing(runs)
        found = promotion.choose(candidates, total, settings.budget, probe, lambda at: self.progress(0.4 + 0.45 * at))
        for name in found.floats:
            del self.layers[name]
        for name in found.weight_only:
            self.layers[name] = self.layers[name]._replace(weight_only=True)
        return found

    def mix(self, runs: Sequence[Run], settings: Settings, store: torch.device, size: SizeLimit) -> promotion.Promotion:
        """Fit every layer to measure its harm, choose the widths that fit the size, and fit those that change."""
        self.fit(runs, settings, store, (0, 0.25))
        candidates, total, probe = self.probing(runs)
        harm = promotion.measure_harm(candidates, total, probe, lambda done: self.progress(0.25 + 0.35 * done))
        formats = size.formats(harm, candidates, settings.budget)
        for name, format in formats.items():
            if format and format != self.formats[name]:
                self.formats[name] = format
                del self.layers[name]
        self.fit(runs, settings, store, (0.6, 0.85))
        floats = [name for name, format in formats.items() if format is None]
        for name in floats:
            del self.layers[name], self.formats[name]
        return promotion.Promotion(floats, [], harm)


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
    size: SizeLimit | None = None,
) -> Calibration:
    """Quantize the layers that `plan` gives a format. The subject is left as it was.

    Statistics and finished weights are kept on `store`. `progress` hears the share done, and may raise to stop.
    With a `size`, the plan must be in `mixing.MEASURED_AT`, and the plain plan is the same mix rounded to nearest.
    """
    work = _Calibrator(subject, plan, progress)
    work.group(fit_on[len(fit_on) // 2], settings)
    promoted = work.mix(fit_on, settings, store, size) if size else work.promote(fit_on, settings, store)
    layers = work.layers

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
        snr, promoted = plain_snr, promoted if size else promotion.Promotion([], [], {})
        for name in work.tracked(list(work.formats), 0.98, 0.99):
            layer = work.plain(name)
            layers[name] = layer._replace(weight=layer.weight.to(store))
    _, measured = work.run_quantized(held_out[len(held_out) // 2], layers, layers.__getitem__, measure=True)
    progress(1.0)
    layer_snr = {name: decibels(error) for name, error in measured.items()}
    names = promoted.floats + promoted.weight_only
    return Calibration(layers, accepted, snr, plain_snr, layer_snr, names, promoted.harm, stock_form)
