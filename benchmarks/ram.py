"""The RAM that this process holds, and that a block of code adds to it, on Linux."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_INTERVAL = 0.002  # seconds


@dataclass
class Usage:
    """Peaks are in bytes, over what the process held before."""

    seconds: float = 0
    private: int = 0  # RssAnon: what only swapping can free
    resident: int = 0  # VmRSS: that, and the pages of mapped files that were touched


def _sizes(*fields: str) -> list[int]:
    """In bytes."""
    kilobytes = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text(encoding="utf-8")))
    return [int(kilobytes[field]) << 10 for field in fields]


def _held() -> list[int]:
    return _sizes("RssAnon", "VmRSS")


def resident_gb() -> dict[str, float]:
    """What the process holds now, and the most that it has held."""
    now, peak = _sizes("VmRSS", "VmHWM")
    return {"RAM GB": now / 1e9, "peak RAM GB": peak / 1e9}


@contextmanager
def measured() -> Iterator[Usage]:
    """A thread samples the process every 2 ms. The result is complete once the block has ended."""
    usage, done = Usage(), threading.Event()
    private_before, resident_before = _held()

    def sample() -> None:
        private, resident = _held()
        usage.private = max(usage.private, private - private_before)
        usage.resident = max(usage.resident, resident - resident_before)

    def watch() -> None:
        while not done.wait(_INTERVAL):
            sample()

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.perf_counter()
    try:
        yield usage
    finally:
        usage.seconds = time.perf_counter() - start
        done.set()
        watcher.join()
        sample()
