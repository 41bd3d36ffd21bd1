"""What Accelerate does about prompts: it keeps a run's on the GPU, and prepares for the next run's to be longer."""

import contextlib
from collections.abc import Iterator
from typing import Any

from comfy.conds import CONDCrossAttn, CONDRegular

from ...runtime.precompile import precompile_other_lengths
from ..model.precompile import for_later_prompts
from ..protocols import Executor

_TEXT = "c_crossattn"
_MOST_BYTES = 128 << 20  # a schedule of prompts may hold hundreds


@contextlib.contextmanager
def _on_the_device(guider: Any) -> Iterator[None]:
    """ComfyUI would copy them from RAM at every step. All move or none, because it batches only those on one device."""
    holders = [cond.get("model_conds", {}) for conds in guider.conds.values() for cond in conds or ()]
    prompts = [(holder, holder[_TEXT]) for holder in holders if _TEXT in holder]
    is_plain = all(type(prompt) in (CONDRegular, CONDCrossAttn) for _, prompt in prompts)
    if not is_plain or sum(prompt.cond.nbytes for _, prompt in prompts) > _MOST_BYTES:
        prompts = []
    try:
        for holder, prompt in prompts:
            holder[_TEXT] = type(prompt)(prompt.cond.to(guider.model_patcher.load_device))
        yield
    finally:
        for holder, prompt in prompts:
            holder[_TEXT] = prompt


def sample_with_prompts(executor: Executor, guider: Any, *args: Any, **kwargs: Any) -> Any:
    """A `sampler_sample` wrapper."""
    with _on_the_device(guider):
        samples = executor(guider, *args, **kwargs)
    with for_later_prompts():
        precompile_other_lengths(guider.model_patcher.load_device)
    return samples
