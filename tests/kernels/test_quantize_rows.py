import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from comfy_kitchen.tensor.int8_utils import _build_hadamard
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_octavo.kernels.encoding import rotate
from comfyui_octavo.kernels.operands import E4M3, Prologue, RowOp
from comfyui_octavo.kernels.quantize.row_ops import compile_ops
from support import DEVICE, snr, with_outliers
from support.kernels import DTYPES, both_ops, randn, torch_ops, triton_ops, values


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


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("group", "width"), [(256, 1280), (64, 320), (16, 48), (4, 12)])
def test_rotated_codes_are_as_close_as_the_references(dtype, group, width):
    x = with_outliers(6, width, dtype, DEVICE)
    ours, references = (ops.quantize_rows(x, torch.int8, group) for ops in (triton_ops, torch_ops))
    assert (ours[0].int() - references[0].int()).abs().max() <= 1
    assert snr(values(*ours), rotate(x.double(), group)) > snr(values(*references), rotate(x.double(), group)) - 0.01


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
    assert snr(result, rotate(x.double(), 256)) > 60


@both_ops
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_bad_value_shows_in_its_own_row_only(ops, bad):
    x = randn(3, 1024)
    x[1, 700] = bad
    assert ops.quantize_rows(x, torch.int8, 256)[1].isfinite().tolist() == [True, False, True]


def _prologues(x, other):
    """By name: a prologue for x [6, 832], and its result in float64."""
    gain, shift, frames, gates = (randn(*shape, dtype=x.dtype) for shape in ((1, 832), (1, 832), (3, 832), (6, 13)))
    wide, wide_other, one_plus = x.double(), other.double(), (RowOp("add", 1.0),)
    layer_norm, rms_norm = F.layer_norm(wide, (832,), eps=1e-6), F.rms_norm(wide, (832,), eps=1e-6)
    add_shift, add_other = RowOp("add", operand=shift), RowOp("add", operand=other)
    cases = {
        "modulated": (
            [RowOp("layer_norm", 1e-6), RowOp("mul", operand=gain, through=one_plus), add_shift],
            layer_norm * (1 + gain.double()) + shift,
        ),
        "weighted, by frame": (
            [RowOp("rms_norm", 1e-6), RowOp("mul", operand=gain), RowOp("mul", 0.0, frames, 2, one_plus)],
            rms_norm * gain * (1 + frames.double().repeat_interleave(2, 0)),
        ),
        "norm after a sum": (
            [add_other, RowOp("add", 2.0), RowOp("layer_norm", 1e-6)],
            F.layer_norm(wide + other, (832,), eps=1e-6),
        ),
        "gated": ([RowOp("silu"), RowOp("mul", operand=other)], F.silu(wide) * other),
        "erf": ([RowOp("gelu"), RowOp("mul", operand=other)], F.gelu(wide) * other),
        "sigmoid": ([RowOp("sigmoid"), add_shift], wide.sigmoid() + shift),
        "head gates": (
            [RowOp("mul", operand=gates, through=(RowOp("sigmoid"), RowOp("mul", 2.0)))],
            wide * 2 * gates.double().sigmoid().repeat_interleave(64, 1),
        ),
        "limits": ([RowOp("clamp", 5.0), RowOp("relu"), add_other], wide.clamp(0, 5) + other),
    }
    joined = torch.cat((wide_other[:, :256], F.gelu(wide, approximate="tanh")), 1)
    return {name: (Prologue(tuple(ops)), truth) for name, (ops, truth) in cases.items()} | {
        "joined": (Prologue((RowOp("gelu_tanh"),), other[:, :256]), joined),
        "joined unevenly": (Prologue(head=other[:, :64]), torch.cat((wide_other[:, :64], wide), 1)),
    }


def _inputs(dtype):
    return (with_outliers(6, 1664, dtype, DEVICE) + 3).chunk(2, dim=1)


every_prologue = pytest.mark.parametrize("name", _prologues(*_inputs(torch.float32)))


@both_ops
@pytest.mark.parametrize("dtype", DTYPES[1:])
@every_prologue
def test_prologues_with_smoothing_and_rotation(ops, dtype, name):
    x, other = _inputs(dtype)
    prologue, truth = _prologues(x, other)[name]
    smooth = (randn(truth.shape[1]) / 2).exp().bfloat16()
    result = values(*ops.quantize_rows(x, torch.float16, 64, smooth, prologue))
    assert snr(result, rotate(truth * smooth, 64)) > 65


@both_ops
@every_prologue
def test_a_pass_is_right_in_each_element_and_keeps_to_its_output(ops, name):
    x, other = _inputs(torch.float16)
    prologue, truth = _prologues(x, other)[name]
    whole = torch.full((6, truth.shape[1] + 24), 7.0, device=DEVICE)
    ops.transform_rows(x, prologue, whole[:, 8:-16])
    torch.testing.assert_close(whole, F.pad(truth.float(), (8, 16), value=7.0), rtol=1e-4, atol=2e-4)


@both_ops
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_finite_is_nan_to_num_and_other_operations_keep_a_nan(ops):
    x = torch.tensor([[torch.nan, torch.inf, -torch.inf, 3]], dtype=torch.float16, device=DEVICE)
    assert torch.equal(ops.transform_rows(x, Prologue((RowOp("finite", 65504.0),)), x.clone()), x.nan_to_num())
    for name in ("clamp", "relu", "sigmoid", "tanh", "silu", "gelu"):
        assert ops.transform_rows(x, Prologue((RowOp(name, 1.0),)), x.clone())[0, 0].isnan()


def test_an_operand_with_too_few_groups_is_refused():
    x = randn(6, 64)
    with pytest.raises(ValueError, match="period 2"):
        triton_ops.transform_rows(x, Prologue((RowOp("mul", operand=x[:2], period=2),)), x)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [3072, 15360, 24576])
def test_model_widths(width):
    x = with_outliers(333, width, torch.bfloat16, DEVICE)
    ours, references = (values(*ops.quantize_rows(x, torch.int8, 256)) for ops in (triton_ops, torch_ops))
    assert snr(ours, rotate(x.double(), 256)) > snr(references, rotate(x.double(), 256)) - 0.01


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
