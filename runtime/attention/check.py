"""How close 8-bit attention comes to exact attention on a real call, from a sample of its queries."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...units import decibels
from .backends import Attend, exact

LEAST_SNR = 30.0
"""In dB, over all heads. Gaussian inputs give 36."""
LEAST_HEAD_SNR = 20.0
"""A head with a small output hardly shows among the others, but the next Linear may weigh it heavily."""

_SAMPLED_QUERIES = 64
_END_TOKENS = 1024  # a video's text and audio are a hundredth of its tokens, at one end
_GOLDEN = 0.6180339887498949  # its multiples spread evenly, and fall in step with no picture's width


class Accuracy(NamedTuple):
    """In dB, for the worst item of a batch. Minus infinity if the result is not finite."""

    snr: float
    head_snr: float

    @property
    def is_enough(self) -> bool:
        return self.snr >= LEAST_SNR and self.head_snr >= LEAST_HEAD_SNR

    def __str__(self) -> str:
        if self.snr == -math.inf:
            return "not finite"
        only_a_head = self.snr >= LEAST_SNR and not self.is_enough
        return f"a head at {self.head_snr:.0f} dB" if only_a_head else f"{self.snr:.0f} dB"


def accuracy_of(result: Tensor, truth: Tensor) -> Accuracy:
    """Both are [B, H, T, D]. It waits for the GPU."""
    truth = truth.float()
    errors, signals = (result - truth).square().sum((2, 3)), truth.square().sum((2, 3)) + 1e-30
    worst = torch.stack([(errors.sum(1) / signals.sum(1)).max(), (errors / signals).max()])
    return Accuracy(*map(decibels, worst.tolist()))


def sampled_rows(tokens: int, device: torch.device) -> Tensor:
    places = torch.arange(_SAMPLED_QUERIES, device=device) * _GOLDEN % 1
    return (places * tokens).long()


def sampled_accuracy(attend: Attend, qkv: list[Tensor], scale: float, bias: Tensor | None) -> Accuracy:
    """The worst of three samples: of all the queries, of the first and of the last. It leaves `qkv` as it was."""
    q, k, v = qkv
    tokens = q.shape[2]
    first = sampled_rows(min(tokens, _END_TOKENS), q.device)
    sample = q.index_select(2, torch.cat((sampled_rows(tokens, q.device), first, tokens - 1 - first)))
    result, truth = (torch.cat(run([sample, k, v], scale, bias).split(_SAMPLED_QUERIES, 2)) for run in (attend, exact))
    return accuracy_of(result, truth)
