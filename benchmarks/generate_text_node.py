"""The ComfyUI extension with which generate_text.py runs Generate Text and CLIP Text Encode inside its servers."""

import json
import statistics
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
import nodes
import torch
from comfy_extras.nodes_textgen import TextGenerate
from language_models import generator_of, recording_logits
from ram import resident_gb

_DEFAULT_SAMPLING = {"temperature": 0.7, "top_k": 64, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.05}


def generate(clip: Any, prompt: str, tokens: int, evict: float = 0) -> dict[str, Any]:
    """With the node's default sampling. With `evict`, that share of the weights leaves VRAM after the prompt."""
    times: list[float] = []

    def at_each_token(*_: Any) -> None:
        times.append(time.perf_counter())
        if evict and len(times) == 2:
            clip.patcher.partially_unload(clip.patcher.offload_device, evict * clip.patcher.model_size())

    hook, start = generator_of(clip).model.embed_tokens.register_forward_hook(at_each_token), time.perf_counter()
    try:
        text = TextGenerate.execute(clip, prompt, tokens, _DEFAULT_SAMPLING | {"sampling_mode": "on", "seed": 0})[0]
    finally:
        hook.remove()
    seconds, token_ms = time.perf_counter() - start, [1e3 * (end - begin) for begin, end in pairwise(times)]
    return {"tokens/s": len(token_ms) / seconds, "token ms": statistics.median(token_ms), "s": seconds, "text": text}


def encode(clip: Any, prompts: list[str]) -> dict[str, Any]:
    times = []
    for prompt in prompts:
        start = time.perf_counter()
        conditioning = nodes.CLIPTextEncode().encode(clip, prompt)[0][0][0]
        comfy.model_management.synchronize()
        times.append(time.perf_counter() - start)
    torch.save(conditioning, Path(folder_paths.base_path, "conditioning.pt"))
    return {
        "encode ms": 1e3 * statistics.median(times),
        "quickest": 1e3 * min(times),
        "last rows": conditioning.shape[-2],
        **resident_gb(),
    }


def greedy(clip: Any, prompt: str, tokens: int) -> dict[str, Any]:
    with recording_logits(clip) as logits:
        TextGenerate.execute(clip, prompt, tokens, {"sampling_mode": "off"})
    torch.save(torch.stack(logits), Path(folder_paths.base_path, "logits.pt"))
    return {}


TASKS = {task.__name__: task for task in (generate, encode, greedy)}


class RunTextTask:
    RETURN_TYPES, OUTPUT_NODE, FUNCTION = (), True, "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"clip": ("CLIP",), "task": ("STRING",), "arguments": ("STRING",), "number": ("INT",)}}

    def run(self, clip: Any, task: str, arguments: str, number: int) -> dict[str, Any]:
        """`number` only keeps ComfyUI from taking the result from its cache."""
        return {"ui": {"text": [json.dumps(TASKS[task](clip, **json.loads(arguments)))]}}


class DoNothing:
    RETURN_TYPES, OUTPUT_NODE, FUNCTION = (), True, "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {}}

    def run(self) -> dict[str, Any]:
        return {}


class WithComfyGraphs:
    """Switches on the fixed cache and CUDA graphs that newer releases give Qwen3-VL. It changes the loader's model."""

    RETURN_TYPES, FUNCTION = ("CLIP",), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"clip": ("CLIP",)}}

    def run(self, clip: Any) -> tuple[Any]:
        decoder = generator_of(clip).model
        decoder.fixed_kv = decoder.prefetch_dynamic_vbars = decoder.graph_dynamic_vbar_blocks = True
        clip.cond_stage_model.get_dynamic_vram__units = decoder.get_dynamic_vram__units
        return (clip,)


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (RunTextTask, DoNothing, WithComfyGraphs)}
