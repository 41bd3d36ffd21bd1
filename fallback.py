"""Remembering what has failed, for as long as is useful.

The cause of an error may pass. So whatever raised one is switched off only for the rest of the task, which is one of
our nodes or a sampling run, and the next task tries it again. Trying may cost a compile, so each further failure makes
the wait longer. Only what gave a wrong result stays off.
"""

import math
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TypeVar

from .errors import before_each_task, first_line, is_out_of_memory, warn_once

T = TypeVar("T")

_BACKOFF = 8  # the waits are 1, 8, 64 tasks and so on

_tables: "weakref.WeakValueDictionary[int, Failures]" = weakref.WeakValueDictionary()  # by id, once they have an entry
_tasks = 0


def current_task() -> int:
    """A number that changes when a node or a sampling run starts."""
    return _tasks


class Failures(dict[Hashable, str]):
    """What is switched off now, and why."""

    def __init__(self, on_retry: Callable[[], None] = lambda: None) -> None:
        """`on_retry` is called after something is switched on again, to drop what was cached without it."""
        super().__init__()
        self._on_retry = on_retry
        self._counts: Counter[Hashable] = Counter()
        self._retry_at: dict[Hashable, float] = {}  # a task's number

    def add(self, key: Hashable, reason: str, for_good: bool = False) -> None:
        """Switch something off, unless it is off already."""
        if key not in self:
            self[key] = reason
            self._retry_at[key] = math.inf if for_good else _tasks + _BACKOFF ** self._counts[key]
            self._counts[key] += 1
            _tables[id(self)] = self

    def add_error(self, key: Hashable, error: Exception, prefix: str = "", for_good: bool = False) -> None:
        """A plain `ArithmeticError` is how a check says that a kernel ran, and was wrong."""
        self.add(key, prefix + first_line(error), for_good or type(error) is ArithmeticError)

    def attempt(
        self,
        key: Hashable,
        fast: Callable[[], T],
        slow: Callable[[], T],
        warning: str,
        is_fatal: Callable[[Exception], bool] = is_out_of_memory,
    ) -> T:
        """The result of `fast`, or of `slow` with a warning. `fast` must change nothing when it fails.

        If `slow` fails too, the call was at fault, and nothing is held against `fast`. Nor is a fatal error.
        """
        if key in self:
            reason, result = self[key], slow()
        else:
            try:
                return fast()
            except Exception as error:
                if is_fatal(error):
                    raise
                traceback.clear_frames(error.__traceback__)  # they hold the temporaries of `fast`
                result = slow()
                self.add_error(key, error)
                reason = self[key]
        warn_once(f"{warning} ({reason}).")
        return result

    def forgive(self) -> None:
        """Take back the failures that may pass, because they proved to be a call's fault."""
        keys = [key for key in self if self._retry_at[key] < math.inf]
        self._counts.subtract(keys)
        self._retry(keys)

    def retry_due(self) -> None:
        self._retry([key for key in self if self._retry_at[key] <= _tasks])

    def _retry(self, keys: list[Hashable]) -> None:
        for key in keys:
            del self[key], self._retry_at[key]
        if keys:
            self._on_retry()


def _start_task() -> None:
    global _tasks
    _tasks += 1
    for failures in list(_tables.values()):
        failures.retry_due()


before_each_task.append(_start_task)
