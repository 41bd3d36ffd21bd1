"""The setting "Accelerate every workflow": adding our nodes to each prompt as it is queued."""

import json
from pathlib import Path
from typing import Any

import folder_paths

from ... import __version__
from ..workflow import Prompt
from .graph import OURS, Graph
from .placement import Insertion, place

SETTING = "Octavo.AccelerateEveryWorkflow"
KEY = "octavo"
"""Ours in a request's `extra_data`, in a workflow's `extra`, and in a picture's metadata."""

_SETTINGS_FILE = "comfy.settings.json"
_ID_MARK = ":octavo"
_folders: dict[str, Path] = {}  # by client id


def is_automatic(node_id: str | None) -> bool:
    """Whether the setting added the node with this id."""
    return _ID_MARK in (node_id or "")


def note_user(client_id: str, folder: Path) -> None:
    """A prompt handler is not told the user, whose settings are in `folder`. So each page says whose it is."""
    _folders[client_id] = folder


def _is_on(client_id: str) -> bool:
    folder = _folders.get(client_id) or Path(folder_paths.get_user_directory(), "default")
    try:
        return json.loads((folder / _SETTINGS_FILE).read_bytes()).get(SETTING) is True
    except (OSError, ValueError):  # ComfyUI too takes a missing or damaged file for the defaults
        return False


def _entry(value: Any, *path: str) -> Any:
    """From nested dicts that a client has sent, or None."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _has_our_nodes(workflow: Any) -> bool:
    """Unlike its prompt, a workflow also has those that are muted or bypassed."""
    graphs = [workflow, *(_entry(workflow, "definitions", "subgraphs") or [])]
    return any(str(_entry(node, "type")).startswith(OURS) for graph in graphs for node in _entry(graph, "nodes") or [])


def _is_wanted(request: dict[str, Any]) -> bool:
    """A request's own wish comes first, then its workflow's, then the setting."""
    wish = _entry(request, "extra_data", KEY, "accelerate")
    if isinstance(wish, bool):
        return wish
    workflow = _entry(request, "extra_data", "extra_pnginfo", "workflow")
    is_exempt = _entry(workflow, "extra", KEY, "exempt")
    return _is_on(str(request.get("client_id"))) and not is_exempt and not _has_our_nodes(workflow)


def _with_nodes(prompt: Prompt, insertions: list[Insertion]) -> Prompt:
    """A new node's id follows from its source's, so it is cached from one prompt to the next. The front end takes it
    for a node inside that source, and shows its progress there.
    """
    result = dict(prompt)
    for part, choice, source, readers, followers in insertions:
        key = f"{source.node}{_ID_MARK}_{part.input}_{source.slot}"
        inputs = {part.input: list(source), **choice.values}
        result[key] = {"class_type": part.kind, "inputs": inputs, "_meta": {"title": f"{part.name} (Octavo)"}}
        for node, input in (*readers, *followers):
            result[node] = {**result[node], "inputs": {**result[node]["inputs"], input: [key, 0]}}
    return result


def _reads_metadata_in_its_own_way(prompt: Prompt) -> bool:
    """Some packs' nodes take it that metadata, if there is any, has a workflow."""
    schemas = (node.schema for node in Graph(prompt).nodes.values() if "EXTRA_PNGINFO" in node.schema.hidden)
    modules = (getattr(schema.definition, "RELATIVE_PYTHON_MODULE", None) or "" for schema in schemas)
    return any(module.startswith("custom_nodes") for module in modules)


def _metadata(before: Prompt, after: Prompt) -> dict[str, Any]:
    """For saved files. ComfyUI writes the prompt that ran into a PNG, and then these, so readers find the user's."""
    added = {key: {name: after[key][name] for name in ("class_type", "inputs")} for key in after if key not in before}
    return {"prompt": before, KEY: {"version": __version__, "setting": "Accelerate every workflow", "nodes": added}}


def accelerated(request: dict[str, Any]) -> dict[str, Any]:
    """The body of a POST to /prompt, with our nodes if they are wanted. The one that came is never changed."""
    prompt, metadata = request.get("prompt"), _entry(request, "extra_data", "extra_pnginfo")
    if not isinstance(prompt, dict) or not _is_wanted(request):
        return request
    has_our_nodes = any(str(_entry(node, "class_type")).startswith(OURS) for node in prompt.values())
    if has_our_nodes or not (insertions := place(prompt).insertions):
        return request
    result, extra = _with_nodes(prompt, insertions), dict(request.get("extra_data") or {})
    if metadata or not _reads_metadata_in_its_own_way(prompt):
        extra["extra_pnginfo"] = {**(metadata or {}), **_metadata(prompt, result)}
    return {**request, "prompt": result, "extra_data": extra}
