"""OCTAVO_EXPLAIN logs each new plan or refusal once, and names the operator that stopped a match."""

import logging
import re

import pytest
import torch

from support.fusion import make_arguments, make_block  # isort: skip  (starts ComfyUI)

from comfyui_octavo.fusion import check, dump, fuser
from comfyui_octavo.fusion.graph import Unsupported
from comfyui_octavo.host.accelerate.comfy_host import ComfyHost


@pytest.fixture
def explained(monkeypatch, caplog):
    """Prepares a kind of block twice, and gives all that has been logged."""
    monkeypatch.setenv("OCTAVO_EXPLAIN", "1")
    monkeypatch.setattr(dump, "_refusals", set())
    monkeypatch.setattr(check, "agrees", lambda *_: True)
    caplog.set_level(logging.INFO, "octavo")
    own = fuser.Fuser(ComfyHost())

    @torch.inference_mode()
    def prepare(kind, **sizes):
        for _ in range(2):
            own.prepare(make_block(kind), make_arguments(**sizes), {})
        return caplog.messages

    return prepare


def test_a_plan_is_explained_once(explained):
    (text,) = explained("geglu", batch=1)
    assert re.sub(r"\bb\d+", "b", text).splitlines() == [
        "Octavo: Block: 1 of 1 prologue, 1 epilogue",
        "Graph",
        "  arguments b float32[1, 24, 128], b float32[1, 1, 128]",
        "  #0 linear wide(b) -> b float32[1, 24, 256]",
        "  #1 aten.gelu(b<[1, 24, 128] by [6144, 256, 1] from 128>) -> b float32[1, 24, 128]",
        "  #2 aten.mul(b<[1, 24, 128] by [6144, 256, 1] from 0>, b) -> b float32[1, 24, 128]",
        "  #3 linear a(b) -> b float32[1, 24, 128]",
        "  #4 aten.mul(b, b) -> b float32[1, 24, 128]",
        "  #5 aten.add(b, b) -> b float32[1, 24, 128]",
        "  return b",
        "Passes",
        "  match_patterns 2, join_epilogues 0, share_inputs 0",
        "  patterns: attention 0, linear 1, epilogue 1, row_pass 0",
        "Plan",
        "  #0 linear wide",
        "      prologue starts at an argument of the block",
        "      no epilogue: #1 aten.gelu reads it, which is part of #5: another Linear takes it in",
        "      no epilogue: #2 aten.mul reads it, which is part of #5: another Linear takes it in",
        "  #5 [mul(gelu)] linear a [gate, residual]",
        "      absorbs #1 #2 #3 #4",
        "      prologue starts after #0 linear wide",
    ]


@pytest.mark.parametrize(
    ("kind", "note"),
    [
        ("norm_of_a_part", "prologue starts after #1 aten.rms_norm: the norm is not over exactly one row"),
        ("norm_of_a_part", "no epilogue: #1 aten.rms_norm reads it: a GEMM does mul and then add, not rms_norm"),
        ("overwritten", "prologue starts after #0 aten.silu: an input is overwritten before its use"),
        ("complex_rope", "prologue starts after #3 aten.mul: no rule covers it"),
        ("transposed", "#3 aten.add\n      its output is not one matrix with adjacent columns"),
        ("transposed", "#4 linear a\n      no linear: its input's columns are not adjacent"),
        ("used_twice", "no epilogue: #1 aten.mul reads it: something else needs the Linear's own output"),
        ("other_heads", "q starts after #1 aten.layer_norm: this kernel has no layer_norm"),
        ("other_heads", "k starts after #2 aten.softmax: no rule covers it"),
        ("other_heads", "v starts after #3 aten.rms_norm: the norm is not over a head or a row"),
    ],
)
def test_it_names_what_stopped_a_match(kind, note, explained):
    assert note in explained(kind)[0]


def test_a_refusal_is_explained_once(explained, caplog):
    for tokens in (24, 25):
        with pytest.raises(Unsupported):
            explained("reads_a_value", tokens=tokens)
    assert caplog.messages == ["Octavo: Block runs unfused, because it reads a tensor's values."]


@pytest.mark.parametrize("value", ["", "0"])
def test_nothing_is_logged_unless_asked_for(value, explained, monkeypatch):
    monkeypatch.setenv("OCTAVO_EXPLAIN", value)
    assert not explained("geglu")
