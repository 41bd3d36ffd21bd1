"""Gemma 2 at a small width, with random weights. Its tokenizer is in its file."""

import functools
import io

import pytest
import sentencepiece
import torch

from support import models  # isort: skip  (starts ComfyUI)

import folder_paths
from comfy.text_encoders import llama, lumina2

PROMPT = "a lighthouse at dusk"
_SMALL = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3}
_SMALL_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}


def shrink_gemma(monkeypatch, **settings):
    config = functools.partial(llama.Gemma2_2B_Config, **_SMALL, **_SMALL_HEADS, **settings)
    monkeypatch.setattr(llama, "Gemma2_2B_Config", config)


@pytest.fixture(autouse=True)
def small_gemma_in_a_folder(tmp_path, monkeypatch):
    shrink_gemma(monkeypatch)
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "text_encoders", ([str(tmp_path)], set()))
    with torch.inference_mode():
        yield


@functools.cache
def tokenizer():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([PROMPT]), model_writer=model, model_type="char", vocab_size=16, minloglevel=2
    )
    return torch.tensor(list(model.getvalue()), dtype=torch.uint8)


def gemma(without=None):
    weights = models.random_models.random_weights(lumina2.Gemma2_2BModel(device="meta").transformer, torch.bfloat16)
    norms = {key: tensor - 1 for key, tensor in weights.items() if tensor.ndim == 1}  # Gemma adds the 1
    state = {**weights, **norms, "spiece_model": tokenizer()}
    return {key: tensor for key, tensor in state.items() if not (without and key.startswith(without))}
