"""What a prompt does not show of a node's work, such as the contents of the file that it loads.

ComfyUI's cache knows that by the node's fingerprint, which `IS_CHANGED` or `fingerprint_inputs` gives.
"""

import math
from typing import Any

from comfy_api.latest import io

from ..wiring.graph import Node
from ..workflow import Prompt


def fingerprints(running: Prompt) -> dict[str, Any]:
    """By node. ComfyUI writes them into the prompt that it runs, unless it has no cache. Its history has none."""
    return {key: node["is_changed"] for key, node in running.items() if "is_changed" in node}


def _has_fingerprint(definition: type) -> bool:
    """ComfyUI's base classes have only a placeholder."""
    own_classes = set(definition.__mro__) - set(io.ComfyNode.__mro__)
    return any(name in vars(each) for each in own_classes for name in ("IS_CHANGED", "fingerprint_inputs"))


def may_change_unseen(node: Node, fingerprint: Any) -> bool:
    """Whether a node could give something new under the same fingerprint. NaN asks ComfyUI to run it every time."""
    if fingerprint is None:
        return _has_fingerprint(node.schema.definition)
    values = fingerprint if isinstance(fingerprint, list) else [fingerprint]
    return any(isinstance(value, float) and math.isnan(value) for value in values)
