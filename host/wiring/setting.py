"""The setting "Accelerate every workflow": adding our nodes to each prompt as it is queued."""

import itertools
import json
from pathlib import Path
from typing import Any

import folder_paths

from ... import __version__
from ..workflow import Prompt, signatures
from .graph import OURS, Graph
from .placement import Insertion, place
from .removal import stock_prompt

SETTING = "Octavo.AccelerateEveryWorkflow"
KEY = "octavo"
"""Ours in a request's `extra_data` and in a workflow's `extra`."""
RUN = "octavo_run"
"""Ours in a picture's metadata. ComfyUI writes it into saved models too, where "octavo" marks a file in our format."""

_SETTINGS_FILE = "comfy.settings.json"
_ID_MARK = "octavo_added_"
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


def _wish(request: dict[str, Any]) -> Any:
    return _entry(request, "extra_data", KEY, "accelerate")


def _is_wanted(request: dict[str, Any]) -> bool:
    """A request's own wish comes first, then its workflow's, then the setting."""
    if isinstance(wish := _wish(request), bool):
        return wish
    workflow = _entry(request, "extra_data", "extra_pnginfo", "workflow")
    is_exempt = _entry(workflow, "extra", KEY, "exempt")
    return _is_on(str(request.get("client_id"))) and not is_exempt and not _has_our_nodes(workflow)


def _with_nodes(prompt: Prompt, insertions: list[Insertion]) -> Prompt:
    """ComfyUI caches our nodes by their ids as well. So an id follows from the source's inputs, never from the user's
    ids, which some clients change with every prompt.
    """
    result, signature = dict(prompt), signatures(prompt.get)
    for part, choice, source, readers, followers in insertions:
        keys = (f"{_ID_MARK}{part.input}_{signature(source.node)[:8]}_{number}" for number in itertools.count())
        key = next(key for key in keys if key not in result)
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
    return {"prompt": before, RUN: {"version": __version__, "setting": "Accelerate every workflow", "nodes": added}}


def _with_prompt(request: dict[str, Any], before: Prompt, after: Prompt) -> dict[str, Any]:
    """The request to run `after`, which is `before` with the nodes that the setting adds, if any."""
    extra = dict(request.get("extra_data") or {})
    metadata = extra.pop("extra_pnginfo", None) or {}
    if RUN in metadata:  # of an earlier run
        metadata = {name: value for name, value in metadata.items() if name not in ("prompt", RUN)}
    if after is not before and (metadata or not _reads_metadata_in_its_own_way(before)):
        metadata = metadata | _metadata(before, after)
    return {**request, "prompt": after, "extra_data": extra | ({"extra_pnginfo": metadata} if metadata else {})}


def accelerated(request: dict[str, Any]) -> dict[str, Any]:
    """The body of a POST to /prompt, with our nodes if they are wanted. The one that came is never changed.

    A prompt from the history has them already. It keeps them unless the request says otherwise.
    """
    prompt, metadata = request.get("prompt"), _entry(request, "extra_data", "extra_pnginfo")
    if not isinstance(prompt, dict):
        return request
    ours = [key for key, node in prompt.items() if str(_entry(node, "class_type")).startswith(OURS)]
    if ours and all(map(is_automatic, ours)) and not _has_our_nodes(_entry(metadata, "workflow")):
        before = stock_prompt(prompt)
        return _with_prompt(request, before, before if _wish(request) is False else prompt)
    if not ours and _is_wanted(request) and (insertions := place(prompt).insertions):
        return _with_prompt(request, prompt, _with_nodes(prompt, insertions))
    return _with_prompt(request, prompt, prompt) if _entry(metadata, RUN) else request
