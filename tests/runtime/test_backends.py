"""Every back end gives the right answer, on the kernels that it names."""

import pytest
import torch

from comfyui_octavo.kernels import hardware, launch
from comfyui_octavo.kernels.gemm import tiles
from comfyui_octavo.kernels.operands import Epilogue, Prologue, RowOp
from comfyui_octavo.quant.formats import W4A8, W6A8, Fp8, Int8, MxFp8
from comfyui_octavo.runtime import backends, replay
from comfyui_octavo.runtime.call import Call
from comfyui_octavo.runtime.linear import dense
from comfyui_octavo.system import availability
from support import DEVICE, snr
from support.backends import (
    FOLDED,
    own_device_state,  # noqa: F401  (every test uses it)
    random_layer,
)

RTX_50 = hardware.Gpu("sm_120")


CASES = [
    (format, name)
    for format in (Int8(64), Fp8(), FOLDED, W6A8(64), W4A8(64))
    for name in format.backends + backends.WEIGHT_ONLY_BACKENDS
]


@pytest.fixture
def launched(monkeypatch):
    """The names of the Triton kernels that have been launched."""
    names, start = [], launch._start

    def start_and_note(kernel, *args):
        names.append(kernel.__name__)
        return start(kernel, *args)

    monkeypatch.setattr(launch, "_start", start_and_note)
    return names


@pytest.mark.parametrize("format", [W6A8(), W4A8(float_scales=True)], ids=str)
def test_unpacking_leaves_torch_no_work_that_would_stop_a_replay(format, monkeypatch):
    weight = format.quantize(torch.randn(24, 256, device=DEVICE))
    monkeypatch.setattr(launch, "_start", lambda *_: None)  # the interpreter copies its operands with torch
    with replay._Watcher() as tape:
        unpacked = format.unpack(weight, availability.triton_ops())
    assert tape.pure and [block.data_ptr() for block in tape.allocations] == [unpacked.codes.data_ptr()]


def _skip_unless_it_runs_here(format, name):
    backend = backends.BACKENDS[name]
    if DEVICE.type == "cuda":
        reason = backend.unsupported_reason(hardware.gpu_of(DEVICE))
        if reason and name != "scaled_mm_blocks" and backend.kernel != "mma":  # Hopper can emulate or run these
            pytest.skip(reason)
    elif backend.kernel in ("hopper", "mma"):
        pytest.skip("Gluon has no interpreter")
    elif (format, name) == (FOLDED, "triton_weight_only"):
        pytest.skip("the interpreter truncates to bfloat16")


@pytest.mark.parametrize("shape", [(96, 320), (75, 192)], ids=["aligned", "odd"])
@pytest.mark.parametrize(("format", "name"), CASES, ids=str)
def test_every_backend_gives_the_same_answer(format, name, shape, launched, monkeypatch):
    _skip_unless_it_runs_here(format, name)
    backend, (n, k) = backends.BACKENDS[name], shape
    weight, lora = random_layer(format, shape)
    x, bias, gate, residual = (torch.randn(size, device=DEVICE).half() for size in ((40, k), n, n, (40, n)))
    expected = residual + (torch.nn.functional.silu(x.float()) @ dense(weight, lora).T + bias) * gate
    out = residual
    if backend.kernel == "tma" and DEVICE.type != "cuda":  # the interpreter has TMA's loads and stores, but not its add
        monkeypatch.setattr(tiles, "candidates", lambda _, *args, real=tiles.candidates: real(RTX_50, *args))
        out = torch.empty_like(residual)
    epilogue = Epilogue(bias, gate=gate, out=out, residual=residual)
    backend.run(Call(x, weight, x.dtype, lora, Prologue((RowOp("silu"),)), epilogue))
    # The error here is that of quantizing the activations. The kernels' own is held in tests/kernels.
    assert snr(out, expected) > (38 if format.code_dtype == torch.int8 else 29)
    if backend.kernel in ("hopper", "tma", "mma") and n % 16:  # they need rows that are multiples of 16 bytes
        assert launched[-1] == "octavo_gemm_pointer"
    elif backend.kernel:
        assert launched[-1].endswith(backend.kernel)


@pytest.mark.parametrize("kernel", ["hopper", "tma", "pointer"])
@pytest.mark.parametrize("format", [Int8(64), FOLDED], ids=["int8", "fp8"])
def test_on_hopper_each_backend_launches_a_kernel_of_its_own(monkeypatch, format, kernel):
    """The launches are only noted, so this needs no GPU."""
    pytest.importorskip("triton")
    weight, _ = random_layer(format)
    names = []
    monkeypatch.setattr(hardware, "gpu_of", lambda _: hardware.Gpu("sm_90", "", 132, 227 * 1024))
    monkeypatch.setattr(launch, "_start", lambda kernel, *_: names.append(kernel.__name__))
    name = "triton_int8" if format.code_dtype == torch.int8 else "triton_fp8"
    backend = backends.BACKENDS[name if kernel == "pointer" else f"{name}_{kernel}"]
    backend.run(Call(torch.randn(40, 320, device=DEVICE).half(), weight, torch.float16))
    assert names == ["octavo_rows", f"octavo_gemm_{kernel}"]


@pytest.mark.parametrize("format", [Int8(64), Int8(), Int8(per_tensor=True), Fp8(), MxFp8(), W4A8(64)], ids=str)
def test_a_weight_is_decoded_without_triton(format):
    x, (weight, lora) = torch.randn(40, 320, device=DEVICE).half(), random_layer(format)
    result = backends.DECODED["torch_weight_only"].run(Call(x, weight, x.dtype, lora))
    assert snr(result, x.float() @ dense(weight, lora).T) > 55


@pytest.mark.gpu
def test_a_decoded_weight_is_each_layers_own_once_its_launch_is_replayed():
    x = torch.randn(1024, 320, device=DEVICE).half()
    for weight in [random_layer(Int8(64))[0] for _ in range(5)]:
        result = backends.DECODED["triton_weight_only"].run(Call(x, weight, x.dtype))
        assert snr(result, x.float() @ weight.dequantize().T) > 55
