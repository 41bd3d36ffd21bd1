"""The attention that a model file or a LoRA names for one module (after 0.33).

ComfyUI's wrapper puts any override first, and does not tell it of the module's choice. So ours reads the choice from
the wrapper's frame.
"""

from types import FrameType
from typing import Any

import comfy.ldm.modules.attention

from . import PREFERRED_ATTENTION


def is_readable() -> bool:
    """Whether this ComfyUI's wrapper keeps the choice where `in_frame` looks."""
    code = getattr(comfy.ldm.modules.attention.optimized_attention, "__code__", None)
    return code is not None and PREFERRED_ATTENTION in code.co_varnames


def in_frame(wrapper: FrameType) -> Any:
    """The `PREFERRED_ATTENTION` argument of the call that this frame of the wrapper is making, or None."""
    return wrapper.f_locals.get(PREFERRED_ATTENTION)
