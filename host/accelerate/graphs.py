"""Replaying a whole module as a CUDA graph, where Python would otherwise set the pace.

A graph skips all Python, and has its weights' addresses built in. So before each replay the module is found to
be unchanged, and its weights where they were. The result is the same with a graph and without.
"""

import contextlib
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import comfy.ldm.modules.attention
import comfy.ops
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from ...errors import is_out_of_memory, warn_once
from ...runtime.accuracy import require_close
from ...runtime.captured import CapturedCall, release_memory
from ...system.device import device_state
from ...units import counted
from .. import compat
from ..model.linear import OctavoLinear
from .attention import CUDNN_RIVALS
from .watch import Watch, Watches

_FAILURE = "CUDA graphs of whole models"  # among the device's failures
_ROOM = 2 << 30  # bytes that the driver must have free. A graph of SDXL at 1024 x 1024 takes about a quarter of it.
_MOST_CAPTURES = 6  # in a run: one for each size of call, and a few for changes of state
_TOLERANCE = 0.05
PATCHED = "another node's code runs inside the model"
_OFFLOADED = "some weights are not in VRAM"


class _NoGraph(Exception):
    """The reason, which follows "because" in the report."""


def _tensors(modules: Sequence[nn.Module]) -> tuple[list[Tensor], list[nn.Module]]:
    """The tensors that the modules hold themselves, and the modules whose weights dynamic VRAM holds."""
    tensors, streamed = [], []
    for module in modules:
        if not (module._parameters or module._buffers):
            continue
        state = module.__dict__
        if state.get("weight_function") or state.get("bias_function"):
            raise _NoGraph("some weights are patched at each step")
        own = {**module._parameters, **module._buffers}
        if compat.is_streamed(module):
            streamed.append(module)
            own = {name: value for name, value in own.items() if name not in ("weight", "bias")}
        for value in own.values():
            if type(value) is QuantizedTensor:
                parts = compat.quantization_of(value).values()
                tensors += [compat.codes_of(value), *(part for part in parts if isinstance(part, Tensor))]
            elif value is not None:
                tensors.append(value)
        if type(module) is OctavoLinear and module.slot.lora is not None:
            tensors += module.slot.lora.tensors
    return tensors, streamed


@contextlib.contextmanager
def _held(watch: Watch, device: torch.device, is_new: bool) -> Iterator[Hashable]:
    """Keep a module's weights where they are, and yield what changes if any of them moves."""
    if watch.is_patched():
        raise _NoGraph(PATCHED)
    is_default = getattr(comfy.ldm.modules.attention.optimized_attention, "__name__", None) in CUDNN_RIVALS
    if not is_default or any(map(compat.has_chosen_attention, watch.choosers)):
        raise _NoGraph("the chosen attention may not work in one")
    tensors, streamed = _tensors(watch.modules)
    if set(map(Tensor.get_device, tensors)) - {device.index}:
        raise _NoGraph(_OFFLOADED)
    with compat.kept_in_vram(streamed, check_each=is_new) as pages:
        if pages is None:
            raise _NoGraph(_OFFLOADED)
        yield tuple(map(Tensor.data_ptr, tensors)), pages


class _Ready(NamedTuple):
    """A kind of call that has run without a graph, so that all of it is compiled and checked."""

    state: Hashable
    result: Tensor  # on the meta device


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and compat.allows_cuda_graphs()


def _is_dense(x: Tensor) -> bool:
    return type(x) is Tensor and torch.empty_like(x, device="meta").stride() == x.stride()


class Graphs:
    """The graphs of one sampling run or one decode. `release` must follow it, since ComfyUI cannot free them."""

    def __init__(self) -> None:
        self.watches = Watches()
        self._ready: dict[Hashable, _Ready] = {}
        self._graphs: dict[Hashable, CapturedCall] = {}
        self._devices: set[torch.device] = set()  # on which any were made
        self._captures = self._calls = self._replays = 0
        self._why_not: str | None = None  # of the latest call that had no graph
        self._stopped: str | None = None  # why no more are made

    def status(self) -> list[str]:
        """Lines for the report."""
        if self._replays:
            return [f"CUDA graph: {self._replays} of {counted(self._calls, 'call')}"]
        return [f"CUDA graph: none, because {self._why_not}"] if self._why_not else []

    def release(self) -> None:
        self.watches, self._ready, self._graphs = Watches(), {}, {}
        while self._devices:
            release_memory(self._devices.pop())

    def skip(self, why: str) -> None:
        """Count a call that the caller runs itself."""
        self._calls, self._why_not = self._calls + 1, why

    def call(
        self,
        root: nn.Module,
        function: Callable[..., Tensor],
        args: tuple,
        settings: Callable[[], Hashable] = tuple,
        must_run: bool = False,
    ) -> Tensor:
        """`function(*args)`, which runs `root`. The arguments are nests of tensors and constants, and are not changed.

        `settings` gives all else that the result depends on. With `must_run` this call is not replayed.
        """
        self._calls += 1
        leaves, spec = tree_flatten(args)
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        layouts = ((x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else repr(x) for x in leaves)
        key, device = (root, repr(spec), torch.is_autocast_enabled(), *layouts), inputs[0].device

        def on(tensors: Sequence[Tensor]) -> Tensor:
            given = iter(tensors)
            return function(*tree_unflatten([next(given) if isinstance(x, Tensor) else x for x in leaves], spec))

        @contextlib.contextmanager
        def current_state() -> Iterator[Hashable]:
            watch = self.watches.of(root)
            with _held(watch, device, is_new=key not in self._graphs) as weights:
                yield watch, weights, settings(), device_state(device).generation

        try:
            if key in self._ready and not must_run:
                with current_state() as state:
                    if state == self._ready[key].state:
                        return self._replay(key, on, inputs)
        except _NoGraph as reason:
            self._why_not = str(reason)
            return on(inputs)
        result = on(inputs)
        try:
            if type(result) is not Tensor or not all(x.device == device and _is_dense(x) for x in inputs):
                raise _NoGraph("the model's inputs are unusual")
            with current_state() as state:
                if key in self._graphs and state != self._ready[key].state:
                    self._graphs = {}
                self._ready[key] = _Ready(state, torch.empty_like(result, device="meta"))
        except _NoGraph as reason:
            self._why_not = str(reason)
        return result

    def _replay(self, key: Any, function: Callable[[Sequence[Tensor]], Tensor], inputs: list[Tensor]) -> Tensor:
        if key not in self._graphs:
            self._graphs[key] = self._capture(key, function, inputs)
        comfy.ops.run_every_op()
        try:
            result = self._graphs[key](inputs)
        except RuntimeError as error:  # under cudaMallocAsync, a graph gets its memory when it is launched
            if not is_out_of_memory(error):
                raise
            raise self._given_up("VRAM is short") from None
        self._replays += 1
        return result

    def _given_up(self, why: str) -> _NoGraph:
        self._graphs, self._stopped = {}, why
        return _NoGraph(why)

    def _capture(self, key: Any, function: Callable[[Sequence[Tensor]], Tensor], inputs: list[Tensor]) -> CapturedCall:
        """The first graph of each kind of model in a process is compared with the call itself."""
        device = inputs[0].device
        state = device_state(device)
        if _FAILURE in state.failures:
            raise _NoGraph(f"it failed ({state.failures[_FAILURE]})")
        if self._stopped or self._captures == _MOST_CAPTURES:
            raise _NoGraph(self._stopped or "the model's calls are of too many kinds")
        if torch.cuda.mem_get_info(device)[0] < _ROOM:
            raise _NoGraph("VRAM is short")
        self._captures += 1
        self._devices.add(device)
        failed_before = set(state.failures)
        try:
            graph = CapturedCall(function, inputs, self._ready[key].result, next(iter(self._graphs.values()), None))
            if failed := state.failures.keys() - failed_before:  # it worked without a graph, so the capture is at fault
                reason = state.failures[failed.pop()]
                state.failures.forgive()
                raise RuntimeError(f"a kernel failed in it: {reason}")
            kind = frozenset(map(type, key[0].modules()))
            state.check_once(_FAILURE, kind, lambda: require_close(graph(inputs), function(inputs), _TOLERANCE))
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            if is_out_of_memory(error):
                raise self._given_up("VRAM is short") from None
            state.failures.add_error(_FAILURE, error)
            warn_once(f"the model runs without a CUDA graph ({state.failures[_FAILURE]}).")
            raise self._given_up(f"it failed ({state.failures[_FAILURE]})") from None
        return graph
