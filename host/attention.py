"""The fastest exact attention on this card, for one model."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..errors import log
from ..quant.card import first_line

_HOST_DEFAULTS = ("attention_pytorch", "attention_xformers")  # any other is the user's own choice, by a flag
_PLAIN_OPTIONS = {"heads", "skip_reshape", "skip_output_reshape", "transformer_options", "_inside_attn_wrapper"}
_FEWEST_TOKENS = 1024  # below it, planning each new length costs cuDNN more than it saves
_WORTH_IT = 0.9
_TOLERANCE = 0.02


def preference(module: Any) -> dict[str, Any]:
    """The option that passes on a module's own attention. In newer hosts a model file or a LoRA can choose one."""
    chosen = getattr(module, "comfy_attention", None)
    return {} if getattr(chosen, "function", None) is None else {"preferred_attention": chosen}


def _cudnn(q: Tensor, k: Tensor, v: Tensor, heads: int, split: bool, keep_split: bool) -> Tensor:
    if not split:
        q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        y = F.scaled_dot_product_attention(q, k, v)
    return y if keep_split else y.transpose(1, 2).flatten(2)


def _seconds(run: Callable[[], Tensor], device: torch.device) -> float:
    times = []
    for _ in range(3):
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        run()
        torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)


class FastestAttention:
    """An `optimized_attention_override`. It races cuDNN against the host's back end once for each head size."""

    def __init__(self) -> None:
        self._verdicts: dict[tuple[Any, ...], tuple[bool, str]] = {}

    def status(self) -> str:
        verdicts = dict.fromkeys(verdict for _, verdict in self._verdicts.values())
        return "; ".join(verdicts) or "the host's, until a call on an NVIDIA card is long enough to compare with cuDNN"

    def _decide(self, key: tuple[Any, ...], use: bool, verdict: str) -> None:
        self._verdicts[key] = use, verdict
        log.info("Octavo: attention is %s.", verdict)

    def _race(self, key: tuple[Any, ...], ours: Callable[[], Tensor], hosts: Callable[[], Tensor]) -> None:
        expected = hosts()
        if not (ours() - expected).norm(dtype=torch.float32) <= _TOLERANCE * expected.norm(dtype=torch.float32):
            return self._decide(key, False, "the host's, because cuDNN's result differed from it")
        del expected
        ratio = _seconds(ours, key[0]) / _seconds(hosts, key[0])
        choice = "cuDNN's, which" if ratio < _WORTH_IT else "the host's, because cuDNN"
        return self._decide(key, ratio < _WORTH_IT, f"{choice} takes {ratio:.0%} of the host's time here")

    def __call__(self, host: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> Any:
        plain = len(args) < 2 and all(name in _PLAIN_OPTIONS or value is None for name, value in options.items())
        plain = plain and host.__name__ in _HOST_DEFAULTS and q.is_cuda and not torch.version.hip
        plain = plain and q.element_size() == 2 and q.dtype == k.dtype == v.dtype and k.shape == v.shape
        if not plain or min(q.shape[-2], k.shape[-2]) < _FEWEST_TOKENS or torch.compiler.is_compiling():
            return host(q, k, v, *args, **options)
        heads, split = args[0] if args else options["heads"], options.get("skip_reshape", False)
        key = (q.device, q.dtype, q.shape[-1] if split else q.shape[-1] // heads)

        def ours() -> Tensor:
            return _cudnn(q, k, v, heads, split, options.get("skip_output_reshape", False))

        try:
            if key not in self._verdicts and not torch.cuda.is_current_stream_capturing():
                self._race(key, ours, lambda: host(q, k, v, *args, **options))
            if key in self._verdicts and self._verdicts[key][0]:
                return ours()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._decide(key, False, f"the host's, because cuDNN failed ({first_line(error)})")
        return host(q, k, v, *args, **options)
