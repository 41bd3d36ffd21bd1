"""The one way in which the benchmarks time a sampling step."""

import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch

WARM_STEPS = 2


def time_steps(sample: Callable[..., torch.Tensor], steps: int) -> tuple[torch.Tensor, float]:
    """The latent, and the median milliseconds of `steps` steps that follow `WARM_STEPS` untimed ones.

    The marks are events on the GPU, so that timing adds no wait to the sampler's own.
    """
    marks: list[torch.cuda.Event] = []

    def mark(*_: Any) -> None:
        marks.append(torch.cuda.Event(enable_timing=True))
        marks[-1].record()

    latent = sample(steps=WARM_STEPS + steps, callback=mark)
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in itertools.pairwise(marks[WARM_STEPS - 1 :])]
    return latent, statistics.median(times)
