"""Each kernel compiles for GPUs that are not here: to tensor-core instructions, within shared memory and registers."""

import json
import re
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

import triton

from support import child_environment
from support.kernels import torch_ops, triton_ops
from support.offline import GPUS

TRITON = tuple(int(part) for part in triton.__version__.split(".")[:2])
MMA_SYNC = {"int8": r"mma\.sync.*s8\.s8", "fp8": r"mma\.sync.*e4m3", "float": r"mma\.sync.*f16"}
AMPERE = {kind: MMA_SYNC[kind] for kind in ("int8", "float")}
# Before 3.8, Triton compiles no int8 `tl.dot` to tcgen05, whatever its shape.
SM_100_INT8 = r"tcgen05.*kind::i8" if TRITON >= (3, 8) else MMA_SYNC["int8"]
MATRIX_INSTRUCTIONS = {
    "sm_80": AMPERE,
    "sm_86": AMPERE,
    "sm_89": MMA_SYNC,
    "sm_90": {"int8": r"wgmma.*s8\.s8", "fp8": r"wgmma.*e4m3", "float": r"mma.*f16"},
    "sm_100": {"int8": SM_100_INT8, "fp8": r"tcgen05.*f8f6f4", "float": r"mma.*f16"},
    "sm_120": MMA_SYNC,
    "gfx1100": {"int8": r"v_wmma_i32.*iu8", "float": r"v_wmma_f32.*f16"},
}

# The kernels that do spill: bytes a thread with (Triton 3.6, Triton 3.8). None may get worse, and no other may spill.
KNOWN_SPILLS = {
    ("sm_86", "int8 mma 64x128x128, bare"): (0, 8),
    ("sm_89", "int8 mma 64x128x128, bare"): (0, 8),
    ("sm_90", "int8 hopper 128x256x128, gated residual"): (0, 16),
    ("sm_90", "int8 hopper 128x256x128, LoRA"): (64, 80),
    ("sm_90", "int8 hopper 128x256x128, LoRA and gated residual"): (16, 56),
    ("sm_100", "int8 tma 128x128x128, gated residual"): (0, 704),
    ("sm_100", "int8 tma 128x128x128, LoRA and gated residual"): (0, 176),
    ("sm_100", "int8 tma 128x128x64, LoRA and gated residual"): (0, 200),
    ("sm_100", "int8 pointer 128x128x128, LoRA and gated residual"): (0, 480),
    ("sm_120", "int8 mma 128x256x64, LoRA and gated residual"): (8, 88),
    ("gfx1100", "int8 pointer 128x128x64, gated residual"): (36, 0),
    ("gfx1100", "int8 pointer 64x64x64 split, bare"): (564, 0),
    ("gfx1100", "weight-only"): (256, 112),
    ("gfx1100", "project_down"): (656, 0),
    ("gfx1100", "GEMV, int8"): (0, 68),
    ("gfx1100", "a token's attention, 128"): (476, 64),
    # A convolution holds a tap's sums beside the total. These tiles are quick all the same, or must win a race.
    ("sm_89", "convolution, portable 128x96x128, 4 warps, 3 stages"): (8, 64),
    ("sm_89", "convolution, portable 128x128x64, 4 warps, 4 stages"): (40, 40),
    ("sm_89", "convolution, portable 256x128x128, 8 warps, 3 stages"): (64, 64),
    # An int8 LoRA's sums need registers beside the product's.
    ("sm_80", "int8 pointer 128x128x128, int8 LoRA"): (456, 472),
    ("sm_86", "int8 mma 128x256x64, int8 LoRA"): (40, 0),
    ("sm_89", "int8 mma 128x256x64, int8 LoRA"): (40, 0),
    ("sm_100", "int8 tma 128x128x128, int8 LoRA"): (352, 624),
    ("sm_120", "int8 tma 128x128x64, int8 LoRA"): (360, 352),
    ("sm_120", "int8 mma 128x256x64, int8 LoRA"): (184, 200),
    ("gfx1100", "int8 pointer 128x128x64, int8 LoRA"): (440, 88),
    ("sm_80", "attention"): (80, 40),
    ("sm_86", "attention"): (96, 72),
    ("sm_89", "attention"): (96, 72),
    ("sm_100", "attention"): (72, 0),
    ("sm_120", "attention"): (96, 120),
    ("gfx1100", "attention"): (556, 608),
}


def allowed_spill(arch, name):
    """With a Triton that is not in the table, the larger of its two figures."""
    known = KNOWN_SPILLS.get((arch, name), (0, 0))
    return {(3, 6): known[0], (3, 8): known[1]}.get(TRITON, max(known))


@pytest.fixture(scope="module")
def compile_for(tmp_path_factory):
    """Describe an architecture's compiled kernels. One process serves all, since starting it takes seconds."""
    folder = tmp_path_factory.mktemp("compile")
    env, log, children = child_environment(folder), folder / "stderr.txt", []

    def start():
        with log.open("w") as stderr:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
            command = [sys.executable, "-m", "support.compile_all"]
            return subprocess.Popen(command, env=env, cwd=folder, text=True, **pipes)

    def ask(arch):
        if not children:
            children.append(start())
        print(arch, file=children[0].stdin, flush=True)
        answer = children[0].stdout.readline()
        if not answer:  # the next architecture gets a new process
            children.pop().communicate()
            pytest.fail(log.read_text()[-3000:])
        return json.loads(answer)

    yield ask
    for child in children:
        child.communicate()


@pytest.mark.parametrize("arch", GPUS)
def test_every_kernel(arch, compile_for):
    kernels, instructions = compile_for(arch), MATRIX_INSTRUCTIONS[arch]
    assert {kernel["kind"] for kernel in kernels.values()} == {*instructions, None}
    assert {name for known_arch, name in KNOWN_SPILLS if known_arch == arch} <= kernels.keys()
    for name, kernel in kernels.items():
        assert kernel["shared_bytes"] <= GPUS[arch].shared_bytes, name
        assert kernel["uses_tma"] == ("tma" in name or "hopper" in name), name
        if kernel["kind"]:
            found = kernel["matrix_instructions"]
            assert any(re.search(instructions[kernel["kind"]], each) for each in found), (name, found)
    spills = {name: kernel["spilled_bytes"] for name, kernel in kernels.items()}
    new_spills = {name: size for name, size in spills.items() if size > allowed_spill(arch, name)}
    assert not new_spills, f"bytes of spilled registers with Triton {triton.__version__}: {new_spills}"


def test_another_packages_compile_hook_can_write_out_a_spec():
    """Triton hands such hooks each kernel's compile-time arguments as JSON."""
    from comfyui_octavo.kernels import launch
    from comfyui_octavo.kernels.gemm import hopper
    from comfyui_octavo.kernels.gemm.tiles import Tile

    spec = hopper.Spec(Tile("hopper", 128, 256, 128, 4, 4), "row")
    assert json.loads(json.dumps(launch._constants(spec))) == repr(spec)


@pytest.mark.gpu
def test_a_kernel_runs_under_another_packages_compile_hook(monkeypatch):
    seen, x = [], torch.randn(4, 1237, device="cuda")  # a width that no other test compiles
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **facts: seen.append(facts["repr"]))
    assert torch.equal(triton_ops.quantize_rows(x, torch.int8)[0], torch_ops.quantize_rows(x, torch.int8)[0])
    assert "octavo_rows" in seen[0]
