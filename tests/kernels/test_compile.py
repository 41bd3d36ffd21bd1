"""Each kernel compiles for GPUs that are not here, to their tensor-core instruction and within their shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from support.offline import GPUS

TESTS = Path(__file__).parents[1]
MMA = {"int8": r"mma\.sync.*s8\.s8", "fp8": r"mma\.sync.*e4m3", "float": r"mma\.sync.*f16"}
PRODUCTS = {
    **{arch: {kind: MMA[kind] for kind in ("int8", "float")} for arch in ("sm_80", "sm_86")},
    **dict.fromkeys(["sm_89", "sm_120"], MMA),
    "sm_90": {"int8": r"wgmma.*s8\.s8", "fp8": r"wgmma.*e4m3", "float": r"mma.*f16"},
    "sm_100": {"int8": r"tcgen05.*kind::i8", "fp8": r"tcgen05.*f8f6f4", "float": r"mma.*f16"},
    "gfx1100": {"int8": r"v_wmma_i32.*iu8", "float": r"v_wmma_f32.*f16"},
}


@pytest.mark.parametrize("arch", GPUS)
def test_every_kernel(arch, tmp_path):
    (tmp_path / "comfyui_octavo").symlink_to(TESTS.parent)
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), env.get("PYTHONPATH", "")])
    command = [
        sys.executable,
        "-c",
        "import runpy, sys; sys.path.append(sys.argv.pop()); runpy.run_module('compile_all', run_name='__main__')",
    ]
    done = subprocess.run([*command, arch, TESTS / "support"], env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = json.loads(done.stdout)
    assert {name.split()[0] for name in kernels} == {*PRODUCTS[arch], "no"}
    for name, kernel in kernels.items():
        assert kernel["shared"] <= GPUS[arch].shared_bytes, name
        assert kernel["tma"] == ("tma" in name or "hopper" in name), name
        if wanted := PRODUCTS[arch].get(name.split()[0]):
            assert any(re.search(wanted, product) for product in kernel["products"]), (name, kernel["products"])


def test_another_packages_compile_hook_can_write_out_a_spec():
    """Triton hands such hooks each kernel's compile-time arguments as JSON."""
    from comfyui_octavo.kernels import launch
    from comfyui_octavo.kernels.gemm import hopper
    from comfyui_octavo.kernels.gemm.tiles import Tile

    spec = hopper.Spec(Tile("hopper", 128, 256, 128, 4, 4), "row")
    assert json.loads(json.dumps(launch._constants(spec))) == repr(spec)


@pytest.mark.gpu
def test_a_kernel_runs_under_another_packages_compile_hook(monkeypatch):
    import torch
    import triton

    from comfyui_octavo.kernels import triton_ops
    from comfyui_octavo.kernels.reference import torch_ops

    seen, x = [], torch.randn(4, 1237, device="cuda")  # a width that no other test compiles
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **facts: seen.append(facts["repr"]))
    assert torch.equal(triton_ops.quantize_rows(x, torch.int8)[0], torch_ops.quantize_rows(x, torch.int8)[0])
    assert "octavo_rows" in seen[0]
