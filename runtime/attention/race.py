"""Which attention is quickest on a GPU. Each kind of call is raced once, on made-up inputs, and remembered.

The inputs are not the user's, so the winner does not depend on which workflow happened to run first.
"""

import functools
import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...errors import first_line, is_out_of_memory, warn_once
from ...fallback import Failures
from ...kernels import hardware, winners
from ...kernels.allocation import lasting_allocations
from ..race import best_times
from .backends import Backend, exact, supported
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


def _exact_times(qkv: list[Tensor], scale: float) -> dict[str, float]:
    """The time of torch's quickest fused attention, if it has any here. Unfused, the scores alone would fill a GPU."""
    times, calls = [], {EXACT: functools.partial(exact, qkv, scale, None)}
    for kernel in _FUSED_KERNELS:
        with sdpa_kernel(kernel), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch explains why it cannot use a kernel, and then raises
            try:
                times.append(best_times(qkv[0].device, calls)[EXACT])
            except RuntimeError as error:
                if is_out_of_memory(error):  # a race without that kernel would be remembered
                    raise
    return {EXACT: min(times)} if times else {}


def _why_unfit(backend: Backend, qkv: list[Tensor], scale: float) -> str | None:
    q, k, v = qkv
    rows = sampled_rows(q.shape[2], q.device)
    truth = exact([q.index_select(2, rows), k, v], scale, None)
    try:
        result = backend.attend(list(qkv), scale, None)
    except Exception as failure:  # compilers raise all kinds
        if is_out_of_memory(failure):
            raise
        return f"it failed ({first_line(failure)})"
    return None if accuracy_of(result.index_select(2, rows), truth).is_enough else "it gave a wrong result"


@lasting_allocations()
def _race(device: torch.device, dtype: torch.dtype, dim: int, kind: Kind) -> tuple[dict[str, float], list[str]]:
    """The times of exact attention and of the back ends that give the right result, and a warning for each other."""
    generator = torch.Generator(device).manual_seed(0)
    shapes = [(1, tokens, _WIDTH // dim, dim) for tokens in (kind.queries, kind.keys, kind.keys)]
    qkv = [torch.randn(shape, generator=generator, device=device, dtype=dtype).transpose(1, 2) for shape in shapes]
    scale, calls, problems = dim**-0.5, {}, []

    def run(backend: Backend) -> Tensor:
        return backend.attend(list(qkv), scale, None)

    with torch.cuda.device(device):
        for backend in supported(hardware.gpu_of(device)):
            if problem := _why_unfit(backend, qkv, scale):
                problems.append(f"8-bit attention does without {backend.name}, because {problem}.")
            else:
                calls[backend.name] = functools.partial(run, backend)
        return best_times(device, calls) | _exact_times(qkv, scale), problems


@functools.cache
def _outcome(device: torch.device, dtype: torch.dtype, dim: int, kind: Kind) -> tuple[Backend | None, list[str]]:
    """A back end that was left out of the remembered race is tried again, since it may have been repaired.

    If it fails again the remembered winner stands, unlike in a GEMM's race: another winner would change the picture.
    """
    gpu = hardware.gpu_of(device)
    race = f"8-bit attention: {str(dtype).removeprefix('torch.')}, heads of {dim}, {kind.name}"
    backends = {backend.name: backend for backend in supported(gpu)}
    remembered = winners.results(gpu).get(race)
    if remembered and remembered.microseconds.keys() - {EXACT} == backends.keys():
        return backends.get(remembered.winner), []
    times, problems = _race(device, dtype, dim, kind)
    if remembered and remembered.microseconds.keys() == times.keys():
        return backends.get(remembered.winner), problems
    if not times:
        return None, problems
    name = min(times, key=lambda each: times[each] * (_WORTH_IT if each == EXACT else 1))
    winners.remember(gpu, race, name, times)
    return backends.get(name), problems


_failures = Failures(_outcome.cache_clear)


def winner(device: torch.device, dtype: torch.dtype, dim: int, keys: int) -> Backend | None:
    """The back end for calls with this head size and so many keys, or None if none is a tenth quicker than exact."""
    backend, problems = _outcome(device, dtype, dim, next(kind for kind in _KINDS if keys <= kind.most_keys))
    for problem in problems:
        _failures.add(problem, problem)
        warn_once(problem)
    return backend
