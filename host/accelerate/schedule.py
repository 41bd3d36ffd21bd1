"""When the things that must earn 8 bits are checked."""

from typing import Any

_CHECKED_STEPS = frozenset(4**power for power in range(8))  # the tensors change as the noise falls


class CheckSchedule:
    """Counts the steps of one sampling run."""

    def __init__(self) -> None:
        self._step, self._sigmas = 0, None

    def advance(self, sigmas: Any) -> None:
        """Before each run of the model. ComfyUI gives the runs of one step, such as both prompts', the same sigmas."""
        self._step += sigmas is None or sigmas is not self._sigmas
        self._sigmas = sigmas

    @property
    def is_due(self) -> bool:
        return self._step in _CHECKED_STEPS
