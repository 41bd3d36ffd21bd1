"""Deciding, at each call of a block, between a plan and the block's own code."""

import operator
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import nn

from ..errors import first_line, is_out_of_memory, quoted
from ..fallback import Failures
from ..kernels.allocation import lasting_allocations
from .check import agrees
from .graph import Failed, Graph, Unsupported
from .host import Host
from .run.plan import Plan
from .shortening import cuts
from .trace.arguments import Arguments, Vocabulary
from .trace.record import Recorder, VocabularyGrew
from .trace.shadow import Tree

_MOST_CALLS = 1024
_MOST_PLANS = 48
_SHARES_MEMORY = "it writes to an argument that shares its memory with another"


class _Definitions:
    """The functions, methods and settings that recorded code names. If one is replaced, the recordings are void."""

    def __init__(self) -> None:
        self._found: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._seen: set[Hashable] = set()
        self._owners: tuple[Any, ...] = ()
        self._names: tuple[str, ...] = ()
        self._values: tuple[Any, ...] = ()

    def _look_up(self, owner: Any, names: Iterable[str], visited: set[int]) -> None:
        visited.add(id(owner))
        for name in names:
            value = vars(owner).get(name) if isinstance(owner, ModuleType) else getattr(owner, name, None)
            if value is not None and value is getattr(owner, name):  # a class method is bound afresh each time
                self._found.setdefault((id(owner), name), (owner, name, value))
                if isinstance(value, ModuleType) and id(value) not in visited:
                    self._look_up(value, names, visited)

    def add(self, code: dict[CodeType, str], classes: Iterable[type]) -> None:
        for function in code.keys() - self._seen:
            self._look_up(sys.modules[code[function]], function.co_names, set())
        names = frozenset(name for function in code for name in function.co_names) | {"forward"}
        kinds = {(kind, names) for kind in classes}
        for kind, _ in kinds - self._seen:
            self._look_up(kind, names, set())
        self._seen.update(code, kinds)
        if len(self._found) > len(self._names):
            self._owners, self._names, self._values = zip(*self._found.values(), strict=True)

    def unchanged(self) -> bool:
        try:
            return all(map(operator.is_, map(getattr, self._owners, self._names), self._values))
        except AttributeError:
            return False


def _share_memory(plan: Plan, values: list[Any]) -> bool:
    """Whether an argument that the block writes to shares its storage with another, which a plan does not expect."""
    storages = [values[slot].untyped_storage().data_ptr() for _, slot in plan.graph.inputs]
    written = (values[slot] for slot in plan.changed_slots)
    return any(x.numel() and storages.count(x.untyped_storage().data_ptr()) > 1 for x in written)


class Fuser:
    """Keeps the recordings, plans and verdicts of every block that it has seen. It holds no tensor and no model."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._vocabularies: dict[type, Vocabulary] = defaultdict(Vocabulary)  # by class of block
        self._plans: dict[Graph, Plan] = {}
        self._verdicts: dict[tuple, bool] = {}
        self._failures = Failures(self._forget_refusals)  # of checks, by their verdict's key, and of calls
        self._agreed: set[tuple] = set()
        self._is_shortening = False
        self._forget_recordings()

    def _forget_recordings(self) -> None:
        self._definitions = _Definitions()
        self._trees: weakref.WeakKeyDictionary[nn.Module, tuple[Tree, int]] = weakref.WeakKeyDictionary()
        self._signatures: dict[Hashable, int] = {}
        self._calls: dict[Hashable, Plan | str] = {}

    def _forget_refusals(self) -> None:
        self._calls = {key: plan for key, plan in self._calls.items() if isinstance(plan, Plan)}

    def _tree(self, block: nn.Module, vocabulary: Vocabulary) -> tuple[Tree, int]:
        """The block's tree, and a number for its signature."""
        known = self._trees.get(block)
        if known is None or not known[0].is_current(block, vocabulary):
            tree = Tree(block, vocabulary, self._host)
            known = self._trees[block] = tree, self._signatures.setdefault(tree.signature, len(self._signatures))
        return known

    def prepare(self, block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[Plan, Callable[[], Any]]:
        """The plan for a call of a block, and a function that runs it. Raises `Unsupported` if there is none."""
        if not torch.is_inference_mode_enabled() or torch.compiler.is_compiling():
            raise Unsupported("the model is being trained or compiled")
        if torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks:
            raise Unsupported("another node has hooked every module")
        if not self._definitions.unchanged() or len(self._calls) >= _MOST_CALLS:
            self._forget_recordings()
        vocabulary = self._vocabularies[type(block)]
        tree, signature = self._tree(block, vocabulary)
        modules = (block, *tree.descendants)
        if tree.patched:
            raise Unsupported(f"another node has patched or hooked its {quoted(tree.patched)}")
        variables = tuple([vars(modules[index]).get(name) for index, name in tree.variables])
        arguments = Arguments((args, tuple(kwargs.items()), variables), vocabulary, self._host.package, tree.numbers)
        key = (signature, arguments.key, torch.is_autocast_enabled())
        plan = self._calls.get(key)
        if plan is None:
            try:
                plan = self._plan(tree, modules, arguments)
                self._check_shortened(plan, block, args, kwargs)
                self._check(plan, tree, modules, arguments.values, args, kwargs)
            except VocabularyGrew:
                plan = None
            except Unsupported as reason:
                if self._is_shortening:  # it says nothing about a real call of that length
                    raise
                plan = str(reason)
                if isinstance(reason, Failed):
                    self._failures.add((signature, plan), plan)
            if plan is None:
                return self.prepare(block, args, kwargs)
            self._calls[key] = plan
        if isinstance(plan, str):
            raise Unsupported(plan)
        if plan.changed_slots and _share_memory(plan, arguments.values):
            raise Unsupported(_SHARES_MEMORY)
        return plan, lambda: plan.run(self._host, modules, tree.smoothing, arguments.values)

    def _plan(self, tree: Tree, modules: tuple[nn.Module, ...], arguments: Arguments) -> Plan:
        """Record this call, and rewrite the recording unless an equal one has been."""
        tensors = [value for value in arguments.values if isinstance(value, torch.Tensor)]
        if not tensors:
            raise Unsupported("it is given no tensor")
        device = max(tensors, key=torch.Tensor.numel).device
        recorder = Recorder(self._host, self._vocabularies[type(modules[0])], device)
        try:
            graph = recorder.record(tree, modules, arguments)
        finally:
            self._definitions.add(recorder.code, map(type, (*modules, *arguments.values)))
        if any(arguments.values[slot].device != graph.device for _, slot in graph.inputs):
            raise Unsupported("its arguments are on several devices")
        if graph not in self._plans:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
                self._calls.clear()
            try:
                self._plans[graph] = Plan(graph)
            except Exception as error:  # a fault of ours, on a graph that we have not met, must cost only speed
                raise Failed(f"its recording cannot be rewritten ({first_line(error)})") from error
        return self._plans[graph]

    def _check_shortened(self, plan: Plan, block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        """The unfused block may not fit at full length. A shorter call of the same structure settles the verdict."""
        if plan.tokens is None or not plan.needs_chunks() or self._is_shortening:
            return
        self._is_shortening = True
        try:
            for cut in cuts(plan):
                try:
                    with lasting_allocations():
                        structure = self.prepare(block, cut.of(args), cut.of_keywords(kwargs))[0].structure
                except Unsupported:  # the cut may be at fault
                    continue
                if structure == plan.structure:
                    break
        finally:
            self._is_shortening = False

    def _check(
        self, plan: Plan, tree: Tree, modules: tuple[nn.Module, ...], values: list[Any], args: tuple, kwargs: Any
    ) -> None:
        """Raise if a plan must not be used, from running it beside the block. Plans of one structure share a verdict.

        A plan that agreed in one format is only compiled for another: the rewriting is the same for all, and
        `runtime/check.py` checks each format's kernels.
        """
        block, weights = modules[0], [self._host.stored_weight(modules[index]) for index in tree.quantized]
        rewriting = (type(block), plan.structure, tuple(weight and weight.shape for weight in weights))
        key: tuple = (rewriting, tuple(weight and weight.format for weight in weights))
        if key in self._failures:
            raise Unsupported(self._failures[key])
        if key not in self._verdicts:
            if _share_memory(plan, values):
                raise Failed(_SHARES_MEMORY)
            try:
                with lasting_allocations(), self._host.without_side_effects(modules, values):
                    plan.precompile(self._host, modules)
                    self._verdicts[key] = rewriting in self._agreed or agrees(
                        plan,
                        values,
                        lambda: type(block).forward(block, *args, **kwargs),
                        lambda: plan.run(self._host, modules, tree.smoothing, values),
                    )
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                reason = str(error) if isinstance(error, Failed) else f"its fused form failed ({first_line(error)})"
                if not self._is_shortening:
                    self._failures.add(key, reason)
                raise Unsupported(reason) from error
        if not self._verdicts[key]:
            raise Unsupported("its fused result differs from ComfyUI's")
        self._agreed.add(rewriting)
