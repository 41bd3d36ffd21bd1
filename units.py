"""Sizes, times and errors as users read them."""

import math


def byte_size(count: float) -> str:
    unit, scale = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if count >= pair[1]), ("kB", 1e3))
    return f"{count / scale:.1f} {unit}"


def decibels(relative_error: float) -> float:
    """The SNR for an error power over a signal power. An error that is not a number is infinitely bad."""
    if math.isnan(relative_error):
        return -math.inf
    return -10 * math.log10(relative_error) if relative_error else math.inf


def in_words(snr: float) -> str:
    """Whether the SNR of a model's output for one step is good."""
    return "good" if snr >= 30 else "fair" if snr >= 20 else "poor"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.{int(seconds < 0.1)}f} ms"


def counted(count: int, noun: str, plural: str = "") -> str:
    """A count with its noun: "1 layer", "2 layers"."""
    return f"{count} {noun if count == 1 else plural or noun + 's'}"
