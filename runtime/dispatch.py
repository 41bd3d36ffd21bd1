"""Choosing a back end: the first of the format's that the device supports and that passes its first-use check.

On a GPU that Octavo was not tuned on, `race` reorders our own GEMMs, and may give a shape to a library's.
"""

import functools
import math
import os
import traceback
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import torch

from ..errors import OctavoError, is_out_of_memory, quoted, warn_once
from ..kernels import hardware
from ..kernels.operands import E4M3
from ..quant.formats import Format, Weight
from ..quant.formats.rerounded import Rerounded
from ..system.availability import triton_unsupported
from ..system.device import device_state
from . import race
from .backends import BACKENDS, DECODED, GEMV, WEIGHT_ONLY_BACKENDS, Backend
from .call import Call
from .check import check, variant
from .compile_queue import is_precompiling
from .replay import warn_if_not_replayed

T = TypeVar("T")

FEW_ROWS = 16
"""Up to here reading the weight is all the cost, so quantizing the activations would lose accuracy for nothing."""

GEMV_ROWS = 4
"""The GEMV multiplies each row by itself. For more, tensor cores are quicker."""

_PROMPT_ROWS, _LARGE_WEIGHT = 128, 1 << 23
_MANY_ROWS = 1024  # from here on, torch's float GEMM gains more than decoding a whole weight costs
_ALSO_SKIPS = {  # a released name covers the later back end that runs the same kind of kernel
    "triton_int8": "triton_int8_mma",
    "triton_fp8": "triton_fp8_mma",
    "kitchen_int8": "kitchen_gemm",
    "torch_int8": "cublas_int8",
    "scaled_mm_rows": "scaled_mm_codes",
    "triton_weight_only": GEMV,
}
_STOCK_INT8 = "kitchen_int8"
_LAST_RESORT = WEIGHT_ONLY_BACKENDS[-1]
_DECODER = "decoder"  # the last resort's quicker form on a GPU, which may be comfy-kitchen's code, and so may fail


class _Pick(NamedTuple):
    name: str
    fallback_reason: str | None  # why it is not the best back end that the device was meant to have


def _switched_off() -> list[str]:
    names = os.environ.get("OCTAVO_SKIP_ROUTES", "").replace(",", " ").split()
    for name in names:
        if name not in BACKENDS or name == _LAST_RESORT:
            known = ", ".join(backend for backend in BACKENDS if backend != _LAST_RESORT)
            raise OctavoError(f"OCTAVO_SKIP_ROUTES names {quoted(name)}. The routes that can be skipped are: {known}.")
    return names + [_ALSO_SKIPS[name] for name in names if name in _ALSO_SKIPS]


def _unusable_reason(device: torch.device, name: str) -> str | None:
    if name in _switched_off():
        return "OCTAVO_SKIP_ROUTES names it"
    return device_state(device).failures.get(name) or BACKENDS[name].unsupported_reason(hardware.gpu_of(device))


def _usable(device: torch.device, names: Iterable[str]) -> list[str]:
    return [name for name in names if _unusable_reason(device, name) is None]


def _pick(device: torch.device, format: Format, weight_only: bool) -> _Pick:
    gpu, fallback_reason = hardware.gpu_of(device), None
    for name in WEIGHT_ONLY_BACKENDS if weight_only else (*race.in_order(gpu, format), *WEIGHT_ONLY_BACKENDS):
        reason = _unusable_reason(device, name)
        if reason is None:
            break
        if fallback_reason is None and (BACKENDS[name].is_meant_for(gpu) or name in device_state(device).failures):
            fallback_reason = reason
    return _Pick(name, fallback_reason)


def _picked(device: torch.device, format: Format, weight_only: bool) -> str:
    """As `_pick`, but cached. `warn_of_fallback` takes it as a sign that such a layer has run."""
    picks = device_state(device).picks
    if (pick := picks.get((format, weight_only))) is None:
        pick = _pick(device, format, weight_only)
        if not is_precompiling():
            picks[format, weight_only] = pick
    return pick.name


def few_rows(weight: Weight) -> int:
    """Calls of up to this many rows run weight-only.

    For a prompt's rows, rounding a large fp8 weight to int8 would take longer than the int8 GEMM then saves. NVFP4 is
    slower to decode, and gains nothing.
    """
    is_rerounded_fp8 = isinstance(weight.format, Rerounded) and weight.format.bits == 8
    return _PROMPT_ROWS if is_rerounded_fp8 and math.prod(weight.shape) >= _LARGE_WEIGHT else FEW_ROWS


def _is_weight_only(call: Call, weight_only: bool, rows: int) -> bool:
    """A few rows are too, except without Triton, where a library's 8-bit Linear is far quicker than torch's."""
    if weight_only or rows > few_rows(call.weight):
        return weight_only
    device, format = call.x.device, call.weight.format
    has_library = BACKENDS[_picked(device, format, False)].activations == "plain"
    return not has_library or _picked(device, format, True) != _LAST_RESORT


def _raced(device: torch.device, call: Call, rows: int) -> str:
    """The fastest of our GEMMs, or a library's that is faster on this shape.

    It runs any race that is due. While precompiling, it goes by the results that are known.
    """
    format, state = call.weight.format, device_state(device)
    if format not in state.tiles_raced:
        race.race_tiles(device, format.code_dtype, race.tiles_of(device, _usable(device, format.backends)))
        if not is_precompiling():
            state.tiles_raced.add(format)
            del state.picks[format, False]
    ours, shape = _picked(device, format, False), race.shape_race(call, rows)
    if shape is None:
        return ours
    if (winner := state.winners.get((format, shape))) is None:
        rivals = _usable(device, race.rivals(format))
        winner = race.race_backends(shape, call, [ours, *rivals]) if rivals else ours
        if not is_precompiling():
            state.winners[format, shape] = winner
    return winner


def _is_decoded(name: str, call: Call, rows: int) -> bool:
    """Whether a weight-only product decodes the whole weight first: to be exact, or because that is faster."""
    if name not in WEIGHT_ONLY_BACKENDS:
        return False
    if not call.weight.format.has_weight_only_kernel:
        return True
    if call.dtype == torch.float32:  # torch's GEMM would not use the tensor cores
        return False
    return call.x.is_cuda if name == _LAST_RESORT else rows >= _MANY_ROWS


def _takes_gemv(device: torch.device, weight: Weight, rows: int) -> bool:
    if rows > GEMV_ROWS or _unusable_reason(device, GEMV):
        return False
    stored = weight.format.stored(weight)
    return stored is not None and stored.fits_gemv


def _choose(device: torch.device, call: Call, weight_only: bool, rows: int) -> tuple[str, Backend]:
    """The best back end that is not known to fail, with the name that its failure would be held against."""
    format = call.weight.format
    name = _picked(device, format, weight_only)
    backend = BACKENDS[name]
    if backend.kernel and backend.activations == "8-bit" and race.is_raced(device):
        name = name if hardware.is_capturing(device) else _raced(device, call, rows)
    if name == "triton_weight_only" and _takes_gemv(device, call.weight, rows):
        return GEMV, BACKENDS[GEMV]
    if not _is_decoded(name, call, rows):
        return name, BACKENDS[name]
    if name != _LAST_RESORT or not format.has_weight_only_kernel:
        return name, DECODED[name]
    return (name, backend) if _DECODER in device_state(device).failures else (_DECODER, DECODED[name])


def backend_for(call: Call, weight_only: bool, rows: int) -> tuple[str, Backend]:
    """The best back end that works for this call, which is a part or all of a Linear's `rows` rows.

    While precompiling, nothing is checked or timed.
    """
    device, weight_only = call.x.device, _is_weight_only(call, weight_only, rows)
    name, backend = _choose(device, call, weight_only, rows)
    if is_precompiling():
        return name, backend
    is_reference = name == _LAST_RESORT or (name == "torch_int8" and device.type != "cuda")
    if not is_reference and not hardware.is_capturing(device):
        try:
            device_state(device).check_once(name, variant(backend, call), functools.partial(check, backend, call))
        except Exception as error:
            return fall_back(device, name, error, lambda: backend_for(call, weight_only, rows))
    warn_of_fallback(device, call.weight.format, weight_only)
    return name, backend


def fall_back(device: torch.device, name: str, error: Exception, retry: Callable[[], T], in_place: bool = False) -> T:
    """Switch off the back end that raised an error, and repeat the call. Errors that none would escape are raised.

    `in_place` says that the call adds to its own output. The back end may have added some rows already, so its failure
    costs the user the run. The call is still repeated, to learn whether it or the back end is at fault.
    """
    state = device_state(device)
    if name == _LAST_RESORT:  # so the call was at fault
        state.failures.forgive()
        raise error
    is_rival = name in state.winners.values() and BACKENDS[name].kernel is None  # it needs more VRAM than ours
    if is_out_of_memory(error) and not is_rival:
        raise error
    what = "decoding the weight" if name == _DECODER else BACKENDS[name].description
    state.failures.add_error(name, error, f"{what} failed, ", for_good=in_place and is_out_of_memory(error))
    state.distrust(name)
    traceback.clear_frames(error.__traceback__)  # they hold the back end's temporaries
    result = retry()
    if in_place:
        raise RuntimeError("One of Octavo's kernels failed halfway through a layer. Run again.") from None
    return result


def runs_stock_kernel(device: torch.device, format: Format, weight_only: bool) -> bool:
    """Whether such layers run on comfy-kitchen's int8 Linear, for want of Triton."""
    return _picked(device, format, weight_only) == _STOCK_INT8


def describe(device: torch.device, format: Format, weight_only: bool) -> str:
    """The back end that a layer takes, and why if it is a fallback. It launches nothing."""
    (name, reason), gpu = _pick(device, format, weight_only), hardware.gpu_of(device)
    if reason is None and not gpu.is_triton_target:
        reason = triton_unsupported(gpu)
    elif reason is None and not weight_only and name in WEIGHT_ONLY_BACKENDS:
        reason = format.weight_only_reason
    description = BACKENDS[name].description + (f" ({reason})" if reason else "")
    winners = device_state(device).winners.items()
    won = set() if weight_only else {winner for (raced, _), winner in winners if raced == format}
    return description + "".join(f"; {BACKENDS[rival].description} where faster" for rival in sorted(won - {name}))


def warn_of_fallback(device: torch.device, format: Format, weight_only: bool) -> None:
    """Warn if layers of this kind have run on a fallback. Replayed calls do not do so themselves."""
    state, gpu = device_state(device), hardware.gpu_of(device)
    name, reason = state.picks.get((format, weight_only), ("", None))
    if name and format.code_dtype == E4M3 and not weight_only and gpu.has_int8_dot and not gpu.has_e4m3:
        if not state.advised_int8:
            state.advised_int8 = True
            warn_once(
                f"there is no fp8 GEMM for {gpu.arch}, so fp8 and mxfp8 layers save memory and no time. "
                "For speed on this GPU, set Accelerate's precision to int8."
            )
        reason = _pick(device, format, True).fallback_reason  # weight-only is the best here, and may have failed too
    if reason:
        warn_once(f"running {BACKENDS[name].description}, because {reason}. `octavo doctor` gives the remedy.")
    if name and state.failures:
        warn_if_not_replayed(device)
        optional = (_DECODER,) if name == _LAST_RESORT else (GEMV,) if weight_only else race.rivals(format)
        for failure in filter(None, map(state.failures.get, optional)):
            warn_once(f"some layers run a slower kernel, because {failure}.")
