"""Picking a route: first by the card, then by a check against the reference, stepping down when one fails."""

import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import OctavoError, quoted, warn_once
from ..kernels import hardware, replay
from ..kernels.operands import NO_EPILOGUE, NO_PROLOGUE
from .card import first_line, triton_refusal
from .formats import Format, Weight
from .routes import ROUTES, WEIGHT_ONLY_ROUTES, Route

_LAST_RESORT = WEIGHT_ONLY_ROUTES[-1]
_PROBE_ROWS = 8192
_CHECKED = 32  # rows at each end of the probe
_TOLERANCE = {torch.int8: 0.03, torch.uint8: 0.06}  # twice what quantizing Gaussian activations costs, and more

_failures: dict[tuple[torch.device, str], str] = {}
_chosen: dict[tuple[torch.device, Format, tuple[int, int], bool], tuple[str, Route]] = {}


class Step(NamedTuple):
    name: str
    refusal: str | None


def _switched_off() -> list[str]:
    names = os.environ.get("OCTAVO_SKIP_ROUTES", "").replace(",", " ").split()
    for name in names:
        if name not in ROUTES or name == _LAST_RESORT:
            known = ", ".join(route for route in ROUTES if route != _LAST_RESORT)
            raise OctavoError(f"OCTAVO_SKIP_ROUTES names {quoted(name)}. The routes that can be skipped are: {known}.")
    return names


def ladder(format: Format, weight_only: bool, device: torch.device) -> Iterator[Step]:
    """Each route that could run this format, best first, and why it will not here."""
    card, skipped = hardware.card_of(device), _switched_off()
    for name in WEIGHT_ONLY_ROUTES if weight_only else format.routes + WEIGHT_ONLY_ROUTES:
        refusal = "OCTAVO_SKIP_ROUTES names it" if name in skipped else _failures.get((device, name))
        yield Step(name, refusal or ROUTES[name].refusal(card))


def _first_open(format: Format, weight_only: bool, device: torch.device) -> tuple[str, str | None]:
    """The route to take, and why it is not the best one that this card was meant to have."""
    card, why = hardware.card_of(device), None
    for name, refusal in ladder(format, weight_only, device):
        if refusal is None:
            break
        if why is None and (ROUTES[name].meant_for(card) or (device, name) in _failures):
            why = refusal
    return name, why


def describe(format: Format, weight_only: bool, device: torch.device) -> str:
    """The route that a layer takes on a device, and why if it is a fallback. It launches nothing."""
    name, why = _first_open(format, weight_only, device)
    if why is None and not (card := hardware.card_of(device)).is_gpu:
        why = triton_refusal(card)
    elif why is None and not weight_only and name in WEIGHT_ONLY_ROUTES:
        why = "this layer's MXFP8 scales do not fold to one a row"
    return ROUTES[name].description + (f" ({why})" if why else "")


def step_down(name: str, device: torch.device, error: Exception) -> None:
    """Stop using a route on a device. Errors that no other route would escape are raised again."""
    if name == _LAST_RESORT or isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
        raise error
    _failures[device, name] = f"{ROUTES[name].description} failed, {first_line(error)}"
    _chosen.clear()
    replay.forget()


def restore(names: list[str], device: torch.device) -> None:
    """Use these routes again: the last resort failed too, so the call was at fault."""
    for name in names:
        del _failures[device, name]
    _chosen.clear()
    replay.forget()


def _check(route: Route, weight: Weight, like: Tensor) -> None:
    """Run the plain product at the real call's size, on made-up input, and compare with the reference."""
    rows = min(len(like), _PROBE_ROWS)
    generator = torch.Generator(like.device).manual_seed(0)
    x = torch.randn(rows, weight.shape[1], generator=generator, device=like.device, dtype=like.dtype)
    weight = weight._replace(smooth=None)
    ends = torch.arange(-min(rows, _CHECKED), min(rows, _CHECKED), device=like.device)
    truth = ROUTES[_LAST_RESORT].run(x[ends].float(), weight, None, NO_PROLOGUE, NO_EPILOGUE)
    if not 1e-3 < truth.abs().max() < 1e4:  # beyond float16, or NaN: this weight would prove nothing
        values = torch.randn(weight.shape, generator=generator, device=like.device) * weight.shape[1] ** -0.5
        return _check(route, weight.format.quantize(values), like)
    run = functools.partial(route.run, x, weight, None, NO_PROLOGUE, NO_EPILOGUE)
    for _ in range(3):  # launched, recorded, replayed
        error = (
            replay.replayed((route, weight.format, weight.shape), (x, weight.codes, weight.scale), run)[ends] - truth
        ).norm()
        if not error <= truth.norm() * _TOLERANCE[weight.format.code_dtype]:
            raise ArithmeticError(f"its result is {error / truth.norm():.0%} away from the reference")


def route_for(x: Tensor, weight: Weight, weight_only: bool) -> tuple[str, Route]:
    """The best route that works for this layer's shape on x's device."""
    key = (x.device, weight.format, weight.shape, weight_only)
    found = _chosen.get(key)
    while found is None:
        name, why = _first_open(weight.format, weight_only, x.device)
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return name, ROUTES[name]  # a check cannot be captured
        try:
            if not name.startswith("torch_"):  # those are the reference
                _check(ROUTES[name], weight, x)
        except Exception as error:
            step_down(name, x.device, error)
            continue
        if why:
            warn_once(f"running {ROUTES[name].description}, because {why}. `octavo doctor` gives the remedy.")
        found = _chosen[key] = name, ROUTES[name]
    return found
