"""Smoothing that layers share, and folding it into what comes before them."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from comfyui_octavo.calibration import Settings, Subject, calibrate
from comfyui_octavo.calibration.folding import folded_tensors
from comfyui_octavo.errors import collect_warnings
from comfyui_octavo.quant.plan import Options, plan_layers
from support import DEVICE, snr

WIDTH = 128


class OnePlusNorm(nn.RMSNorm):
    def forward(self, x):
        return F.rms_norm(x, self.normalized_shape) * (1 + self.weight)


class Block(nn.Module):
    """Four ways to a Linear that can take a fold, and three that look alike and cannot."""

    def __init__(self):
        super().__init__()
        self.norm, self.leaky_norm, self.own_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), OnePlusNorm(WIDTH)
        self.mod = nn.Linear(WIDTH, 2 * WIDTH)
        for name in ("q", "k", "v", "out", "gate", "up", "down", "after_gelu", "after_leak", "after_own"):
            setattr(self, name, nn.Linear(WIDTH, WIDTH))
        for norm in (self.norm, self.leaky_norm):
            nn.init.normal_(norm.bias)
            nn.init.uniform_(norm.weight, 0.1, 4)

    def forward(self, x, vector):
        h = self.norm(x)
        x += self.out(F.scaled_dot_product_attention(self.q(h), self.k(h.clone()), self.v(h)))
        shift, scale = self.mod(vector).chunk(2, -1)
        h = F.layer_norm(x, (WIDTH,)) * (1 + scale) + shift
        x += self.after_gelu(F.gelu(self.down(F.silu(self.gate(h)) * self.up(h))))
        h = self.leaky_norm(x)
        return h + self.after_leak(h) + self.after_own(self.own_norm(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x):
        vector, x = x[:, :1], x.clone()
        for block in self.blocks:
            x = block(x, vector)
        return x


def tokens():
    return (torch.randn(1, 96, WIDTH) * torch.linspace(0.2, 5, WIDTH)).to(DEVICE)


def calibrated(model, **options):
    subject = Subject.of(model.to(DEVICE))
    shapes = {name: tuple(module.weight.shape) for name, module in subject.modules.items()}
    fit_on, held_out = ([functools.partial(model, tokens()) for _ in range(count)] for count in (6, 2))
    plan = plan_layers(shapes, Options(**options))
    return calibrate(subject, plan, fit_on, held_out, Settings(budget=0), torch.device("cpu"))


def folds_of(result, block):
    def short(name):
        return name.removeprefix(f"blocks.{block}.")

    return {
        tuple(map(short, fold.readers)): [(short(site.module), site.start, site.offset) for site in fold.sites]
        for fold in result.stock_form.folds
        if fold.readers[0].startswith(f"blocks.{block}.")
    }


def test_layers_that_read_one_input_share_one_smoothing_vector():
    smooth = {name: layer.weight.smooth for name, layer in calibrated(Model()).layers.items()}
    for one, other in (("q", "k"), ("q", "v"), ("gate", "up")):
        assert torch.equal(smooth[f"blocks.1.{one}"], smooth[f"blocks.1.{other}"])
    assert not torch.equal(smooth["blocks.1.q"], smooth["blocks.1.gate"])
    assert not torch.equal(smooth["blocks.1.q"], smooth["blocks.0.q"])


def test_exactly_the_exact_folds_are_found_and_the_rest_are_rounded_unsmoothed():
    result = calibrated(Model())
    for block in (0, 1):
        assert folds_of(result, block) == {
            ("q", "k", "v"): [("norm", 0, 0)],
            ("out",): [("v", 0, 0)],
            ("gate", "up"): [("mod", 0, 0), ("mod", WIDTH, 1)],
            ("down",): [("up", 0, 0)],
        }
    unsmoothed = result.stock_form.unsmoothed
    assert {name.rpartition(".")[2] for name in unsmoothed} == {"mod", "after_gelu", "after_leak", "after_own"}
    assert all(weight.stock for weight in unsmoothed.values())


@torch.no_grad()
def test_folding_a_float_model_changes_its_weights_and_not_its_output():
    model, x = Model(), tokens()
    folds, folded = calibrated(model).stock_form.folds, copy.deepcopy(model)
    for name, module in folded.named_modules():
        if not list(module.children()):
            module.load_state_dict(folded_tensors(folds, name, module.state_dict()))
    assert snr(folded.blocks[0].k.weight, model.blocks[0].k.weight) < 20
    assert snr(folded(x), model(x)) > 90


def test_a_layer_with_one_scale_for_all_its_rows_takes_no_fold():
    assert list(folds_of(calibrated(Model(), precision="int8_per_tensor"), 0)) == [("q", "k", "v")]


@pytest.mark.parametrize("fault", ["noisy", "raises"])
def test_a_block_that_cannot_be_repeated_takes_no_fold(fault):
    class Stateful(Block):
        calls = 0

        def forward(self, x, vector):
            self.calls += 1
            if self.calls > 1 and fault == "raises":
                raise RuntimeError("the cache is full")
            return super().forward(x + (self.calls - 1) * torch.randn_like(x), vector)

    model = Model()
    model.blocks[1] = Stateful()
    model.register_forward_pre_hook(lambda *_: setattr(model.blocks[1], "calls", 0))
    with collect_warnings() as warnings:
        assert not folds_of(calibrated(model), 1)
    assert any("the cache is full" in warning for warning in warnings) == (fault == "raises")
