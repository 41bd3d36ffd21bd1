"""8-bit attention: end to end by the kernels' torch reference, and single calls on each of a GPU's back ends."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from models import Model, snr
from torch import Tensor

from comfyui_octavo.kernels.hardware import gpu_of
from comfyui_octavo.kernels.reference import attention_torch
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.runtime.attention import backends
from comfyui_octavo.runtime.attention.check import accuracy_of

FEWEST_KEYS = 128  # leaves out the attention among the demo's two prompt tokens
CALLS, QUERIES = 8, 128

_exact = F.scaled_dot_product_attention


def _with_attention(attention: Callable[..., Tensor]) -> Any:
    return mock.patch.object(F, "scaled_dot_product_attention", attention)


def _eight_bit(checked: bool, kept: list[bool], q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> Tensor:
    """torch's attention function in 8 bits, unless it is `checked` and too far off. `kept` is told which it was."""
    truth, bias = _exact(q, k, v, *args, **options), None
    if k.shape[2] < FEWEST_KEYS:
        return truth
    if options.get("is_causal"):
        bias = torch.full((q.shape[2], k.shape[2]), -torch.inf).triu(1)
    result = attention_torch.attention(q, k, v, options.get("scale") or q.shape[3] ** -0.5, bias)
    kept.append(not checked or accuracy_of(result, truth).is_enough)
    return result if kept[-1] else truth


def attention_rows(model: Model) -> Iterator[tuple[str, str]]:
    """With int8 Linears."""
    in_int8 = model.quantized(Options())
    yield "exact", f"{model.score(model.outputs(in_int8)):.1f}"
    for label, checked in (("8-bit, unchecked", False), ("8-bit", True)):
        kept: list[bool] = []
        with _with_attention(partial(_eight_bit, checked, kept)):
            outputs = model.outputs(in_int8)
        yield label, f"{model.score(outputs):.1f} in {fmean(kept):.0%} of calls"


def some_calls(model: Model) -> dict[str, Tensor]:
    """One head each of calls spread over a test. Of a causal call: its last queries, and the keys before them."""
    calls: list[list[Tensor]] = []

    def record(q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> Tensor:
        head = len(calls) % q.shape[1]
        key_head = head * k.shape[1] // q.shape[1]
        if options.get("is_causal"):
            queries, keys = slice(-QUERIES, None), slice(-QUERIES)
        else:
            queries, keys = slice(None, None, max(1, q.shape[2] // QUERIES)), slice(None)
        parts = q[0, head, queries], k[0, key_head, keys], v[0, key_head, keys]
        if k.shape[2] >= FEWEST_KEYS:
            calls.append([part.bfloat16().contiguous()[None, None] for part in parts])
        return _exact(q, k, v, *args, **options)

    with _with_attention(record):
        model.tests[0]()
    chosen = torch.linspace(0, len(calls) - 1, CALLS).round().int().tolist()
    return {f"{model.key}.{index}.{name}": x for index in chosen for name, x in zip("qkv", calls[index], strict=True)}


def call_rows(tensors: dict[str, Tensor], key: str) -> Iterator[tuple[str, str]]:
    """Each back end's mean and worst SNR on what `some_calls` gave for a model."""
    snrs = defaultdict(list)
    for call in sorted({name.rpartition(".")[0] for name in tensors if name.startswith(f"{key}.")}):
        qkv = [tensors[f"{call}.{name}"] for name in "qkv"]
        scale = qkv[0].shape[3] ** -0.5
        truth = backends.exact([x.double() for x in qkv], scale, None)
        for backend in backends.supported(gpu_of(truth.device)):
            snrs[backend.name].append(snr(backend.attend(list(qkv), scale, None), truth))
    return ((name, f"{fmean(values):.1f}, {min(values):.1f}") for name, values in snrs.items())
