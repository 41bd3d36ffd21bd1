"""Which attention is quickest on a GPU. Each kind of call is raced once, on made-up inputs, and remembered.

The inputs are not the user's, so the winner does not depend on which workflow happened to run first.
"""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...errors import is_out_of_memory, warn_once
from ...kernels import hardware
from ...system.device import device_state
from .. import autotune
from .backends import AttentionBackend, exact, supported
from .check import accuracy_of, sampled_rows

EXACT = "exact attention"

_WORTH_IT = 0.9  # of exact attention's time
_WIDTH = 2048  # of all heads together
_FUSED_KERNELS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


class Kind(NamedTuple):
    """The calls with up to `most_keys` keys, and the lengths that stand for them. These fill no whole tile."""

    name: str
    most_keys: float
    queries: int
    keys: int


_KINDS = (
    Kind("up to 2,048 keys", 2048, 16300, 1000),
    Kind("up to 8,192 keys", 8192, 4600, 4600),
    Kind("more keys", float("inf"), 16800, 16300),
)


def _quickest_exact(qkv: list[Tensor], scale: float) -> Callable[[], Tensor] | None:
    """torch's quickest fused attention, if it has any here. Unfused, the scores alone would fill a GPU."""

    def run(kernel: SDPBackend) -> Tensor:
        with sdpa_kernel(kernel), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch explains why it cannot use a kernel, and then raises
            return exact(qkv, scale, None)

    calls = {}
    for kernel in _FUSED_KERNELS:
        try:
            run(kernel)
            calls[kernel.name] = functools.partial(run, kernel)
        except RuntimeError as error:
            if is_out_of_memory(error):  # a race without that kernel would be remembered
                raise
    times = autotune.best_times(qkv[0].device, calls)
    return calls[min(times, key=times.__getitem__)] if times else None


def _checked(backend: AttentionBackend, qkv: list[Tensor], scale: float) -> Callable[[], Tensor]:
    q, k, v = qkv
    rows = sampled_rows(q.shape[2], q.device)
    truth = exact([q.index_select(2, rows), k, v], scale, None)
    if not accuracy_of(backend.attend(list(qkv), scale, None).index_select(2, rows), truth).is_enough:
        raise ArithmeticError("it gave a wrong result")
    return lambda: backend.attend(list(qkv), scale, None)


def _race(device: torch.device, dtype: torch.dtype, dim: int, kind: Kind) -> tuple[AttentionBackend | None, list[str]]:
    """The winner, and a warning for each contender that failed."""

    @functools.cache
    def qkv() -> list[Tensor]:
        generator = torch.Generator(device).manual_seed(0)
        shapes = [(1, tokens, _WIDTH // dim, dim) for tokens in (kind.queries, kind.keys, kind.keys)]
        return [torch.randn(shape, generator=generator, device=device, dtype=dtype).transpose(1, 2) for shape in shapes]

    def enter(name: str) -> Callable[[], Tensor] | None:
        return _quickest_exact(qkv(), dim**-0.5) if name == EXACT else _checked(backends[name], qkv(), dim**-0.5)

    race = f"8-bit attention: {str(dtype).removeprefix('torch.')}, heads of {dim}, {kind.name}"
    backends = {backend.name: backend for backend in supported(hardware.gpu_of(device))}
    entrants = {name: functools.partial(enter, name) for name in (EXACT, *backends)}
    with torch.cuda.device(device if device.type == "cuda" else -1):
        fastest, errors = autotune.race(device, race, entrants, 1 / _WORTH_IT)
    if errors:  # so that it is run again in a later run
        device_state(device).failures.add(race, "a contender failed")
    return backends.get(fastest), [f"8-bit attention does without {name} ({why})." for name, why in errors.items()]


def winner(device: torch.device, dtype: torch.dtype, dim: int, keys: int) -> AttentionBackend | None:
    """The back end for calls with this head size and so many keys, or None if none is a tenth quicker than exact."""
    kind = next(kind for kind in _KINDS if keys <= kind.most_keys)
    key, outcomes = (dtype, dim, kind), device_state(device).attentions
    if key not in outcomes:
        outcomes[key] = _race(device, *key)
    backend, problems = outcomes[key]
    for problem in problems:
        warn_once(problem)
    return backend
