"""Greedy text and logits of a trained language model through Accelerate Text Encoder, against stock on the same file.

python benchmarks/generate_accuracy.py [--formats int8 nvfp4] [--tokens 24]    # HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from tokenizers import Tokenizer

from comfyui_octavo.host.locate import start_comfyui

start_comfyui()

from comfy.text_encoders.llama import Llama2Config  # noqa: E402
from language_models import Agreement, as_clip, as_tokens, configured, greedy_logits, summary  # noqa: E402

from comfyui_octavo.nodes.accelerate_clip import OctavoAccelerateCLIP  # noqa: E402

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = ("bf16", "int8", "fp8", "nvfp4")
PROMPTS = (
    "Describe a lighthouse at dusk.",
    "Write a prompt for a picture of a fox in deep snow, with the camera low beside it.",
    "What is the capital of France?",
    "List three colours that go well with teal.",
    "Make this more vivid: a woman at a coffee shop talks on the phone while it rains outside the window.",
    "Why is the sky blue?",
    "Give me a title for a film about bees.",
    "Explain depth of field to a child.",
    "Hello",
    "Describe the sound of rain on a tin roof, with distant thunder and a kettle coming to the boil.",
)


def configuration() -> Any:
    published = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text(encoding="utf-8"))
    shared = {name: value for name, value in published.items() if name in vars(Llama2Config())}
    head_dim = published["hidden_size"] // published["num_attention_heads"]
    return configured(Llama2Config, **shared, head_dim=head_dim, stop_tokens=[published["eos_token_id"]])


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--tokens", type=int, default=24, help="for each prompt (default: 24)")
    args = parser.parse_args()
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    chats = (f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n" for prompt in PROMPTS)
    prompts = [as_tokens(tokenizer.encode(chat).ids) for chat in chats]
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    for kind in args.formats:
        stock = as_clip(configuration(), weights.items(), [kind])
        truths = [greedy_logits(stock, prompt, args.tokens) for prompt in prompts]
        ours = OctavoAccelerateCLIP.execute(stock)[0]
        results = [greedy_logits(ours, prompt, args.tokens) for prompt in prompts]
        print(f"{kind}: {summary(list(map(Agreement.of, results, truths)))}")
        print(f"  {PROMPTS[0]} {tokenizer.decode(results[0].argmax(1).tolist())!r}", flush=True)


if __name__ == "__main__":
    main()
