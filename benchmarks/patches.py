"""Patches inside blocks: cuDNN's attention for ComfyUI, and other nodes' for both sides. Start ComfyUI first."""

import types
from typing import Any

import torch
from comfy_extras.nodes_nag import NAGuidance


def with_cudnn(model: Any) -> Any:
    """Every attention call without a mask goes to cuDNN, by an override that owes nothing to Octavo's."""

    def cudnn(host: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        options = dict(zip(("heads", "mask"), args, strict=False)) | kwargs
        if options.get("mask") is not None:
            return host(q, k, v, *args, **kwargs)
        if not options.get("skip_reshape"):
            dim = q.shape[2] // options["heads"]
            q, k, v = (x.unflatten(2, (-1, dim)).transpose(1, 2) for x in (q, k, v))
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            y = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1])
        return y if options.get("skip_output_reshape") else y.transpose(1, 2).flatten(2)

    clone = model.clone()
    clone.model_options["transformer_options"]["optimized_attention_override"] = cudnn
    return clone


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
