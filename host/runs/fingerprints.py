"""What a prompt does not show of a node's work, such as the contents of the file that it loads.

ComfyUI's cache knows that by the node's fingerprint, which `IS_CHANGED` or `fingerprint_inputs` gives.
"""

import math
from typing import Any

from comfy_api.latest import io

from ..wiring.graph import Node
from ..workflow import Prompt


def fingerprints(prompt: Prompt) -> dict[str, Any]:
    """By node. ComfyUI writes them into the prompt that it runs, unless it has no cache, but not into its history."""
    return {key: node["is_changed"] for key, node in prompt.items() if "is_changed" in node}


def _has_fingerprint(definition: type) -> bool:
    """ComfyUI's base classes have only a placeholder."""
    own_classes = set(definition.__mro__) - set(io.ComfyNode.__mro__)
    return any(name in vars(each) for each in own_classes for name in ("IS_CHANGED", "fingerprint_inputs"))


def _has_nan(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_has_nan, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and math.isnan(value)


def may_change_unseen(node: Node, fingerprint: Any) -> bool:
    """Whether a node could give something new under the same fingerprint. NaN asks ComfyUI to run it every time."""
    return _has_fingerprint(node.schema.definition) if fingerprint is None else _has_nan(fingerprint)
