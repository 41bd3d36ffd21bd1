"""Picking a back end: first by the GPU, then by a check against the reference, stepping down when one fails."""

import os
from collections.abc import Hashable

import torch

from ..errors import OctavoError, first_line, quoted, warn_once
from ..kernels import hardware
from ..kernels.availability import triton_unsupported
from ..quant.formats import Format
from . import replay
from .backends import BACKENDS, DECODED, WEIGHT_ONLY_BACKENDS, Backend, Call
from .check import check, variant

FEW_ROWS = 16
"""Up to here reading the weight is all the cost, so quantizing the activations would lose accuracy for nothing."""

_MANY_ROWS = 1024  # from here on, torch's float GEMM gains more than decoding a whole weight costs
_LAST_RESORT = WEIGHT_ONLY_BACKENDS[-1]

_failures: dict[tuple[torch.device, str], str] = {}
_chosen: dict[tuple[torch.device, Format, bool], tuple[str, str | None]] = {}
_checked: set[tuple[torch.device, str, Hashable]] = set()


def _switched_off() -> list[str]:
    names = os.environ.get("OCTAVO_SKIP_ROUTES", "").replace(",", " ").split()
    for name in names:
        if name not in BACKENDS or name == _LAST_RESORT:
            known = ", ".join(backend for backend in BACKENDS if backend != _LAST_RESORT)
            raise OctavoError(f"OCTAVO_SKIP_ROUTES names {quoted(name)}. The routes that can be skipped are: {known}.")
    return names


def _first_open(format: Format, weight_only: bool, device: torch.device) -> tuple[str, str | None]:
    """The back end to take, and why it is not the best one that this GPU was meant to have."""
    gpu, skipped, why = hardware.gpu_of(device), _switched_off(), None
    for name in WEIGHT_ONLY_BACKENDS if weight_only else format.backends + WEIGHT_ONLY_BACKENDS:
        unsupported_reason = "OCTAVO_SKIP_ROUTES names it" if name in skipped else _failures.get((device, name))
        unsupported_reason = unsupported_reason or BACKENDS[name].unsupported_reason(gpu)
        if unsupported_reason is None:
            break
        if why is None and (BACKENDS[name].meant_for(gpu) or (device, name) in _failures):
            why = unsupported_reason
    return name, why


def describe(format: Format, weight_only: bool, device: torch.device) -> str:
    """The back end that a layer takes on a device, and why if it is a fallback. It launches nothing."""
    name, why = _first_open(format, weight_only, device)
    if why is None and not (gpu := hardware.gpu_of(device)).is_triton_target:
        why = triton_unsupported(gpu)
    elif why is None and not weight_only and name in WEIGHT_ONLY_BACKENDS:
        why = "this layer's MXFP8 scales do not fold to one a row"
    return BACKENDS[name].description + (f" ({why})" if why else "")


def step_down(name: str, device: torch.device, error: Exception) -> None:
    """Stop using a back end on a device. Errors that no other back end would escape are raised again."""
    if name == _LAST_RESORT or isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
        raise error
    _failures[device, name] = f"{BACKENDS[name].description} failed, {first_line(error)}"
    _chosen.clear()
    replay.forget()


def restore(names: list[str], device: torch.device) -> None:
    """Use these back ends again: the last resort failed too, so the call was at fault."""
    for name in names:
        del _failures[device, name]
    _chosen.clear()
    replay.forget()


def repeat_fallback(format: Format, weight_only: bool, device: torch.device) -> None:
    """Warn again if layers of this kind have run on a fallback. Replayed calls do not say so themselves."""
    name, why = _chosen.get((device, format, weight_only), ("", None))
    if why:
        warn_once(f"running {BACKENDS[name].description}, because {why}. `octavo doctor` gives the remedy.")


def backend_for(call: Call, weight_only: bool, rows: int) -> tuple[str, Backend]:
    """The best back end that works for this call, which is a part or all of a Linear's `rows` rows."""
    device, format = call.x.device, call.weight.format
    key = (device, format, weight_only or rows <= FEW_ROWS)
    while True:
        if key not in _chosen:
            _chosen[key] = _first_open(format, key[2], device)
        name = _chosen[key][0]
        decode = name == WEIGHT_ONLY_BACKENDS[0] and rows >= _MANY_ROWS and not format.rotation
        backend = DECODED if decode else BACKENDS[name]
        if not name.startswith("torch_"):  # those are the reference
            checked = (device, name, variant(backend, call))
            if checked not in _checked and not (call.x.is_cuda and torch.cuda.is_current_stream_capturing()):
                try:
                    check(backend, call)
                except Exception as error:
                    step_down(name, device, error)
                    continue
                _checked.add(checked)
        repeat_fallback(format, key[2], device)
        return name, backend
