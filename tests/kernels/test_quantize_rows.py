"""The row quantizer and its prologues against float64, element by element."""

import gc
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from comfy_kitchen.tensor.int8_utils import _build_hadamard
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_octavo.kernels.encoding import rotate
from comfyui_octavo.kernels.operands import CODE_MAX, E4M3, Prologue, RowOp
from comfyui_octavo.kernels.quantize import rows
from comfyui_octavo.kernels.quantize.row_ops import compile_ops
from support import DEVICE, with_outliers
from support.kernels import (
    DTYPES,
    EPS,
    ON_GPU,
    TREE_SUM,
    assert_as_accurate_as_torch,
    both_ops,
    randn,
    torch_ops,
    triton_ops,
    values,
)

# Each of the rotation's two matmuls reads its input as two bfloat16s, which hold 16 bits, and adds up 32 terms.
ROTATION_ERROR = 2 * (2.0**-15 + 36 * EPS)
# A norm's two sums, and a few operations of one or two EPS each.
PROLOGUE_ERROR = 2 * TREE_SUM + 16 * EPS


def assert_quantized(result, formula, group, input_error=0.0):
    """Check the codes and scales of `rotate(formula(dtype), group)`, whose input may be off by `input_error`."""
    codes, scale = result
    exact = formula(torch.float64)
    # Each rotated value is a sum over its whole group, with weights of +-1 / sqrt(group).
    error = (ROTATION_ERROR * exact.abs() + input_error).unflatten(1, (-1, group)).sum(2) / group**0.5
    error = error.repeat_interleave(group, 1)
    code_max = CODE_MAX[codes.dtype]

    def scales(dtype):
        return rotate(formula(dtype), group).abs().amax(1) / code_max

    def unrounded_codes(dtype):
        return rotate(formula(dtype), group) / scale[:, None]

    assert_as_accurate_as_torch(scale, scales, error.amax(1) / code_max + EPS * scales(torch.float64))
    scaling_error = 2 * EPS * unrounded_codes(torch.float64).abs()
    assert_as_accurate_as_torch(codes, unrounded_codes, error / scale[:, None] + scaling_error)


@pytest.mark.parametrize("group", [4, 16, 64, 256])
def test_the_rotation_is_comfy_kitchens(group):
    assert torch.equal(rotate(torch.eye(group), group), _build_hadamard(group))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("codes", [torch.int8, E4M3])
def test_unrotated_codes_equal_the_references_bit_for_bit(dtype, codes):
    x = with_outliers(5, 1100, dtype, DEVICE)
    for ours, references in zip(triton_ops.quantize_rows(x, codes), torch_ops.quantize_rows(x, codes), strict=True):
        assert torch.equal(ours, references)


@settings(max_examples=6)
@given(rows=st.integers(1, 5), width=st.integers(1, 700), margin=st.integers(0, 9))
def test_any_width_and_stride(rows, width, margin):
    x = randn(rows, width + margin)[:, margin:]
    assert torch.equal(triton_ops.quantize_rows(x, torch.int8)[0], torch_ops.quantize_rows(x, torch.int8)[0])


@both_ops
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("group", "width"), [(256, 1280), (64, 320), (16, 48), (4, 12)])
def test_rotated_codes_differ_from_torchs_only_at_ties(ops, dtype, group, width):
    x = with_outliers(6, width, dtype, DEVICE)
    assert_quantized(ops.quantize_rows(x, torch.int8, group), x.to, group)


@both_ops
def test_ties_go_to_even(ops):
    x = torch.tensor([[127, 0.5, 1.5, 2.5, -0.5, -1.5, -126.5]], device=DEVICE)
    assert ops.quantize_rows(x, torch.int8)[0].tolist() == [[127, 0, 2, 2, 0, -2, -126]]


@both_ops
@pytest.mark.parametrize("codes", [torch.int8, E4M3, torch.float16])
def test_zero_rows_and_the_largest_float16_stay_finite(ops, codes):
    x = torch.zeros(2, 256, dtype=torch.float16, device=DEVICE)
    x[1] = 65504 * rotate(torch.eye(256)[0], 256).sign()  # all of it lands in one channel, 16 times too large
    result = values(*ops.quantize_rows(x, codes, 256))
    assert not result[0].any()
    torch.testing.assert_close(result, rotate(x.double(), 256), rtol=0, atol=16 * 65504 * ROTATION_ERROR)


@both_ops
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_bad_value_shows_in_its_own_row_only(ops, bad):
    x = randn(3, 1024)
    x[1, 700] = bad
    assert ops.quantize_rows(x, torch.int8, 256)[1].isfinite().tolist() == [True, False, True]


class Case(NamedTuple):
    """A prologue. Each field is a function of the tensors that `prologue_tensors` makes."""

    prologue: Callable
    formula: Callable  # the same in plain torch
    magnitude: Callable  # of the terms that add up to each element, to which its error is proportional
    fast_tanh_error: Callable = lambda t: 0.0  # more error on NVIDIA GPUs, when the result is quantized


def layer_norm(x):
    return F.layer_norm(x, x.shape[1:], eps=1e-6)


def layer_norm_magnitude(x):
    return (x.abs() + x.abs().mean(1, keepdim=True)) / x.std(1, correction=0, keepdim=True)


def weighted_rms_norm(t):
    return F.rms_norm(t.x, t.x.shape[1:], eps=1e-6) * t.gain * (1 + t.frames.repeat_interleave(2, 0))


def fast_tanh_error(x):
    """Of `x / 2 * (1 + tanh(...))`. PTX gives `tanh.approx` about 11 bits; this counts on 10."""
    return x.abs() / 2 * 2.0**-10


ONE_PLUS = (RowOp("add", 1.0),)
LAYER_NORM, RMS_NORM = RowOp("layer_norm", 1e-6), RowOp("rms_norm", 1e-6)
PROLOGUES = {
    "modulated": Case(
        lambda t: Prologue((LAYER_NORM, RowOp("mul", operand=t.gain, through=ONE_PLUS), RowOp("add", operand=t.shift))),
        lambda t: layer_norm(t.x) * (1 + t.gain) + t.shift,
        lambda t: layer_norm_magnitude(t.x) * (1 + t.gain).abs() + t.shift.abs(),
    ),
    "weighted, by frame": Case(
        lambda t: Prologue((RMS_NORM, RowOp("mul", operand=t.gain), RowOp("mul", 0.0, t.frames, 2, ONE_PLUS))),
        weighted_rms_norm,
        lambda t: weighted_rms_norm(t).abs(),
    ),
    "norm after a sum": Case(
        lambda t: Prologue((RowOp("add", operand=t.other), RowOp("add", 2.0), LAYER_NORM)),
        lambda t: layer_norm(t.x + t.other + 2),
        lambda t: layer_norm_magnitude(t.x + t.other + 2),
    ),
    "gated": Case(
        lambda t: Prologue((RowOp("silu"), RowOp("mul", operand=t.other))),
        lambda t: F.silu(t.x) * t.other,
        lambda t: (t.x * t.other).abs(),
        lambda t: fast_tanh_error(t.x) * t.other.abs(),
    ),
    "erf": Case(
        lambda t: Prologue((RowOp("gelu"), RowOp("mul", operand=t.other))),
        lambda t: F.gelu(t.x) * t.other,
        lambda t: (t.x * t.other).abs(),
        lambda t: (fast_tanh_error(t.x) + 3e-5) * t.other.abs(),  # erf is then fitted by a tanh, to within 3e-5
    ),
    "sigmoid": Case(
        lambda t: Prologue((RowOp("sigmoid"), RowOp("add", operand=t.shift))),
        lambda t: t.x.sigmoid() + t.shift,
        lambda t: 1 + t.shift.abs().expand_as(t.x),
    ),
    "head gates": Case(
        lambda t: Prologue((RowOp("mul", operand=t.gates, through=(RowOp("sigmoid"), RowOp("mul", 2.0))),)),
        lambda t: t.x * 2 * t.gates.sigmoid().repeat_interleave(64, 1),
        lambda t: 2 * t.x.abs(),
    ),
    "limits": Case(
        lambda t: Prologue((RowOp("clamp", 5.0), RowOp("relu"), RowOp("add", operand=t.other))),
        lambda t: t.x.clamp(0, 5) + t.other,
        lambda t: 5 + t.other.abs(),
    ),
    "joined": Case(
        lambda t: Prologue((RowOp("gelu_tanh"),), t.other[:, :256]),
        lambda t: torch.cat((t.other[:, :256], F.gelu(t.x, approximate="tanh")), 1),
        lambda t: F.pad(t.x.abs(), (256, 0)),
        lambda t: F.pad(fast_tanh_error(t.x), (256, 0)),
    ),
    "joined unevenly": Case(
        lambda t: Prologue(head=t.other[:, :64]),
        lambda t: torch.cat((t.other[:, :64], t.x), 1),
        lambda t: 0.0,
    ),
}
every_prologue = pytest.mark.parametrize("case", PROLOGUES.values(), ids=PROLOGUES)


def prologue_tensors(dtype):
    """The input x and a second matrix, both [6, 832] with a longer row stride, and the smaller operands."""
    x, other = (with_outliers(6, 1664, dtype, DEVICE) + 3).chunk(2, dim=1)
    shapes = {"gain": (1, 832), "shift": (1, 832), "frames": (3, 832), "gates": (6, 13)}
    return SimpleNamespace(x=x, other=other, **{name: randn(*shape, dtype=dtype) for name, shape in shapes.items()})


def cast(tensors, dtype):
    return SimpleNamespace(**{name: tensor.to(dtype) for name, tensor in vars(tensors).items()})


@both_ops
@pytest.mark.parametrize("dtype", DTYPES[1:])
@every_prologue
def test_prologues_with_smoothing_and_rotation(ops, dtype, case):
    tensors = prologue_tensors(dtype)
    prologue, wide = case.prologue(tensors), cast(tensors, torch.float64)
    smooth = (randn(prologue.width(tensors.x)) / 2).exp().bfloat16()
    error = PROLOGUE_ERROR * case.magnitude(wide)
    if ON_GPU and ops is triton_ops:
        error += case.fast_tanh_error(wide)
    result = ops.quantize_rows(tensors.x, torch.float16, 64, smooth, prologue)
    assert_quantized(result, lambda dtype: case.formula(cast(tensors, dtype)) * smooth, 64, error * smooth.double())


@both_ops
@every_prologue
def test_a_prologue_alone_is_accurate_and_keeps_to_its_output(ops, case):
    tensors = prologue_tensors(torch.float16)
    prologue = case.prologue(tensors)
    whole = torch.full((6, prologue.width(tensors.x) + 24), 7.0, device=DEVICE)
    out = ops.transform_rows(tensors.x, prologue, whole[:, 8:-16])
    bound = PROLOGUE_ERROR * case.magnitude(cast(tensors, torch.float64))
    assert_as_accurate_as_torch(out, lambda dtype: case.formula(cast(tensors, dtype)), bound)
    assert torch.equal(whole, F.pad(out, (8, 16), value=7.0))


@both_ops
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_finite_is_nan_to_num_and_other_operations_keep_a_nan(ops):
    x = torch.tensor([[torch.nan, torch.inf, -torch.inf, 3]], dtype=torch.float16, device=DEVICE)
    assert torch.equal(ops.transform_rows(x, Prologue((RowOp("finite", 65504.0),)), x.clone()), x.nan_to_num())
    for name in ("clamp", "relu", "sigmoid", "tanh", "silu", "gelu"):
        assert ops.transform_rows(x, Prologue((RowOp(name, 1.0),)), x.clone())[0, 0].isnan()


@pytest.mark.parametrize(("head_width", "group"), [(128, 64), (128, 256), (40, 16), (4, 4)])
def test_a_head_of_any_width_runs_in_the_kernel(head_width, group, monkeypatch):
    """The reference is slower, and on a GPU its last bits depend on the number of rows."""
    monkeypatch.setattr(rows, "torch_ops", SimpleNamespace(empty_codes=torch_ops.empty_codes))
    whole = with_outliers(5, 512, torch.float16, DEVICE)
    head, x = (part.contiguous() for part in whole.split([head_width, 512 - head_width], 1))
    assert_quantized(triton_ops.quantize_rows(x, torch.int8, group, prologue=Prologue(head=head)), whole.to, group)


def test_an_operand_with_too_few_groups_raises():
    x = randn(6, 64)
    with pytest.raises(ValueError, match="period 2"):
        triton_ops.transform_rows(x, Prologue((RowOp("mul", operand=x[:2], period=2),)), x)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [3072, 15360, 24576])
def test_model_widths(width):
    x = with_outliers(333, width, torch.bfloat16, DEVICE)
    assert_quantized(triton_ops.quantize_rows(x, torch.int8, 256), x.to, 256)


def test_compiling_a_prologue_does_not_hold_on_to_its_operands():
    """A reference cycle would keep a block's largest activation in VRAM until the next garbage collection."""
    operand = randn(2, 8)
    alive = weakref.ref(operand)
    gc.disable()
    try:
        compile_ops((RowOp("mul", operand=operand, through=(RowOp("silu"),)),), (2, 8))
        del operand
        assert alive() is None
    finally:
        gc.enable()
