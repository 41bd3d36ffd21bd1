"""Standing in for one method of one object, for a while."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def replacing(owner: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """The class is not changed. If another node had set that method on the object, it is put back."""
    state = vars(owner)
    previous = state.get(name)
    state[name] = method
    try:
        yield
    finally:
        state.pop(name, None)
        if previous is not None:
            state[name] = previous
