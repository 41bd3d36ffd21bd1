"""Calibration's core, on plain torch modules."""

import dataclasses
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from comfyui_octavo.calibration import Settings, SizeLimit, Subject, calibrate, promotion
from comfyui_octavo.calibration.rounding import compensate
from comfyui_octavo.calibration.statistics import MEMORY, Statistics, passes
from comfyui_octavo.errors import OctavoError
from comfyui_octavo.quant.formats import PRECISIONS, Int8, format_for, quantize_smoothed
from comfyui_octavo.quant.plan import Options, plan_layers
from comfyui_octavo.runtime.accuracy import sampled_powers
from comfyui_octavo.runtime.linear import linear
from comfyui_octavo.units import decibels
from support import DEVICE, snr, with_outliers

CPU = torch.device("cpu")
LOUD = "blocks.7.down"
WEIGHTS = 24 * 128 * 128


def correlated(rows, width):
    """Tokens with a few strong directions, the same on every call."""
    directions = torch.randn(12, width, generator=torch.Generator().manual_seed(1))
    return (torch.randn(rows, 12) @ directions + 0.3 * torch.randn(rows, width)).to(DEVICE)


def seen(x, widest=256):
    statistics = Statistics(x.shape[1], widest, CPU)
    statistics.add(x)
    return statistics


class Stack(nn.Module):
    """Residual blocks. One's output counts ten times as much, which no layer's own SNR shows."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.ModuleDict({n: nn.Linear(128, 128) for n in ("up", "down")}) for _ in range(12))

    def forward(self, x):
        return x + sum(b["down"](F.gelu(b["up"](x))) * (10 if n == 7 else 1) for n, b in enumerate(self.blocks))


def calibrated(model, fit_on=None, held_out=None, progress=lambda _: None, bits=0, **settings):
    subject = Subject.of(model.to(DEVICE))
    shapes = dict.fromkeys(subject.modules, (128, 128))
    plan = plan_layers(shapes, Options("w6a8" if bits else "int8"))
    size = SizeLimit(int(WEIGHTS * bits / 8), shapes, dict.fromkeys(shapes, 2 * 128 * 128)) if bits else None
    fit_on, held_out = ([x if x is not None else correlated(200, 128)] for x in (fit_on, held_out))
    runs = ([functools.partial(model, x) for x in inputs] for inputs in (fit_on, held_out))
    return calibrate(subject, plan, *runs, Settings(**settings), CPU, progress, size)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("width", [256, 320, 1280])
def test_compensated_rounding_lowers_the_error_on_new_tokens_and_keeps_the_format(precision, width):
    weight, x = torch.randn(64, width).to(DEVICE), correlated(256, width)
    smooth = torch.rand(width).add(0.5).bfloat16() if width == 320 else None
    nearest = quantize_smoothed(format_for(precision, width), weight, smooth)
    fitted = compensate(nearest, weight, seen(correlated(1000, width), 512).gram)
    assert snr(x @ fitted.dequantize().T, x @ weight.T) > snr(x @ nearest.dequantize().T, x @ weight.T) + 4
    assert (fitted.format, fitted.codes.dtype) == (nearest.format, nearest.codes.dtype)
    assert torch.equal(fitted.format.scales(fitted), nearest.format.scales(nearest)) and fitted.nbytes == nearest.nbytes


def test_statistics_survive_padding_tokens_infinities_and_silence():
    weight, x = torch.randn(32, 256).to(DEVICE), correlated(100, 256)
    spoiled = torch.cat((x, x.new_zeros(400, 256), x.new_full((1, 256), math.inf)))
    assert snr(seen(spoiled).gram, seen(x).gram) > 30
    silent, nearest = seen(x * 0), Int8(256).quantize(weight)
    assert compensate(nearest, weight, silent.gram) is nearest
    assert silent.smoothing([weight]).tolist() == [1] * 256


def test_smoothing_helps_with_outlier_channels():
    x, weight = with_outliers(600, 512, device=DEVICE), torch.randn(128, 512).to(DEVICE)
    smooth = seen(x[:300]).smoothing([weight])
    assert smooth.dtype == torch.bfloat16
    ours, plain = (linear(x[300:], quantize_smoothed(Int8(256), weight, s)) for s in (smooth, None))
    assert snr(ours, x[300:] @ weight.T) > snr(plain, x[300:] @ weight.T) + 4


@pytest.mark.parametrize("blocks", [1, 40, 400])
def test_statistics_never_outgrow_their_memory(blocks):
    features = {f"{block}.{width}": width for block in range(blocks) for width in (3072, 15360, 320)}
    widest, batches = passes(features, MEMORY)
    assert [name for batch in batches for name in batch] == list(features)
    for batch in batches:
        assert sum(Statistics(features[name], widest, torch.device("meta")).gram.nbytes for name in batch) <= MEMORY
    assert (widest, len(batches)) == {1: (1024, 1), 40: (512, 1), 400: (256, 4)}[blocks]


@pytest.mark.parametrize("precision", PRECISIONS[:3])
@pytest.mark.parametrize("tokens", [3, 5000])
def test_sampled_error_is_close_to_the_full_one_despite_a_massive_token(precision, tokens):
    x, bias = with_outliers(tokens, 256, device=DEVICE), torch.randn(384).to(DEVICE)
    weight = (torch.randn(384, 256) * torch.randn(384, 1).mul(0.3).exp()).to(DEVICE)
    x[1] *= 100
    y = linear(x, format_for(precision, 256).quantize(weight), bias)
    error, signal = sampled_powers(x[None], weight, bias, y[None]).tolist()
    assert decibels(error / signal) == pytest.approx(snr(y, F.linear(x, weight, bias)), abs=0.5)


def test_probing_finds_the_harmful_layers_of_hundreds_in_few_runs():
    names = [f"blocks.{block}.{kind}" for block in range(60) for kind in "abcde"]
    harm = dict.fromkeys(names, 1e-6) | {"blocks.13.b": 3e-4, "blocks.40.e": 2e-4, "blocks.41.a": 1e-4}
    runs = []

    def probe(group, gain, weight_only):
        runs.append(group)
        return sum(harm[name] * (0.05 if weight_only and name == "blocks.40.e" else 1) for name in group) * gain**2

    layers = dict.fromkeys(names, promotion.Candidate(1 / 300, 1 / 300, 1e-4))
    chosen = promotion.choose(layers, sum(harm.values()), 0.05, probe, lambda _: None)
    assert chosen.weight_only == ["blocks.40.e"]
    assert chosen.floats[:2] == ["blocks.13.b", "blocks.41.a"]
    assert len(chosen.floats) == 14
    assert len(runs) < 80


def test_promotion_is_bounded_in_time_too_and_passes_over_harmless_layers():
    layers = {"a.0.busy": (0.01, 0.9, 1e-4), "a.0.harmless": (0.01, 0, 1e-4), "a.0.large": (0.98, 0.1, 1e-4)}
    candidates = {name: promotion.Candidate(*values) for name, values in layers.items()}

    def probe(group, gain, _):
        return sum(1e-4 for name in group if name != "a.0.harmless") * gain**2

    assert promotion.choose(candidates, 2e-4, 0.05, probe, lambda _: None)[:2] == ([], [])


@torch.no_grad()
def test_the_layer_that_matters_is_promoted_and_the_reported_snr_is_true():
    model, x, shares = Stack(), correlated(200, 128), []
    result = calibrated(model, held_out=x, progress=shares.append)
    assert result.accepted
    assert result.promoted in ([LOUD], ["blocks.7.up"])
    assert result.snr > result.plain_snr + 4
    assert shares == sorted(shares)
    assert shares[-1] == 1
    subject = Subject.of(model)
    with subject.standing_in(result.layers, lambda name, x, _: subject.output(name, x, result.layers[name])):
        output = model(x)
    assert snr(output, model(x)) == pytest.approx(result.snr, abs=0.01)


def test_a_mix_fills_its_size_and_gives_the_most_bits_to_the_layers_that_matter():
    model, x, shares = Stack(), correlated(200, 128), []
    result = calibrated(model, x, x, shares.append, bits=5.7, budget=0)
    bits = {name: layer.weight.format.bits for name, layer in result.layers.items()}
    assert {name for name in bits if bits[name] == 8} == {"blocks.7.up", LOUD} and set(bits.values()) == {4, 6, 8}
    assert 5.6 < sum(layer.weight.nbytes for layer in result.layers.values()) * 8 / WEIGHTS <= 5.7
    assert result.accepted and shares == sorted(shares)


def test_no_layer_is_narrower_than_the_widest_precision_that_fits():
    shapes = {"a.0.loud": (256, 256), "a.1.quiet": (256, 256), "a.2.odd": (256, 136)}
    harm, candidates = {"a.0.loud": 1.0, "a.1.quiet": 1e-6, "a.2.odd": 1e-6}, promotion.Candidate(0.3, 0.3, 0)
    limit = SizeLimit(0, shapes, dict.fromkeys(shapes, 1 << 17))

    def bits(extra_bytes):
        sized = dataclasses.replace(limit, nbytes=limit.smallest + extra_bytes)
        return [format.bits for format in sized.formats(harm, dict.fromkeys(shapes, candidates), 0).values()]

    assert [bits(extra) for extra in (0, 17_000, 30_000, 33_000, 46_000)] == [
        [4, 4, 8],
        [6, 4, 8],
        [8, 4, 8],
        [6, 6, 8],
        [8, 6, 8],
    ]


def test_a_roomy_mix_leaves_no_more_in_float_than_the_budget_allows():
    result = calibrated(Stack(), bits=16, budget=0.09)
    assert sorted(result.promoted) == [LOUD, "blocks.7.up"]
    assert [layer.weight.format.precision for layer in result.layers.values()] == ["int8"] * 22


def test_several_passes_give_the_same_weights_as_one():
    model, x = Stack(), correlated(200, 128)
    one, several = (calibrated(model, x, x, budget=0, memory=memory) for memory in (MEMORY, 1 << 20))
    assert len(one.layers) == 24
    assert all(torch.equal(one.layers[name].weight.codes, several.layers[name].weight.codes) for name in one.layers)


def test_the_plain_plan_is_kept_when_the_fit_does_not_carry_over():
    model, fit_on, held_out = Stack(), torch.randn(200, 128).to(DEVICE), torch.randn(200, 128).to(DEVICE)
    fit_on[:, 0] *= 1000
    for block in model.blocks:
        block["up"].weight.data[:, 0] *= 8
    held_out[:, 0] = 0
    result = calibrated(model, fit_on, held_out)
    assert (result.accepted, result.promoted, result.snr) == (False, [], result.plain_snr)
    for name, module in Subject.of(model).modules.items():
        assert result.layers[name].weight.smooth is None
        assert torch.equal(result.layers[name].weight.codes, Int8(64).quantize(module.weight.data).codes.cpu())


def test_a_failure_inside_a_run_leaves_every_forward_as_it_was():
    model = Stack()
    own = model.get_submodule(LOUD).forward = functools.partial(nn.Linear.forward, model.get_submodule(LOUD))
    with pytest.raises(RuntimeError):
        calibrated(model, fit_on=torch.zeros(4, 127, device=DEVICE))
    assert [vars(module)["forward"] for module in model.modules() if "forward" in vars(module)] == [own]


def test_bad_input_is_refused():
    for budget in (-0.1, 5, math.nan):
        with pytest.raises(OctavoError, match="budget"):
            Settings(budget)
    with pytest.raises(OctavoError, match="float model's own output is not finite"):
        calibrated(Stack(), fit_on=torch.full((4, 128), math.nan, device=DEVICE))
    bypassed = Stack()
    bypassed.forward = lambda x: x
    with pytest.raises(OctavoError, match="None of the model's Linears ran"):
        calibrated(bypassed)
