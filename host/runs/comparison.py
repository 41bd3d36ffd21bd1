"""The runs of the command "Compare with ComfyUI"."""

import uuid
from collections.abc import Collection
from typing import NamedTuple

from ...errors import OctavoError
from ..files.stock_loaders import LOADERS
from ..wiring.graph import Graph
from ..wiring.placement import place
from ..wiring.removal import PASS_THROUGH, stock_prompt, why_loader_stays
from ..workflow import Prompt
from .ledger import RERUN
from .stages import MODEL_STAGES, stage_of


class Queued(NamedTuple):
    prompt: Prompt
    accelerate: bool  # as the setting would


def _check(graph: Graph, stock: Graph) -> None:
    for node in graph.nodes.values():
        if getattr(node.schema.definition, "API_NODE", False):
            raise OctavoError(f"{node.title} is paid for at each run, and a comparison takes four. Bypass it first.")
        if node.kind in LOADERS and (why := why_loader_stays(node.kind, node.inputs)):
            raise OctavoError(f"This workflow does not run without {node.title}: {why}.")
    if not any(getattr(node.schema.definition, "OUTPUT_NODE", False) for node in stock.nodes.values()):
        raise OctavoError("Without Octavo's nodes this workflow has no output. Add one, such as Preview Image.")


def _uncached(prompt: Prompt, keys: Collection[str]) -> Prompt:
    mark = {RERUN: uuid.uuid4().hex}
    return {key: {**node, "inputs": node["inputs"] | mark} if key in keys else node for key, node in prompt.items()}


def comparison(prompt: Prompt, rerun: Collection[str] | None = None) -> list[Queued]:
    """Two runs without Octavo, then two with it. The first of each pair loads and compiles, and the second is timed.

    All have the prompt's own seeds. The nodes in `rerun` run each time; by default, all that run a model.
    """
    graph, stock = Graph(prompt), stock_prompt(prompt)
    _check(graph, Graph(stock))
    has_own_nodes = any(node.kind in PASS_THROUGH or node.kind in LOADERS for node in graph.nodes.values())
    if not has_own_nodes and not place(stock).insertions:
        raise OctavoError("This workflow has nothing that Octavo accelerates.")
    working = {key for key, node in graph.nodes.items() if stage_of(node) in MODEL_STAGES}
    keys = working.intersection(rerun or ()) or working
    sides = (Queued(stock, False), Queued(prompt, False) if has_own_nodes else Queued(stock, True))
    return [side._replace(prompt=_uncached(side.prompt, keys)) for side in sides for _ in range(2)]
