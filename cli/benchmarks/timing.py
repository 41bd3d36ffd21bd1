"""What `octavo bench` reports of a call. Unlike a race, it takes the median and starts from a cold cache."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

_FLUSH_BYTES = 256 << 20  # more than any GPU's L2


def device_microseconds(
    calls: Mapping[str, Callable[[], object]], rounds: int = 3, repeats: int = 10
) -> dict[str, float]:
    """Each call's median GPU time with a cold L2. The calls take turns, so that thermal throttling slows all alike."""
    flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            events[name] += [
                (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(repeats)
            ]
            for start, end in events[name][-repeats:]:
                flush.zero_()
                start.record()
                call()
                end.record()
            torch.cuda.synchronize()
    return {name: statistics.median(start.elapsed_time(end) for start, end in events[name]) * 1e3 for name in calls}


def host_microseconds(call: Callable[[], object], rounds: int = 5, repeats: int = 20) -> float:
    """The median time that Python takes to issue a call, without waiting for the GPU."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        times.append((time.perf_counter() - start) / repeats * 1e6)
    return statistics.median(times)
