"""An error switches a kernel off for one run, a wrong result for good, and every run that goes without it is told."""

import contextlib
import errno
import types
import weakref

import pytest
import torch
import torch.nn.functional as F

from comfyui_octavo.errors import collect_warnings, is_out_of_memory
from comfyui_octavo.fallback import Failures
from comfyui_octavo.kernels import hardware, launch
from comfyui_octavo.quant.formats import Int8
from comfyui_octavo.runtime import accuracy, activated, autotune, backends, dispatch, products, race, replay
from comfyui_octavo.runtime.attention import backends as attention_backends
from comfyui_octavo.runtime.attention import race as attention_race
from comfyui_octavo.runtime.call import Call
from comfyui_octavo.runtime.linear import linear
from comfyui_octavo.system import availability
from comfyui_octavo.system.device import device_state
from support import DEVICE, snr
from support.backends import (
    break_backend,
    correct_product,
    failures,
    own_device_state,  # noqa: F401  (every test uses it)
    raises,
)

BEST = "triton_int8_hopper"


def wrapped(error):
    outer = RuntimeError("at 12:4")
    outer.__cause__ = error
    return outer


NO_MEMORY = [
    MemoryError(),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    RuntimeError("CUDA_ERROR_OUT_OF_MEMORY"),
    RuntimeError("hipErrorOutOfMemory"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
    RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes"),
    OSError(errno.ENOMEM, "Cannot allocate memory"),
    wrapped(MemoryError()),
]


def failing(errors, otherwise):
    """A function that raises each of a list of errors in turn, and then works."""

    def function(*args, **kwargs):
        if errors:
            raise errors.pop(0)
        return otherwise(*args, **kwargs)

    return function


@pytest.fixture
def x():
    return torch.randn(40, 320, device=DEVICE)


@pytest.fixture
def weight():
    return Int8(64).quantize(torch.randn(96, 320, device=DEVICE))


def warnings_of(run):
    with collect_warnings() as warnings:
        run()
    return " ".join(warnings)


@pytest.mark.parametrize("error", NO_MEMORY, ids=repr)
def test_a_lack_of_any_memory_in_a_first_use_check_is_held_against_nothing(monkeypatch, x, weight, error):
    break_backend(monkeypatch, BEST, failing([error], correct_product))
    with pytest.raises(type(error)):
        linear(x, weight)
    assert not failures() and not warnings_of(lambda: linear(x, weight))


def test_a_kernel_that_is_too_large_for_the_gpu_is_not_taken_for_a_lack_of_memory():
    assert not is_out_of_memory(RuntimeError("out of resource: shared memory, Required: 131072"))


def test_the_next_run_has_the_back_end_back(monkeypatch, x, weight):
    break_backend(monkeypatch, BEST, failing([OSError("the cache is locked")], correct_product))
    assert "the cache is locked" in warnings_of(lambda: linear(x, weight))
    assert not warnings_of(lambda: linear(x, weight)) and not failures()


def test_what_keeps_failing_is_tried_ever_more_rarely_and_every_run_is_told():
    table, tried = Failures(), []
    for run in range(80):
        with collect_warnings() as warnings:
            for _ in range(2):
                assert table.attempt("key", lambda run=run: tried.append(run) or raises(), lambda: 7, "slow") == 7
        assert warnings == ["slow (RuntimeError: Python.h: No such file)."]
    assert tried == [0, 1, 9, 73]


def test_a_back_end_that_was_wrong_once_stays_off(monkeypatch, x, weight):
    factors = [2]
    break_backend(monkeypatch, BEST, lambda *args: correct_product(*args) * (factors.pop() if factors else 1))
    assert all("away from the reference" in warnings_of(lambda: linear(x, weight)) for _ in range(3))


def test_a_call_that_fails_every_check_is_held_against_no_back_end(monkeypatch, x, weight):
    break_backend(monkeypatch, BEST, correct_product)
    monkeypatch.setattr(backends.Backend, "run", raises)
    with pytest.raises(RuntimeError, match="No such file"):
        linear(x, weight)
    assert not failures()


@pytest.fixture
def raced(monkeypatch):
    """A GPU on which a library may win. Returns a function that gives a long call's back end."""
    pytest.importorskip("triton")
    monkeypatch.setattr(hardware, "gpu_of", lambda _: hardware.Gpu("sm_89"))
    monkeypatch.setattr(dispatch, "check", lambda *_: None)
    monkeypatch.setattr(race, "is_raced", lambda _: True)
    monkeypatch.setattr(race, "race_tiles", lambda *_: None)
    autotune.remember(hardware.Gpu("sm_89"), "int8 tiles", "mma", {"mma": 1.0})
    x = torch.zeros(4096, 16, device=DEVICE)
    call = Call(x, Int8().quantize(torch.randn(16, 16, device=DEVICE)), x.dtype)
    return lambda: dispatch.backend_for(call, False, 4096)[0]


def test_a_race_that_ran_out_of_memory_is_run_in_the_next_run(monkeypatch, raced):
    def times(_, calls):
        return {name: 1.0 if name == "cublas_int8" else 2.0 for name in calls}

    monkeypatch.setattr(race, "check", lambda *_: None)
    monkeypatch.setattr(race, "timing_probe", lambda *_: lambda _: lambda: None)
    monkeypatch.setattr(autotune, "best_times", failing([torch.OutOfMemoryError()], times))
    assert raced() == raced() == "triton_int8_mma"
    with collect_warnings():
        assert raced() == "cublas_int8"


@pytest.mark.parametrize(("in_place", "later"), [(False, "cublas_int8"), (True, "triton_int8_mma")])
def test_a_library_that_gave_way_is_named_and_comes_back_unless_it_cost_the_run(monkeypatch, raced, in_place, later):
    monkeypatch.setattr(race, "race_backends", lambda _race, _call, names: names[-1])
    monkeypatch.setenv("OCTAVO_SKIP_ROUTES", "kitchen_int8")
    with pytest.raises(RuntimeError, match="Run again") if in_place else contextlib.nullcontext():
        dispatch.fall_back(DEVICE, raced(), torch.OutOfMemoryError(), raced, in_place)
    assert raced() == "triton_int8_mma"
    with collect_warnings() as warnings:
        assert raced() == later
    assert any("torch's int8 GEMM failed" in warning for warning in warnings) == in_place


@pytest.mark.parametrize("decode", [raises, lambda x, weight, bias: F.linear(x, weight.codes.to(x.dtype), bias)])
def test_comfy_kitchens_decoder_is_checked(monkeypatch, x, weight, decode):
    monkeypatch.setenv("OCTAVO_SKIP_ROUTES", "triton_weight_only")
    monkeypatch.setattr(dispatch, "_is_decoded", lambda *_: True)  # as on a GPU
    monkeypatch.setattr(products, "kitchen_cuda", lambda _: None)
    x, truth = x.bfloat16(), x @ weight.dequantize().T
    assert snr(linear(x, weight, weight_only=True), truth) > 40 and not failures()
    device_state.cache_clear()
    monkeypatch.setattr(products, "_kitchen_decoded", decode)
    for _ in range(2):
        with collect_warnings() as warnings:
            assert snr(linear(x, weight, weight_only=True), truth) > 40
        assert any("decoding the weight failed" in warning for warning in warnings)


@pytest.mark.gpu
def test_torchs_int8_gemm_is_checked_on_a_gpu(monkeypatch, x, weight):
    monkeypatch.setenv("OCTAVO_SKIP_ROUTES", ",".join(name for name in weight.format.backends if name != "torch_int8"))
    int_mm = torch._int_mm
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: int_mm(a, b) * 2)
    assert snr(linear(x, weight), x @ weight.dequantize().T) > 38 and "torch_int8" in failures()


@pytest.fixture
def without_triton(monkeypatch):
    """Returns `activated_linear` for a norm, a bias and a gated residual, with its true result."""
    monkeypatch.setattr(hardware, "gpu_of", lambda _: hardware.Gpu("sm_75"))

    def run(x, weight, scale_shape=(96,)):
        gain, bias, residual, scale = (torch.randn(size, device=DEVICE) for size in (320, 96, (40, 96), scale_shape))
        truth = residual + scale * F.linear(F.rms_norm(x, (320,), gain, 1e-6), weight.dequantize(), bias)
        return activated.activated_linear(x, weight, False, None, bias, "rms_norm", gain, 1e-6, residual, scale), truth

    return run


@pytest.mark.parametrize("lost", [None, "input_act", "input_act_weight", "bias", "residual", "residual_scale"])
def test_comfy_kitchens_fused_linear_is_checked(monkeypatch, without_triton, x, weight, lost):
    def fused(x, weight, bias, **given):
        parts = {name: value for name, value in {"bias": bias, **given}.items() if name != lost}
        x = F.rms_norm(x, (320,), eps=parts["input_act_eps"]) if "input_act" in parts else x
        y = products.kitchen_linear(x * parts.get("input_act_weight", 1), weight, parts.get("bias"))
        return parts.get("residual", 0) + parts.get("residual_scale", 1) * y

    monkeypatch.setattr(activated, "_kitchen_fuses", lambda: True)
    monkeypatch.setattr(activated, "kitchen_linear", fused)
    for scale_shape in [(96,), (40, 1)]:
        with collect_warnings() as warnings:
            assert snr(*without_triton(x * 3, weight, scale_shape)) > 35
        assert any("an activation runs apart" in warning for warning in warnings) == bool(lost)


@pytest.mark.parametrize("act", activated.INPUT_ACTS)
@pytest.mark.parametrize("rows", [2, 600])
def test_the_real_fused_linear_passes_its_check(without_triton, weight, act, rows):
    if not activated._kitchen_fuses():
        pytest.skip("this comfy-kitchen fuses nothing")
    shapes = (2, rows, 640 if act in ("swiglu", "situ") else 320), 96, 320, (2, rows, 96), 96
    x, bias, gain, residual, scale = (torch.randn(shape, device=DEVICE).bfloat16() for shape in shapes)
    activated.activated_linear(x, weight, False, None, bias, act, gain, 1e-6, residual, scale)
    assert not failures()


def test_the_pass_after_an_activated_linear_falls_back_too(monkeypatch, without_triton, x, weight):
    monkeypatch.setattr(activated, "_kitchen_fuses", lambda: False)
    monkeypatch.setattr(activated, "quantizer_ops", lambda _: types.SimpleNamespace(transform_rows=raises))
    with collect_warnings() as warnings:
        assert snr(*without_triton(x, weight, (40, 96))) > 35
    assert any("a fused pass runs in torch" in warning for warning in warnings)


def test_tritons_trial_launch_is_repeated_in_the_run_after_it_failed(monkeypatch):
    errors = [MemoryError(), OSError("the cache is locked")]
    kernels = types.SimpleNamespace(quantize_rows=failing(errors, availability.torch_ops.quantize_rows))
    monkeypatch.setattr(availability, "triton_unsupported", lambda _: None)
    monkeypatch.setattr(availability, "triton_ops", lambda: kernels)
    with pytest.raises(MemoryError):
        availability.quantizer_ops(DEVICE)
    assert availability.quantizer_ops(DEVICE) is availability.torch_ops
    with collect_warnings():
        assert availability.quantizer_ops(DEVICE) is kernels


def test_an_attention_that_failed_in_its_race_is_raced_in_the_next_run(monkeypatch):
    one = attention_backends.AttentionBackend("one", attention_backends.exact)
    monkeypatch.setattr(attention_race, "supported", lambda _: [one])
    monkeypatch.setattr(attention_race, "_WIDTH", 128)
    monkeypatch.setattr(attention_race, "_quickest_exact", lambda *_: lambda: 2.0)
    monkeypatch.setattr(attention_race, "_checked", failing([OSError("the cache is locked")], lambda *_: lambda: 1.0))
    monkeypatch.setattr(autotune, "best_times", lambda _, calls: {name: call() for name, call in calls.items()})
    for expected in (None, one):
        with collect_warnings() as warnings:
            assert all(attention_race.winner(DEVICE, torch.bfloat16, 128, 4096) is expected for _ in range(2))
        assert len(warnings) == (expected is None)


def test_exact_attention_does_not_lose_a_race_for_lack_of_memory(monkeypatch, x):
    monkeypatch.setattr(attention_race, "exact", failing([torch.OutOfMemoryError()], raises))
    with pytest.raises(torch.OutOfMemoryError):
        attention_race._quickest_exact([x], 1.0)


@pytest.mark.parametrize("is_backend", [False, True])
def test_the_temporaries_of_what_failed_are_freed_before_the_fallback_runs(is_backend):
    def fast():
        temporary = torch.ones(4)
        made.append(weakref.ref(temporary))
        raises()

    made = []
    if is_backend:
        try:
            fast()
        except RuntimeError as error:
            assert dispatch.fall_back(DEVICE, BEST, error, lambda: made[0]() is None)
    else:
        assert Failures().attempt("key", fast, lambda: made[0]() is None, "slow")


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("spoiled", [0, 1], ids=["result", "truth"])
def test_a_value_that_is_not_finite_is_an_infinite_error(spoiled, value):
    pair = torch.ones(2, 8)
    pair[spoiled, 3] = value
    assert accuracy.relative_error(*pair) == torch.inf
    with pytest.raises(ArithmeticError, match="not finite"):
        accuracy.require_close(*pair, 1e9)


@pytest.mark.gpu
@pytest.mark.parametrize("failing_run", [0, 1])
def test_a_call_is_replayed_although_an_early_run_of_it_failed(monkeypatch, x, failing_run):
    from comfyui_octavo.kernels import triton_ops

    cache, launched, start = replay.ReplayCache(), [], launch._start
    monkeypatch.setattr(launch, "_start", lambda *args: launched.append(1) or start(*args))
    for run in range(4):
        launched.clear()
        if run == failing_run:
            with pytest.raises(RuntimeError):
                cache.run((x,), raises)
        else:
            cache.run((x,), lambda: triton_ops.quantize_rows(x, torch.float16)[0])
    assert not launched


@pytest.mark.gpu
def test_every_run_is_told_of_a_triton_that_launches_differently(monkeypatch, x, weight):
    monkeypatch.delattr(replay._Launch, "at")
    for _ in range(2):
        assert "costs more in Python" in warnings_of(lambda: [linear(x, weight) for _ in range(4)])
