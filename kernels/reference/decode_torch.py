"""One new token's attention in torch. `kernels/attention/decode.py` describes the operands."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..operands import HeadOps, KeyValueCache
from .torch_ops import norm_rope


def attend_token(q: Tensor, k: Tensor, v: Tensor, cache: KeyValueCache, query_ops: HeadOps, key_ops: HeadOps) -> Tensor:
    """Put a token's key and value in the cache, and return its attention to the cache up to itself, shaped like q."""
    (place, row), (key_heads, _, dim) = cache.position.tolist(), cache.keys.shape

    def rotated(x: Tensor, ops: HeadOps) -> Tensor:
        assert ops.rope is not None
        return norm_rope(x, ops._replace(rope=ops.rope[row : row + 1]), torch.empty_like(x))

    cache.keys[:, place] = rotated(k, key_ops).view(key_heads, dim)
    cache.values[:, place] = v.view(key_heads, dim)
    seen = slice(max(0, place + 1 - cache.window) if cache.window else 0, place + 1)
    groups = rotated(q, query_ops).view(key_heads, -1, dim)
    return F.scaled_dot_product_attention(groups, cache.keys[:, seen], cache.values[:, seen]).reshape(q.shape)
