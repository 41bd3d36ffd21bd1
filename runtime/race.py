"""The races for the fastest GEMM, on a GPU that Octavo was not tuned on.

There are two kinds. One, for each kind of code, is among the tiles of our kernels at a fixed size: it picks the
kernel, and gives `choose_tiles` its speeds. The other, for each shape of weight, is between that kernel and the
libraries' GEMMs. Both are timed at fixed sizes, so no result depends on the first prompt or picture.

The winner can change a result's last bits. int8 sums are exact, but each kernel rounds its epilogue in its own way, and
a library may round to 16 bits before the LoRA, gate or residual is added. fp8 sums depend on their order. torch's
block-scaled GEMM gives the activations a scale for each 32 values, not for each row.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from ..errors import is_out_of_memory, warn_once
from ..kernels import hardware
from ..kernels.encoding import encode_e4m3
from ..kernels.gemm import tiles
from ..kernels.hardware import Gpu
from ..kernels.operands import E4M3, WeightScale
from ..quant.formats import Format
from ..system.availability import runs_triton, triton_ops
from ..system.device import device_state
from . import autotune
from .backends import BACKENDS
from .call import Call
from .check import check, timing_probe
from .compile_queue import is_precompiling, placeholder, precompiling

TILE_RACES = {torch.int8: "int8 tiles", E4M3: "fp8 tiles"}

_ROWS = 4096  # of a shape's race, and the fewest that a library gets: its call costs far more Python than a replay
_MARGIN = 1.03  # a library must win by more than the noise
_RIVALS = {torch.int8: ("kitchen_gemm", "cublas_int8"), E4M3: ("scaled_mm_codes",)}


def is_raced(device: torch.device) -> bool:
    """Every GPU but Hopper, whose tables were measured and where our kernels beat the libraries'.

    A Triton that cannot launch anything yet, as on Windows without Python's headers, must not leave a result behind.
    """
    return hardware.gpu_of(device).sm != 90 and runs_triton(device)


def winner_of(device: torch.device, race: str, entrants: Mapping[str, autotune.Entrant], margin: float = 1.0) -> str:
    """If VRAM runs out or every entrant fails, the first runs until the race is tried again, in a later run."""
    gpu, names = hardware.gpu_of(device), list(entrants)
    if is_precompiling():
        return autotune.standing_winner(gpu, race, names, margin)
    try:
        winner, errors = autotune.race(device, race, entrants, margin)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        winner, errors = names[0], {}
    for name, reason in errors.items():
        warn_once(f"{name} is left out of the race for the fastest kernel ({reason}).")
    if race not in autotune.results(gpu):
        device_state(device).failures.add(race, "it has no result")
    return winner


def _warmed_up(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    for _ in range(3):  # launched, recorded, replayed
        call()
    return call


# Among our tiles


def tiles_of(device: torch.device, backends: Iterable[str]) -> list[tiles.Tile]:
    """Every tile of these back ends' kernels. Beside a newer kernel, the pointer kernel enters only its best."""
    kernels = [kernel for name in backends if (kernel := BACKENDS[name].kernel)]
    found: list[tiles.Tile] = []
    for kernel in kernels:
        fitting = list(tiles.candidates(hardware.gpu_of(device), kernel))
        found += fitting[:1] if kernel == "pointer" and len(kernels) > 1 else fitting
    return found


def _multiply(a: Tensor, b: Tensor, tile: tiles.Tile) -> Callable[[], Tensor]:
    a_scale, b_scale = (codes.new_ones(len(codes), dtype=torch.float32) for codes in (a, b))
    return functools.partial(triton_ops().gemm, a, a_scale, b, WeightScale(b_scale, "row"), torch.bfloat16, tile=tile)


def _random_codes(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Gaussian, because a GPU's clocks depend on its data. A few rows are repeated, to need no float matrix."""
    values = torch.randn((128, shape[1]), generator=torch.Generator(device).manual_seed(0), device=device) * 24
    return (encode_e4m3(values) if dtype == E4M3 else values.to(dtype)).repeat(shape[0] // 128, 1)


def race_tiles(device: torch.device, dtype: torch.dtype, contenders: Sequence[tiles.Tile]) -> None:
    """Time these tiles on codes of `dtype`, unless their times are known. They all compile on other threads."""
    gpu, race = hardware.gpu_of(device), TILE_RACES[dtype]
    if not autotune.untimed(gpu, race, [tile.name for tile in contenders]):
        return
    shapes = (2048, 4096), (128 * gpu.sms, 4096)  # every tile then fills its last wave
    a, b = (placeholder(shape, (shape[1], 1), dtype, device) for shape in shapes)
    for tile in contenders:
        with precompiling():
            _multiply(a, b, tile)()
    operands = functools.cache(lambda: [_random_codes(shape, dtype, device) for shape in shapes])

    def enter(tile: tiles.Tile) -> Callable[[], Tensor]:
        a, b = operands()
        return _warmed_up(_multiply(a, b, tile))

    winner_of(device, race, {tile.name: functools.partial(enter, tile) for tile in contenders})


def _raced_speeds(race: str, gpu: Gpu) -> dict[str, float]:
    """By tile name. One race's speeds serve both kinds of code, so a tile that failed in either counts as failed."""
    results = autotune.results(gpu)
    raced = [results[name].microseconds for name in TILE_RACES.values() if name in results]
    failed = {name: time for times in raced for name, time in times.items() if time >= autotune.FAILED}
    return {name: 1 / time for name, time in (results[race].microseconds | failed).items()} if race in results else {}


tiles.speed_sources += [
    *(functools.partial(_raced_speeds, race) for race in TILE_RACES.values()),
    autotune.tuned_speeds,
]


def in_order(gpu: Gpu, format: Format) -> list[str]:
    """A format's back ends, with those whose tiles have raced sorted by their best time."""
    result = autotune.results(gpu).get(TILE_RACES[format.code_dtype])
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
        return _warmed_up(probe()(BACKENDS[name]))

    return winner_of(call.x.device, race, {name: functools.partial(enter, name) for name in names}, _MARGIN)
