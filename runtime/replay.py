"""Issuing a known sequence of kernels at a small cost in Python.

Choosing a back end and a tile, checking operands, encoding TMA descriptors and Triton's own dispatch take longer than
most of the kernels do. All of it depends only on the operands' shapes, strides, dtypes and addresses. So a call is
recorded once, and later calls with the same kinds of operand only put their own addresses into its launches.

This leans on how Triton calls a compiled kernel, which is not a stable interface. Where that is not as expected, or
where torch does any of the work, calls run the ordinary way.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..errors import warn_once
from ..kernels.encoding import round_up
from ..kernels.recording import LaunchRecord, recording

Tensors = Sequence[Tensor | None]

_MOST_ADDRESSES = 512  # sets of them for one recording: a model has a few hundred layers
_ALLOCATIONS = ("empty", "new_empty", "empty_like")


class _Unrecordable(Exception):
    pass


class _Tape(TorchDispatchMode):
    """The launches and allocations of one call, and whether torch computed anything during it."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[LaunchRecord] = []
        self.allocations: list[Tensor] = []
        self.pure = True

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
    """What a descriptor needs of its tensor."""

    value: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.value


class _Launch:
    """One recorded launch, without its tensors."""

    def __init__(
        self, compiled: Any, grid: tuple[int, int], args: tuple, place: Callable[[int], tuple[int, int]]
    ) -> None:
        if getattr(compiled.metadata, "global_scratch_size", 0):
            raise _Unrecordable
        self._compiled, self._grid, self._args = compiled, grid, list(args)
        self._places = {}
        for index, arg in enumerate(args):
            if isinstance(arg, Tensor):
                self._places[index], self._args[index] = place(arg.data_ptr()), None
            elif isinstance(getattr(arg, "base", None), Tensor):
                self._places[index], self._args[index] = place(arg.base.data_ptr()), copy.copy(arg)
                self._args[index].base = _Address(0, arg.base.dtype)
        # Triton's launcher with its last step taken out, so that it leaves us that step's arguments.
        self._encoded: list[tuple] = []
        self._encoder, self._native = copy.copy(compiled.run), compiled.run.launch
        encoded = self._encoded
        self._encoder.launch = lambda *final: encoded.append(final)
        if inspect.isfunction(self._native):  # wrapped, to encode descriptors
            self._native = inspect.getclosurevars(self._native).nonlocals["launcher"]
            wrap = sys.modules[type(compiled.run).__module__].wrap_handle_tensordesc
            layouts = getattr(compiled.metadata, "tensordesc_meta", None)
            self._encoder.launch = wrap(self._encoder.launch, compiled.src.signature, layouts)

    def at(self, stream: int, addresses: Sequence[int]) -> tuple[Callable[..., None], tuple]:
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


def _holds(tensor: Tensor, address: int) -> bool:
    """Whether one of the tensor's elements lies at an address."""
    offset, rest = divmod(address - tensor.data_ptr(), tensor.element_size())
    if offset < 0 or rest or not tensor.numel():
        return False
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True):
        if stride:
            offset -= stride * min(offset // stride, size - 1)
    return offset == 0


class _Recording:
    """Addresses are the operands', then the result's if it is new, then one block for all the temporaries."""

    def __init__(self, tape: _Tape, operands: Tensors, result: Tensor | None) -> None:
        if not tape.pure or not tape.launches:
            raise _Unrecordable
        self._returned = next((i for i, operand in enumerate(operands) if operand is result is not None), None)
        self._result = None if result is None or self._returned is not None else (result.shape, result.dtype)
        spans, self._bytes = [], 0
        for block in tape.allocations:
            if self._result and result is not None and block.data_ptr() == result.data_ptr():
                spans.append((block.data_ptr(), result.nbytes, len(operands), 0))
            else:
                spans.append((block.data_ptr(), block.nbytes, len(operands) + 1, self._bytes))
                self._bytes += round_up(block.nbytes, 512)
        if (
            self._result
            and result is not None
            and not (result.is_contiguous() and len(operands) in [s[2] for s in spans])
        ):
            raise _Unrecordable

        def place(address: int) -> tuple[int, int]:
            inside = [(index, at + address - start) for start, size, index, at in spans if 0 <= address - start < size]
            given = [
                (i, address - t.data_ptr()) for i, t in enumerate(operands) if t is not None and _holds(t, address)
            ]
            found = given + inside
            if len(found) != 1:  # two operands are the same now, and need not be next time
                raise _Unrecordable
            return found[0]

        self._launches = [_Launch(*launch, place) for launch in tape.launches]
        self._alignment = [0 if operand is None else operand.data_ptr() & 15 for operand in operands]
        self._calls: dict[tuple[int, ...], list[tuple[Callable[..., None], tuple]]] = {}

    def play(self, x: Tensor, device: int, operands: Tensors) -> tuple[bool, Any]:
        result = x.new_empty(self._result[0], dtype=self._result[1]) if self._result else None
        scratch = x.new_empty(self._bytes, dtype=torch.uint8) if self._bytes else None
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (*operands, result, scratch)]
        key = (torch._C._cuda_getCurrentRawStream(device), *addresses)
        calls = self._calls.get(key)
        if calls is None:  # rare once torch's allocator has settled into its pattern
            if [address & 15 for address in addresses[:-2]] != self._alignment:
                return False, None
            if len(self._calls) >= _MOST_ADDRESSES:
                self._calls.clear()
            calls = self._calls[key] = [launch.at(key[0], addresses) for launch in self._launches]
        for native, args in calls:
            native(*args)
        return True, result if self._returned is None else operands[self._returned]


class Site:
    """One call that comes again and again, with operands of the same shapes, strides and dtypes.

    Its first run compiles and checks, which is not to be repeated. The second is recorded, and the rest are replayed.
    """

    def __init__(self) -> None:
        self._runs = 0
        self._recording: _Recording | None = None

    def run(self, operands: Tensors, run: Callable[[], Any]) -> Any:
        """`run()`, which gives a new tensor, one of the operands, or None.

        `operands` has every tensor that it reads or writes, or a tensor that holds it. The first is not None.
        """
        x: Any = operands[0]
        device = x.get_device()
        if not x.is_cuda or device != torch._C._cuda_getDevice():
            return run()
        if self._recording is not None:
            try:
                played, result = self._recording.play(x, device, operands)
                if played:
                    return result
            except (AttributeError, TypeError) as error:  # raised before anything is launched
                self._give_up(error)
        elif recording.launches is None:
            self._runs += 1
            if self._runs == 2:
                return self._record(operands, run)
        return run()

    def _record(self, operands: Tensors, run: Callable[[], Any]) -> Any:
        try:
            with _Tape() as tape:
                recording.launches = tape.launches
                result = run()
        finally:
            recording.launches = None
        try:
            self._recording = _Recording(tape, operands, result)
        except (_Unrecordable, AttributeError, KeyError, TypeError) as error:
            self._give_up(error)
        return result

    def _give_up(self, error: Exception) -> None:
        self._recording = None
        if not isinstance(error, _Unrecordable):
            warn_once(
                "this Triton launches kernels in a way that Octavo does not know, so each Linear costs more in Python."
            )
