"""What takes the place of each of Octavo's nodes, and a prompt without them."""

from typing import Any

import nodes as comfy_nodes
from comfy_execution.graph_utils import is_link

from ...errors import OctavoError, quoted
from ..files.stock_loaders import LOADERS, is_gguf_name, obstacles, stock_loader
from ..workflow import Prompt
from .graph import OURS
from .parts import PARTS

PASS_THROUGH = {part.kind: part.input for part in PARTS}
"""The nodes whose first output can be replaced by an input, with that input's name."""
PASS_THROUGH |= {"OctavoQuantizeModel": "model", "OctavoCalibrate": "model", "OctavoQuantizeCLIP": "clip"}


def _why_only_ours_reads(folder: str, name: str) -> str | None:
    try:
        found = obstacles(folder, name)
    except OctavoError as error:
        return str(error).rstrip(".")
    if found.unknown_layers:
        return f"this ComfyUI cannot open the {found.unknown_layers} layers of {quoted(name)}"
    problem = found.certain or found.possible
    return problem and f"ComfyUI's loader may fail on {quoted(name)} or misread it: {problem}"


def why_loader_stays(kind: str, inputs: dict[str, Any]) -> str | None:
    """Why ComfyUI's loader cannot take the place of one of ours."""
    loader = stock_loader(kind, inputs)
    for name in map(inputs.get, loader.files.values()):
        if not isinstance(name, str):
            return "another node names its file, which therefore cannot be checked"
        if is_gguf_name(name):
            if not loader.kind.endswith("GGUF") or loader.kind not in comfy_nodes.NODE_CLASS_MAPPINGS:
                return f"no other loader here opens {quoted(name)}"
        elif why := _why_only_ours_reads(loader.folder, name):
            return why
    return None


def _step(kind: str, inputs: dict[str, Any]) -> dict[str, Any]:
    if kind in PASS_THROUGH:
        return {"action": "bridge", "input": PASS_THROUGH[kind]}
    if kind not in LOADERS:
        return {"action": "delete"}
    if why := why_loader_stays(kind, inputs):
        return {"action": "keep", "why": why}
    loader = stock_loader(kind, inputs)
    return {"action": "replace", "type": loader.kind, "renames": loader.renames, "values": loader.values or {}}


def removal(prompt: Prompt) -> dict[str, dict[str, Any]]:
    """By the id of each of our nodes, what web/remove.js is to do with it."""
    ours = {key: node for key, node in prompt.items() if node.get("class_type", "").startswith(OURS)}
    return {key: _step(node["class_type"], node["inputs"]) for key, node in ours.items()}


def stock_prompt(prompt: Prompt) -> Prompt:
    """The prompt with ComfyUI's loaders, and without our other nodes and those that need a result of theirs.

    Every node keeps its id. Whether ComfyUI reads the files is not checked.
    """

    def bridged(value: Any) -> Any:
        for _ in prompt:  # a limit, since a prompt may have a cycle
            node = prompt.get(value[0], {}) if is_link(value) and value[1] == 0 else {}
            if node.get("class_type") not in PASS_THROUGH:
                break
            value = node["inputs"].get(PASS_THROUGH[node["class_type"]])
        return value

    result = {}
    for key, node in prompt.items():
        kind, inputs = node.get("class_type", ""), {name: bridged(value) for name, value in node["inputs"].items()}
        if kind in LOADERS:
            loader = stock_loader(kind, inputs)
            result[key] = {"class_type": loader.kind, "inputs": loader.inputs(inputs)}
        elif not kind.startswith(OURS):
            result[key] = {**node, "inputs": inputs}

    def is_cut_off(node: dict[str, Any]) -> bool:
        return any(is_link(value) and value[0] not in result for value in node["inputs"].values())

    while cut_off := [key for key, node in result.items() if is_cut_off(node)]:
        for key in cut_off:
            del result[key]
    return result
