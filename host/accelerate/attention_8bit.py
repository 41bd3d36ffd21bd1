"""8-bit attention for one model. Each attention of each block keeps it only while it stays close to exact.

The verdicts last for one sampling run and come from that run's own tensors, so no earlier run changes a picture.
"""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...fallback import Failures
from ...kernels.attention.codes import HEAD_SIZES
from ...kernels.hardware import gpu_of, is_capturing
from ...runtime import captured
from ...runtime.attention import backends, race
from ...runtime.attention.check import Accuracy, sampled_accuracy
from ...units import counted
from .attention import (
    FEWEST_TOKENS,
    FastestAttention,
    Override,
    as_asked,
    by_heads,
    chosen_function,
    is_host_default,
    unknown_options,
)
from .schedule import CheckSchedule

_MOST_HEADS = 65535  # of all batches: the limit of a grid's second axis
_NO_BLOCK = "outside the blocks"


class _StaysExact(Exception):
    """The reason, which follows "because" in the report."""


class _CurrentBlock(threading.local):
    """Where a thread is in the model's forward."""

    name = _NO_BLOCK
    calls = 0  # of attention, in that block so far


class _Marker:
    """A block's runner that notes which block is running."""

    def __init__(self, current: _CurrentBlock, name: str) -> None:
        self._current, self._name = current, name

    def run(self, module: nn.Module, patch: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
        current = self._current
        outside = current.name, current.calls
        current.name, current.calls = self._name, 0
        try:
            return patch(*args, **kwargs) if patch else type(module).forward(module, *args, **kwargs)
        finally:
            current.name, current.calls = outside


def _key_bias(mask: Tensor | None, batch: int, keys: int) -> Tensor | None:
    """ComfyUI's mask as float32 [batch or 1, keys], if all heads and queries share it."""
    if mask is None:
        return None
    mask = mask[None, None] if mask.dim() == 2 else mask[:, None] if mask.dim() == 3 else mask
    is_shared = mask.dim() == 4 and all(mask.shape[axis] == 1 or mask.stride(axis) == 0 for axis in (1, 2))
    if not is_shared or len(mask) not in (1, batch) or mask.shape[3] != keys:
        raise _StaysExact("they mask more than keys")
    mask = mask[:, 0, 0]
    return torch.where(mask, 0.0, -torch.inf).float() if mask.dtype == torch.bool else mask.float().contiguous()


def _check_request(host: Callable[..., Tensor], options: dict[str, Any]) -> None:
    if chosen_function(options):
        raise _StaysExact("the model file or a LoRA chose another attention for them")
    if not is_host_default(host) or options.get("low_precision_attention") is False:
        raise _StaysExact("the model asks for its own attention")
    if unknown := unknown_options(options) - {"mask"}:
        raise _StaysExact(f"the model passes {', '.join(sorted(unknown))}")


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, scale: float) -> None:
    if not q.dim() == k.dim() == 4 or k.shape != v.shape or len(q) != len(k) or not (q.numel() and k.numel()):
        raise _StaysExact("their shapes are unusual")
    batch, heads, queries, dim = q.shape
    if max(queries, k.shape[2]) < FEWEST_TOKENS:
        raise _StaysExact(f"they have under {FEWEST_TOKENS:,} tokens")
    if dim not in HEAD_SIZES:
        raise _StaysExact(f"their heads have {dim} values")
    if k.shape[3] != dim or heads % k.shape[1] or batch * heads > _MOST_HEADS or not scale > 0:
        raise _StaysExact("their shapes are unusual")
    if {q.dtype, k.dtype, v.dtype} not in ({torch.float16}, {torch.bfloat16}):
        raise _StaysExact("they are not in 16 bits")
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
        raise _StaysExact("the model is being trained")


@dataclass
class _Accepted(Override):
    """Runs a call that may have 8 bits, or some of its heads."""

    attend: backends.Attend
    scale: float
    bias: Tensor | None

    def attempt(
        self, host: Callable[..., Tensor], qkv: list[Tensor], options: dict[str, Any], repeat: int = 1
    ) -> Tensor:
        heads = by_heads(qkv, options)
        qkv.clear()
        return as_asked(self.attend(heads, self.scale, self.bias), options)


class EightBitAttention(Override):
    """What does not run in 8 bits gets the fastest exact attention."""

    def __init__(self) -> None:
        self._exact, self._current = FastestAttention(), _CurrentBlock()
        self.start_sampling()

    def start_sampling(self) -> None:
        self._schedule = CheckSchedule()
        self._failures = Failures()  # not the device's, which outlast the run
        self._off: str | None = None  # why no call runs in 8 bits
        self._verdicts: dict[Hashable, bool] = {}  # for each attention of each block, at each size
        self._served: Counter[str] = Counter()  # calls by back end
        self._exact_calls: Counter[str] = Counter()  # by reason
        self._too_far: dict[str, Accuracy] = {}  # by block

    def is_wanted(self, device: torch.device, chosen: bool) -> bool:
        """As `FastestAttention.is_wanted`."""
        exact_is_wanted = self._exact.is_wanted(device, chosen)
        if chosen:
            self._off = "a node, a flag or the model file chose another attention"
        elif backends.supported(gpu_of(device)):
            return True
        else:
            self._off = "neither Triton's nor comfy-kitchen's kernels run on this device"
        return exact_is_wanted

    @contextlib.contextmanager
    def forward(self, sigmas: Any, is_compiled: bool) -> Iterator[None]:
        """Around one run of the model."""
        self._schedule.advance(sigmas)
        self._current.calls = 0
        yield
        if is_compiled:
            self._off = "the model is compiled"
        elif not (self._served or self._exact_calls or self._off):
            self._off = "this model lets no node replace its attention"

    @property
    def is_check_due(self) -> bool:
        return self._schedule.is_due and any(self._verdicts.values())

    @property
    def refused(self) -> Hashable:
        """It changes when an attention loses its 8 bits."""
        return len(self._failures), sum(not verdict for verdict in self._verdicts.values())

    def marker(self, block: str) -> _Marker:
        return _Marker(self._current, block)

    def status(self) -> list[str]:
        """Lines for the report."""
        if self._off and not self._served:
            return [f"Attention: exact, because {self._off}"]
        total = self._served.total() + self._exact_calls.total()
        line = f"Attention: 8-bit in {self._served.total()} of {counted(total, 'call')}"
        lines = [f"{line}, on {' and '.join(self._served)}" if self._served else line]
        lines += [f"Exact: {counted(calls, 'call')}, because {why}" for why, calls in self._exact_calls.items()]
        if self._too_far:
            blocks = (f"{name} ({accuracy})" for name, accuracy in self._too_far.items())
            lines.append(f"Too far from exact in 8 bits: {', '.join(blocks)}")
        return lines

    def _check_accuracy_if_due(
        self, backend: backends.AttentionBackend, qkv: list[Tensor], scale: float, bias: Tensor | None
    ) -> None:
        """Raises `_StaysExact` unless this block's attention has passed every check so far."""
        q, k, _ = qkv
        kind = (q.shape[1:], k.shape[1:], bias is None, q.device)
        key = (self._current.name, self._current.calls, kind)
        verdict = self._verdicts.get(key)
        if verdict is None or (verdict and self._schedule.is_due):
            check = functools.partial(sampled_accuracy, backend.attend, qkv, scale, bias)  # on the call's own kernels
            warning = f"some attention runs exact, because {backend.name} failed"
            accuracy: Accuracy | None = self._failures.attempt(kind, check, lambda: None, warning)
            if accuracy is None:
                raise _StaysExact("the 8-bit kernel failed")
            verdict = self._verdicts[key] = accuracy.is_enough
            if not verdict:
                self._too_far.setdefault(self._current.name, accuracy)
        if not verdict:
            raise _StaysExact("their block is too far from exact in 8 bits")

    def _eight_bit(self, qkv: list[Tensor], options: dict[str, Any]) -> _Accepted:
        """The 8-bit attention for q, k and v [batch, heads, tokens, dim]. Raises `_StaysExact` if there is none."""
        q, k, v = qkv
        scale = q.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]
        _check_tensors(q, k, v, scale)
        bias = _key_bias(options.get("mask"), len(q), k.shape[2])
        if is_capturing(q.device) and not captured.is_in_progress():  # ours is not replayed when a check is due
            raise _StaysExact("they are in a CUDA graph")
        backend = race.winner(q.device, q.dtype, q.shape[3], k.shape[2])
        if backend is None:
            raise _StaysExact("no working 8-bit kernel is quicker at their size")
        self._check_accuracy_if_due(backend, qkv, scale, bias)
        self._served[backend.name] += 1
        return _Accepted(backend.attend, scale, bias)

    def for_call(self, host: Callable[..., Tensor], qkv: list[Tensor], options: dict[str, Any]) -> Override:
        self._current.calls += 1
        try:
            _check_request(host, options)
            return self._eight_bit(by_heads(qkv, options), options)
        except _StaysExact as reason:
            self._exact_calls[str(reason)] += 1
            return self._exact

    def attempt(
        self, host: Callable[..., Tensor], qkv: list[Tensor], options: dict[str, Any], repeat: int = 1
    ) -> Tensor | None:
        if torch.compiler.is_compiling():
            return None
        return self.for_call(host, qkv, options).attempt(host, qkv, options, repeat)
