"""The ComfyUI extension with which small_gpu.py samples inside its server."""

import hashlib
import itertools
import json
import statistics
import time
from typing import Any

import random_models
import torch
from families import FAMILIES


class TimedSampler:
    RETURN_TYPES, OUTPUT_NODE, FUNCTION = (), True, "sample"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",), "family": ("STRING",)}}

    def sample(self, model: Any, family: str) -> dict[str, Any]:
        def mark(*_: Any) -> None:
            torch.cuda.synchronize()
            marks.append(time.perf_counter())

        chosen, marks = FAMILIES[family], list[float]()
        inputs = chosen.latent(chosen.published), chosen.conditioning(chosen.published)
        result = random_models.sample(model, *inputs, 7, chosen.cfg, callback=mark)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            random_models.sample(model, *inputs, 1, chosen.cfg)
        accelerators = model.get_wrappers("apply_model", "octavo_accelerate")
        facts = {
            "ms": round(1e3 * statistics.median(end - start for start, end in itertools.pairwise(marks[2:])), 1),
            "latent": hashlib.sha256(result.numpy().tobytes()).hexdigest()[:12] if result.isfinite().all() else "NaN",
            "dynamic VRAM": model.is_dynamic(),
            "share in VRAM": round(model.loaded_size() / model.model_size(), 2),
            "our kernels": {event.key: event.count for event in profiler.key_averages() if "octavo" in event.key},
            "blocks": [line for accelerator in accelerators for line in accelerator.status()[1:2]],
        }
        return {"ui": {"text": [json.dumps(facts)]}}


NODE_CLASS_MAPPINGS = {"TimedSampler": TimedSampler}
