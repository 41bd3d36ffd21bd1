"""How far a result is from the true one."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.reference import indexed_dot_torch, torch_ops
from ..system.availability import quantizer_ops

_SAMPLES = 8192
_CHUNK = 1 << 24  # values in a float32 temporary


def relative_error(result: Tensor, truth: Tensor) -> float:
    """The error's power over the truth's. It is infinite if either holds a NaN, so that no comparison lets that by."""
    error = float((result.float() - truth.float()).square().sum())
    ratio = error and error / max(float(truth.float().square().sum()), 1e-30)
    return math.inf if math.isnan(ratio) else ratio


def require_close(result: Tensor, truth: Tensor, tolerance: float) -> None:
    """Raise what `Failures` takes for a wrong result, if the error's norm is over this share of the truth's."""
    if (error := math.sqrt(relative_error(result, truth))) > tolerance:
        distance = f"{error:.0%} away from" if math.isfinite(error) else "not finite, and so far away from"
        raise ArithmeticError(f"its result is {distance} the reference")


def _indexed_dot(device: torch.device) -> Callable[..., Tensor]:
    if quantizer_ops(device) is torch_ops:
        return indexed_dot_torch.indexed_dot
    from ..kernels.gemm.indexed_dot import indexed_dot

    return indexed_dot


def _row_power(x: Tensor) -> Tensor:
    parts = x.split(max(1, _CHUNK // x.shape[1]))
    return torch.cat([torch.linalg.vector_norm(part, dim=1, dtype=torch.float32) for part in parts]).square()


def sampled_powers(x: Tensor, weight: Tensor, bias: Tensor | None, output: Tensor) -> Tensor:
    """The power of `output`'s error from `F.linear(x, weight, bias)`, and of `output`, without that matmul.

    The error comes from a few thousand exact entries. Every output channel is visited equally often, and large
    tokens more often than small ones, because their error is larger. The signal is too uneven to sample at all.
    """
    x, output = x.reshape(-1, x.shape[-1]), output.reshape(-1, output.shape[-1])
    channels = torch.arange(len(weight), device=x.device)
    rounds = -(-_SAMPLES // len(weight))
    power = _row_power(x).cpu().double()
    chance = (power / power.sum()).nan_to_num(0) + 1 / len(x)
    chance /= chance.sum()
    # Evenly spaced draws, dealt to the channels at random.
    count = rounds * len(weight)
    draws = (torch.randperm(count, generator=torch.Generator().manual_seed(0)).double() + 0.5) / count
    tokens = torch.searchsorted(chance.cumsum(0), draws).clamp(max=len(x) - 1).view(rounds, -1)
    shares = (1 / (rounds * chance[tokens])).float().to(x.device)
    tokens = tokens.to(x.device)
    exact = torch.stack([_indexed_dot(x.device)(weight, x, index) for index in tokens])
    errors = output[tokens, channels].float() - (exact if bias is None else exact + bias.to(x.device).float())
    return torch.stack([(errors.square() * shares).sum(), _row_power(output).sum()])
