"""Whether a layer that its publisher kept in full precision can take int8 activations, judged on its real input.

Rounding a row to int8 adds noise of a twelfth of a step squared to each channel, and the weight passes that on as it
does the signal. So the codes alone tell how far the product will be from the one with float activations.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ..kernels.hardware import is_capturing
from ..kernels.operands import SMALLEST_AMAX
from ..system.availability import quantizer_ops
from .call import Call
from .dispatch import few_rows

ENOUGH_DB = 35
"""Ordinary inputs give about 41. At 35, rounding the weight included, int8 is still as close as fp8 activations are."""

_SPREAD_TOKENS, _LARGEST_TOKENS, _OUTPUTS = 512, 32, 256


def _evenly(matrix: Tensor, count: int) -> Tensor:
    return matrix[:: -(-len(matrix) // count)]


def activation_snr(calls: Iterable[Call]) -> float:
    """The SNR, in dB, that int8 activations leave in one layer's product. Each call holds some rows of its input.

    It is the worse of two: with each token counting the same, and with each counting by its size.
    """
    calls = list(calls)
    weight, ops = calls[0].weight, quantizer_ops(calls[0].x.device)
    unpacked = weight.format.unpack(weight, ops)
    outputs = _evenly(unpacked.codes, _OUTPUTS) * _evenly(unpacked.format.scales(unpacked), _OUTPUTS)
    del unpacked
    signals, steps = [], []
    for call in calls:
        codes, scale = ops.quantize_rows(call.x, torch.int8, weight.format.rotation, weight.smooth, call.prologue)
        largest = scale.topk(min(len(scale), _LARGEST_TOKENS), sorted=False)
        tokens = torch.cat((_evenly(codes, _SPREAD_TOKENS), codes[largest.indices]))
        signals.append(torch.linalg.vector_norm(tokens.float() @ outputs.T, dim=1))
        steps += [_evenly(scale, _SPREAD_TOKENS), largest.values]
    measured = torch.cat((*signals, *steps, torch.linalg.vector_norm(outputs)[None])).cpu().double().square()
    (signal, step), noise = measured[:-1].view(2, -1), measured[-1] / 12
    is_padding = step <= SMALLEST_AMAX**2
    signal, step = signal[~is_padding], step[~is_padding]
    if not len(signal) or noise == 0:
        return math.inf
    ratio = torch.maximum((noise / signal).mean(), noise * step.sum() / (signal * step).sum())
    return -10 * float(ratio.log10())


class Trial:
    """One layer's claim to int8 activations, for one sampling run. Once it has failed, it stays weight-only."""

    def __init__(self) -> None:
        self.is_due = False
        """Whether calls are to be judged now."""
        self.failed_at: float | None = None
        """The SNR with which it failed."""

    @property
    def weight_only(self) -> bool:
        return self.failed_at is not None

    def judge(self, calls: list[Call]) -> None:
        """Check the calls that make up one use of the layer. A few rows run weight-only in any case."""
        rows, first = sum(len(call.x) for call in calls), calls[0]
        if self.weight_only or rows <= few_rows(first.weight) or is_capturing(first.x.device):
            return
        snr = activation_snr(calls)
        if not snr >= ENOUGH_DB:
            self.failed_at, self.is_due = snr, False
