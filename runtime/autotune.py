"""The autotuner: a race times kernels that do the same work, and its result is kept on disk.

A result holds for one model of GPU with one set of libraries. After an update, the race is run again. Until then the
winner stands, because a close race could go the other way and change a seed's picture.
"""

import functools
import importlib.metadata
import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import __version__
from ..errors import first_line, is_out_of_memory, log, quoted, warn_once
from ..kernels import hardware
from ..kernels.allocation import lasting_allocations
from ..kernels.hardware import Gpu

FAILED = 1e9
"""The microseconds that stand for a contender that raised an error, or was wrong."""

TRITON_PACKAGES = ("triton", "triton-windows", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton")

_VERSION = 1
_ROUNDS, _REPEATS = 3, 3
_LONG_CALL = 5000  # microseconds. One such call is measure enough, and a video's attention takes seconds.

Entrant = Callable[[], Callable[[], object] | None]
"""Compiles, checks and warms up a contender. Returns the call to time, or None if it has no kernel for this GPU."""


class Result(NamedTuple):
    winner: str
    microseconds: dict[str, float]  # by contender


# The timer


def best_times(device: torch.device, calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Each call's best time in microseconds. They take turns, so that all see the same clocks."""
    stream = torch.cuda.current_stream(device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def microseconds(call: Callable[[], object], repeats: int) -> float:
        if repeats > 1:
            call()  # the GPU is then busy, and waits for Python only if it would in a model
        start.record(stream)
        for _ in range(repeats):
            call()
        end.record(stream)
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / repeats

    repeats = 1 if all(microseconds(call, 1) > _LONG_CALL for call in calls.values()) else _REPEATS
    rounds = [{name: microseconds(call, repeats) for name, call in calls.items()} for _ in range(_ROUNDS)]
    return {name: min(times[name] for times in rounds) for name in calls}


# Races


def _fastest(times: Mapping[str, float], names: list[str], margin: float) -> str:
    return min(names, key=lambda name: times.get(name, FAILED) * (1 if name == names[0] else margin))


def untimed(gpu: Gpu, name: str, contenders: list[str]) -> list[str]:
    """The contenders that have no time in this race. A failure may pass, so it is no time."""
    times = results(gpu).get(name, Result("", {})).microseconds
    return [contender for contender in contenders if times.get(contender, FAILED) >= FAILED]


def standing_winner(gpu: Gpu, name: str, contenders: list[str], margin: float) -> str:
    """By the times that are known. Without any, the first contender."""
    winner, times = results(gpu).get(name, Result("", {}))
    return winner if winner in contenders else _fastest(times, contenders, margin)


def race(
    device: torch.device, name: str, entrants: Mapping[str, Entrant], margin: float = 1.0
) -> tuple[str, dict[str, str]]:
    """The winner, and the error of each entrant that failed. The first wins unless another is faster by `margin`.

    All are timed only if one without a time works. A lack of memory is raised, and then nothing is remembered.
    """
    gpu, names, errors = hardware.gpu_of(device), list(entrants), {}

    def enter(contenders: list[str]) -> dict[str, Callable[[], object]]:
        calls = {}
        for contender in contenders:
            try:
                calls[contender] = entrants[contender]()
            except Exception as error:  # compilers raise all kinds
                if is_out_of_memory(error):
                    raise
                errors[contender] = first_line(error)
        return {contender: call for contender, call in calls.items() if call is not None}

    new = untimed(gpu, name, names)
    with lasting_allocations():
        if calls := enter(new):
            calls |= enter([contender for contender in names if contender not in new])
            times = dict.fromkeys(names, FAILED) | best_times(device, calls)
            remember(gpu, name, _fastest(times, names, margin), times)
            log.debug("Octavo: %s won the race for %s.", results(gpu)[name].winner, name)
    return standing_winner(gpu, name, names, margin), errors


# The file


def path() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache"
    return Path(cache, "octavo", "winners.json")


def _tuning_file() -> Path:
    return path().with_name("tiles.json")


@functools.cache
def _setup(gpu: Gpu) -> str:
    """The GPU and the libraries that a result was measured with."""
    parts = [gpu.name, f"Octavo {__version__}", f"torch {torch.__version__}"]
    for library in (*TRITON_PACKAGES, "comfy-kitchen"):
        try:
            parts.append(f"{library} {importlib.metadata.version(library)}")
        except importlib.metadata.PackageNotFoundError:
            continue
    return ", ".join(parts)


def _checked(winner: str, microseconds: dict[str, float]) -> Result:
    if winner not in microseconds or not all(0 < time < math.inf for time in microseconds.values()):
        raise ValueError("a result is not a winner among positive times")
    return Result(winner, microseconds)


def _setups(stored: Any) -> dict[str, dict[str, Result]]:
    setups = stored["setups"].items()
    return {setup: {name: _checked(**result) for name, result in races.items()} for setup, races in setups}


def _cards(stored: Any) -> dict[str, dict[str, float]]:
    if not all(0 < speed < math.inf for speeds in stored["cards"].values() for speed in speeds.values()):
        raise ValueError("a speed is not a positive number")
    return stored["cards"]


def _read(file: Path, parse: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    """A missing, damaged or foreign file gives nothing."""
    try:
        stored = json.loads(file.read_bytes())
        if stored["version"] != _VERSION:
            raise ValueError(f"it is version {quoted(stored['version'])}, and this release reads {_VERSION}")
        return parse(stored)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        warn_once(f"ignoring {quoted(file)} ({first_line(error)}). You can delete it, and run `octavo bench --tune`.")
        return {}


_known = functools.cache(_read)


def results(gpu: Gpu) -> dict[str, Result]:
    """Every remembered result for this GPU, by the name of its race."""
    return _known(path(), _setups).setdefault(_setup(gpu), {})


def tuned_speeds(gpu: Gpu) -> dict[str, float]:
    """By tile name, the speeds in the tiles.json that `octavo bench --tune` of earlier releases wrote."""
    return _known(_tuning_file(), _cards).get(gpu.name, {})


def _write(file: Path, contents: dict[str, Any]) -> None:
    """If the file cannot be written, the results last for this process."""
    draft = file.with_suffix(f".{os.getpid()}.tmp")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps({"version": _VERSION, **contents}, indent=2) + "\n")
        draft.replace(file)
    except OSError as error:
        warn_once(f"cannot write {quoted(file)} ({error.strerror}), so the kernels will be timed again at each start.")


def _write_races(setups: dict[str, dict[str, Result]]) -> None:
    stored = {setup: {name: found._asdict() for name, found in races.items()} for setup, races in setups.items()}
    _write(path(), {"setups": stored})


def remember(gpu: Gpu, name: str, winner: str, microseconds: Mapping[str, float]) -> None:
    """Keep a race's winner and every contender's time."""
    result = results(gpu)[name] = Result(winner, {each: float(f"{time:.4g}") for each, time in microseconds.items()})
    setups = _read(path(), _setups)  # afresh, because another ComfyUI may have added to it
    setups.setdefault(_setup(gpu), {})[name] = result
    _write_races(setups)


def forget(gpu: Gpu) -> None:
    """Have each of this GPU's races run again when it is next needed."""
    results(gpu).clear()
    _write_races(_read(path(), _setups) | {_setup(gpu): {}})
    cards = _known(_tuning_file(), _cards)
    if cards.pop(gpu.name, None):  # or they would come back when an update ends the new results
        _write(_tuning_file(), {"cards": cards})
