"""Octavo's error type, its warnings, and how both quote users' text."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator

log = logging.getLogger("octavo")

_LONGEST_QUOTE = 200
_NO_MEMORY = re.compile(
    r"\bout of memory|error_?out_?of_?memory|ErrorMemoryAllocation"  # torch, and the CUDA and HIP drivers
    r"|_ALLOC_FAILED|_ALLOCATION_FAILED"  # cuBLAS, cuDNN and their kin
    r"|can(no|')t allocate memory|not enough memory|bad_alloc|paging file is too small",  # RAM
    re.IGNORECASE,
)

# Not context variables: ComfyUI runs one node at a time, and a node's worker threads must reach its collector.
_collectors: list[list[str]] = []
_logged: set[str] = set()

warning_listeners: set[Callable[[str], None]] = set()
"""Called with each warning that is logged."""

before_each_task: list[Callable[[], None]] = []
"""Called when an outermost `collect_warnings` block opens: at the start of one of our nodes, or of a sampling run."""


class OctavoError(ValueError):
    """Bad input. The message names the file or layer, the value and the remedy."""

    def __init_subclass__(cls) -> None:
        """ComfyUI tells the browser only the name of an error's class, and web/notices.js knows ours by it."""
        if not re.fullmatch(r"Octavo\w*Error", cls.__name__):
            raise TypeError(f"Name {cls.__name__} Octavo...Error, or its message will not show on screen.")


def quoted(text: object) -> str:
    """Users' text, safe for a terminal or a log: control characters escaped, length bounded."""
    text = str(text)
    return repr(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "...")


def first_line(error: BaseException) -> str:
    """An error as its type and the start of its message."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:200]}"


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error says only that VRAM or RAM ran out, which is no fault of the kernel that raised it."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError" or _NO_MEMORY.search(str(error)):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)  # Triton's compiler wraps what it meets


def warn_once(message: str) -> None:
    """Give a warning to every open `collect_warnings` block, and log it once for each node or sampling run."""
    for collected in _collectors:
        if message not in collected:
            collected.append(message)
    if message not in _logged:
        _logged.add(message)
        log.warning("Octavo: %s", message)
        for listener in warning_listeners:
            listener(message)


@contextlib.contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Yield a list that receives the block's warnings, in order and without repeats. Also works as a decorator.

    Blocks nest. Within the outermost one a warning is logged once, whether or not it was logged before.
    """
    if not _collectors:
        forget_warnings()
        for start in before_each_task:
            start()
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
