"""Reading the workflow that is running. Outside a run, as in a script, there is none."""

import functools
import hashlib
import json
from collections.abc import Iterator
from typing import Any

from comfy_execution.graph_utils import is_link
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context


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


def current_signature() -> str:
    """A digest of the running node's inputs and of all that leads to them. Like ComfyUI's cache, it ignores ids."""
    context, prompt = get_executing_context(), get_progress_state().dynprompt

    @functools.cache
    def signature(node_id: str) -> str:
        if not prompt.has_node(node_id):
            return ""
        node = prompt.get_node(node_id)
        inputs = {
            name: [signature(value[0]), value[1]] if is_link(value) else value for name, value in node["inputs"].items()
        }
        text = json.dumps([node["class_type"], inputs], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()

    return signature(context.node_id) if context else ""
