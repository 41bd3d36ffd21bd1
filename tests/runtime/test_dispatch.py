"""Each platform gets a back end that can run there, and a back end that fails is dropped, with one warning."""

import inspect
import sys
from functools import partial

import pytest
import torch

from comfyui_octavo.cli import main
from comfyui_octavo.cli.support import diagnosis
from comfyui_octavo.errors import OctavoError, forget_warnings
from comfyui_octavo.kernels import availability, hardware, launch
from comfyui_octavo.kernels.gemm import tiles
from comfyui_octavo.kernels.operands import Epilogue, Prologue, RowOp
from comfyui_octavo.kernels.reference import torch_ops
from comfyui_octavo.quant.formats import W4A8, W6A8, Fp8, Int8, MxFp8, mxfp8, quantize_smoothed
from comfyui_octavo.runtime import activated, backends, dispatch, replay
from comfyui_octavo.runtime.call import Call
from comfyui_octavo.runtime.check import load_reference_kernels
from comfyui_octavo.runtime.linear import dense, linear, multiply
from comfyui_octavo.runtime.lora import Lora
from support import DEVICE, snr

FOLDED = MxFp8(folded=True)
RTX_50 = hardware.Gpu("sm_120")


@pytest.fixture(autouse=True)
def _own_dispatcher():
    dispatch.dispatcher_for.cache_clear()
    yield
    dispatch.dispatcher_for.cache_clear()


def failures():
    return dispatch.dispatcher_for(DEVICE).failures


def pretend_gpu(monkeypatch, arch, kitchen=False):
    from comfy_kitchen.registry import registry

    monkeypatch.setattr(hardware, "gpu_of", lambda _: hardware.Gpu(arch))
    monkeypatch.setattr(registry, "is_available", lambda _: kitchen)


def chosen(format):
    return dispatch.dispatcher_for(DEVICE).describe(format, False)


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
    dispatcher = dispatch.dispatcher_for(torch.device("cpu"))
    for _ in range(3):
        dispatcher.backend_for(Call(torch.randn(40, 320), weight, torch.float32), False, 40)
        assert "Triton cannot be imported" in dispatcher.describe(format, True)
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


def _layer(format, shape=(96, 320)):
    smooth, up, down = (torch.randn(size, device=DEVICE) for size in (shape[1], (shape[0], 5), (5, shape[1])))
    weight = quantize_smoothed(format, torch.randn(shape, device=DEVICE), (smooth / 4).exp().bfloat16())
    return weight, Lora.beside(weight, up, down / 4)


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
    with replay._Tape() as tape:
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
    weight, lora = _layer(format, shape)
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
    weight, _ = _layer(format)
    names = []
    monkeypatch.setattr(hardware, "gpu_of", lambda _: hardware.Gpu("sm_90", "", 132, 227 * 1024))
    monkeypatch.setattr(launch, "_start", lambda kernel, *_: names.append(kernel.__name__))
    name = "triton_int8" if format.code_dtype == torch.int8 else "triton_fp8"
    backend = backends.BACKENDS[name if kernel == "pointer" else f"{name}_{kernel}"]
    backend.run(Call(torch.randn(40, 320, device=DEVICE).half(), weight, torch.float16))
    assert names == ["octavo_rows", f"octavo_gemm_{kernel}"]


def _break(monkeypatch, name, product):
    """Replace a back end by one that every device supports, and whose second stage is `product`."""
    broken = backends.BACKENDS["torch_int8"]._replace(description=backends.BACKENDS[name].description, product=product)
    monkeypatch.setitem(backends.BACKENDS, name, broken)


_correct = backends.BACKENDS["torch_int8"].product


def _raises(*_):
    raise RuntimeError("Python.h: No such file")


def _nan(activations, call):
    return _correct(activations, call) * torch.nan


@pytest.mark.parametrize(("run", "why"), [(_raises, "Python.h"), (_nan, "away from the reference")])
def test_a_backend_that_fails_or_is_wrong_is_dropped_with_one_warning(monkeypatch, caplog, run, why):
    _break(monkeypatch, "triton_int8_hopper", run)
    x, (weight, _) = torch.randn(40, 320, device=DEVICE), _layer(Int8(64))
    assert all(snr(linear(x, weight), x @ weight.dequantize().T) > 38 for _ in range(4))
    assert caplog.text.count(why) == 1 and why in chosen(Int8(64))


def test_running_out_of_memory_is_not_held_against_a_backend(monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    _break(monkeypatch, "triton_int8_hopper", full)
    with pytest.raises(torch.OutOfMemoryError):
        linear(torch.randn(40, 320, device=DEVICE), _layer(Int8(64))[0])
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
    monkeypatch.setattr(comfy_kitchen, "int8_linear", _raises)
    x, weight = torch.randn(40, 320, device=DEVICE), Int8(64).quantize(torch.randn(96, 320, device=DEVICE))
    result = activated.activated_linear(x, weight, False, None, None, "gelu_tanh", None, 0.0, None, None)
    assert snr(result, torch.nn.functional.gelu(x, approximate="tanh") @ weight.dequantize().T) > 35
    assert "an activation runs apart" in caplog.text and "kitchen_int8" in failures()


@pytest.mark.parametrize("format", [Int8(64), Int8(), Int8(per_tensor=True), Fp8(), MxFp8(), W4A8(64)], ids=str)
def test_a_weight_is_decoded_without_triton(format):
    x, (weight, lora) = torch.randn(40, 320, device=DEVICE).half(), _layer(format)
    result = backends.DECODED["torch_weight_only"].run(Call(x, weight, x.dtype, lora))
    assert snr(result, x.float() @ dense(weight, lora).T) > 55


@pytest.mark.gpu
def test_a_decoded_weight_is_each_layers_own_once_its_launch_is_replayed():
    x = torch.randn(1024, 320, device=DEVICE).half()
    for weight in [_layer(Int8(64))[0] for _ in range(5)]:
        result = backends.DECODED["triton_weight_only"].run(Call(x, weight, x.dtype))
        assert snr(result, x.float() @ weight.dequantize().T) > 55


def test_doctor_exits_0_only_when_a_backend_works(monkeypatch, capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert torch.__version__ in printed and printed.count(" ok ") == 7 * max(1, torch.cuda.device_count())
    monkeypatch.setattr(diagnosis, "linear", _raises)
    assert main(["doctor"]) == 1 and "FAILED" in capsys.readouterr().out


def test_a_bad_call_is_not_held_against_any_backend():
    x, (weight, _), before = torch.randn(40, 320, device=DEVICE), _layer(Int8(64)), chosen(Int8(64))
    with pytest.raises(ValueError, match="bias"):
        linear(x, weight, torch.zeros(5, device=DEVICE))
    with pytest.raises((RuntimeError, ValueError)):
        linear(x, weight, lora=Lora(x.new_zeros(32, 7), x.new_zeros(96, 32)))
    assert chosen(Int8(64)) == before


def test_a_product_that_fails_halfway_is_not_added_twice(monkeypatch):
    def halfway(activations, call):
        result = _correct(activations, call)
        return _raises() if call.x is x else result

    def add_to_zeros():
        out = x.new_zeros(40, 96)
        return multiply(Call(x, weight, x.dtype, epilogue=Epilogue(out=out, residual=out)))

    _break(monkeypatch, "triton_int8_hopper", halfway)
    x, (weight, _) = torch.randn(40, 320, device=DEVICE), _layer(Int8(64))
    with pytest.raises(RuntimeError, match="Run again"):
        add_to_zeros()
    assert snr(add_to_zeros(), x @ weight.dequantize().T) > 38


LOSSES = {
    "bias": lambda call: call._replace(epilogue=call.epilogue._replace(bias=None)),
    "gate": lambda call: call._replace(epilogue=call.epilogue._replace(gate=None)),
    "residual": lambda call: call._replace(epilogue=call.epilogue._replace(residual=None)),
    "LoRA": lambda call: call._replace(lora=None),
    "smoothing": lambda call: call._replace(weight=call.weight._replace(smooth=None)),
    "prologue": lambda call: call._replace(prologue=Prologue(call.prologue.ops[:1])),
}


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
def test_a_kernel_that_is_wrong_in_one_part_is_caught_after_the_bare_product_passed(monkeypatch, lose):
    """The real operands are such that the fault hardly shows in them."""
    _break(monkeypatch, "triton_int8_hopper", lambda _, call: backends.BACKENDS["torch_int8"].run(lose(call)))
    x, (weight, lora) = torch.randn(40, 320, device=DEVICE), _layer(Int8(64))
    linear(x, weight._replace(smooth=None))
    assert not failures()
    weight, lora = weight._replace(smooth=torch.ones_like(weight.smooth)), lora._replace(up=lora.up * 1e-4)
    prologue = Prologue((RowOp("silu"), RowOp("mul", operand=x.new_ones(1, 320))))
    epilogue = Epilogue(x.new_zeros(96), gate=x.new_ones(96), residual=x.new_zeros(40, 96))
    multiply(Call(x, weight, x.dtype, lora, prologue, epilogue))
    assert "away from the reference" in chosen(Int8(64))


@pytest.mark.parametrize("format", [Int8(), Int8(64), Int8(per_tensor=True), Fp8(), MxFp8(), W4A8(64)], ids=str)
def test_many_float_rows_go_through_a_decoded_weight(monkeypatch, format):
    monkeypatch.setitem(
        backends.BACKENDS,
        "triton_weight_only",
        backends.DECODED["triton_weight_only"]._replace(needs=(), product=_raises),
    )
    x, (weight, lora) = torch.randn(1024, 320, device=DEVICE).half(), _layer(format)
    assert snr(linear(x, weight, None, True, lora), x.float() @ dense(weight, lora).T) > 55
    assert not failures()


@pytest.mark.parametrize("format", [Fp8(), MxFp8(folded=True), MxFp8()], ids=str)
@pytest.mark.parametrize(("arch", "times"), [("sm_86", 1), ("sm_89", 0)])
def test_fp8_on_a_gpu_without_it_says_once_that_int8_would_be_faster(monkeypatch, caplog, format, arch, times):
    pretend_gpu(monkeypatch, arch)
    monkeypatch.setattr(dispatch, "check", lambda *_: None)
    monkeypatch.setattr(dispatch.race, "is_raced", lambda _: False)
    call = Call(torch.randn(40, 320, device=DEVICE), _layer(format)[0]._replace(format=format), torch.float32)
    for _ in range(2):
        dispatch.dispatcher_for(DEVICE).backend_for(call, False, 40)
        forget_warnings()  # as each sampling run does
    assert caplog.text.count("the model as int8") == times


def test_a_weight_of_zeros_does_not_let_a_wrong_backend_through(monkeypatch):
    _break(monkeypatch, "triton_int8_hopper", lambda *args: _correct(*args) * 0)
    linear(torch.randn(40, 320, device=DEVICE), Int8(64).quantize(torch.zeros(96, 320, device=DEVICE)))
    assert "away from the reference" in chosen(Int8(64))


def test_loading_the_reference_kernels_launches_none_of_tritons_and_draws_no_random_numbers(monkeypatch):
    """It runs on another thread than the sampler's, perhaps at the same time."""
    monkeypatch.setattr(launch, "_start", lambda *_: pytest.fail("a kernel was launched"))
    generator = torch.cuda if DEVICE.type == "cuda" else torch
    state = generator.get_rng_state()
    load_reference_kernels(DEVICE)
    assert torch.equal(generator.get_rng_state(), state)
