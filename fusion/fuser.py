"""Deciding, at each call of a block, between a plan and the block's own code."""

import contextlib
import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..errors import OctavoError, first_line, quoted
from ..fallback import Failures
from ..kernels.allocation import lasting_allocations
from .dump import explain_plan, explain_refusal
from .graph import Attention, Collection, Failed, Graph, Leaf, Unavoidable, Unsupported
from .host import Host
from .run.piecewise import Piece, Pieces
from .run.plan import Plan
from .run.steps import Frame
from .shortening import Cut, cuts
from .trace.arguments import Arguments, Outcome, Vocabulary
from .trace.definitions import Definitions
from .trace.leaves import Recorder, Recording, VocabularyGrew, next_guesses
from .trace.shadow import Start, Tree, is_every_module_hooked
from .verdicts import SHARES_MEMORY, Verdicts

_MOST_CALLS = 4096
_USUAL_PLANS, _MOST_PLANS = 48, 1024
_MOST_OUTCOMES = 64  # of one leaf
_MOST_GUESSES = 24


class _Block(NamedTuple):
    """A block as it is now, and the method that is being called."""

    tree: Tree
    modules: tuple[nn.Module, ...]
    method: str


class _Refusal(NamedTuple):
    """An `Unsupported` as it is cached, without the traceback that holds a call's tensors."""

    kind: type[Unsupported]
    reason: str


def _variables(tree: Tree, modules: tuple[nn.Module, ...]) -> tuple:
    return tuple([vars(modules[index]).get(name) for index, name in tree.variables])


def _copies_its_options(graph: Graph) -> bool:
    """Whether attention gets a dict that the block made, from which a check cannot hide another node's attention."""
    calls = (op for op in graph.ops if isinstance(op.target, Attention))
    given = (value for op in calls for value in (*op.args, *dict(op.kwargs).values()))
    return any(isinstance(value, Collection) and value.kind is dict and value.items for value in given)


def _patches_in(values: list[Any]) -> list[Any]:
    """What tells the callables among a block's arguments apart, and is the same when their node runs again."""
    return [getattr(value, "__code__", None) or type(value) for value in values if callable(value)]


class Fuser:
    """Keeps the recordings, plans and verdicts of every block that it has seen. It holds no tensor and no model."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._vocabularies: dict[type, Vocabulary] = defaultdict(Vocabulary)  # by class of block
        self._plans: dict[Graph, Plan] = {}
        self._room, self._dropped = _USUAL_PLANS, set[int]()  # see `_make_room`
        self._failures = Failures(self._forget_refusals)  # of calls, and of checks
        self._verdicts = Verdicts(host, self._failures)
        self._interrupted: dict[tuple[type, Hashable], str] = {}
        """Why a block could not be recorded after a leaf, by its class and each patch that it was given, or None."""
        self._is_shortening = False
        self._forget_recordings()

    def _forget_recordings(self) -> None:
        self._definitions = Definitions(self._host.forwards)
        self._trees: weakref.WeakKeyDictionary[nn.Module, tuple[Tree, int]] = weakref.WeakKeyDictionary()
        self._signatures: dict[Hashable, int] = {}
        self._calls: dict[Hashable, Plan | Piece | _Refusal] = {}

    def _forget_refusals(self) -> None:
        """Pieces go too, since each keeps the verdict on its plan."""
        self._calls = {key: plan for key, plan in self._calls.items() if isinstance(plan, Plan)}

    def _tree(self, block: nn.Module, vocabulary: Vocabulary) -> tuple[Tree, int]:
        """The block's tree, and a number for its signature."""
        known = self._trees.get(block)
        if known is None or not known[0].is_current(block, vocabulary):
            tree = Tree(block, vocabulary, self._host)
            known = self._trees[block] = tree, self._signatures.setdefault(tree.signature, len(self._signatures))
        return known

    def prepare(
        self, block: nn.Module, args: tuple, kwargs: dict[str, Any], method: str = "forward"
    ) -> tuple[Plan | Pieces, Callable[[], Any]]:
        """The plan for a call of a block, and a function that runs it. Raises `Unsupported` if there is none.

        For a block with leaves it is an empty list, to which the function adds each piece that it runs.
        """
        if not torch.is_inference_mode_enabled() or torch.compiler.is_compiling():
            raise Unsupported("the model is being trained or compiled")
        if is_every_module_hooked():
            raise Unsupported("another node has hooked every module")
        if not self._definitions.unchanged() or len(self._calls) >= _MOST_CALLS:
            self._forget_recordings()
        vocabulary = self._vocabularies[type(block)]
        tree, signature = self._tree(block, vocabulary)
        modules = (block, *tree.descendants)
        if tree.patched:
            raise Unsupported(f"another node has replaced its {quoted(tree.patched)}")
        given = args, tuple(kwargs.items()), _variables(tree, modules)
        arguments = Arguments(given, vocabulary, self._host.package, tree.numbers)
        key = (signature, method, arguments.key, torch.is_autocast_enabled())
        plan = self._calls.get(key)
        if plan is None:
            plan = self._new_call(_Block(tree, modules, method), arguments, args, kwargs)
            if plan is None:
                return self.prepare(block, args, kwargs, method)
            self._calls[key] = plan
        if isinstance(plan, Plan):
            if plan.shares_memory(arguments.values):
                raise Unsupported(SHARES_MEMORY)
            return plan, lambda: plan.run(self._host, modules, tree.smoothing, arguments.values)
        if isinstance(plan, _Refusal):
            raise plan.kind(plan.reason)
        for patch in (None, *_patches_in(arguments.values)) if self._interrupted else ():
            if reason := self._interrupted.get((type(block), patch)):
                raise Unsupported(reason)
        pieces = Pieces()
        return pieces, lambda: self._run_pieces(_Block(tree, modules, method), plan, arguments.values, pieces)

    def _new_call(
        self, block: _Block, arguments: Arguments, args: tuple, kwargs: dict[str, Any]
    ) -> Plan | Piece | _Refusal | None:
        """What to cache for a new kind of call. None if it must be described again.

        A closure that cannot be recorded, such as one that fills a cache, differs for every block and prompt. So its
        refusal stands for every call with a closure like it, until that is due to be tried again.
        """
        owner: type = type(block.modules[0])
        closures = arguments.closures()
        for closure in closures:
            if (owner, closure) in self._failures:
                raise Unavoidable(self._failures[owner, closure])
        try:
            return self._first_call(block, arguments, args, kwargs)
        except VocabularyGrew:
            return None
        except Unsupported as refusal:
            if self._is_shortening:  # it says nothing about a real call of that length
                raise
            kind, reason = type(refusal), str(refusal)
            explain_refusal(block.modules[0], reason)
            if kind is Failed:
                self._failures.add((owner, reason), reason)
            for code, types in closures:
                if code in refusal.stopped_in and kind is Unavoidable:
                    self._failures.add((owner, (code, types)), reason)
            return _Refusal(kind, reason)

    def _first_call(self, block: _Block, arguments: Arguments, args: tuple, kwargs: dict[str, Any]) -> Plan | Piece:
        """The checked plan for a new kind of call, or its first piece if it has leaves."""
        tensors = [value for value in arguments.values if isinstance(value, torch.Tensor)]
        if not tensors:
            raise Unsupported("it is given no tensor")
        starts = (Start(arguments.key, block.tree.variables, block.tree.leaves),)
        recording = self._record(block, max(tensors, key=torch.Tensor.numel).device, starts, arguments.values)
        if recording.leaf is not None:
            return self._piece(block, recording, starts, arguments.values)
        plan, root = self._plan(block, recording.graph), block.modules[0]
        for cut in self._cuts(plan):
            with self._shortening():
                short = self.prepare(root, cut.of(args), cut.of_keywords(kwargs), block.method)[0]
                if isinstance(short, Plan) and short.structure == plan.structure:
                    break
        unfused = functools.partial(getattr(type(root), block.method), root, *args, **kwargs)
        self._verdicts.require(block.tree, block.modules, plan, arguments.values, unfused, self._is_shortening)
        return plan

    def _record(self, block: _Block, device: torch.device, starts: Sequence[Start], values: list[Any]) -> Recording:
        """If the block fails on the guesses at its leaves' results, others are tried."""
        vocabulary, guesses, attempts = self._vocabularies[type(block.modules[0])], list[int](), itertools.count(1)
        while True:
            recorder = Recorder(self._host, vocabulary, device, guesses)
            try:
                return recorder.record(*block, starts)
            except Failed as error:
                if not guesses:
                    raise
                guesses = next_guesses(guesses[: recorder.leaves_met])
                if not guesses or next(attempts) == _MOST_GUESSES:  # the error is likely to be the guess's
                    raise Failed("it cannot be recorded past another node's patch") from error
            finally:
                self._definitions.add(recorder.code, map(type, (*block.modules, *values)))

    def _plan(self, block: _Block, graph: Graph) -> Plan:
        """Rewrite a recording, unless an equal one has been."""
        if graph not in self._plans:
            self._make_room(graph)
            try:
                self._plans[graph] = Plan(graph)
            except Exception as error:  # a fault of ours, on a graph that we have not met, must cost only speed
                raise Failed(f"its recording cannot be rewritten ({first_line(error)})") from error
            explain_plan(block.modules[0], graph)
        return self._plans[graph]

    def _make_room(self, graph: Graph) -> None:
        """A full cache is emptied. It grows by each plan that is then needed again, so that a step's plans fit."""
        if hash(graph) in self._dropped and self._room < _MOST_PLANS:
            self._room += 1
        if len(self._plans) >= self._room:
            self._dropped = set(map(hash, self._plans)).union(self._dropped if len(self._dropped) < _MOST_PLANS else ())
            self._plans.clear()
            self._calls.clear()

    # Blocks with leaves

    def _run_pieces(self, block: _Block, piece: Piece, values: list[Any], pieces: Pieces) -> Any:
        arguments = values
        while True:
            frame = Frame(self._host, block.modules, block.tree.smoothing, values, [])
            plan = piece.plan
            if isinstance(plan, Plan) and plan.shares_memory(values):
                plan = SHARES_MEMORY
            pieces.append(plan)
            runner = plan if isinstance(plan, Plan) else piece.as_recorded
            result = runner.run(self._host, block.modules, block.tree.smoothing, values)
            if piece.call is None:
                return result
            values = piece.call.held(frame, result)
            result = piece.call(frame)
            try:
                block, piece = self._follow(block, piece, piece.call.leaf, values, result)
            except Unsupported as reason:
                raise self._interruption(type(block.modules[0]), arguments, reason) from reason
            values, result = piece.needed(values), None

    def _follow(self, block: _Block, piece: Piece, leaf: Leaf, values: list[Any], result: Any) -> tuple[_Block, Piece]:
        """The piece after a leaf, which may have changed the block itself. What it returned is added to `values`."""
        root, device = block.modules[0], piece.graph.device
        vocabulary = self._vocabularies[type(root)]
        tree, signature = self._tree(root, vocabulary)
        if tree is not block.tree:
            block = _Block(tree, (root, *tree.descendants), block.method)
        outcome = Outcome(vocabulary, self._host.package, tree.numbers, device, values)
        key = signature, outcome.describe(leaf.changeable, result, _variables(tree, block.modules))
        known = piece.following if self._definitions.unchanged() else {}
        following = known.get(key)
        if following is None:
            if len(known) >= _MOST_OUTCOMES:
                known.clear()
            starts = (*piece.starts, Start(outcome.key, tree.variables, tree.leaves, leaf))
            words = len(vocabulary)
            following = self._next_piece(block, device, starts, values)
            if len(vocabulary) == words:  # or it has read something that the key lacks
                known[key] = following
        return block, following

    def _next_piece(self, block: _Block, device: torch.device, starts: tuple[Start, ...], values: list[Any]) -> Piece:
        if block.tree.patched:
            raise Unsupported(f"its {quoted(block.tree.patched)} is another one")
        return self._piece(block, self._record(block, device, starts, values), starts, values)

    def _interruption(self, kind: type, arguments: list[Any], reason: Unsupported) -> OctavoError:
        """Half of the block has run, so it cannot start again unfused. Its next call with these patches will."""
        why = f"after another node's patch {reason}"
        for patch in _patches_in(arguments) or [None]:
            self._interrupted[kind, patch] = why
        return OctavoError(
            f"A fused {kind.__name__} cannot go on, because {why}. Run again: such blocks will then run unfused."
        )

    def _piece(self, block: _Block, recording: Recording, starts: tuple[Start, ...], values: list[Any]) -> Piece:
        """A piece with its plan, if that passes the check."""
        piece = Piece(*recording, starts)
        try:
            if _copies_its_options(piece.graph):
                raise Unsupported("it gives attention a copy of its options")
            plan = self._plan(block, piece.graph)
            for cut in self._cuts(plan):
                with self._shortening():
                    short_starts = tuple(start._replace(key=cut.of_key(start.key)) for start in starts)
                    short = Piece(*self._record(block, piece.graph.device, short_starts, values), short_starts)
                    if self._plan(block, short.graph).structure == plan.structure:
                        self._check_piece(block, short, [cut.of(x) if type(x) is torch.Tensor else x for x in values])
                        break
            self._check_piece(block, piece, values)
        except Unsupported as reason:
            piece.plan = str(reason)
        else:
            piece.plan = plan
        return piece

    def _check_piece(self, block: _Block, piece: Piece, values: list[Any]) -> None:
        unfused = functools.partial(piece.as_recorded.run, self._host, block.modules, block.tree.smoothing, values)
        plan = self._plan(block, piece.graph)
        self._verdicts.require(block.tree, block.modules, plan, values, unfused, self._is_shortening, is_piece=True)

    # Checking a long call on a shorter one

    def _cuts(self, plan: Plan) -> list[Cut]:
        """The unfused block may not fit at full length. A shorter call of the same structure settles the verdict."""
        return cuts(plan) if plan.needs_chunks() and not self._is_shortening else []

    @contextlib.contextmanager
    def _shortening(self) -> Iterator[None]:
        """What goes wrong inside may be the cut's fault, and is not held against the block."""
        self._is_shortening = True
        try:
            with contextlib.suppress(Unsupported, VocabularyGrew), lasting_allocations():
                yield
        finally:
            self._is_shortening = False
