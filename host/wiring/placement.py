"""Where Octavo's nodes belong in a prompt. The setting and the command "Accelerate this workflow" both ask here."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..workflow import Prompt
from .flow import Flow
from .graph import Graph, Node, Outlet, Use
from .parts import MODEL, PARTS, Choice, Part
from .roles import QUANTIZERS, Role


class Insertion(NamedTuple):
    """A new node, which takes `source` and feeds some of the inputs that had it."""

    part: Part
    choice: Choice
    source: Outlet
    readers: list[Use]  # those that lead to a node that gains
    followers: list[Use]  # those that do not mind. They come along, or ComfyUI would hold two models.


class Placement(NamedTuple):
    insertions: list[Insertion]
    lines: list[str]  # for the user, about each loader


class _Placer:
    """Places the nodes for one part."""

    def __init__(self, graph: Graph, part: Part) -> None:
        self.part, self.flow = part, Flow(graph, part.type, part.role)
        self._switches = self._loader_switches()

    def _loader_switches(self) -> set[str]:
        """The switches that are worked by muting all loaders but one. Our node would fail behind a muted loader, so it
        goes after the switch. Not if a node of ours is before the switch, as its sides then need other settings.
        """
        flow = self.flow
        ours = [node for node in flow.graph.nodes.values() if node.is_ours]
        after_ours = {use.node for node in ours for use in flow.follow(flow.next_uses(node))}
        optional: dict[str, set[str]] = defaultdict(set)
        for use in flow.follow(use for source in flow.sources() for use in flow.graph.uses_of(source)):
            if flow.role(use) is Role.INDIFFERENT and use.input not in flow.node(use).schema.required:
                optional[use.node].add(use.input)
        return {node for node, inputs in optional.items() if len(inputs) > 1} - after_ours

    def _is_accelerator(self, use: Use) -> bool:
        return self.flow.node(use).kind == self.part.kind

    def _is_end(self, use: Use) -> bool:
        """What comes after it is accelerated already, or its author has switched Octavo off there."""
        node = self.flow.node(use)
        return self._is_accelerator(use) or (node.kind in QUANTIZERS and not node.is_on)

    def _gains(self, use: Use) -> bool:
        return self.flow.role(use) is Role.RUNS and self.flow.node(use).is_on

    def _leads_to_gain(self, use: Use) -> bool:
        return any(map(self._gains, self.flow.follow([use], self._is_end)))

    def _comes_first(self, use: Use) -> bool:
        """Whether our node must not go anywhere before it."""
        is_switch = use.node in self._switches and self._leads_to_gain(use)
        return self.flow.role(use) is Role.KEEPS or self._is_accelerator(use) or is_switch

    def insertions(self, outlet: Outlet, loader: Node, seen: set[Outlet]) -> Iterator[Insertion]:
        """At the earliest outlets from which some links lead to a gain, and to nothing that comes first."""
        if outlet in seen:
            return
        seen.add(outlet)
        flow, uses = self.flow, self.flow.graph.uses_of(outlet)
        bare = [use for use in uses if flow.is_bare(outlet, use) and flow.node(outlet).is_on]
        free = [use for use in bare if not any(map(self._comes_first, flow.follow([use])))]
        readers = [use for use in free if self._leads_to_gain(use)]
        if readers and (choice := self.part.choose(flow, outlet, loader)):
            yield Insertion(self.part, choice, outlet, readers, [use for use in free if use not in readers])
        for use in uses:
            if use not in free and flow.role(use) is not Role.RUNS and self._leads_to_gain(use):
                for later in flow.outlets_of(flow.node(use)):
                    yield from self.insertions(later, loader, seen)

    def _name(self, use: Use) -> str:
        node = self.flow.node(use)
        if node.schema.definition is None:
            return f"{node.title} (missing here)"
        return f"{node.title}'s stock_model" if use.input == "stock_model" else node.title

    def _names(self, uses: list[Use]) -> str:
        return ", ".join(dict.fromkeys(map(self._name, uses)))

    def words(self, source: Outlet, insertions: list[Insertion]) -> Iterator[str]:
        """What was done for one loader's output. Of a VAE or a text encoder, only what was added is worth saying."""
        flow = self.flow
        for each in insertions:
            where = "" if each.source == source else f"after {flow.node(each.source).title}"
            yield " ".join(filter(None, ("added", self.part.name, where, each.choice.words)))
        if self.part is not MODEL:
            return
        moved = {use for each in insertions for use in (*each.readers, *each.followers)}
        reached = flow.follow(flow.graph.uses_of(source), lambda use: use in moved or self._is_end(use))
        reached = [use for use in reached if use not in moved]
        ends = [use for use in reached if self._is_end(use) and any(map(self._gains, flow.follow([use])))]
        for node in map(flow.node, filter(self._is_end, flow.follow(ends))):
            yield self.part.judge(flow, node) if node.is_on else f"its {node.title} node is switched off"
        running = [use for use in reached if flow.node(use).is_on and flow.node(use).kind not in QUANTIZERS]
        left = [use for use in running if flow.role(use) is not Role.INDIFFERENT]
        if not insertions and not ends:
            yield f"left alone, as {self._why_left(source, left)}"
        elif left:
            yield f"it goes to {self._names(left)} as before"

    def _why_left(self, source: Outlet, left: list[Use]) -> str:
        flow = self.flow
        everything = flow.follow(flow.graph.uses_of(source))
        keepers = [use for use in left if flow.role(use) is Role.KEEPS]
        if not flow.node(source).is_on:
            return "its loader is switched off"
        if any(map(self._gains, everything)):
            return f"no place before its sampler spares {self._names(keepers) or 'its other readers'}"
        if any(flow.role(use) is Role.RUNS for use in everything):
            return "its sampler is switched off"
        return f"it goes to {self._names(keepers)} and to no sampler" if keepers else "it reaches no sampler"


def place(prompt: Prompt) -> Placement:
    """The nodes that a prompt lacks. It is not changed."""
    graph = Graph(prompt)
    insertions: dict[tuple[str, Outlet], Insertion] = {}  # two loaders may share one, as after a merge
    words: dict[str, list[str]] = defaultdict(list)
    for part in PARTS:
        placer = _Placer(graph, part)
        for source in placer.flow.sources():
            loader = graph.nodes[source.node]
            found = list(placer.insertions(source, loader, set())) if loader.is_on else []
            insertions |= {(part.type, each.source): each for each in found}
            words[next(iter(loader.files), loader.title)] += placer.words(source, found)
    lines = [f"{label}: {'; '.join(dict.fromkeys(said))}." for label, said in words.items() if said]
    return Placement(list(insertions.values()), lines)
