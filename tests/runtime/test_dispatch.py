"""Each platform gets a back end that can run there, and a back end that fails is dropped, with one warning."""

import inspect
import sys
from functools import partial

import pytest
import torch

from comfyui_octavo.cli import main
from comfyui_octavo.cli.support import diagnosis
from comfyui_octavo.errors import OctavoError, forget_warnings
from comfyui_octavo.kernels import hardware
from comfyui_octavo.kernels.operands import Epilogue
from comfyui_octavo.kernels.reference import torch_ops
from comfyui_octavo.quant.formats import W4A8, Fp8, Int8, MxFp8, mxfp8
from comfyui_octavo.quant.formats.rerounded import Rerounded
from comfyui_octavo.runtime import activated, backends, dispatch
from comfyui_octavo.runtime.call import Call
from comfyui_octavo.runtime.linear import dense, linear, multiply
from comfyui_octavo.runtime.lora import Lora
from comfyui_octavo.system import availability
from support import DEVICE, snr
from support.backends import (
    FOLDED,
    break_backend,
    chosen,
    correct_product,
    failures,
    own_device_state,  # noqa: F401  (every test uses it)
    raises,
    random_layer,
)


def pretend_gpu(monkeypatch, arch, kitchen=False):
    from comfy_kitchen.registry import registry

    monkeypatch.setattr(hardware, "gpu_of", lambda _: hardware.Gpu(arch))
    monkeypatch.setattr(registry, "is_available", lambda _: kitchen)


@pytest.mark.parametrize(
    ("arch", "int8", "folded"),
    [
        ("mps", "torch int8 (Triton does not run on mps)", "torch weight-only (Triton does not run on mps)"),
        (
            "sm_75",
            "comfy-kitchen's int8 Linear (Triton has no working int8 dot on sm_75)",
            "torch weight-only (sm_75 has no fp8",
        ),
        (
            "gfx1030",
            "comfy-kitchen's int8 Linear (Triton has no working int8 dot on gfx1030)",
            "torch weight-only (gfx1030 has no",
        ),
        ("sm_86", "Triton int8 GEMM with mma.sync", "Triton weight-only GEMM (sm_86 has no fp8 tensor cores)"),
        ("gfx1100", "Triton int8 GEMM", "Triton weight-only GEMM (gfx1100 has no fp8 tensor cores)"),
        ("sm_89", "Triton int8 GEMM with mma.sync", "Triton fp8 GEMM with mma.sync"),
        ("sm_90", "Triton int8 GEMM for Hopper", "Triton fp8 GEMM for Hopper"),
        ("sm_120", "Triton int8 GEMM with TMA", "Triton fp8 GEMM with TMA"),
    ],
)
def test_the_backend_is_chosen_from_the_architecture(monkeypatch, arch, int8, folded):
    pytest.importorskip("triton")
    pretend_gpu(monkeypatch, arch)
    assert chosen(Int8(256)) == int8 and chosen(FOLDED).startswith(folded)


@pytest.fixture
def failed_imports(monkeypatch):
    """Triton is not installed. The list gains an entry at each attempt to import it."""

    def missing():
        attempts.append(ImportError("No module named 'triton'"))
        raise attempts[-1]

    attempts = []
    monkeypatch.setattr(availability, "triton_ops", missing)
    availability._import_failure.cache_clear()
    yield attempts
    availability._import_failure.cache_clear()


@pytest.mark.parametrize("format", [Int8(64), Fp8(), FOLDED], ids=str)
@pytest.mark.parametrize("arch", ["sm_86", "sm_89"])
def test_a_missing_triton_is_looked_for_once_and_not_at_every_call(monkeypatch, failed_imports, arch, format):
    weight = format.example(torch.randn(96, 320))
    pretend_gpu(monkeypatch, arch, kitchen=True)
    monkeypatch.setattr(dispatch, "check", lambda *_: None)
    for _ in range(3):
        dispatch.backend_for(Call(torch.randn(40, 320), weight, torch.float32), False, 40)
        assert "Triton cannot be imported" in dispatch.describe(torch.device("cpu"), format, True)
    assert len(failed_imports) == 1


def test_without_triton_a_gpu_uses_libraries_and_doctor_gives_the_remedy(monkeypatch, failed_imports):
    pretend_gpu(monkeypatch, "sm_89", kitchen=True)
    monkeypatch.setattr(diagnosis, "gpu_of", hardware.gpu_of)
    assert chosen(Int8(256)).startswith("comfy-kitchen's int8 Linear (Triton cannot be imported")
    assert chosen(FOLDED).startswith("fp8 through torch's scaled_mm (Triton cannot be imported")
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        assert "triton-windows" in next(diagnosis.remedies(DEVICE))


def test_unfolded_mxfp8_says_why_it_is_slower(monkeypatch):
    pretend_gpu(monkeypatch, "sm_90")
    assert "weight-only" in chosen(MxFp8()) and "do not fold" in chosen(MxFp8())


def _nan(activations, call):
    return correct_product(activations, call) * torch.nan


@pytest.mark.parametrize(("run", "why"), [(raises, "Python.h"), (_nan, "away from the reference")])
def test_a_backend_that_fails_or_is_wrong_is_dropped_with_one_warning(monkeypatch, caplog, run, why):
    break_backend(monkeypatch, "triton_int8_hopper", run)
    x, (weight, _) = torch.randn(40, 320, device=DEVICE), random_layer(Int8(64))
    assert all(snr(linear(x, weight), x @ weight.dequantize().T) > 38 for _ in range(4))
    assert caplog.text.count(why) == 1 and why in chosen(Int8(64))


def test_running_out_of_memory_is_not_held_against_a_backend(monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    break_backend(monkeypatch, "triton_int8_hopper", full)
    with pytest.raises(torch.OutOfMemoryError):
        linear(torch.randn(40, 320, device=DEVICE), random_layer(Int8(64))[0])
    assert not failures()


def test_backends_can_be_switched_off(monkeypatch):
    pretend_gpu(monkeypatch, "sm_90")
    monkeypatch.setenv("OCTAVO_SKIP_ROUTES", "triton_int8_hopper,triton_int8_tma")
    assert chosen(Int8()) == "Triton int8 GEMM (OCTAVO_SKIP_ROUTES names it)"
    monkeypatch.setenv("OCTAVO_SKIP_ROUTES", "triton")
    with pytest.raises(OctavoError, match="'triton'"):
        chosen(Int8())


def test_the_released_name_of_the_int8_kernel_switches_off_its_successor_too(monkeypatch):
    pretend_gpu(monkeypatch, "sm_89")
    monkeypatch.setenv("OCTAVO_SKIP_ROUTES", "triton_int8")
    assert chosen(Int8()) == "comfy-kitchen's int8 Linear (OCTAVO_SKIP_ROUTES names it)"


def test_mxfp8_is_folded_for_blackwell_and_stays_exact_for_ampere(monkeypatch):
    codes, scale = torch_ops.quantize_mx(torch.randn(64, 1024) * torch.logspace(0, -1, 1024))
    stored = MxFp8().adopt(codes, scale, (64, 1024))
    for arch, folded in (("sm_120", True), ("sm_86", False)):
        monkeypatch.setattr(mxfp8, "gpu_of", lambda _, arch=arch: hardware.Gpu(arch))
        assert MxFp8().for_device(stored, DEVICE).format.folded == folded


def test_without_triton_int8_gives_stocks_own_bits_for_any_rows_and_fused_operations(monkeypatch):
    import comfy_kitchen

    monkeypatch.setattr(hardware, "gpu_of", lambda _: hardware.Gpu("sm_75"))
    weight = Int8(64).quantize(torch.randn(96, 320, device=DEVICE))
    stock = partial(
        comfy_kitchen.int8_linear, weight=weight.codes, weight_scale=weight.scale, convrot=True, convrot_groupsize=64
    )
    for rows in (2, 40):
        x = torch.randn(rows, 320, device=DEVICE).bfloat16()
        assert torch.equal(linear(x, weight), stock(x))
    if "residual" in inspect.signature(comfy_kitchen.int8_linear).parameters:
        residual, gate = (torch.randn(size, device=DEVICE).bfloat16() for size in ((40, 96), 96))
        fused = activated.activated_linear(x, weight, False, None, None, "gelu_tanh", None, 0.0, residual, gate)
        assert torch.equal(fused, stock(x, input_act="gelu_tanh", residual=residual, residual_scale=gate))


def test_a_fused_call_steps_down_when_stocks_kernel_fails(monkeypatch, caplog):
    import comfy_kitchen

    monkeypatch.setattr(hardware, "gpu_of", lambda _: hardware.Gpu("sm_75"))
    monkeypatch.setattr(activated, "_kitchen_fuses", lambda: True)
    monkeypatch.setattr(comfy_kitchen, "int8_linear", raises)
    x, weight = torch.randn(40, 320, device=DEVICE), Int8(64).quantize(torch.randn(96, 320, device=DEVICE))
    result = activated.activated_linear(x, weight, False, None, None, "gelu_tanh", None, 0.0, None, None)
    assert snr(result, torch.nn.functional.gelu(x, approximate="tanh") @ weight.dequantize().T) > 35
    assert "an activation runs apart" in caplog.text and "kitchen_int8" in failures()


def test_doctor_exits_0_only_when_a_backend_works(monkeypatch, capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert torch.__version__ in printed and printed.count(" ok ") == 7 * max(1, torch.cuda.device_count())
    monkeypatch.setattr(diagnosis, "linear", raises)
    assert main(["doctor"]) == 1 and "FAILED" in capsys.readouterr().out


def test_a_bad_call_is_not_held_against_any_backend():
    x, (weight, _), before = torch.randn(40, 320, device=DEVICE), random_layer(Int8(64)), chosen(Int8(64))
    with pytest.raises(ValueError, match="bias"):
        linear(x, weight, torch.zeros(5, device=DEVICE))
    with pytest.raises((RuntimeError, ValueError)):
        linear(x, weight, lora=Lora(x.new_zeros(32, 7), x.new_zeros(96, 32)))
    assert chosen(Int8(64)) == before


def test_a_product_that_fails_halfway_is_not_added_twice(monkeypatch):
    def halfway(activations, call):
        result = correct_product(activations, call)
        return raises() if call.x is x else result

    def add_to_zeros():
        out = x.new_zeros(40, 96)
        return multiply(Call(x, weight, x.dtype, epilogue=Epilogue(out=out, residual=out)))

    break_backend(monkeypatch, "triton_int8_hopper", halfway)
    x, (weight, _) = torch.randn(40, 320, device=DEVICE), random_layer(Int8(64))
    with pytest.raises(RuntimeError, match="Run again"):
        add_to_zeros()
    assert snr(add_to_zeros(), x @ weight.dequantize().T) > 38


@pytest.mark.parametrize("format", [Int8(), Int8(64), Int8(per_tensor=True), Fp8(), MxFp8(), W4A8(64)], ids=str)
def test_many_float_rows_go_through_a_decoded_weight(monkeypatch, format):
    monkeypatch.setitem(
        backends.BACKENDS,
        "triton_weight_only",
        backends.DECODED["triton_weight_only"]._replace(needs=(), product=raises),
    )
    x, (weight, lora) = torch.randn(1024, 320, device=DEVICE).half(), random_layer(format)
    assert snr(linear(x, weight, None, True, lora), x.float() @ dense(weight, lora).T) > 55
    assert not failures()


@pytest.mark.parametrize("format", [Fp8(), MxFp8(folded=True), MxFp8()], ids=str)
@pytest.mark.parametrize(("arch", "times"), [("sm_86", 1), ("sm_89", 0)])
def test_fp8_on_a_gpu_without_it_says_once_that_int8_would_be_faster(monkeypatch, caplog, format, arch, times):
    pretend_gpu(monkeypatch, arch)
    monkeypatch.setattr(dispatch, "check", lambda *_: None)
    monkeypatch.setattr(dispatch.race, "is_raced", lambda _: False)
    call = Call(torch.randn(40, 320, device=DEVICE), random_layer(format)[0]._replace(format=format), torch.float32)
    for _ in range(2):
        dispatch.backend_for(call, False, 40)
        forget_warnings()  # as each sampling run does
    assert caplog.text.count("precision to int8") == times


@pytest.mark.parametrize(("shape", "rows", "is_exact"), [(8192, 128, True), (8192, 129, False), (1024, 128, False)])
def test_a_prompts_rows_spare_a_large_weight_its_second_rounding(shape, rows, is_exact):
    weight = Rerounded.of_weight(Fp8().quantize(torch.randn(shape, 1024, device=DEVICE)))
    x = torch.randn(rows, 1024, device=DEVICE)
    found = snr(linear(x, weight), x @ weight.dequantize().T)
    assert found > 55 if is_exact else 35 < found < 45
