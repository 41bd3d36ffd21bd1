"""Following the models, the VAEs or the text encoders through a prompt."""

from collections.abc import Callable, Container, Iterable

from .graph import Graph, Node, Outlet, Use
from .roles import Role, is_broadcaster, is_wildcard, may_hold


class Flow:
    """`type` is "MODEL", "VAE" or "CLIP". `role` says what a node does with the one at an input."""

    def __init__(self, graph: Graph, type: str, role: Callable[[Node, str], Role]) -> None:
        self.graph, self.type, self._role = graph, type, role
        # A sampler that makes the picture which others are compared with must stay as it is.
        compared = (node for node in graph.nodes.values() if node.kind == "OctavoCompare")
        references = [outlet.node for node in compared for name, outlet in node.links() if name == "reference"]
        self._references = graph.ancestors(references) if type == "MODEL" else set()

    def node(self, place: Use | Outlet) -> Node:
        return self.graph.nodes[place.node]

    def role(self, use: Use) -> Role:
        role = self._role(self.node(use), use.input)
        return Role.KEEPS if role is Role.RUNS and use.node in self._references else role

    def outlets_of(self, node: Node) -> list[Outlet]:
        return [Outlet(node.id, slot) for slot, type in enumerate(node.schema.outputs) if may_hold(type, self.type)]

    def next_uses(self, node: Node) -> list[Use]:
        """The uses of what this node passes on."""
        if is_broadcaster(node):
            inputs = ((each, name) for each in self.graph.nodes.values() for name in each.schema.required)
            unlinked = ((each, name) for each, name in inputs if name not in each.inputs)
            return [Use(each.id, name) for each, name in unlinked if each.schema.inputs.get(name) == self.type]
        return [use for outlet in self.outlets_of(node) for use in self.graph.uses_of(outlet)]

    def follow(self, uses: Iterable[Use], stops_at: Callable[[Use], bool] = lambda _: False) -> list[Use]:
        """These uses and all that come after them, each once. Nothing comes after one that `stops_at` accepts."""
        found = list(uses)
        seen = set(found)
        for use in found:
            later = [] if stops_at(use) else [each for each in self.next_uses(self.node(use)) if each not in seen]
            found += later
            seen.update(later)
        return found

    def sources(self) -> list[Outlet]:
        """The connected outputs at which one starts. Not those that patch one, unpack it or switch between two."""
        makers = (node for node in self.graph.nodes.values() if not node.takes(self.type))
        outlets = [outlet for node in makers for outlet in self.outlets_of(node)]
        outlets = [outlet for outlet in outlets if self.graph.type_of(outlet) == self.type]
        reached = {use.node for use in self.follow(use for outlet in outlets for use in self.graph.uses_of(outlet))}
        return [outlet for outlet in outlets if outlet.node not in reached and self.graph.uses_of(outlet)]

    def is_bare(self, outlet: Outlet, use: Use) -> bool:
        """Whether a link certainly carries the thing itself, so that our node can go into it."""
        given, taken = self.graph.type_of(outlet), self.node(use).schema.inputs.get(use.input)
        return given == self.type or (is_wildcard(given) and taken == self.type)

    def before(self, node: Node, kinds: Container[str]) -> list[Node]:
        """The running nodes of these types from which it gets one. It may be among them itself."""
        candidates = (each for each in self.graph.nodes.values() if each.kind in kinds and each.is_on)
        return [each for each in candidates if each is node or self._leads_to(each, node)]

    def _leads_to(self, first: Node, second: Node) -> bool:
        return any(use.node == second.id for use in self.follow(self.next_uses(first)))
