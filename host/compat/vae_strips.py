"""After 0.33, ComfyUI runs SD's and Flux's VAEs with fused norms of its own, in strips of rows that save VRAM."""

import sys

from torch import Tensor, nn


def fuses_its_own_norms(network: nn.Module, x: Tensor) -> bool:
    """Whether it would for this input."""
    for module in network.modules():
        is_served = getattr(sys.modules.get(type(module).__module__), "fused_norm_served", None)
        if vars(module).get("fused_norm") and is_served is not None:
            return bool(is_served(x.device, x.dtype))
    return False
