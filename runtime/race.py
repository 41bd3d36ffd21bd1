"""Find the fastest GEMM on a GPU that Octavo was not tuned on. `kernels/winners.py` keeps the times.

There are two kinds of race. One, for each kind of code, is among the tiles of our kernels at a fixed size: it picks
the kernel, and gives `choose_tiles` its speeds. The other, for each shape of weight, is between that kernel and the
libraries' GEMMs. Both are timed at fixed sizes, so no result depends on the first prompt or picture.
"""

import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from ..errors import first_line, is_out_of_memory, log, warn_once
from ..kernels import hardware, winners
from ..kernels.allocation import lasting_allocations
from ..kernels.availability import runs_triton, triton_ops
from ..kernels.encoding import encode_e4m3
from ..kernels.gemm import tiles
from ..kernels.hardware import Gpu
from ..kernels.operands import E4M3, WeightScale
from ..kernels.precompile import placeholder, rehearsal
from ..kernels.winners import FAILED
from ..quant.formats import Format
from .backends import BACKENDS
from .call import Call
from .check import check, timing_probe

_ROWS = 4096  # of a shape's race, and the fewest that a library gets: its call costs far more Python than a replay
_MARGIN = 1.03  # a library must win by more than the noise
_ROUNDS, _REPEATS = 3, 3
_RIVALS = {torch.int8: ("kitchen_gemm", "cublas_int8"), E4M3: ("scaled_mm_codes",)}

Entrant = Callable[[], Callable[[], object]]
"""Compiles and checks a contender, and returns the call to time."""


def is_raced(device: torch.device) -> bool:
    """Every GPU but Hopper, whose tables were measured and where our kernels beat the libraries'.

    A Triton that cannot launch anything yet, as on Windows without Python's headers, must not leave a result behind.
    """
    return hardware.gpu_of(device).sm != 90 and runs_triton(device)


def _warmed_up(entrants: Mapping[str, Entrant]) -> dict[str, Callable[[], object]]:
    """The calls of the contenders that work."""
    calls = {}
    for name, enter in entrants.items():
        try:
            call = enter()
            for _ in range(3):  # launched, recorded, replayed
                call()
            calls[name] = call
        except Exception as error:
            if is_out_of_memory(error):
                raise
            warn_once(f"{name} is left out of the race for the fastest kernel ({first_line(error)}).")
    return calls


def best_times(device: torch.device, calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Each call's best time in microseconds. They take turns, so that all see the same clocks."""
    times = dict.fromkeys(calls, FAILED)
    stream = torch.cuda.current_stream(device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            call()  # the GPU is then busy, and waits for Python only if it would in a model
            start.record(stream)
            for _ in range(_REPEATS):
                call()
            end.record(stream)
            end.synchronize()
            times[name] = min(times[name], start.elapsed_time(end) * 1e3 / _REPEATS)
    return times


def _best(times: Mapping[str, float], names: Sequence[str], margin: float) -> str:
    """The first of `names`, unless another is faster by `margin`."""
    return min(names, key=lambda name: times[name] * (1 if name == names[0] else margin))


def _known_times(gpu: Gpu, race: str, names: Iterable[str]) -> dict[str, float] | None:
    """The race's remembered times, if each of these contenders has one. A failure may pass, so it is no time."""
    result = winners.results(gpu).get(race)
    return (
        result.microseconds
        if result and all(result.microseconds.get(name, FAILED) < FAILED for name in names)
        else None
    )


def winner_of(device: torch.device, race: str, entrants: Mapping[str, Entrant], margin: float = 1.0) -> str:
    """The fastest entrant. The race is run only if a time is not yet known for each that works.

    If VRAM runs out or every entrant fails, the first wins and nothing is remembered.
    """
    gpu, names = hardware.gpu_of(device), list(entrants)
    if (known := _known_times(gpu, race, names)) is not None:
        return _best(known, names, margin)
    start, last = time.perf_counter(), winners.results(gpu).get(race)
    try:
        with lasting_allocations():
            if last is not None and last.microseconds.keys() >= set(names):
                failed = {name: entrants[name] for name in names if last.microseconds[name] >= FAILED}
                if len(failed) < len(names) and not _warmed_up(failed):  # timing the rest again could flip a close race
                    return _best(last.microseconds, names, margin)
            times = dict.fromkeys(names, FAILED) | best_times(device, _warmed_up(entrants))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return names[0]
    winner = _best(times, names, margin)
    if times[winner] < FAILED:
        winners.remember(gpu, race, winner, times)
    log.debug("Octavo: %s won the race for %s, which took %.2f s.", winner, race, time.perf_counter() - start)
    return winner


# Among our tiles


def _raced_tiles(gpu: Gpu, backends: Iterable[str]) -> list[tiles.Tile]:
    """Every tile of these back ends' kernels. Beside a newer kernel, the pointer kernel enters only its best."""
    kernels = [kernel for name in backends if (kernel := BACKENDS[name].kernel)]
    found: list[tiles.Tile] = []
    for kernel in kernels:
        fitting = list(tiles.candidates(gpu, kernel))
        found += fitting[:1] if kernel == "pointer" and len(kernels) > 1 else fitting
    return found


def _tile_race_shapes(gpu: Gpu) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of the two operands. Every tile then fills its last wave."""
    return (2048, 4096), (128 * gpu.sms, 4096)


def _multiply(a: Tensor, b: Tensor, tile: tiles.Tile) -> Callable[[], Tensor]:
    a_scale, b_scale = (codes.new_ones(len(codes), dtype=torch.float32) for codes in (a, b))
    return functools.partial(triton_ops().gemm, a, a_scale, b, WeightScale(b_scale, "row"), torch.bfloat16, tile=tile)


def _random_codes(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Gaussian, because a GPU's clocks depend on its data. A few rows are repeated, to need no float matrix."""
    values = torch.randn((128, shape[1]), generator=torch.Generator(device).manual_seed(0), device=device) * 24
    return (encode_e4m3(values) if dtype == E4M3 else values.to(dtype)).repeat(shape[0] // 128, 1)


def rehearse_tiles(device: torch.device, dtype: torch.dtype, backends: Sequence[str]) -> None:
    """Start to compile, on other threads, the kernels that `race_tiles` would time."""
    gpu = hardware.gpu_of(device)
    raced = _raced_tiles(gpu, backends)
    if _known_times(gpu, tiles.RACES[dtype], (tile.name for tile in raced)) is None:
        a, b = (placeholder(shape, (shape[1], 1), dtype, device) for shape in _tile_race_shapes(gpu))
        for tile in raced:
            with rehearsal():
                _multiply(a, b, tile)()


def race_tiles(device: torch.device, dtype: torch.dtype, backends: Sequence[str]) -> None:
    """Time the tiles of these back ends on codes of `dtype`, unless their times are known."""
    gpu = hardware.gpu_of(device)
    operands = functools.cache(lambda: [_random_codes(shape, dtype, device) for shape in _tile_race_shapes(gpu)])

    def enter(tile: tiles.Tile) -> Callable[[], Tensor]:
        a, b = operands()
        return _multiply(a, b, tile)

    entrants = {tile.name: functools.partial(enter, tile) for tile in _raced_tiles(gpu, backends)}
    if entrants:
        rehearse_tiles(device, dtype, backends)
        winner_of(device, tiles.RACES[dtype], entrants)


def in_order(gpu: Gpu, format: Format) -> list[str]:
    """A format's back ends, with those whose tiles have raced sorted by their best time."""
    result = winners.results(gpu).get(tiles.RACES[format.code_dtype])
    best: dict[str | None, float] = {}
    for tile, microseconds in sorted(result.microseconds.items() if result else (), key=lambda item: item[1]):
        best.setdefault(tile.partition(" ")[0], microseconds)
    raced = [name for name in format.backends if BACKENDS[name].kernel in best]
    fastest_first = iter(sorted(raced, key=lambda name: best[BACKENDS[name].kernel]))
    return [next(fastest_first) if name in raced else name for name in format.backends]


# Against the libraries


def rivals(format: Format) -> tuple[str, ...]:
    """The back ends that may take a shape from our GEMM."""
    return _RIVALS[format.code_dtype] + (("scaled_mm_blocks",) if "scaled_mm_blocks" in format.backends else ())


def shape_race(call: Call, rows: int) -> str | None:
    """The name of the race that decides this call, a part or all of a Linear's `rows` rows. None if it has no rivals.

    A library needs a second pass for all of the epilogue but the bias, so calls that need one have races of their own.
    Every segment of a fused Linear gets the same name.
    """
    (n, k), format = call.weight.shape, call.weight.format
    if rows < _ROWS or n % 16 or k % 16:
        return None
    kind = "int8" if format.code_dtype == torch.int8 else "mxfp8" if format.scale_kind == "mx" else "fp8"
    is_plain = call.epilogue.gate is None and call.epilogue.out is None and call.epilogue.residual is None
    lora = "" if call.lora is None else ", LoRA" if call.lora.up_scale is None else ", int8 LoRA"
    return f"{kind} Linear {k} to {n}{'' if is_plain else ', epilogue'}{lora}"


def race_backends(race: str, call: Call, names: Sequence[str]) -> str:
    """The fastest of these back ends on a call like this one. The first is ours."""
    probe = functools.cache(lambda: timing_probe(call, _ROWS))

    def enter(name: str) -> Callable[[], object]:
        if name != names[0]:
            check(BACKENDS[name], call)
        return probe()(BACKENDS[name])

    return winner_of(call.x.device, race, {name: functools.partial(enter, name) for name in names}, _MARGIN)
