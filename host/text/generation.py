"""ComfyUI's `generate`, during which each call of its decoder for one more token becomes a `TokenPass`."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import comfy.ops
import torch
from torch import Tensor

from ...errors import collect_warnings, log
from ...kernels.allocation import lasting_allocations
from ...system.device import device_state
from ...units import counted
from ..compat import decoders
from ..replacing import replacing
from .check import with_block_results
from .modules import HOOKED, NotInVram, are_in_vram, head_dtype, linears_of, why_no_token_pass
from .precompile import precompile_tokens
from .prompt import encode
from .token_pass import TokenPass

_NAME = "token pass"  # among the device's checks and failures
_READ = {"embeds", "past_key_values", "position_ids"}
_SPARE = {"input_ids", "decode_buffers", "freqs_cis"}  # they say nothing that the others do not
_STREAMED = "the weights do not all fit in VRAM"
_FIRST_WAIT = 4  # tokens, after the weights have moved. It doubles each time.


class _Token(NamedTuple):
    x: Tensor  # [1, 1, width]
    entries: list[Any]  # ComfyUI's caches
    place: int
    rope_row: int


def _token(args: tuple, kwargs: dict[str, Any]) -> _Token | None:
    """If the call is for one more token of one prompt, with nothing else asked."""
    given = {name for name, value in kwargs.items() if value is not None}
    if any(arg is not None for arg in args) or not {"embeds", "past_key_values"} <= given <= _READ | _SPARE:
        return None
    x, entries, position = kwargs["embeds"], kwargs["past_key_values"], kwargs.get("position_ids")
    place = decoders.cached_tokens(entries)
    if x.shape[:-1] != (1, 1) or not place or (position is not None and position.numel() != 1):
        return None
    return _Token(x, entries, place, place if position is None else int(position))


class _Generation:
    """Stands in for a decoder's `forward` during one call of `generate`, in which the model's patches cannot change."""

    def __init__(self, decoder: Any, forward: Callable[..., Any]) -> None:
        self._decoder, self._forward = decoder, forward
        self._linears = linears_of(decoder.layers)
        self._pass: TokenPass | None = None
        self._model: Hashable = None  # what a failure is held against
        self._variant: Hashable = None  # what needs one check
        self._next_try, self._wait = 0, _FIRST_WAIT
        self._tokens = self._ours = 0
        self._is_ahead = False  # of the counts that ComfyUI keeps on the GPU
        # An obstacle lasts for the whole call, and other reasons may pass.
        self._obstacle = why_no_token_pass(decoder) if getattr(forward, "func", None) is encode else HOOKED
        self._why_not = self._obstacle

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def on_host() -> Any:
            if self._is_ahead:
                decoders.catch_up(kwargs.get("past_key_values") or ())
                self._is_ahead = False
            return self._forward(*args, **kwargs)

        if not self._tokens and not self._obstacle and kwargs.get("embeds") is not None:
            precompile_tokens(self._decoder, kwargs["embeds"])
        self._tokens += 1
        token = None if self._obstacle else _token(args, kwargs)
        if token is None:
            return on_host()
        comfy.ops.run_every_op()
        if self._pass is None:
            self._start(token)
        if self._pass is None or token.rope_row < 0 or max(token.place, token.rope_row) >= self._pass.capacity:
            return on_host()
        ours, theirs = self._pass, None
        if not device_state(token.x.device).has_passed(_NAME, self._variant):
            token = token._replace(x=token.x.clone())  # ComfyUI writes to its own
            theirs = self._check(token, ours, on_host)
        # Our result counts even then, so that a seed gives the same text in a session's first run as in later ones.
        result = self._pass and self._attempt(token, lambda: ours.run(token.x, token.place, token.rope_row))
        if result is None:
            return theirs or on_host()
        self._ours, self._is_ahead = self._ours + 1, True
        return result, None, theirs[2] if theirs else decoders.advanced(token.entries)

    def _attempt(self, token: _Token, run: Callable[[], Any]) -> Any:
        """The result of `run`. If it fails there is none, and ComfyUI's code takes over."""

        def unless_moved() -> Any:
            try:
                return run()
            except NotInVram:
                self._next_try, self._wait, self._why_not = self._tokens + self._wait, 2 * self._wait, _STREAMED
                return self.drop_pass()

        def give_up() -> None:
            self._obstacle = self._why_not = "Octavo's pass failed"
            self.drop_pass()

        warning = "text is generated layer by layer, which is slower, because Octavo's pass for a token failed"
        failures = device_state(token.x.device).failures
        return failures.attempt((_NAME, self._model), unless_moved, give_up, warning, is_fatal=lambda _: False)

    def _start(self, token: _Token) -> None:
        if self._tokens < self._next_try or not are_in_vram(self._linears, token.x.device):
            self._why_not = _STREAMED
        else:
            self._model = repr(self._decoder.config), type(token.entries[0]).__name__, token.x.dtype
            with lasting_allocations():
                self._pass = self._attempt(token, lambda: TokenPass(self._decoder, token.entries, token.x))
            self._variant = self._model, self._pass and self._pass.kind

    def _check(self, token: _Token, ours: TokenPass, on_host: Callable[[], Any]) -> Any:
        """ComfyUI's result, with which ours is compared."""
        result, block_results = with_block_results(self._decoder.layers, token.x, on_host)
        check = functools.partial(ours.check, token.x, token.place, token.rope_row, block_results, result[0])
        with lasting_allocations():
            self._attempt(token, lambda: device_state(token.x.device).check_once(_NAME, self._variant, check))
        return result

    def drop_pass(self) -> None:
        with lasting_allocations():
            self._pass = None

    def summary(self) -> str:
        how = "one replay each" if self._pass and self._pass.is_replayed else "fused blocks"
        others = f" ComfyUI's blocks ran the others, because {self._why_not}." if self._why_not else ""
        return f"Octavo: {counted(self._tokens, 'token')} generated, {self._ours} of them with {how}.{others}"


def _in_the_heads_dtype(logits: Callable[[Tensor], Tensor], dtype: torch.dtype, x: Tensor) -> Tensor:
    """ComfyUI would convert the whole head to the token's dtype, for every token."""
    return logits(x.to(dtype)).to(x.dtype) if x.dtype == torch.bfloat16 else logits(x)


@collect_warnings()
def generate(owner: Any, *args: Any, **kwargs: Any) -> Any:
    """The language model's own `generate`."""
    decoder = owner.model
    generation, dtype = _Generation(decoder, decoder.forward), head_dtype(decoder)
    logits = functools.partial(_in_the_heads_dtype, owner.logits, dtype)
    try:
        with replacing(decoder, "forward", generation), replacing(owner, "logits", logits):
            tokens = type(owner).generate(owner, *args, **kwargs)
        log.info("%s", generation.summary())
        return tokens
    finally:
        generation.drop_pass()  # or an error's traceback would keep its graph
