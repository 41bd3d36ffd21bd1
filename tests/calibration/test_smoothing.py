"""Smoothing that layers share, and the form without it that a file for stock ComfyUI holds."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

from comfyui_octavo.calibration import Settings, Subject, calibrate
from comfyui_octavo.quant.plan import Options, plan_layers
from support import DEVICE, snr

WIDTH = 128


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        for name in ("q", "k", "v", "out", "gate", "up", "down"):
            setattr(self, name, nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        h = self.norm(x)
        x = x + self.out(F.scaled_dot_product_attention(self.q(h), self.k(h.clone()), self.v(h)))
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def tokens():
    """Their channels differ in size, and go together, which is what compensated rounding gains from."""
    mixing = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(0)) / 4
    return (torch.randn(1, 96, 16) @ mixing * torch.linspace(0.2, 5, WIDTH)).to(DEVICE)


def calibrated(model):
    subject = Subject.of(model.to(DEVICE))
    shapes = {name: tuple(module.weight.shape) for name, module in subject.modules.items()}
    fit_on, held_out = ([functools.partial(model, tokens()) for _ in range(count)] for count in (6, 2))
    plan = plan_layers(shapes, Options())
    return calibrate(subject, plan, fit_on, held_out, Settings(budget=0), torch.device("cpu"))


def test_layers_that_read_one_input_share_one_smoothing_vector():
    smooth = {name: layer.weight.smooth for name, layer in calibrated(Model()).layers.items()}
    for one, other in (("q", "k"), ("q", "v"), ("gate", "up")):
        assert torch.equal(smooth[f"blocks.1.{one}"], smooth[f"blocks.1.{other}"])
    assert not torch.equal(smooth["blocks.1.q"], smooth["blocks.1.gate"])
    assert not torch.equal(smooth["blocks.1.q"], smooth["blocks.0.q"])


@torch.no_grad()
def test_the_stock_form_holds_each_layers_own_weight_with_compensated_rounding():
    model = Model()
    result = calibrated(model)
    assert result.stock_form.unsmoothed.keys() == result.layers.keys()
    for name, weight in result.stock_form.unsmoothed.items():
        original = model.get_submodule(name).weight.cpu()
        assert weight.stock and snr(weight.dequantize(), original) > 35
        assert not torch.equal(weight.codes, weight.format.quantize(original).codes)
