"""Octavo's one error type, and how it quotes users' text and speaks once."""

import functools
import logging

log = logging.getLogger("octavo")

_LONGEST_QUOTE = 200


class OctavoError(ValueError):
    """Bad input. The message names the file or layer, the value and the remedy."""


def quoted(text: object) -> str:
    """Users' text, safe for a terminal or a log: control characters escaped, length bounded."""
    text = str(text)
    return repr(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "...")


@functools.cache
def warn_once(message: str) -> None:
    """Log a fallback the first time that it happens."""
    log.warning("Octavo: %s", message)
