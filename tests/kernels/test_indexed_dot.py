import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from support.kernels import DTYPES, randn  # isort: skip  (skips without Triton)

from comfyui_octavo.errors import OctavoError
from comfyui_octavo.kernels.gemm import indexed_dot
from comfyui_octavo.kernels.reference import indexed_dot_torch
from support import DEVICE, snr

both = pytest.mark.parametrize("dot", [indexed_dot.indexed_dot, indexed_dot_torch.indexed_dot], ids=["triton", "torch"])


def integers(*values):
    return torch.tensor(values, device=DEVICE, dtype=torch.int64)


def operands(rows=21, width=300, dtype=torch.float32):
    return randn(rows, width, dtype=dtype), randn(50, width, dtype=dtype), torch.randint(50, (rows,)).to(DEVICE)


@both
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (21, 300), (16, 512)])
def test_entries_of_the_product_are_float32_exact_in_any_dtype(dot, dtype, rows, width):
    a, b, index = operands(rows, width, dtype)
    a, b = a * 300, b * 300  # products beyond float16
    result = dot(a, b, index)
    assert result.dtype == torch.float32
    assert snr(result, (a.double() @ b.double().T).gather(1, index[:, None])[:, 0]) > 120


@both
def test_views_mixed_dtypes_and_repeated_rows(dot):
    a, b = randn(40, 30).T[::2], randn(9, 80, dtype=torch.float16)[:, ::2]
    index, valid = torch.randint(9, (30,)).to(DEVICE, torch.int32)[::2], integers(3, 0, 3, 0, 14, 0)[::2]
    assert snr(dot(a, b, index, valid), (a.double() @ b.double().T)[valid, index[valid]]) > 120


@both
@pytest.mark.parametrize("softcap", [None, 0.5, 30, 1e5])
@pytest.mark.parametrize("shift", [0, 1, 3])
def test_with_a_logsumexp_it_is_the_cross_entropy(dot, softcap, shift):
    hidden, classifier, targets = operands()
    targets[::4] = -100
    valid = (targets[shift:] != -100).nonzero()[:, 0]
    logits = (hidden.double() @ classifier.double().T)[: len(hidden) - shift]
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    wanted = F.cross_entropy(logits, targets[shift:], reduction="none") - logits.logsumexp(1)
    assert snr(dot(hidden, classifier, targets, valid, shift, True, softcap), wanted[valid]) > 110


@both
def test_what_is_out_of_range_gives_nan_and_is_not_read(dot):
    a, b, _ = operands(4)
    index = integers(0, -100, 50, 1)
    assert dot(a, b, index).isnan().tolist() == [False, True, True, False]
    assert dot(a, b, index, integers(-1, 2, 3, 1 << 40), shift=1).isnan().tolist() == [True, False, True, True]
    assert dot(a, b, index, integers(0), shift=9).isnan().all()
    assert [len(dot(a, b, index, shift=shift)) for shift in (1, 4, 9)] == [3, 0, 0]
    assert len(dot(a, b, index, integers())) == 0


@both
def test_bad_arguments_are_refused(dot):
    a, b, index = operands()
    for args in ((a, b[:, 1:], index), (a, b, index[1:]), (a, b, index.float()), (a, b, index, index > 0)):
        with pytest.raises(OctavoError, match="indexed_dot needs"):
            dot(*args)
    for options in ({"shift": -1}, {"softcap": 0}):
        with pytest.raises(OctavoError, match="indexed_dot needs"):
            dot(a, b, index, **options)


@pytest.mark.gpu
def test_offsets_beyond_int32():
    b = torch.empty(140_000, 16_384, dtype=torch.float16, device=DEVICE)
    b[-1] = 1
    index = torch.full((3,), len(b) - 1, dtype=torch.int32, device=DEVICE)
    assert indexed_dot.indexed_dot(b[-1:].expand(3, -1), b, index).tolist() == [16_384] * 3


_COMPILE = """
import sys, triton
from triton.backends.compiler import GPUTarget
sys.path.insert(0, sys.argv[1])
import conftest, os
os.environ.pop("TRITON_INTERPRET", None)
from comfyui_octavo.kernels.gemm.indexed_dot import octavo_indexed_dot as kernel
types = dict.fromkeys(kernel.arg_names, "i32") | dict(a="*fp32", b="*bf16", index="*i64", out="*fp32")
fixed = dict(NEGATE=True, BLOCK_ROWS=8, BLOCK_K=256)
for target, given, absent in (
    (GPUTarget("cuda", 90, 32), {}, dict(valid=None, softcap=None)),
    (GPUTarget("hip", "gfx1100", 32), dict(valid="*i32", softcap="fp32"), {}),
):
    signature = types | given | dict.fromkeys(fixed | absent, "constexpr")
    print(triton.compile(triton.compiler.ASTSource(kernel, signature, fixed | absent), target=target).name)
"""


def test_it_compiles_for_nvidia_and_amd(request):
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", _COMPILE, str(request.path.parents[1])]
    done = subprocess.run(command, env=env, capture_output=True, text=True, cwd=request.path.parent)
    assert done.stdout.split() == ["octavo_indexed_dot"] * 2, done.stderr
