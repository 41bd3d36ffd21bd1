"""Peak activation memory and step time of a long video: stock int8, and Accelerate with and without chunks.

    python benchmarks/long_video.py h3
    python benchmarks/long_video.py ltx2

The weights stay in VRAM. Octavo runs in chunks only when memory is short, so the benchmark makes that choice for it.
"""

import argparse
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import steps  # starts ComfyUI, with every model kept in VRAM
import torch

import comfy.model_management  # isort: skip
import random_models  # isort: skip
from families import FAMILIES  # isort: skip
from patches import with_replaced_attention  # isort: skip
from step_loop import time_steps  # isort: skip

from comfyui_octavo.fusion.run import chunking
from comfyui_octavo.nodes.accelerate import OctavoAccelerate

LATENTS = {
    "h3": [(24, 75, 48, 84), (32, 2, 420)],
    "ltx2": [(128, 37, 34, 60), (8, 301, 16)],
}  # 75,600 and 75,480 tokens


def peak_gb(model: Any, sample: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, float]:
    """The latent after a step, and the most that the step allocated beyond the weights."""
    comfy.model_management.load_models_gpu([model])
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    return sample(model, steps=1), (torch.cuda.max_memory_allocated() - resting) / 1e9


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("family", choices=LATENTS)
    parser.add_argument("--blocks", type=int, default=2, help="default: 2")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, or 0 for none (default: 3)")
    parser.add_argument("--replace-attention", action="store_true", help="on both sides, as another node would")
    args = parser.parse_args()
    family, device = FAMILIES[args.family], comfy.model_management.get_torch_device()
    size = dataclasses.replace(family.published, latents=LATENTS[args.family])
    sample = partial(random_models.sample, latent=family.latent(size), positive=family.conditioning(size))
    weights = random_models.random_weights(family.outline(size, args.blocks), torch.bfloat16, device)
    stock = steps.stock(steps.load(weights), "int8")
    del weights
    if args.replace_attention:
        stock = with_replaced_attention(stock)
    ours, latents = OctavoAccelerate.execute(stock, True, "fastest")[0], {}
    for name, model in {"stock int8": stock, "in chunks": ours, "whole": ours}.items():
        with mock.patch.object(chunking, "is_short_of_memory", lambda *_, name=name: name == "in chunks"):
            first = peak_gb(model, sample)[1]
            latents[name], later = peak_gb(model, sample)
            is_timed = args.steps and model is ours
            timing = f", {time_steps(partial(sample, model), args.steps)[1]:.1f} ms" if is_timed else ""
        print(
            f"{family.title}, {name}: {first:.2f} GB in the first step, {later:.2f} in later ones{timing}", flush=True
        )
    if not torch.equal(latents["in chunks"], latents["whole"]):
        raise SystemExit("The chunks changed the latent.")


if __name__ == "__main__":
    main()
