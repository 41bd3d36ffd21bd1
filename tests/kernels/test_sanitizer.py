"""The Hopper kernels, whose barriers are placed by hand, under NVIDIA's compute-sanitizer."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from comfyui_octavo.kernels.hardware import gpu_of
from support import DEVICE, child_environment

WORKLOAD = Path(__file__).with_name("hopper_workload.py")
LAUNCHES = {"all": 10, "least": 8}
KERNELS = Path(__file__).parents[2] / "kernels"
SOURCES = {"octavo_gemm_hopper": "gemm/hopper.py", "octavo_attention_hopper": "attention/hopper.py"}


def source_lines(kernel):
    return [line.strip() for line in (KERNELS / SOURCES[kernel]).read_text(encoding="utf-8").splitlines()]


def is_tritons_dispatch(race):
    """Whether all the accesses in one of racecheck's reports are in code that Triton adds for `warp_specialize`.

    The first warps write a byte that tells each other warp which function to run. A barrier of the whole block lies
    between that write and its read, but the two sides reach it at different instructions, and racecheck reports a race.
    """
    accesses = re.findall(r"access at (\w+)\+0x\w+ in hopper\.py:(\d+)", race)
    return 0 < len(accesses) == race.count("access at") and all(
        kernel in SOURCES and source_lines(kernel)[int(line) - 1] in (f"def {kernel}(", "gl.warp_specialize(")
        for kernel, line in accesses
    )


def find_sanitizer():
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


@pytest.mark.gpu
@pytest.mark.parametrize(("tool", "work"), [("memcheck", "all"), ("racecheck", "least"), ("synccheck", "all")])
def test_the_hopper_kernels_are_clean(tool, work, tmp_path):
    if gpu_of(DEVICE).sm != 90:
        pytest.skip("needs a Hopper GPU")
    sanitizer = find_sanitizer()
    if sanitizer is None:
        pytest.skip("compute-sanitizer is neither on the PATH nor in the CUDA toolkit's bin folder")
    # In torch's caching allocator, an access past one tensor would land in the same allocation, and go unseen.
    env = child_environment(tmp_path) | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    options = [
        f"--tool={tool}",
        "--kernel-name=kernel_substring=_hopper",
        "--target-processes=application-only",  # not the compilers that Triton starts
        "--report-api-errors=no",  # libraries probe the driver with calls that are meant to fail
        "--launch-timeout=240",  # importing torch can outlast the default, and the sanitizer then waits for ever
    ]
    command = [sanitizer, *options, sys.executable, WORKLOAD, work]
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    output = done.stdout + done.stderr
    if "Device not supported" in output:
        pytest.skip("compute-sanitizer does not support this device, as happens in some sandboxes")
    assert done.returncode == 0, output
    assert output.count("launched octavo_gemm_hopper") == LAUNCHES[work], output
    assert "launched octavo_attention_hopper" in output
    excused = sum(map(is_tritons_dispatch, output.split("Race reported")[1:]))
    assert re.search(rf"SUMMARY: {excused} (error|hazard)", output), output


@pytest.mark.parametrize("kernel", SOURCES)
def test_a_race_with_any_line_of_ours_is_not_excused(kernel):
    def race(*starts):
        lines = source_lines(kernel)
        numbers = [next(n for n, line in enumerate(lines, 1) if line.startswith(start)) for start in starts]
        return "\n".join(f"Write access at {kernel}+0x4690 in hopper.py:{number} [6 hazards]" for number in numbers)

    dispatch = race(f"def {kernel}(", "gl.warp_specialize(")
    assert is_tritons_dispatch(dispatch)
    assert not is_tritons_dispatch(dispatch + race("mbarrier.init("))
    assert not is_tritons_dispatch(dispatch + f"Read access at {kernel}+0x100 in convert.py:3")
