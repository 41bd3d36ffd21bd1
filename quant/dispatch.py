"""Picking a route: first by the card, then by a check against the reference, stepping down when one fails."""

import os
from collections.abc import Hashable

import torch

from ..errors import OctavoError, quoted, warn_once
from ..kernels import hardware, replay
from .card import first_line, triton_refusal
from .check import check, variant
from .formats import Format
from .routes import DECODED, ROUTES, WEIGHT_ONLY_ROUTES, Call, Route

FEW_ROWS = 16
"""Up to here reading the weight is all the cost, so quantizing the activations would lose accuracy for nothing."""

_MANY_ROWS = 1024  # from here on, torch's float GEMM gains more than decoding a whole weight costs
_LAST_RESORT = WEIGHT_ONLY_ROUTES[-1]

_failures: dict[tuple[torch.device, str], str] = {}
_chosen: dict[tuple[torch.device, Format, bool], tuple[str, str | None]] = {}
_checked: set[tuple[torch.device, str, Hashable]] = set()


def _switched_off() -> list[str]:
    names = os.environ.get("OCTAVO_SKIP_ROUTES", "").replace(",", " ").split()
    for name in names:
        if name not in ROUTES or name == _LAST_RESORT:
            known = ", ".join(route for route in ROUTES if route != _LAST_RESORT)
            raise OctavoError(f"OCTAVO_SKIP_ROUTES names {quoted(name)}. The routes that can be skipped are: {known}.")
    return names


def _first_open(format: Format, weight_only: bool, device: torch.device) -> tuple[str, str | None]:
    """The route to take, and why it is not the best one that this card was meant to have."""
    card, skipped, why = hardware.card_of(device), _switched_off(), None
    for name in WEIGHT_ONLY_ROUTES if weight_only else format.routes + WEIGHT_ONLY_ROUTES:
        refusal = "OCTAVO_SKIP_ROUTES names it" if name in skipped else _failures.get((device, name))
        refusal = refusal or ROUTES[name].refusal(card)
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


def repeat_fallback(format: Format, weight_only: bool, device: torch.device) -> None:
    """Warn again if layers of this kind have run on a fallback. Replayed calls do not say so themselves."""
    name, why = _chosen.get((device, format, weight_only), ("", None))
    if why:
        warn_once(f"running {ROUTES[name].description}, because {why}. `octavo doctor` gives the remedy.")


def route_for(call: Call, weight_only: bool, rows: int) -> tuple[str, Route]:
    """The best route that works for this call, which is a part or all of a Linear's `rows` rows."""
    device, format = call.x.device, call.weight.format
    key = (device, format, weight_only or rows <= FEW_ROWS)
    while True:
        if key not in _chosen:
            _chosen[key] = _first_open(format, key[2], device)
        name = _chosen[key][0]
        decode = name == WEIGHT_ONLY_ROUTES[0] and rows >= _MANY_ROWS and not format.rotation
        route = DECODED if decode else ROUTES[name]
        if not name.startswith("torch_"):  # those are the reference
            checked = (device, name, variant(route, call))
            if checked not in _checked and not (call.x.is_cuda and torch.cuda.is_current_stream_capturing()):
                try:
                    check(route, call)
                except Exception as error:
                    step_down(name, device, error)
                    continue
                _checked.add(checked)
        repeat_fallback(format, key[2], device)
        return name, route
