"""ComfyUI's language models at any size, as CLIPs, and what they generate. For benchmarks and tests."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import comfy.ops
import comfy.sd
import torch
from comfy import sd1_clip
from comfy.text_encoders import llama
from torch import Tensor, nn

from comfyui_octavo.cli.benchmarks.contenders import stock_entries
from comfyui_octavo.runtime.accuracy import relative_error
from comfyui_octavo.units import decibels

NAME = "model"


class LanguageModel(llama.BaseLlama, llama.BaseGenerate, nn.Module):
    def __init__(self, config: Any, _: Any, dtype: torch.dtype, device: Any, operations: Any) -> None:
        super().__init__()
        self.num_layers, self.dtype = config.num_hidden_layers, dtype
        self.model = llama.Llama2_(config, device=device, dtype=dtype, ops=operations)


def configured(kind: type, **changes: Any) -> Any:
    """Many of a configuration's settings are no arguments of its class."""
    config = kind()
    vars(config).update(changes)
    return config


def outline(config: Any) -> nn.Module:
    return LanguageModel(config, None, torch.bfloat16, "meta", comfy.ops.manual_cast)


def is_block_matrix(key: str, tensor: Tensor) -> bool:
    return key.startswith("model.layers.") and tensor.dim() == 2


def in_format(key: str, tensor: Tensor, kind: str) -> dict[str, Tensor]:
    """One weight's entries in a file whose blocks comfy-kitchen has rounded, by what follows the layer's name."""
    is_rounded = kind != "bf16" and is_block_matrix(key, tensor)
    return stock_entries(tensor, kind) if is_rounded else {key.rpartition(".")[2]: tensor}


def as_clip(config: Any, weights: Iterable[tuple[str, Tensor]], kinds: Sequence[str]) -> Any:
    """As ComfyUI's loader builds a file whose matrices take turns in these formats. It has no tokenizer."""
    state: dict[str, Tensor] = {}
    count = 0
    for key, tensor in weights:
        entries = in_format(key, tensor, kinds[count % len(kinds)])
        state |= {f"{key.rpartition('.')[0]}.{part}": each for part, each in entries.items()}
        count += is_block_matrix(key, tensor)
    settings = {"textmodel_json_config": {}, "special_tokens": {"pad": 0}, "enable_attention_masks": True}
    encoder = partial(sd1_clip.SDClipModel, model_class=partial(LanguageModel, config), **settings)
    model = partial(sd1_clip.SD1ClipModel, name=NAME, clip_model=encoder)
    options = {"dtype": torch.bfloat16} | ({} if set(kinds) == {"bf16"} else {"quantization_metadata": {"mixed": True}})
    target = SimpleNamespace(params={}, clip=model, tokenizer=lambda **_: None)
    return comfy.sd.CLIP(target, state_dict=[state], model_options=options)


def as_tokens(*prompts: Sequence[int]) -> dict[str, Any]:
    """What such a CLIP takes."""
    return {NAME: [[(token, 1.0) for token in prompt] for prompt in prompts]}


def generator_of(clip: Any) -> Any:
    return next(module for module in clip.cond_stage_model.modules() if isinstance(module, llama.BaseGenerate))


@contextlib.contextmanager
def recording_logits(clip: Any) -> Iterator[list[Tensor]]:
    """The list gets those of each token."""
    generator, found = generator_of(clip), []

    def logits(x: Tensor) -> Tensor:
        result = type(generator).logits(generator, x)
        found.append(result.flatten().float().cpu())
        return result

    generator.logits = logits
    try:
        yield found
    finally:
        del generator.logits


def greedy_logits(clip: Any, tokens: Any, count: int) -> Tensor:
    """A row for each generated token."""
    with recording_logits(clip) as logits:
        clip.generate(tokens, do_sample=False, max_length=count)
    return torch.stack(logits)


class Agreement(NamedTuple):
    """Of two greedy texts, up to and with the first token in which they differ."""

    snr: float  # of the worst token's logits, in dB
    gap: float | None  # stock's lead at that token, over the root mean square error of a logit; None if none differs

    @classmethod
    def of(cls, ours: Tensor, stock: Tensor) -> "Agreement":
        snr = math.inf
        for found, truth in zip(ours, stock, strict=False):
            snr = min(snr, decibels(relative_error(found, truth)))
            if found.argmax() != truth.argmax():
                return cls(snr, float((truth.max() - truth[found.argmax()]) / (found - truth).square().mean().sqrt()))
        return cls(snr, None)


def summary(agreements: Sequence[Agreement]) -> str:
    gaps = [each.gap for each in agreements if each.gap is not None]
    ties = f"; the others part where stock's lead is at most {max(gaps):.1f} times a logit's error" if gaps else ""
    worst = min(each.snr for each in agreements)
    return f"logits {worst:.1f} dB at worst; {len(agreements) - len(gaps)} of {len(agreements)} texts the same{ties}"
