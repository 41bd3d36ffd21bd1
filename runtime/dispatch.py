"""Choosing a back end: the first of the format's that the device supports and that passes its first-use check.

On a GPU that Octavo was not tuned on, `race` reorders our own GEMMs, and may give a shape to a library's.
"""

import functools
import os
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch

from ..errors import OctavoError, first_line, is_out_of_memory, quoted, warn_once
from ..fallback import Failures, is_wrong_result
from ..kernels import hardware, winners
from ..kernels.availability import triton_unsupported
from ..kernels.gemm.tiles import RACES
from ..kernels.operands import E4M3
from ..quant.formats import Format
from . import race
from .backends import BACKENDS, DECODED, WEIGHT_ONLY_BACKENDS, Backend
from .call import Call
from .check import check, variant
from .replay import Site, Tensors

FEW_ROWS = 16
"""Up to here reading the weight is all the cost, so quantizing the activations would lose accuracy for nothing."""

RUN_AGAIN = "One of Octavo's kernels failed halfway through a layer. Run again."
"""For a call whose result on the next back end is of no use, because the first may have added rows to its residual."""

_MANY_ROWS = 1024  # from here on, torch's float GEMM gains more than decoding a whole weight costs
_MOST_SITES = 512  # a model has a few dozen kinds of call
_ALSO_SKIPS = {  # a released name covers the later back end that runs the same kind of kernel
    "triton_int8": "triton_int8_mma",
    "triton_fp8": "triton_fp8_mma",
    "kitchen_int8": "kitchen_gemm",
    "torch_int8": "cublas_int8",
    "scaled_mm_rows": "scaled_mm_codes",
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


def _is_decoded(name: str, call: Call, rows: int) -> bool:
    """Whether a weight-only product decodes the whole weight first: to be exact, or because that is faster."""
    if name not in WEIGHT_ONLY_BACKENDS:
        return False
    if not call.weight.format.has_weight_only_kernel:
        return True
    if call.dtype == torch.float32:  # torch's GEMM would not use the tensor cores
        return False
    return call.x.is_cuda if name == _LAST_RESORT else rows >= _MANY_ROWS


class Dispatcher:
    """All that is known about the back ends on one device, and the launches that were recorded with them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.failures = Failures(self._start_over)  # of back ends, by name, and of the passes beside them
        self._unfinished_races = Failures(self._start_over)
        self._advised_int8 = False
        self._checked: set[tuple[str, Hashable]] = set()
        self._start_over()

    def _start_over(self) -> None:
        """Drop all that depends on `failures`."""
        self._picks: dict[tuple[Format, bool], _Pick] = {}
        self._tiles_raced: set[Format] = set()
        self._winners: dict[tuple[Format, str], str] = {}  # the back end that won each shape's race
        self._sites: dict[Hashable, Site] = {}
        self.generation = object()
        """Changes when a back end is switched off or on. A caller that keeps one must then ask again."""

    def _unusable_reason(self, name: str) -> str | None:
        if name in _switched_off():
            return "OCTAVO_SKIP_ROUTES names it"
        return self.failures.get(name) or BACKENDS[name].unsupported_reason(hardware.gpu_of(self.device))

    def _usable(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self._unusable_reason(name) is None]

    def _pick(self, format: Format, weight_only: bool) -> _Pick:
        gpu, fallback_reason = hardware.gpu_of(self.device), None
        for name in WEIGHT_ONLY_BACKENDS if weight_only else (*race.in_order(gpu, format), *WEIGHT_ONLY_BACKENDS):
            reason = self._unusable_reason(name)
            if reason is None:
                break
            if fallback_reason is None and (BACKENDS[name].is_meant_for(gpu) or name in self.failures):
                fallback_reason = reason
        return _Pick(name, fallback_reason)

    def _picked(self, format: Format, weight_only: bool) -> str:
        if (format, weight_only) not in self._picks:
            self._picks[format, weight_only] = self._pick(format, weight_only)
        return self._picks[format, weight_only].name

    def first_choice(self, format: Format, weight_only: bool) -> str:
        """The name of the back end that a layer would try first. It launches nothing."""
        return self._pick(format, weight_only).name

    def describe(self, format: Format, weight_only: bool) -> str:
        """The back end that a layer takes, and why if it is a fallback. It launches nothing."""
        (name, reason), gpu = self._pick(format, weight_only), hardware.gpu_of(self.device)
        if reason is None and not gpu.is_triton_target:
            reason = triton_unsupported(gpu)
        elif reason is None and not weight_only and name in WEIGHT_ONLY_BACKENDS:
            reason = format.weight_only_reason
        description = BACKENDS[name].description + (f" ({reason})" if reason else "")
        won = set() if weight_only else {winner for (raced, _), winner in self._winners.items() if raced == format}
        return description + "".join(f"; {BACKENDS[rival].description} where faster" for rival in sorted(won - {name}))

    def backend_for(self, call: Call, weight_only: bool, rows: int) -> tuple[str, Backend]:
        """The best back end that works for this call, which is a part or all of a Linear's `rows` rows."""
        format = call.weight.format
        weight_only = weight_only or (rows <= FEW_ROWS and not self._has_only_libraries(format))
        while True:
            name = self._picked(format, weight_only)
            if self._can_race(name):
                name = self._race(call, rows)
            name, backend = self._form_of(name, call, rows)
            try:
                if self._needs_check(name):
                    self.check_once(name, variant(backend, call), functools.partial(check, backend, call))
            except Exception as error:
                self.step_down(name, error)
                continue
            self.warn_of_fallback(format, weight_only)
            return name, backend

    def _form_of(self, name: str, call: Call, rows: int) -> tuple[str, Backend]:
        """The back end or its decoding form, with the name that its failure would be held against."""
        if not _is_decoded(name, call, rows):
            return name, BACKENDS[name]
        if name != _LAST_RESORT or not call.weight.format.has_weight_only_kernel:
            return name, DECODED[name]
        return (name, BACKENDS[name]) if _DECODER in self.failures else (_DECODER, DECODED[name])

    def _has_only_libraries(self, format: Format) -> bool:
        """Without Triton, a library's 8-bit Linear is far quicker on a few rows than torch's weight-only one."""
        has_library = BACKENDS[self._picked(format, False)].activations == "plain"
        return has_library and self._picked(format, True) == _LAST_RESORT

    def runs_stock_kernel(self, format: Format, weight_only: bool) -> bool:
        """Whether such layers run on comfy-kitchen's int8 Linear, for want of Triton."""
        return self._picked(format, weight_only) == _STOCK_INT8

    def rehearse_race(self, format: Format) -> None:
        """Start to compile the tiles that this format's first call will time, if it will time any."""
        if race.is_raced(self.device):
            race.rehearse_tiles(self.device, format.code_dtype, self._usable(format.backends))

    def _can_race(self, name: str) -> bool:
        is_our_gemm = BACKENDS[name].kernel is not None and BACKENDS[name].activations == "8-bit"
        return is_our_gemm and race.is_raced(self.device) and not hardware.is_capturing(self.device)

    def _race(self, call: Call, rows: int) -> str:
        """The fastest of our GEMMs, or a library's that is faster on this shape. It runs any race that is due."""
        format = call.weight.format
        if format not in self._tiles_raced:
            race.race_tiles(self.device, format.code_dtype, self._usable(format.backends))
            self._note_if_unfinished(RACES[format.code_dtype])
            self._tiles_raced.add(format)
            del self._picks[format, False]
        ours, shape = self._picked(format, False), race.shape_race(call, rows)
        if shape is None:
            return ours
        if (format, shape) not in self._winners:
            names = [ours, *self._usable(race.rivals(format))]
            self._winners[format, shape] = race.race_backends(shape, call, names) if names[1:] else ours
            if names[1:]:
                self._note_if_unfinished(shape)
        return self._winners[format, shape]

    def _note_if_unfinished(self, name: str) -> None:
        """A race that ran out of VRAM leaves no result. Its first contender then runs only until it is tried again."""
        if winners.winner(hardware.gpu_of(self.device), name) is None:
            self._unfinished_races.add(name, "it has no result")

    def _needs_check(self, name: str) -> bool:
        """All do but the reference. Off a GPU, torch's int8 is a reference too."""
        return name != _LAST_RESORT and (name != "torch_int8" or self.device.type == "cuda")

    def check_once(self, name: str, variant: Hashable, check: Callable[[], None]) -> None:
        """Call `check`, which raises if a kernel is unfit, unless it has passed for this variant."""
        if (name, variant) not in self._checked and not hardware.is_capturing(self.device):
            check()
            self._checked.add((name, variant))

    def warn_of_fallback(self, format: Format, weight_only: bool) -> None:
        """Warn if layers of this kind have run on a fallback. Replayed calls do not do so themselves."""
        name, reason = self._picks.get((format, weight_only), ("", None))
        gpu = hardware.gpu_of(self.device)
        if name and format.code_dtype == E4M3 and not weight_only and gpu.has_int8_dot and not gpu.has_e4m3:
            if not self._advised_int8:
                self._advised_int8 = True
                warn_once(
                    f"there is no fp8 GEMM for {gpu.arch}, so fp8 and mxfp8 layers save memory and no time. "
                    "For speed on this GPU, set Accelerate's precision to int8."
                )
            reason = self._pick(format, True).fallback_reason  # weight-only is the best here, and may have failed too
        if reason:
            warn_once(f"running {BACKENDS[name].description}, because {reason}. `octavo doctor` gives the remedy.")
        if name and self.failures:
            optional = (_DECODER,) if name == _LAST_RESORT else () if weight_only else race.rivals(format)
            for failure in filter(None, map(self.failures.get, optional)):
                warn_once(f"some layers run a slower kernel, because {failure}.")

    def step_down(self, name: str, error: Exception, in_place: bool = False) -> None:
        """Switch a back end off, so that the caller can repeat its call. Errors that none would escape are raised.

        `in_place` says that the call adds to its own output, so that its failure costs the user the run.
        """
        if name == _LAST_RESORT:  # so the call was at fault
            self.failures.forgive()
            raise error
        is_rival = name in self._winners.values() and BACKENDS[name].kernel is None  # it needs more VRAM than ours
        if is_out_of_memory(error) and not is_rival:
            raise error
        what = "decoding the weight" if name == _DECODER else BACKENDS[name].description
        for_good = is_wrong_result(error) or (in_place and is_out_of_memory(error))  # it would cost the next run too
        self.failures.add(name, f"{what} failed, {first_line(error)}", for_good)
        self._checked = {key for key in self._checked if key[0] != name}
        self._start_over()

    def replayed(self, name: Hashable, tensors: Tensors, run: Callable[[], Any]) -> Any:
        """Call `run`, or replay its launches. Beyond the tensors' layouts, `name` must cover all that it depends on."""
        key = (name, *[t is None or (t.shape, t.stride(), t.dtype, t.get_device()) for t in tensors])
        site = self._sites.get(key)
        if site is None:
            if len(self._sites) >= _MOST_SITES:
                self._sites.clear()
            site = self._sites[key] = Site()
        return site.run(tensors, run)


@functools.cache
def dispatcher_for(device: torch.device) -> Dispatcher:
    """The one dispatcher of a device."""
    return Dispatcher(device)
