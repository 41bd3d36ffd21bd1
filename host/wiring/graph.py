"""A prompt, with what ComfyUI knows of each node's types. Subgraphs, reroutes and bypasses are gone from it already."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import nodes as comfy_nodes
from comfy_execution.graph_utils import is_link

from ..workflow import Prompt

OURS = "Octavo"
"""How the id of each of our node types starts."""

_MODEL_FILE = re.compile(r"\.(safetensors|sft|gguf|ckpt|pt|pth|bin)$", re.IGNORECASE)


class Outlet(NamedTuple):
    node: str
    slot: int


class Use(NamedTuple):
    """An input that has a link."""

    node: str
    input: str


@dataclass(frozen=True)
class Schema:
    """A node type. One that this server lacks has no inputs or outputs."""

    inputs: dict[str, str]  # types, by name
    required: frozenset[str]
    hidden: frozenset[str]  # types, such as PROMPT
    outputs: tuple[str, ...]
    definition: Any  # the class, or None


def _type_name(declared: object) -> str:
    """A plain string, since packs' wildcards are strings that equal any other."""
    return "".join(declared) if isinstance(declared, str) else "COMBO"


def _schema(kind: str) -> Schema:
    definition = comfy_nodes.NODE_CLASS_MAPPINGS.get(kind)
    if definition is None:
        return Schema({}, frozenset(), frozenset(), (), None)
    groups = definition.INPUT_TYPES()
    required, optional = groups.get("required", {}), groups.get("optional", {})
    inputs = {name: _type_name(entry[0]) for name, entry in (*required.items(), *optional.items()) if entry}
    hidden = (entry if isinstance(entry, str) else entry[0] for entry in groups.get("hidden", {}).values())
    outputs = tuple(map(_type_name, getattr(definition, "RETURN_TYPES", None) or ()))
    return Schema(inputs, frozenset(required), frozenset(map(_type_name, hidden)), outputs, definition)


@dataclass(frozen=True)
class Node:
    id: str
    kind: str
    title: str
    inputs: dict[str, Any]  # values and links
    schema: Schema
    is_on: bool
    """False for a muted or bypassed node. Only the menu command sends those, so that it can respect them."""

    @property
    def is_ours(self) -> bool:
        return self.kind.startswith(OURS)

    @property
    def files(self) -> list[str]:
        """The model files that it names."""
        return [value for value in self.inputs.values() if isinstance(value, str) and _MODEL_FILE.search(value)]

    def links(self) -> Iterator[tuple[str, Outlet]]:
        return ((name, Outlet(*value)) for name, value in self.inputs.items() if is_link(value))

    def takes(self, type: str) -> bool:
        """Whether an input of this type has a link."""
        return any(self.schema.inputs.get(name) == type for name, _ in self.links())

    def gives(self, *types: str) -> bool:
        return any(output in types for output in self.schema.outputs)


class Graph:
    def __init__(self, prompt: Prompt) -> None:
        schemas = {kind: _schema(kind) for kind in {entry.get("class_type", "") for entry in prompt.values()}}
        self.nodes: dict[str, Node] = {}
        self._uses: dict[Outlet, list[Use]] = defaultdict(list)
        for key, entry in prompt.items():
            kind, meta = entry.get("class_type", ""), entry.get("_meta") or {}
            title, is_on = str(meta.get("title") or kind), not meta.get("octavo_off")
            self.nodes[key] = Node(key, kind, title, entry.get("inputs", {}), schemas[kind], is_on)
            for name, outlet in self.nodes[key].links():
                self._uses[outlet].append(Use(key, name))

    def uses_of(self, outlet: Outlet) -> list[Use]:
        return self._uses.get(outlet, [])

    def readers_of(self, node: Node) -> list[Use]:
        """The uses of all its outputs."""
        return [use for slot in range(len(node.schema.outputs)) for use in self.uses_of(Outlet(node.id, slot))]

    def type_of(self, outlet: Outlet) -> str:
        return self.nodes[outlet.node].schema.outputs[outlet.slot]

    def ancestors(self, keys: Iterable[str]) -> set[str]:
        """These nodes, and all that lead to them."""
        found: set[str] = set()
        waiting = list(keys)
        while waiting:
            if (key := waiting.pop()) in self.nodes and key not in found:
                found.add(key)
                waiting += [outlet.node for _, outlet in self.nodes[key].links()]
        return found
