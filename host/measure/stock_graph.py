"""The part of a running workflow that makes a model, as it would be without Octavo's nodes."""

from typing import Any

import nodes as comfy_nodes
from comfy_execution.graph_utils import GraphBuilder, is_link

from ...errors import OctavoError, quoted, warn_once
from ..files.stock_loaders import StockLoader, is_gguf_name, obstacles, stock_loader

_PASS_THROUGH = ("OctavoAccelerate", "OctavoQuantizeModel", "OctavoCalibrate")
_LOADERS = ("OctavoLoadDiffusionModel", "OctavoLoadCheckpoint")


def _check_stock_reads(loader: StockLoader, name: str) -> None:
    """Refuse a file that ComfyUI's loader cannot read, and warn of one that it reads only with some flags or values."""
    if is_gguf_name(name):
        if not loader.kind.endswith("GGUF") or loader.kind not in comfy_nodes.NODE_CLASS_MAPPINGS:
            raise OctavoError(
                f"ComfyUI cannot open {quoted(name)} by itself, so there is nothing to compare with. "
                "Connect another model to stock_model, or install ComfyUI-GGUF."
            )
        return
    found, remedy = obstacles(loader.folder, name), "Connect another model to stock_model."
    if found.unknown_layers:
        raise OctavoError(
            f"This ComfyUI cannot open the {found.unknown_layers} layers of {quoted(name)} by itself, so there is "
            f"nothing to compare with. {remedy}"
        )
    if found.certain:
        raise OctavoError(
            f"Only Octavo reads {quoted(name)}, so there is nothing to compare with: {found.certain}. {remedy}"
        )
    if found.possible:
        warn_once(
            f"ComfyUI alone may fail on {quoted(name)} or misread it: {found.possible}. "
            "If Benchmark fails or shows a great loss, connect another model to stock_model."
        )


def without_octavo(prompt: Any, link: list[Any], graph: GraphBuilder) -> list[Any]:
    """A link to the same model without Octavo. Nodes after ours, such as LoRA loaders, are copied into `graph`."""
    made: dict[tuple[str, int], list[Any]] = {}

    def stock(value: Any) -> Any:
        if not is_link(value):
            return value
        if tuple(value) not in made:
            made[value[0], value[1]] = rebuilt(*value)
        return made[value[0], value[1]]

    def rebuilt(node_id: str, output: int) -> list[Any]:
        node = prompt.get_node(node_id)
        kind, inputs = node["class_type"], node["inputs"]
        if kind in _PASS_THROUGH:
            return stock(inputs["model"])
        if kind in _LOADERS and output == 0:
            loader = stock_loader(kind, inputs)
            for name in loader.files.values():
                _check_stock_reads(loader, str(inputs[name]))
            return graph.node(loader.kind, node_id, **loader.inputs(inputs)).out(0)
        changed = {name: stock(value) for name, value in inputs.items()}
        if changed == inputs:
            return [node_id, output]
        copy = graph.node(kind, node_id)
        copy.inputs.update(changed)
        return copy.out(output)

    return stock(link)
