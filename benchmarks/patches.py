"""Other nodes' patches inside a model's blocks, which ComfyUI and Octavo both get. Start ComfyUI first."""

import types
from typing import Any

from comfy_extras.nodes_nag import NAGuidance


def with_nag(model: Any) -> Any:
    """ComfyUI's Normalized Attention Guidance, with its defaults."""
    return NAGuidance.execute(model, 5.0, 0.5, 1.5)[0]


def with_replaced_attention(model: Any) -> Any:
    """Each block's `attn` gets another `forward`, as KJNodes gives H3's. It does the same work, out of our sight."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return type(self).forward(self, *args, **kwargs)

    clone = model.clone()
    for path, module in model.model.named_modules():
        if path.endswith(".attn"):
            clone.add_object_patch(f"{path}.forward", types.MethodType(forward, module))
    return clone
