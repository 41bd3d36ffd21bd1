"""Compiling on other threads: a launch waits for its own kernel, and precompiling runs nothing."""

import threading

import pytest
import torch

from comfyui_octavo.kernels import hardware, launch, triton_ops
from comfyui_octavo.kernels.launch_log import launch_log, wait_for
from comfyui_octavo.quant.formats import W4A8, Int8
from comfyui_octavo.runtime import autotune, compile_queue, dispatch, precompile, race
from comfyui_octavo.runtime.linear import linear
from comfyui_octavo.system.device import device_state
from support.backends import own_device_state  # noqa: F401  (every test uses it)


def test_a_placeholder_and_its_views_name_a_device_and_hold_no_memory():
    device = torch.device("cuda", 3)
    x = compile_queue.placeholder((2**20, 2**20), (2**20, 1), torch.bfloat16, device)
    assert all(y.device == device and y.is_meta for y in (x, x[5:, :7], x.new_empty(4)))


def test_precompiling_queues_each_variant_once_and_launches_nothing(monkeypatch):
    compiled = []
    monkeypatch.setattr(compile_queue, "_queued", set())
    monkeypatch.setattr(launch, "_compile", lambda *arguments: compiled.append(arguments))
    monkeypatch.setattr(launch, "_start", None)
    monkeypatch.setattr(launch, "_variant", lambda kernel, device, args, options: args[-1])
    with compile_queue.precompiling():
        for rows, width in ((40, 256), (77, 256), (40, 512)):
            x = compile_queue.placeholder((rows, width), (width, 1), torch.bfloat16, torch.device("cpu"))
            triton_ops.quantize_rows(x, torch.int8, 256)
    for future in list(compile_queue.unfinished.values()):
        future.result()
    assert len(compiled) == 2 and not compile_queue.is_precompiling()


def test_a_launch_waits_for_a_running_compile_and_outlives_its_failure():
    started, may_end, ended = threading.Event(), threading.Event(), []

    def compile():
        started.set()
        may_end.wait()
        ended.append(True)
        raise RuntimeError("no compiler")

    with compile_queue.precompiling():
        launch_log.compiles[compile] = compile
    started.wait()
    threading.Timer(0.05, may_end.set).start()
    wait_for(compile)
    assert ended


def test_a_postponed_compile_waits_to_be_started_and_runs_once():
    def compile():
        runs.append(True)
        done.set()

    runs, done = [], threading.Event()
    for _ in range(2):
        with compile_queue.precompiling(postpone=True):
            launch_log.compiles[compile] = compile
    assert compile not in compile_queue._queued
    compile_queue.start_postponed()
    assert done.wait(60) and len(runs) == 1


CALLS = {  # format, weight-only, rows, the winner of the shape's race
    "int8": (Int8(256), False, 300, None),
    "few rows": (Int8(256), False, 2, None),
    "weight-only": (Int8(256), True, 300, None),
    "weight-only, decoded": (Int8(256), True, 2048, None),
    "packed": (W4A8(), False, 300, None),
    "packed, decoded": (W4A8(), True, 2048, None),
    "our GEMM won": (Int8(256), False, 4096, "triton_int8_mma"),
    "a library won": (Int8(256), False, 4096, "cublas_int8"),
}


@pytest.mark.parametrize(("format", "weight_only", "rows", "winner"), CALLS.values(), ids=CALLS)
def test_the_kernels_that_are_precompiled_are_those_that_run(monkeypatch, format, weight_only, rows, winner):
    """The launches are only noted, so this needs no GPU."""
    gpu, cpu = hardware.Gpu("sm_89", "made up", 128), torch.device("cpu")
    weight, launched = format.quantize(torch.randn(256, 512)), set()
    monkeypatch.setenv("OCTAVO_SKIP_ROUTES", "kitchen_int8")
    monkeypatch.setattr(hardware, "gpu_of", lambda _: gpu)
    monkeypatch.setattr(dispatch, "check", lambda *_: None)
    monkeypatch.setattr(race, "race_tiles", lambda *_: None)
    monkeypatch.setattr(launch, "_variant", lambda kernel, _, args, __: (kernel.__name__, args[-1]))
    monkeypatch.setattr(launch, "_start", lambda kernel, _, __, args, ___: launched.add((kernel.__name__, args[-1])))
    monkeypatch.setattr(compile_queue, "_start", lambda _: None)
    monkeypatch.setattr(race, "is_raced", lambda _: True)
    device_state(cpu).quantizer_ops = triton_ops
    if winner:
        times = dict.fromkeys(["triton_int8_mma", "cublas_int8"], 2.0) | {winner: 1.0}
        autotune.remember(gpu, "int8 Linear 512 to 256", winner, times)
    with compile_queue.precompiling():
        precompile.precompile_call(precompile.plain_call(weight, None, rows, torch.bfloat16, cpu), weight_only, rows)
        queued = set(launch_log.compiles)
    assert not launched and not device_state(cpu).picks
    linear(torch.zeros(rows, 512, dtype=torch.bfloat16), weight, weight_only=weight_only)
    assert queued == {kernel for kernel in launched if "finish" not in kernel[0]} != set()  # that follows a library
