"""The files that generate_text.py loads: published architectures with random weights, rounded by comfy-kitchen."""

import io
import re
import string
from collections.abc import Iterator
from pathlib import Path

import comfy.model_management
import comfy.ops
import sentencepiece
import torch
from comfy.text_encoders import llama
from language_models import in_format
from published_files import write_entries
from torch import Tensor

MODELS = {"qwen3_4b": llama.Qwen3_4B, "gemma3_12b": llama.Gemma3_12B}


def letter_tokenizer(size: int) -> Tensor:
    """A SentencePiece model of single letters, with made-up words after them, so that every token can be decoded."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([string.ascii_lowercase]), model_writer=model, model_type="char", minloglevel=2
    )
    for index in range(size - len(string.ascii_lowercase)):
        word = b"#%d" % index
        model.write(bytes([0x0A, len(word) + 2, 0x0A, len(word)]) + word)  # protobuf: one more piece, and its text
    return torch.frombuffer(bytearray(model.getvalue()), dtype=torch.uint8)


def _random(key: str, shape: torch.Size, adds_one: bool, generator: torch.Generator) -> Tensor:
    values = torch.randn(shape, generator=generator, device=generator.device, dtype=torch.bfloat16)
    if len(shape) > 1:
        return values.mul_(shape[1:].numel() ** -0.5)
    return values.mul_(0.1).add_(key.endswith("weight") and not adds_one)


@torch.inference_mode()
def write_model(path: Path, model: str, kind: str) -> int:
    """Every block has the same weights, which makes it quick. Returns the bytes that a token reads."""
    outline = MODELS[model]({}, torch.bfloat16, "meta", comfy.ops.manual_cast)
    config, shapes = outline.model.config, {key: like.shape for key, like in outline.state_dict().items()}
    generator = torch.Generator(comfy.model_management.get_torch_device()).manual_seed(0)
    made: dict[str, dict[str, Tensor]] = {}
    sizes: list[int] = []

    def entries() -> Iterator[tuple[str, Tensor]]:
        for key, shape in shapes.items():
            if (role := re.sub(r"\.\d+\.", ".", key)) not in made:
                parts = in_format(key, _random(key, shape, config.rms_norm_add, generator), kind)
                made[role] = {part: tensor.cpu() for part, tensor in parts.items()}
            sizes.extend(tensor.nbytes for tensor in made[role].values() if key.startswith("model."))
            yield from ((f"{key.rpartition('.')[0]}.{part}", tensor) for part, tensor in made[role].items())
        if model.startswith("gemma"):
            yield "spiece_model", letter_tokenizer(config.vocab_size)

    write_entries(path, outline, entries())
    return sum(sizes)
