"""The tensors by which ComfyUI tells one model from another. A file that has lost one loads as the wrong model."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

State = dict[str, Any]

_OF_ANY_SHAPE = (256,) * 5  # detection reads the sides of some markers


class _Listener(str):
    """An extra key, which notes the names that it is compared with when a list of keys is searched."""

    asked: list[str]
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        self.asked.append(str(other))
        return False


class _Watched(dict[str, Any]):
    """A state dict that notes the names that it is asked for."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        listener = _Listener("/")
        self.asked = listener.asked = []
        super().__init__({**state, listener: torch.zeros(())})

    def __contains__(self, name: object) -> bool:
        self.asked.append(str(name))
        return super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.asked.append(name)
        return super().get(name, default)


def with_marker(state: Mapping[str, Any], marker: str) -> State:
    stand_in: Tensor = torch.zeros(()).expand(_OF_ANY_SHAPE)
    return {**state, marker: stand_in}


def other_readings(state: Mapping[str, Any], detect: Callable[[State], Any]) -> Iterator[tuple[str, Any]]:
    """Each absent tensor that would change what `detect` finds, and what it would then find."""
    watched = _Watched(state)
    found = detect(watched)
    for marker in [name for name in dict.fromkeys(watched.asked) if name not in state]:
        try:
            other = detect(with_marker(state, marker))
        except Exception:  # it is the marker of a family whose other tensors are absent too
            continue
        if other is not None and other != found:
            yield marker, other


def surroundings(marker: str) -> str:
    """How the names in the module around a marker's own start."""
    module = marker.rpartition(".")[0]
    return f"{module.rpartition('.')[0] or module or marker}."
