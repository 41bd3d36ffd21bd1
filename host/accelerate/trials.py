"""The layers of a model that get int8 activations only while they earn them, for one sampling run.

The verdicts come from that run's own tensors, so no earlier run changes a picture.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ...runtime.trial import Trial
from ...units import counted
from ..targets import short_name
from .schedule import CheckSchedule


class Trials:
    def __init__(self) -> None:
        self._schedule = CheckSchedule()
        self._trials: dict[str, Trial] = defaultdict(Trial)
        self._compiled = 0  # layers that cannot be judged

    @contextlib.contextmanager
    def forward(self, model: Any, whose: str, sigmas: Any, is_compiled: bool) -> Iterator[None]:
        """Around one run of a model. Outside it, the layers are weight-only. `whose` starts their names in a report."""
        self._schedule.advance(sigmas)
        layers = model.octavo_adapters.on_trial if hasattr(model, "octavo_adapters") else {}
        if is_compiled:
            self._compiled, layers = len(layers), {}
        for name, module in layers.items():
            trial = module.slot.trial = self._trials[whose + short_name(name)]
            trial.is_due = self._schedule.is_due and not trial.weight_only
        try:
            yield
        finally:
            for module in layers.values():
                module.slot.trial = None

    @property
    def is_check_due(self) -> bool:
        return any(trial.is_due for trial in self._trials.values())

    @property
    def refused(self) -> int:
        return sum(trial.weight_only for trial in self._trials.values())

    def status(self) -> list[str]:
        """Lines for the report."""
        if self._compiled:
            return [f"Full precision: {counted(self._compiled, 'layer')} weight-only, because the model is compiled"]
        if not self._trials:
            return []
        failed = [f"{name} ({trial.failed_at:.0f} dB)" for name, trial in self._trials.items() if trial.weight_only]
        earned, layers = len(self._trials) - len(failed), counted(len(self._trials), "layer")
        lines = [f"Full precision: {earned} of {layers} that the file keeps so earned int8 activations"]
        return [*lines, f"Too far in int8, and weight-only: {', '.join(failed)}"] if failed else lines
