"""Record a call's kernel launches once and replay them, to cut its overhead in Python.

Choosing a back end and a tile, checking operands, encoding TMA descriptors and Triton's own dispatch take longer than
most of the kernels do. All of it depends only on the operands' shapes, strides, dtypes and addresses. So a call is
recorded once, and later calls with the same kinds of operand only put their own addresses into its launches.

This leans on how Triton calls a compiled kernel, which is not a stable interface. Where that is not as expected, or
where torch does any of the work, calls run the ordinary way.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..errors import warn_once
from ..kernels.encoding import round_up
from ..kernels.launch_log import LaunchRecord, launch_log
from ..system.device import device_state
from .cuda_graph import BoundLaunches, NativeCall

Tensors = Sequence[Tensor | None]

_MOST_ADDRESSES = 512  # sets of operand addresses cached for one recording: a model has a few hundred layers
_MOST_KINDS = 512  # of call on one device: a model has a few dozen
_REPLAY = "replay"  # among the device's failures
_ALLOCATIONS = ("empty", "new_empty", "empty_like", "empty_strided")


class _Unrecordable(Exception):
    """The call cannot be replayed safely, so it keeps running the ordinary way."""


class _Watcher(TorchDispatchMode):
    """The launches and allocations of one call, and whether torch computed anything during it."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[LaunchRecord] = []
        self.allocations: list[Tensor] = []
        self.pure = True  # torch has only allocated tensors and made views

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def storages(tree: Any) -> set[int]:
            return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)}

        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in _ALLOCATIONS:
            self.allocations.append(result)
        elif func._schema.is_mutable or not storages(result) or not storages(result) <= storages(args):
            self.pure = False
        return result


class _Address(NamedTuple):
    """Stands in for the tensor of a TMA descriptor, which needs only its address and dtype."""

    value: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.value


class _Launch:
    """One recorded launch. It keeps no tensors, only where each pointer argument lies.

    `place` turns an address into (slot, byte offset), with slots as in `_Recording`.
    """

    def __init__(
        self, compiled: Any, grid: tuple[int, int], args: tuple, place: Callable[[int], tuple[int, int]]
    ) -> None:
        if getattr(compiled.metadata, "global_scratch_size", 0):
            raise _Unrecordable
        self._compiled, self._grid, self._args = compiled, grid, list(args)
        self._places = {}
        for index, arg in enumerate(args):
            if isinstance(arg, Tensor):
                self._places[index] = place(arg.data_ptr())
                self._args[index] = None
            elif isinstance(getattr(arg, "base", None), Tensor):  # a TMA descriptor
                self._places[index] = place(arg.base.data_ptr())
                self._args[index] = copy.copy(arg)
                self._args[index].base = _Address(0, arg.base.dtype)
        # A copy of Triton's launcher that, instead of calling the native launch function, saves its arguments.
        self._encoded: list[tuple] = []
        self._encoder = copy.copy(compiled.run)
        self._native = compiled.run.launch
        encoded = self._encoded
        self._encoder.launch = lambda *final: encoded.append(final)
        if inspect.isfunction(self._native):  # Triton wrapped it to encode TMA descriptors: wrap ours instead
            self._native = inspect.getclosurevars(self._native).nonlocals["launcher"]
            wrap = sys.modules[type(compiled.run).__module__].wrap_handle_tensordesc
            layouts = getattr(compiled.metadata, "tensordesc_meta", None)
            self._encoder.launch = wrap(self._encoder.launch, compiled.src.signature, layouts)

    def at(self, stream: int, addresses: Sequence[int]) -> NativeCall:
        """The native function and its arguments, for operands at these addresses."""
        args = self._args.copy()
        for index, (operand, offset) in self._places.items():
            if args[index] is None:
                args[index] = addresses[operand] + offset
            else:
                args[index].base = _Address(addresses[operand] + offset, args[index].base.dtype)
        handles = (stream, self._compiled.function, self._compiled.packed_metadata, None, None, None)
        self._encoder(*self._grid, 1, *handles, *args)
        return self._native, self._encoded.pop()


def _extent(tensor: Tensor) -> range:
    """The addresses from its first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _holds(tensor: Tensor, address: int) -> bool:
    """Whether one of the tensor's elements lies at an address."""
    offset, rest = divmod(address - tensor.data_ptr(), tensor.element_size())
    if offset < 0 or rest or not tensor.numel():
        return False
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True):
        if stride:
            offset -= stride * min(offset // stride, size - 1)
    return offset == 0


class _Allocation(NamedTuple):
    """A tensor that the recorded call allocated, and where it lies in a replay."""

    start: int  # its address when recorded
    size: int  # in bytes
    slot: int
    offset: int  # bytes into the slot


class _Recording:
    """The launches of one call, ready to replay on other tensors.

    Each pointer is kept as a slot and a byte offset. The slots are the operands in order, then the results that are new
    tensors, then one scratch buffer that holds all the temporaries.
    """

    def __init__(
        self, watcher: _Watcher, operands: Tensors, result: Tensor | list[Tensor] | None, use_graphs: bool
    ) -> None:
        if not watcher.pure or not watcher.launches:
            raise _Unrecordable
        # The result is None, the operand in slot `_returned`, a new tensor, or a list of new tensors.
        self._returned: int | None = None
        self._returns_list = isinstance(result, list)
        new_results = result if isinstance(result, list) else []
        if isinstance(result, Tensor):
            self._returned = next((slot for slot, operand in enumerate(operands) if operand is result), None)
            new_results = [result] if self._returned is None else []
        self._results = [(new.shape, new.dtype) for new in new_results]

        unplaced = {new.data_ptr(): (slot, new) for slot, new in enumerate(new_results, len(operands))}
        if len(unplaced) < len(new_results) or not all(new.is_contiguous() for new in new_results):
            raise _Unrecordable
        scratch_slot = len(operands) + len(new_results)
        allocations: list[_Allocation] = []
        self._scratch_bytes = 0
        for block in watcher.allocations:
            if block.data_ptr() in unplaced:
                slot, new = unplaced.pop(block.data_ptr())
                allocations.append(_Allocation(block.data_ptr(), new.nbytes, slot, 0))
            else:
                size = block.untyped_storage().nbytes()
                allocations.append(_Allocation(block.data_ptr(), size, scratch_slot, self._scratch_bytes))
                self._scratch_bytes += round_up(size, 512)
        if unplaced:
            raise _Unrecordable

        extents = [(slot, each, _extent(each)) for slot, each in enumerate(operands) if each is not None]

        def place(address: int) -> tuple[int, int]:
            found = [
                (slot, address - extent.start)
                for slot, operand, extent in extents
                if address in extent and _holds(operand, address)
            ]
            for start, size, slot, offset in allocations:
                if start <= address < start + size:
                    found.append((slot, offset + address - start))
            if len(found) != 1:  # an unknown tensor, or two operands that alias now and might not next time
                raise _Unrecordable
            return found[0]

        self._launches = [_Launch(*launch, place) for launch in watcher.launches]
        self._alignment = [0 if operand is None else operand.data_ptr() & 15 for operand in operands]
        self._bound: dict[tuple[int, ...], BoundLaunches] = {}
        self._use_graphs = use_graphs

    def _calls(self, stream: int, addresses: Sequence[int]) -> list[NativeCall]:
        return [launch.at(stream, addresses) for launch in self._launches]

    @property
    def scratch_bytes(self) -> int:
        return self._scratch_bytes

    def fits(self, operands: Tensors) -> bool:
        """Whether `calls_at` can take these operands."""
        alignment = [0 if operand is None else operand.data_ptr() & 15 for operand in operands]
        return not self._results and alignment == self._alignment

    def calls_at(self, stream: int, operands: Tensors, scratch: Tensor) -> list[NativeCall]:
        """The launches of a call that returns no new tensor."""
        return self._calls(stream, [0 if tensor is None else tensor.data_ptr() for tensor in (*operands, scratch)])

    def play(self, x: Tensor, device: int, operands: Tensors) -> tuple[bool, Any]:
        """Launch on these operands and return (True, result), or (False, None) if their alignment has changed."""
        results = [x.new_empty(shape, dtype=dtype) for shape, dtype in self._results]
        scratch = x.new_empty(self._scratch_bytes, dtype=torch.uint8) if self._scratch_bytes else None
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (*operands, *results, scratch)]
        key = (torch._C._cuda_getCurrentRawStream(device), *addresses)
        bound = self._bound.get(key)
        if bound is None:  # rare once torch's allocator has settled into its pattern
            if [address & 15 for address in addresses[: len(operands)]] != self._alignment:
                return False, None
            if len(self._bound) >= _MOST_ADDRESSES:
                self._bound.clear()
            bound = self._bound[key] = BoundLaunches(self._calls(key[0], addresses))
        if self._use_graphs:
            bound.run_as_graph(device, lambda stream: self._calls(stream, addresses))
        else:
            bound.run()
        if self._returns_list:
            return True, results
        if results:
            return True, results[0]
        return True, None if self._returned is None else operands[self._returned]


class ReplayCache:
    """One call that comes again and again, with operands of the same shapes, strides and dtypes.

    The first run compiles and checks kernels, so it is not recorded. The second is, and later runs replay it.
    A run that raises does not count.
    """

    def __init__(self, use_graphs: bool = False) -> None:
        """`use_graphs` is for a call with many short launches: see `cuda_graph.py`."""
        self._use_graphs = use_graphs
        self._runs = 0
        self._recording: _Recording | None = None

    def run(self, operands: Tensors, run: Callable[[], Any]) -> Any:
        """Call `run()` or replay it, and return its result: a new tensor or a list of them, an operand, or None.

        `operands` must list every tensor that `run` reads or writes, or one that contains it. The first is not None.
        """
        x: Any = operands[0]
        device = x.get_device()
        if not x.is_cuda or device != torch._C._cuda_getDevice():
            return run()
        if launch_log.launches is not None:  # an enclosing call is being recorded, and must see these launches
            return run()
        if self._recording is not None:
            try:
                played, result = self._recording.play(x, device, operands)
                if played:
                    return result
            except (AttributeError, TypeError) as error:  # raised before anything is launched
                self._give_up(x.device, error)
            return run()
        result = self._record(x.device, operands, run) if self._runs == 1 else run()
        self._runs += 1
        return result

    def _record(self, device: torch.device, operands: Tensors, run: Callable[[], Any]) -> Any:
        try:
            with _Watcher() as watcher:
                launch_log.launches = watcher.launches
                result = run()
        finally:
            launch_log.launches = None
        try:
            self._recording = _Recording(watcher, operands, result, self._use_graphs)
        except _Unrecordable:
            pass
        except (AttributeError, KeyError, TypeError) as error:
            self._give_up(device, error)
        return result

    def _give_up(self, device: torch.device, error: Exception) -> None:
        """Only for this call, since another may need no part of Triton that has changed."""
        self._recording = None
        device_state(device).failures.add_error(_REPLAY, error, for_good=True)
        warn_if_not_replayed(device)


def warn_if_not_replayed(device: torch.device) -> None:
    if _REPLAY in device_state(device).failures:
        warn_once(
            "this Triton launches kernels in a way that Octavo does not know, so each Linear costs more in Python."
        )


def _key(name: Hashable, tensors: Tensors) -> Hashable:
    return (name, *[t is None or (t.shape, t.stride(), t.dtype, t.get_device()) for t in tensors])


def recording_of(device: torch.device, name: Hashable, tensors: Tensors) -> _Recording | None:
    """What `replayed` would replay for this call."""
    cache = device_state(device).replays.get(_key(name, tensors))
    return cache and cache._recording


def replayed(device: torch.device, name: Hashable, tensors: Tensors, run: Callable[[], Any]) -> Any:
    """Call `run`, or replay its launches. Beyond the tensors' layouts, `name` must cover all that it depends on."""
    key, replays = _key(name, tensors), device_state(device).replays
    cache = replays.get(key)
    if cache is None:
        if len(replays) >= _MOST_KINDS:
            replays.clear()
        cache = replays[key] = ReplayCache()
    return cache.run(tensors, run)
