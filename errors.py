"""Octavo's error type, its warnings, and how both quote users' text."""

import contextlib
import logging
from collections.abc import Iterator

log = logging.getLogger("octavo")

_LONGEST_QUOTE = 200

# Not context variables: ComfyUI runs one node at a time, and a node's worker threads must reach its collector.
_collectors: list[list[str]] = []
_logged: set[str] = set()


class OctavoError(ValueError):
    """Bad input. The message names the file or layer, the value and the remedy."""


def quoted(text: object) -> str:
    """Users' text, safe for a terminal or a log: control characters escaped, length bounded."""
    text = str(text)
    return repr(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "...")


def first_line(error: BaseException) -> str:
    """An error as its type and the start of its message."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:200]}"


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error says only that VRAM ran out, which is no fault of the kernel that raised it."""
    return type(error).__name__ == "OutOfMemoryError" or "out of memory" in str(error)


def warn_once(message: str) -> None:
    """Give a warning to every open `collect_warnings` block, and log it once for each node or sampling run."""
    for collected in _collectors:
        if message not in collected:
            collected.append(message)
    if message not in _logged:
        _logged.add(message)
        log.warning("Octavo: %s", message)


@contextlib.contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Yield a list that receives the block's warnings, in order and without repeats. Also works as a decorator.

    Blocks nest. Within the outermost one a warning is logged once, whether or not it was logged before.
    """
    if not _collectors:
        forget_warnings()
    _collectors.append([])
    try:
        yield _collectors[-1]
    finally:
        _collectors.pop()
        if not _collectors:
            forget_warnings()


def collected_warnings() -> list[str]:
    """The warnings that the innermost `collect_warnings` block has received so far."""
    return list(_collectors[-1]) if _collectors else []


def forget_warnings() -> None:
    """Let every warning be logged again."""
    _logged.clear()
