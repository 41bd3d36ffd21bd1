"""With little VRAM a block is checked on fewer tokens, and a cut that does not fit costs it nothing."""

import pytest
import torch

from support import DEVICE, models, snr  # isort: skip  (starts ComfyUI)

from comfy.ldm.flux.layers import DoubleStreamBlock, SingleStreamBlock

from comfyui_octavo.fusion import check, shortening
from comfyui_octavo.fusion.fuser import Fuser
from comfyui_octavo.fusion.run import chunking
from comfyui_octavo.host.accelerate.comfy_host import ComfyHost
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.quant.plan import Options

TEXT, PICTURE = 20, 180
BOTH = TEXT + PICTURE
MASKS = {
    "a matrix": lambda: torch.randn(BOTH, BOTH),
    "for each batch": lambda: torch.randn(1, BOTH, BOTH),
    "of keys, broadcast": lambda: torch.randn(1, 1, BOTH).expand(1, BOTH, BOTH),
}


@pytest.fixture(scope="module")
def flux():
    return quantize_model(models.load(), Options()).model.diffusion_model.to(DEVICE)


@pytest.fixture
def fuse(flux, monkeypatch):
    """Runs one of Flux's blocks in chunks, and returns whether it was checked at full length."""
    checked, agrees = [], check.agrees
    monkeypatch.setattr(chunking, "CHUNK_ROWS", 72)
    monkeypatch.setattr(chunking, "FEWEST_CHUNKS", 2)
    monkeypatch.setattr(chunking, "is_short_of_memory", lambda *_: True)
    monkeypatch.setattr(check, "agrees", lambda plan, *rest: checked.append(plan) or agrees(plan, *rest))

    @torch.inference_mode()
    def fuse(kind, mask, picture=PICTURE):
        def arguments():
            torch.manual_seed(0)
            lengths = {"x": TEXT + picture} if kind is SingleStreamBlock else {"img": picture, "txt": TEXT}
            streams = {name: torch.randn(1, tokens, flux.hidden_size) for name, tokens in lengths.items()}
            rope = flux.pe_embedder(torch.rand(1, TEXT + picture, 3))
            given = {**streams, "vec": torch.randn(1, flux.hidden_size), "pe": rope}
            return {name: x.to(DEVICE) for name, x in given.items()} | {"attn_mask": mask.to(DEVICE)}

        block = next(module for module in flux.modules() if type(module) is kind)
        plan, run = Fuser(ComfyHost()).prepare(block, (), arguments())
        assert snr(run()[0], block(**arguments())[0]) > 35 and "chunked" in vars(plan)
        return plan in checked

    return fuse


@pytest.mark.parametrize("kind", [SingleStreamBlock, DoubleStreamBlock])
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_block_with_a_mask_is_checked_short_and_runs_in_chunks(fuse, kind, mask):
    assert not fuse(kind, mask())


def test_a_sequence_that_is_as_long_as_the_block_is_wide_is_checked_whole(fuse, flux):
    assert fuse(SingleStreamBlock, torch.zeros(1, 1, flux.hidden_size), picture=flux.hidden_size - TEXT)


def test_a_cut_that_does_not_fit_leaves_the_verdict_to_the_whole_call(fuse, monkeypatch):
    cut = shortening.Cut._tensor
    monkeypatch.setattr(shortening.Cut, "_tensor", lambda self, x: x if x.shape == (BOTH, BOTH) else cut(self, x))
    assert fuse(SingleStreamBlock, MASKS["a matrix"]())


def test_a_broadcast_mask_is_not_written_out():
    short = shortening.Cut(frozenset({BOTH}), 150).of(MASKS["of keys, broadcast"]())
    assert short.shape == (1, 50, 50) and short.untyped_storage().nbytes() == 50 * 4
