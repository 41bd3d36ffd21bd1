"""Reading the workflow that is running. Outside a run, as in a script, there is none."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from comfy_execution.graph_utils import is_link
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

Prompt = dict[str, dict[str, Any]]
"""A workflow in API format."""


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from _texts(item)


def input_texts() -> set[str]:
    """Every text that a node is set to, such as a file's name. Some extensions hold theirs in nested dicts."""
    prompt = get_progress_state().dynprompt
    nodes = prompt.all_node_ids() if get_executing_context() else ()
    return {text for node in nodes for text in _texts(prompt.get_node(node)["inputs"])}


def signatures(entry_of: Callable[[str], dict[str, Any] | None]) -> Callable[[str], str]:
    """A function that gives a digest of a node's inputs and of all that leads to them. Like ComfyUI's cache, it ignores
    ids. `entry_of` gives a node as a prompt holds it.
    """

    @functools.cache
    def signature(node_id: str) -> str:
        if (node := entry_of(node_id)) is None:
            return ""
        inputs = {
            name: [signature(value[0]), value[1]] if is_link(value) else value for name, value in node["inputs"].items()
        }
        text = json.dumps([node["class_type"], inputs], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()

    return signature


def current_signature() -> str:
    """That of the running node."""
    context, prompt = get_executing_context(), get_progress_state().dynprompt
    signature = signatures(lambda node_id: prompt.get_node(node_id) if prompt.has_node(node_id) else None)
    return signature(context.node_id) if context else ""
