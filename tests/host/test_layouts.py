"""Our weights under torch's operators, as model code that goes around `forward` uses them."""

import pytest
import torch
import torch.nn.functional as F

from support import DEVICE, comfy, snr  # noqa: F401  # isort: skip  (starts ComfyUI)

from comfyui_octavo.host.model import layouts
from comfyui_octavo.host.model.linear import Layer, OctavoLinear
from comfyui_octavo.quant.formats import Fp8, Int8, MxFp8, quantize_smoothed
from comfyui_octavo.runtime.lora import Lora

OPERATORS = {
    "linear": lambda x, w, b: F.linear(x, w, b),
    "linear 3d": lambda x, w, b: F.linear(x[None], w)[0] + b,
    "mm": lambda x, w, b: torch.mm(x, w.t()) + b,
    "addmm": lambda x, w, b: torch.addmm(b, x, w.t()),
    "t twice": lambda x, w, b: F.linear(x, w.t().t(), b),
}


@pytest.fixture(params=[Int8(16), MxFp8(), Fp8()], ids=lambda format: format.precision)
def case(request):
    """A layer with padding, smoothing and a LoRA; the float weight that it stands for; an input."""
    values, up, down, smooth, bias, x = (
        torch.randn(s, device=DEVICE) for s in ((70, 80), (70, 3), (3, 80), 80, 70, (40, 80))
    )
    weight = quantize_smoothed(request.param, values, (smooth / 4).exp().bfloat16())
    module = OctavoLinear(Layer(weight), bias, torch.float32)
    module.slot.lora = Lora.beside(weight, up, down / 3)
    return module, values + up @ down / 3, x


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
def test_products_run_our_kernels(case, operator, mode, monkeypatch):
    module, truth, x = case
    monkeypatch.delattr(layouts, "dense")  # so that dequantizing fails
    with mode():
        module.to(DEVICE)  # as the host does when it loads the model
        result = operator(x, module.weight, module.bias)
    assert snr(result, module(x)) > 100 and snr(result, F.linear(x, truth, module.bias)) > 27


def test_anything_else_sees_the_true_weight(case):
    module, truth, x = case
    for operator in (lambda w: w[3:9] * 2, lambda w: w.t().sum(0), lambda w: torch.mm(x[:, :70], w)):
        assert snr(operator(module.weight), operator(truth)) > 27
    assert snr(torch.addmm(module.bias, x, module.weight.t(), alpha=2), 2 * x @ truth.T + module.bias) > 27


def test_gradients_flow_through(case):
    module, truth, x = case
    module(x.requires_grad_()).sum().backward()
    assert snr(x.grad[0], truth.sum(0)) > 27


ACTS = {
    None: lambda x, gain: x,
    "gelu_tanh": lambda x, gain: F.gelu(x, approximate="tanh"),
    "rms_norm": lambda x, gain: F.rms_norm(x, (80,), gain, 1e-6),
    "swiglu": lambda x, gain: F.silu(x[..., :80]) * x[..., 80:],
    "situ": lambda x, gain: 100 * (x[..., :80] / 25).tanh() * (x[..., 80:] / 4).tanh() * x[..., 80:].sigmoid(),
}


@pytest.mark.parametrize("act", ACTS)
@pytest.mark.parametrize("gate_shape", [None, (70,), (2, 1, 70), (1, 20, 70), (2, 20, 1)], ids=str)
def test_the_hosts_offer_of_an_activation_and_a_residual(case, act, gate_shape):
    module, truth, _ = case
    sizes = (80, (2, 20, 70), gate_shape or (), (2, 20, 160 if act in ("swiglu", "situ") else 80))
    gain, residual, gate, x = (torch.randn(size, device=DEVICE) * 5 for size in sizes)
    expected = F.linear(ACTS[act](x, gain), truth, module.bias)
    after, before = (residual, gate) if gate_shape else (), residual.clone()
    offer = layouts.OctavoLayout.linear_input_act
    for _ in range(3):  # on a GPU: launched, recorded, replayed
        result = offer(module.weight, x, module.bias, act, gain, 1e-6, *after)
        assert snr(result - residual, gate * expected) > 26 if after else snr(result, expected) > 26
    assert torch.equal(residual, before) and offer(module.weight, x, None, "unknown") is NotImplemented


def test_an_empty_or_wrong_input(case):
    module, _, x = case
    assert module(x[None, :0]).shape == (1, 0, 70)
    with pytest.raises(ValueError, match="64 wide"):
        module(x[:, :64])


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True])
def test_cuda_graph_capture(case, warm):
    module, _, x = case
    x, graph = x.bfloat16(), torch.cuda.CUDAGraph()
    if warm:
        module(x)
    with torch.cuda.graph(graph):
        result = module(x)
    x.normal_()
    graph.replay()
    assert torch.equal(result, module(x))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_gpu_as_the_tensors_device(case):
    module, _, x = case
    first = module(x)
    for _ in range(2):
        assert snr(module.to("cuda:1")(x.to("cuda:1")), first) > 25
