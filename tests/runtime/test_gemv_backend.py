"""Calls of a few rows go to the GEMV, whole, and go on without it if it fails."""

import pytest
import torch
import torch.nn.functional as F

from comfyui_octavo.errors import collect_warnings
from comfyui_octavo.kernels import launch
from comfyui_octavo.kernels.operands import Epilogue, Prologue, RowOp
from comfyui_octavo.quant.formats import W4A8, Int8
from comfyui_octavo.quant.formats.gguf import Gguf
from comfyui_octavo.quant.formats.rerounded import Rerounded
from comfyui_octavo.runtime import backends, check, dispatch, replay
from comfyui_octavo.runtime.call import Call
from comfyui_octavo.runtime.linear import dense, linear, multiply
from comfyui_octavo.runtime.lora import Lora
from comfyui_octavo.system.availability import triton_ops
from support import DEVICE, snr
from support.backends import failures, own_device_state, with_triton  # noqa: F401  (fixtures)

pytestmark = pytest.mark.usefixtures("with_triton")

N, K = 8, 256
GEMV = backends.BACKENDS[backends.GEMV]


def layer(format, rank=0, n=N):
    weight = format.example(torch.randn(n, K, device=DEVICE) / 16)._replace(smooth=torch.rand(K, device=DEVICE) + 0.5)
    factors = torch.randn(n, rank, device=DEVICE) / 8, torch.randn(rank, K, device=DEVICE) / 16
    return weight, Lora.beside(weight, *factors) if rank else None


def launches_of(call, monkeypatch):
    """The kernels of a call, which must leave torch nothing to do. They do not run."""
    names = []
    with monkeypatch.context() as patch, replay._Watcher() as watcher:
        patch.setattr(backends, "quantizer_ops", lambda _: triton_ops())
        patch.setattr(launch, "_start", lambda kernel, *_: names.append(kernel.__name__))
        GEMV.run(call)
    assert watcher.pure
    return names


@pytest.mark.parametrize(
    ("format", "rank"), [(W4A8(), 5), (Rerounded("nvfp4", 256), 40), (Gguf("Q4_K", K), 5)], ids=str
)
def test_a_whole_call_with_a_lora(format, rank):
    """A LoRA is rotated whether or not the stored weight is, and from rank 33 it is int8."""
    (weight, lora), x = layer(format, rank), torch.randn(1, K, device=DEVICE) * 3
    bias, residual = torch.randn(N, device=DEVICE), torch.randn(1, N, device=DEVICE)
    call = Call(x, weight, x.dtype, lora, Prologue((RowOp("rms_norm", 1e-6),)), Epilogue(bias, residual=residual))
    assert snr(GEMV.run(call), F.rms_norm(x, (K,)) @ dense(weight, lora).T + bias + residual) > 50


def test_a_call_is_one_launch_unless_it_overwrites_its_input(monkeypatch):
    weight, _ = layer(Int8(256))
    x, up, stream = torch.randn(3, 1, K, device=DEVICE)
    call = Call(x, weight, x.dtype, None, Prologue((RowOp("silu"), RowOp("mul", operand=up))))
    truth = (F.silu(x) * up) @ weight.dequantize().T
    into_stream = Epilogue(out=stream[:, :N], residual=stream[:, :N])
    assert launches_of(call._replace(epilogue=into_stream), monkeypatch) == ["octavo_gemv"]
    for target in (x, up):
        in_place = call._replace(epilogue=Epilogue(out=target[:, -N:]))
        assert launches_of(in_place, monkeypatch) == ["octavo_rows", "octavo_gemv"]
    bare = Call(x, weight, x.dtype, epilogue=Epilogue(out=x[:, :N]))
    assert launches_of(bare, monkeypatch) == ["octavo_rows", "octavo_gemv"]
    assert snr(GEMV.run(in_place), truth) > 70


@pytest.mark.parametrize(
    ("format", "rows", "width", "name"),
    [
        (Int8(), dispatch.GEMV_ROWS, 32, "triton_gemv"),
        (Int8(), dispatch.GEMV_ROWS + 1, 32, "triton_weight_only"),
        (Int8(), 1, 40, "triton_weight_only"),
        (Gguf("Q4_K", 256), 1, 256, "triton_gemv"),
        (Gguf("Q4_K", 320), 1, 320, "triton_weight_only"),
    ],
    ids=str,
)
def test_which_calls_it_takes(monkeypatch, format, rows, width, name):
    monkeypatch.setattr(dispatch, "check", lambda *_: None)
    x = torch.randn(rows, width, device=DEVICE)
    call = Call(x, format.example(torch.randn(N, width, device=DEVICE)), x.dtype)
    assert dispatch.backend_for(call, True, rows)[0] == name
    monkeypatch.setenv("OCTAVO_SKIP_ROUTES", "triton_gemv")
    assert dispatch.backend_for(call, True, rows)[0] == "triton_weight_only"


@pytest.mark.parametrize("outputs", [N, check._MOST_OUTPUTS + 1], ids=["a layer", "a vocabulary"])
def test_one_that_is_wrong_gives_way_with_a_warning(monkeypatch, outputs):
    def without_the_lora(call):
        return backends.BACKENDS["torch_weight_only"].run(call._replace(lora=None))

    monkeypatch.setitem(backends.BACKENDS, "triton_weight_only", backends.BACKENDS["torch_weight_only"])
    monkeypatch.setitem(backends.BACKENDS, backends.GEMV, GEMV._replace(needs=(), fused=without_the_lora))
    (weight, lora), x = layer(Int8(), 5, outputs), torch.randn(1, K, device=DEVICE)
    bias = torch.randn(outputs, device=DEVICE)
    linear(x, weight, bias, True)
    assert not failures()
    with collect_warnings() as warnings:
        assert snr(linear(x, weight, bias, True, lora), x @ dense(weight, lora).T + bias) > 50
    assert any("Triton GEMV failed" in warning for warning in warnings)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [Int8(256), W4A8()], ids=str)
def test_it_runs_in_a_cuda_graph(format):
    (weight, lora), x = layer(format, 5, 1000), torch.randn(1, K, device=DEVICE)
    call, graph = Call(x, weight, x.dtype, lora), torch.cuda.CUDAGraph()
    multiply(call)
    with torch.cuda.graph(graph):
        result = multiply(call)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(result, multiply(call)) and not failures()
