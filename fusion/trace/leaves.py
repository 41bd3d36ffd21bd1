"""Recording a block in pieces, between the calls that it makes of other parties' code.

No recording calls a leaf. It ends there, and the next one starts the block again from the top, answering each earlier
leaf with stand-ins for what that really did. A piece must therefore compute every tensor that the block's Python still
holds, since nobody knows yet which of them the next piece reads.

Once a leaf has run, the block's own code can no longer take over. So the first recording goes on to the block's end,
with a guess at each leaf's result, and refuses the block while that is still possible.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import quoted
from ..graph import Collection, Given, Graph, Leaf, Part, Unsupported
from ..host import Host
from .arguments import Vocabulary
from .record import PLAIN, Tracer, call_method, storage_id
from .shadow import Start, Tree
from .unread import Abort, Unread, source_of, use

_ANOTHER_WAY = "it goes another way than it was recorded to"


class VocabularyGrew(Exception):
    """The block read something that was not in the key. Describe the call again, and record it again."""


class Recording(NamedTuple):
    graph: Graph
    leaf: Leaf | None  # None if the block ends with this graph


class _Call:
    """A leaf's function and arguments, in terms of the slots of what the block holds."""

    def __init__(self, recorder: "Recorder", held: list[Any], function: Any, args: tuple, kwargs: dict) -> None:
        """The lists and dicts that the block made for the call are appended to `held`."""
        self._recorder, self._held = recorder, held
        self._slots = {id(value): slot for slot, value in enumerate(held)}
        self.made: list[Collection] = []
        self.tensors: list[Tensor] = []
        function = self._refer(function) if type(function) is Unread else function
        self.encoded = function, self._refer(args), Collection(dict, self._refer(tuple(kwargs.items())))

    def _refer(self, value: Any) -> Any:
        kind = type(value)
        if kind is Unread and source_of(value) is None:
            use(value, id)
        if kind is Tensor:
            self.tensors.append(value)
        if kind is tuple:
            return tuple(map(self._refer, value))
        is_plain_slice = kind is slice and PLAIN.issuperset(map(type, (value.start, value.stop, value.step)))
        if kind in PLAIN or kind in (Part, type(...)) or is_plain_slice or issubclass(kind, enum.Enum | type):
            return self._recorder.device if kind is torch.device and value.type == "meta" else value
        if id(value) not in self._slots:
            if kind not in (list, dict):
                return self._recorder.part(value)
            self.made.append(Collection(kind, self._refer(tuple(value.items() if kind is dict else value))))
            self._slots[id(value)] = len(self._held)
            self._held.append(value)
        return Given(self._slots[id(value)])


class Recorder(Tracer):
    """Records one piece of one call."""

    def __init__(self, host: Host, vocabulary: Vocabulary, device: torch.device, guesses: list[int]) -> None:
        """`guesses` says for each leaf which of its two guesses to take, and grows if there are more leaves."""
        super().__init__(host, vocabulary, device)
        self.device, self.guesses = device, guesses
        self.leaves_met = 0
        self._recording: Recording | None = None

    def record(self, tree: Tree, modules: tuple[nn.Module, ...], method: str, starts: Sequence[Start]) -> Recording:
        """The piece that follows the last of `starts`."""
        self._starts, known = starts, len(self._vocabulary)
        graph = self._trace(tree, modules, method, starts[0])
        if len(starts) == 1 and (self._stand_ins.learned or len(self._vocabulary) > known):
            raise VocabularyGrew
        self._raise_refusal()
        if self._recording is not None:
            return self._recording
        if graph is None or self.leaves_met != len(starts) - 1:
            raise Unsupported(_ANOTHER_WAY)
        return Recording(graph, None)

    def part(self, value: Any) -> Given | Part:
        """A leaf's argument that has no slot."""
        origin = self._stand_ins.origin(value)
        if origin is None:
            self._refuse(f"it hands another node's patch an object of the type {quoted(type(value).__name__)}")
        return origin

    def _is_weight(self, value: Any) -> bool:
        return any(value is tensor for tensor, _ in self._weights)

    def _with_a_slot(self, value: Any) -> Any:
        """A weight itself has none, since each piece fetches its own. A view of it has."""
        return self._stand_ins.track(value.detach()) if self._is_weight(value) else value

    def _call_leaf(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._unwatched():
            args = tuple(map(self._with_a_slot, args))
            kwargs = {name: self._with_a_slot(value) for name, value in kwargs.items()}
            if torch.is_autocast_enabled(self.device.type):
                self._refuse("it runs under autocast", Unsupported)
            self._require_unchanged()
            self.leaves_met += 1
            if self.leaves_met < len(self._starts):
                return self._resume(self._starts[self.leaves_met], function, args, kwargs)
            recording, call = self._end_piece(function, args, kwargs)
            self._recording = self._recording or recording
            if len(self._starts) > 1:
                raise Abort
            if self.leaves_met > len(self.guesses):
                self.guesses.append(0)
            is_second = self.guesses[self.leaves_met - 1]
            if not (is_second and function is call_method):
                return self._guesses(call, function, args, kwargs)[is_second]
        part, name, *rest = args  # a replaced method is likely to return what the part's own does
        shadow = self._shadows[part.index]
        return getattr(type(shadow), name)(shadow, *rest, **kwargs)

    def _argument_slot(self, value: Any) -> Given | None:
        """Where the piece was given a value that it holds; None if it computed it."""
        if type(value) is Unread:
            return source_of(value)
        buffer = self._numbers.get(storage_id(value))
        if buffer not in self._inputs:
            return None
        given = self._buffers[buffer]
        layout = value.shape, value.stride(), value.storage_offset(), value.dtype
        return Given(self._inputs[buffer]) if layout == (given.shape, given.stride, 0, given.dtype) else None

    def _end_piece(self, function: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Recording, _Call]:
        self._fetched.clear()
        tracked, objects = self._stand_ins.tracked, self._stand_ins.objects
        alive = {id(value): (index, value) for index, find in enumerate(tracked) if (value := find()) is not None}
        sources = [(index, value, self._argument_slot(value)) for index, value in alive.values()]
        computed = [entry for entry in sources if entry[2] is None and self._is_computed(entry[1])]
        passed = [entry for entry in sources if entry[2] is not None]
        graph = self._graph(tuple(self._view(value) for _, value, _ in computed))

        held = [*(value for _, value, _ in (*computed, *passed)), *objects.values()]
        call = _Call(self, held, function, args, kwargs)
        containers = set(map(id, self._stand_ins.containers))
        changeable = (slot for slot, x in enumerate(held) if type(x) in (Tensor, list, dict) or id(x) in containers)
        leaf = Leaf(
            passed=(*(source for _, _, source in passed if source), *map(Given, objects)),
            made=tuple(call.made),
            call=call.encoded,
            changeable=tuple(changeable),
            tracked=tuple(index for index, _, _ in (*computed, *passed)),
            position=len(tracked),
        )
        return Recording(graph, leaf), call

    def _is_computed(self, value: Any) -> bool:
        return type(value) is Tensor and storage_id(value) in self._numbers and not self._is_weight(value)

    def _resume(self, start: Start, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Start the next graph. The stand-ins that the block holds become its inputs, in place."""
        tracked, leaf = self._stand_ins.tracked, start.after
        if leaf is None or len(tracked) != leaf.position:
            self._refuse(_ANOTHER_WAY)
        held = [*(tracked[index]() for index in leaf.tracked), *self._stand_ins.objects.values()]
        if _Call(self, held, function, args, kwargs).encoded != leaf.call:
            self._refuse(_ANOTHER_WAY)
        self._start_graph()
        result, variables = self._stand_ins.resume(held, start.key, self.device)
        self._adopt_weights()
        self._set_variables(start.variables, variables)
        self._set_leaves(start.leaves)
        self._first_state = self._state()
        return result

    def _guesses(self, call: _Call, function: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Two guesses at a leaf's result, by the form of its call. One is a tensor like its first.

        That comes second where a block might take it for the other, as it would unpack a batch of three.
        """
        tensor: Any = {}
        if call.tensors:
            self._result(tensor := call.tensors[0].new_empty(call.tensors[0].shape))
        if args and type(args[0]) is dict:
            return args[0], tensor
        if len(args) > 2 and function is not call_method:
            if type(args[-1]) is dict:
                return args[:-1], tensor  # its arguments without the options
            if dict in map(type, kwargs.values()):
                return {}, tensor  # no changes
        return tensor, {}


def next_guesses(guesses: list[int]) -> list[int]:
    """The guesses to try after these have failed, the last leaf's first. Empty if there are no more."""
    while guesses and guesses[-1]:
        guesses = guesses[:-1]
    return guesses and [*guesses[:-1], 1]
