"""The ComfyUI extension with which small_gpu.py samples inside its server."""

import json
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import folder_paths
import random_models
import torch
from families import FAMILIES
from ram import resident_gb
from step_loop import WARM_STEPS, time_steps

_models: set[Any] = set()


def _fused_share(model: Any) -> dict[str, float]:
    """Of Accelerate's lines on groups of blocks."""
    wrappers = model.get_wrappers("apply_model", "octavo_accelerate")
    lines = [line for wrapper in wrappers for line in wrapper.status() if "fused" in line.lower()]
    return {"fused": statistics.mean(": fused" in line for line in lines)} if lines else {}


class TimedSampler:
    RETURN_TYPES, OUTPUT_NODE, FUNCTION = (), True, "sample"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",), "family": ("STRING",), "steps": ("INT",), "workflow": ("INT",)}}

    def sample(self, model: Any, family: str, steps: int, workflow: int) -> dict[str, Any]:
        """`workflow` only keeps ComfyUI from taking the result from its cache."""
        _models.add(model.clone_base_uuid)
        chosen, start = FAMILIES[family], time.time()
        inputs = chosen.latent(chosen.published), chosen.conditioning(chosen.published)
        latent, step_ms = time_steps(partial(random_models.sample, model, *inputs, cfg=chosen.cfg), steps - WARM_STEPS)
        facts = {
            "times": [start, time.time()],
            "step ms": step_ms,
            **resident_gb(),
            "model GB": model.model_size() / 1e9,
            "in VRAM": model.loaded_size() / model.model_size(),
            "models so far": len(_models),
            **_fused_share(model),
        }
        torch.save(latent, Path(folder_paths.base_path, "latent.pt"))
        return {"ui": {"text": [json.dumps(facts)]}}


NODE_CLASS_MAPPINGS = {"TimedSampler": TimedSampler}
