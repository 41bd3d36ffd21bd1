"""The fastest exact attention on this GPU, for one model."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import comfy.ldm.modules.attention
import torch
from comfy.cli_args import args as comfy_args
from torch import Tensor

from ...fallback import Failures, current_task
from ...kernels.allocation import lasting_allocations
from ...kernels.hardware import gpu_of, is_capturing
from ...runtime import autotune
from ...runtime.accuracy import require_close
from .. import compat
from ..compat import attention_choice

OVERRIDE = "optimized_attention_override"
"""The entry of `transformer_options` through which ComfyUI lets a node replace attention."""

CUDNN_RIVALS = ("attention_pytorch", "attention_xformers")
_POSITIONAL = ("heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")
_UNDERSTOOD = {"heads", "skip_reshape", "skip_output_reshape", "scale", "enable_gqa"}
_UNDERSTOOD |= {"transformer_options", "low_precision_attention", compat.INSIDE_WRAPPER, compat.PREFERRED_ATTENTION}
_KINDS = {0: "self-attention", 1: "cross-attention", -1: "attention to more keys than queries"}
FEWEST_TOKENS = 1024  # below it, planning each new length costs cuDNN more than it saves
_WORTH_IT = 0.9
_TOLERANCE = 0.02
_COMPARED_ROWS = 4096
_CUDNN, _HOST = "cuDNN", "ComfyUI"  # as the remembered races have them


def attention_options(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of an attention call that follow q, k and v, by name."""
    return {**dict(zip(_POSITIONAL, args, strict=False)), **kwargs}


def repeat_heads(x: Tensor, repeat: int, dim: int) -> Tensor:
    """Keys or values of grouped-query attention, with a head for each of the queries'."""
    if repeat == 1:
        return x
    if x.dim() == 4:
        return x.transpose(1, 2).repeat_interleave(repeat, 2).transpose(1, 2)
    return x.unflatten(2, (-1, dim)).repeat_interleave(repeat, 2).flatten(2)


def hand_over(qkv: list[Tensor], repeat: int, dim: int, container: Any) -> None:
    """Make q, k and v ready for one of ComfyUI's attentions, in place. In a `container` it can free them early."""
    qkv[1:] = [repeat_heads(x, repeat, dim) for x in qkv[1:]]
    if container:
        qkv[:] = map(container, qkv)


def is_host_default(attention: Callable[..., Tensor]) -> bool:
    """Whether ComfyUI picks this attention by itself. Any other is the user's own choice, by a flag."""
    if attention.__name__ == "attention_sub_quad":
        return not comfy_args.use_quad_cross_attention
    return attention.__name__ in CUDNN_RIVALS


def unknown_options(options: dict[str, Any]) -> set[str]:
    """The arguments of an attention call that ask for more than plain attention."""
    return {name for name in options.keys() - _UNDERSTOOD if options[name] is not None}


def _split_heads(x: Tensor, dim: int) -> Tensor:
    """[batch, tokens, heads * dim] as [batch, heads, tokens, dim], in one operator."""
    x = x.flatten(2) if x.dim() > 3 else x  # SD3 leaves the heads of its values apart
    (batch, tokens, width), (batch_step, token_step, step) = x.shape, x.stride()
    return x.as_strided((batch, width // dim, tokens, dim), (batch_step, dim * step, token_step, step))


def by_heads(qkv: Sequence[Tensor], options: dict[str, Any]) -> list[Tensor]:
    """A call's q, k and v as [batch, heads, tokens, dim]."""
    if options.get("skip_reshape"):
        return list(qkv)
    return [_split_heads(x, qkv[0].shape[-1] // options["heads"]) for x in qkv]


def as_asked(y: Tensor, options: dict[str, Any]) -> Tensor:
    """A result [batch, heads, tokens, dim] in the shape that the call asked for."""
    return y if options.get("skip_output_reshape") else y.transpose(1, 2).flatten(2)


def _cudnn(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """On [batch, heads, tokens, dim]. Choosing the back end with `sdpa_kernel` would cost more than a small call."""
    return torch._scaled_dot_product_cudnn_attention(q, k, v, None, False, scale=scale)[0]


def _cudnn_takes(q: Tensor, k: Tensor, v: Tensor) -> bool:
    call = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, False, q.shape[1] != k.shape[1])
    return torch.backends.cuda.can_use_cudnn_attention(call)


def _size_class(queries: int, keys: int) -> int:
    """The power of 16 at or below a call's number of scores. A race at a preview's size says nothing of a video's."""
    return ((queries * keys).bit_length() - 1) // 4


class _Kind(NamedTuple):
    """The calls that share a race."""

    device: torch.device
    dtype: torch.dtype
    dim: int
    is_grouped: bool
    has_usual_scale: bool
    host: str
    name: str
    size_class: int

    @property
    def race(self) -> str:
        call = f"{str(self.dtype).removeprefix('torch.')}, heads of {self.dim}, {self.name}"
        call += f", from 16^{self.size_class} scores"
        call += (", grouped" if self.is_grouped else "") + ("" if self.has_usual_scale else ", scaled")
        return f"cuDNN against {self.host}: {call}"


_NAME = _Kind._fields.index("name")


def _is_torchs_lack_of_memory(error: Exception) -> bool:
    """Where cuDNN cannot allocate, the host's attention still may."""
    return isinstance(error, torch.OutOfMemoryError)


def _compared_rows(result: Tensor) -> Tensor:
    """A copy of evenly spread tokens, so that the check never holds a video's result twice."""
    return result[..., :: -(-result.shape[-2] // _COMPARED_ROWS), :].clone()


def _require_agreement(ours: Callable[[], Tensor], hosts: Callable[[], Tensor]) -> None:
    expected = _compared_rows(hosts())
    if not expected.isfinite().all():
        raise RuntimeError("ComfyUI's own result is not finite, so cuDNN's cannot be checked")
    for result, truth in zip(_compared_rows(ours()).chunk(16, -2), expected.chunk(16, -2), strict=True):
        require_close(result, truth, _TOLERANCE)


def chosen_function(options: dict[str, Any]) -> Callable[..., Tensor] | None:
    """The attention that the model file or a LoRA names for the module that makes this call."""
    choice = options.get(compat.PREFERRED_ATTENTION)
    return None if choice is None else choice.function


def _run_chosen(chosen: Callable[..., Tensor], qkv: list[Tensor], options: dict[str, Any], repeat: int) -> Tensor:
    """As ComfyUI does where there is no override."""
    dim = qkv[0].shape[-1] if options.get("skip_reshape") else qkv[0].shape[-1] // options["heads"]
    hand_over(qkv, repeat, dim, compat.attention_container())
    rest = {name: value for name, value in options.items() if name != compat.PREFERRED_ATTENTION}
    return chosen(*qkv, **{**rest, compat.INSIDE_WRAPPER: True})


def choices_rule_out_ours(choices: Sequence[bool], is_compiled: bool) -> bool:
    """`choices` says of each of a model's attention modules whether it names its own attention.

    Our overrides hand those modules' calls to their choice, which they cannot read in a compiled model.
    """
    return any(choices) and (all(choices) or is_compiled or not attention_choice.is_readable())


class Override:
    """One of our entries for `OVERRIDE`."""

    def attempt(
        self, host: Callable[..., Tensor], qkv: list[Tensor], options: dict[str, Any], repeat: int = 1
    ) -> Tensor | None:
        """The result, or None to leave the call to `host`. Each head of k and v stands for `repeat` heads.

        If it gives a result it may empty `qkv`, to free the tensors early.
        """
        raise NotImplementedError

    def for_call(self, host: Callable[..., Tensor], qkv: list[Tensor], options: dict[str, Any]) -> "Override":
        """The override that runs this call, whole or some heads at a time. It is chosen from all the heads."""
        return self

    def __call__(self, host: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        options = attention_options(args, kwargs)
        if not torch.compiler.is_compiling() and (choice := attention_choice.in_frame(sys._getframe(1))) is not None:
            options[compat.PREFERRED_ATTENTION] = choice
        result = self.attempt(host, [q, k, v], options)
        return host(q, k, v, *args, **kwargs) if result is None else result


class FastestAttention(Override):
    """It races cuDNN against the host's back end once for each kind and size of call, and keeps the winner on disk.

    A call with a mask goes to the host, whose own order of back ends gives those to cuDNN. A module that names its own
    attention gets that.
    """

    def __init__(self) -> None:
        self._verdicts: dict[tuple, tuple[bool, str]] = {}  # for the kinds of call in this run
        self._task = current_task()
        self._agreed: set[_Kind] = set()
        self._failures = Failures()  # not the device's, because the check is on this model's own tensors
        self._passed_over: str | None = None

    def status(self) -> list[str]:
        """Lines for the report."""
        verdicts = dict.fromkeys(verdict for _, verdict in self._verdicts.values())
        if self._passed_over and not verdicts:
            return [f"Attention: ComfyUI's, because {self._passed_over}"]
        return ["Attention: " + ("; ".join(verdicts) or "ComfyUI's, until a call is long enough to compare with cuDNN")]

    def is_wanted(self, device: torch.device, chosen: bool) -> bool:
        """Whether to install it for a step. An override that only passed calls on would still have a cost: int8
        attention could no longer free q, k and v early. `chosen` says that the user or the model chose an attention.
        """
        if self._task != current_task():  # this run may have other kinds of call, and what failed may work
            self._task, self._verdicts = current_task(), {}
        if chosen:
            self._verdicts, self._passed_over = {}, "a node, a flag or the model file chose it"
        elif device.type != "cuda" or torch.version.hip:
            self._passed_over = "cuDNN needs an NVIDIA GPU"
        elif comfy.ldm.modules.attention.optimized_attention.__name__ not in CUDNN_RIVALS:
            self._passed_over = "it does not use torch's attention on this GPU"
        else:
            self._passed_over = None
        return self._passed_over is None and (not self._verdicts or any(use for use, _ in self._verdicts.values()))

    @lasting_allocations()
    def _decide(self, kind: _Kind, ours: Callable[[], Tensor], hosts: Callable[[], Tensor]) -> None:
        """Give a kind of call its verdict for this run. Even a remembered winner must first agree with the host."""
        gpu, entrants = gpu_of(kind.device), {_HOST: lambda: hosts, _CUDNN: lambda: ours}
        results = autotune.results(gpu)
        has_lost = not autotune.untimed(gpu, kind.race, list(entrants)) and results[kind.race].winner == _HOST
        if kind not in self._agreed and not has_lost:
            _require_agreement(ours, hosts)
            self._agreed.add(kind)
        winner, _ = autotune.race(kind.device, kind.race, entrants, 1 / _WORTH_IT)
        choice = "cuDNN's, which" if winner == _CUDNN else "ComfyUI's, because cuDNN"
        share = results[kind.race].microseconds[_CUDNN] / results[kind.race].microseconds[_HOST]
        self._verdicts[kind] = winner == _CUDNN, f"{kind.name}: {choice} takes {share:.0%} of ComfyUI's time here"

    def _run(self, key: tuple, ours: Callable[[], Tensor], hosts: Callable[[], Tensor]) -> Tensor | None:
        """cuDNN's result, unless it lost or fails. `key` has the fields of a `_Kind`, and is quicker to make."""

        def if_it_wins() -> Tensor | None:
            if key not in self._verdicts and not is_capturing(key[0]):
                self._decide(_Kind(*key), ours, hosts)
            return ours() if self._verdicts.get(key, (False,))[0] else None

        name = key[_NAME]
        result = self._failures.attempt(
            key, if_it_wins, lambda: None, f"{name} runs without cuDNN", _is_torchs_lack_of_memory
        )
        if result is None and key in self._failures:
            self._verdicts[key] = False, f"{name}: ComfyUI's, because cuDNN failed ({self._failures[key]})"
        return result

    def attempt(
        self, host: Callable[..., Tensor], qkv: list[Tensor], options: dict[str, Any], repeat: int = 1
    ) -> Tensor | None:
        if chosen := chosen_function(options):
            return _run_chosen(chosen, qkv, options, repeat)
        q, k, v = qkv
        if unknown_options(options) or torch.compiler.is_compiling():
            return None
        shape, key_shape = q.shape, k.shape
        if host.__name__ not in CUDNN_RIVALS or not q.is_cuda or q.element_size() != 2 or key_shape != v.shape:
            return None
        queries, keys, split = shape[-2], key_shape[-2], options.get("skip_reshape")
        dim = shape[-1] if split else shape[-1] // options["heads"]
        head_axis = -3 if split else -1
        grouped = shape[head_axis] != key_shape[head_axis]
        name, size_class = _KINDS[(queries > keys) - (queries < keys)], _size_class(queries, keys)
        key = (q.device, q.dtype, dim, grouped, options.get("scale") is None, host.__name__, name, size_class)
        verdict = self._verdicts.get(key)
        if max(queries, keys) < FEWEST_TOKENS or (verdict is not None and not verdict[0]):
            return None
        heads = by_heads(qkv, options)
        if not _cudnn_takes(*heads):
            return None

        def ours() -> Tensor:
            return as_asked(_cudnn(heads[0], heads[1], heads[2], options.get("scale")), options)

        def hosts() -> Tensor:
            repeated = (repeat_heads(x, repeat, dim) for x in (k, v))
            return host(q, *repeated, **{**options, compat.INSIDE_WRAPPER: True})

        return self._run(key, ours, hosts)
