"""Fetching a Linear's tensors once for all the chunks that use them.

Each fetch of a streamed layer crosses the bus, and may add the layer's bias patches again.
"""

import torch

from ..host import Borrowed
from .linear_step import FusedLinear
from .steps import Frame, Step


class Keep(Step):
    """Puts a Linear's tensors in a buffer, where they stay valid until it is freed."""

    def __init__(self, linear: FusedLinear, buffer: int) -> None:
        self.part, self.buffer = linear.part, buffer
        self.creates = self.uses = [buffer]
        self._like = torch.empty(0, dtype=linear.result.dtype, device=linear.device)

    def __call__(self, frame: Frame) -> None:
        frame.buffers[self.buffer] = frame.host.keep(frame.modules[self.part], self._like)


class KeptLinear(FusedLinear):
    """The same work as another step, with the tensors that a `Keep` has fetched."""

    def __init__(self, step: FusedLinear, buffer: int) -> None:
        super().__init__(step.part, step.inputs, step.outputs, step.result, step.device)
        self._kept = buffer
        self.uses.append(buffer)

    def borrow(self, frame: Frame) -> Borrowed:
        return frame.buffers[self._kept]
