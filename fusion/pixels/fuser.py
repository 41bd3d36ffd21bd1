"""Deciding, at each call of a convolutional network or block, between deferring its operators and leaving them."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...fallback import Failures
from ...kernels.allocation import lasting_allocations
from ...runtime.conv import Int8Filter
from ..dump import explain_deferral
from .deferred import Work
from .mode import run_deferred
from .sample import Sample

Int8 = Callable[[nn.Module, Tensor], Int8Filter | None]
"""From a convolution and the weight that its call got, that weight in int8, or None to run it in floats."""

_SAMPLE = (5, 8, 8)  # the most frames, rows and columns
_MOST_TRANSPOSED = 0.75  # of what is convolved. With more, channels last costs what fusing saves.


def _convolutions(module: nn.Module) -> list[nn.Module]:
    return [each for each in module.modules() if isinstance(each, nn.Conv2d | nn.Conv3d)]


@contextlib.contextmanager
def _asking(int8: Int8, module: nn.Module, work: Work) -> Iterator[None]:
    """Tell the work whose weight it has: the convolution's that was just called, or else one's that holds it."""
    convolutions, called = _convolutions(module), list[nn.Module]()

    def owner(weight: Tensor) -> nn.Module | None:
        if called:
            return called.pop()
        for each in convolutions:
            if any(value is weight for value in (each.weight, *vars(each).values())):
                return each
        return None

    def note(convolution: nn.Module, args: tuple) -> None:
        called[:] = [convolution]

    work.int8_filter = lambda weight: None if (found := owner(weight)) is None else int8(found, weight)
    with contextlib.ExitStack() as hooks:
        for each in convolutions:
            hooks.enter_context(each.register_forward_pre_hook(note))
            hooks.enter_context(each.register_forward_hook(lambda *_: called.clear()))
        yield


class _Checked(NamedTuple):
    """A kind of call that has passed its check."""

    gains_in_floats: bool
    is_compiled_in_int8: bool


def _checked(module: nn.Module, sample: Sample, in_int8: bool) -> _Checked:
    sample.precompile(in_int8=False)
    if in_int8:
        sample.precompile(in_int8=True)
    work = sample.check()
    explain_deferral(module, work.counts, work.left_to_torch)
    return _Checked(work.transposed <= _MOST_TRANSPOSED * work.convolved, in_int8)


def _why_not(x: Any, device: torch.device) -> str | None:
    if type(x) is not Tensor or x.ndim not in (4, 5) or not x.is_floating_point() or not x.numel():
        return "it is not given a picture"
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.is_autocast_enabled(device.type):
        return "it is being trained, compiled or autocast"
    return None


class ConvFuser:
    """Keeps the verdict on each kind of call that it has seen. It holds no tensor and no model."""

    def __init__(self) -> None:
        self._failures = Failures()
        self._known: dict[Hashable, _Checked] = {}
        self.latest: Counter[str] | str = "it has not run"
        """The latest call's convolutions and pixel passes, or why it was not fused."""

    def call(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        int8: Int8 | None = None,
        sample: Sequence[int] = _SAMPLE,
        check_kwargs: dict[str, Any] | None = None,
        device: torch.device | None = None,
    ) -> Any:
        """`function(*args, **kwargs)`, which runs `module` on the picture `args[0]`. Pictures return channels last.

        The function may be run again, so it must leave its arguments as they are, apart from an output. A new kind of
        call is first checked on at most `sample` frames, rows and columns, with `check_kwargs` if those must differ.
        `device` is where it computes, if the picture is elsewhere.
        """
        x: Any = args[0] if args else None
        where = torch.device(device or (x.device if isinstance(x, Tensor) else "cpu"))
        if why := _why_not(x, where):
            self.latest = why
            return function(*args, **kwargs)
        name = getattr(getattr(function, "func", function), "__name__", None)
        kind: tuple = (weakref.ref(module), name, x.dtype, where, x.ndim == 5 and x.shape[2] > 1)

        @lasting_allocations()
        def prepare(known: _Checked | None) -> _Checked:
            small = Sample(function, args, kwargs if check_kwargs is None else check_kwargs, sample, where)
            if known is None:
                return _checked(module, small, int8 is not None)
            small.precompile(in_int8=True)
            return known._replace(is_compiled_in_int8=True)

        def fused() -> Any:
            known = self._known.get(kind)
            if known is None or (int8 is not None and not known.is_compiled_in_int8):
                known = self._known[kind] = prepare(known)
            if int8 is None and not known.gains_in_floats:
                self.latest = "its own code keeps putting the channels first"
                return function(*args, **kwargs)
            work = Work(where)
            with contextlib.nullcontext() if int8 is None else _asking(int8, module, work):
                result = run_deferred(work, function, args, kwargs)
            self.latest = work.counts
            return result

        warning = f"{type(module).__name__} runs unfused. Please report it"
        result = self._failures.attempt(kind, fused, lambda: function(*args, **kwargs), warning)
        if kind in self._failures:
            self.latest = f"its fused form failed ({self._failures[kind]})"
        return result
