import pytest
import torch
import torch.nn.functional as F
from comfy_kitchen.tensor.int8_utils import _build_hadamard
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_octavo.kernels.encoding import rotate
from comfyui_octavo.kernels.operands import E4M3, Prologue
from support import DEVICE, snr, with_outliers
from support.kernels import DTYPES, both_ops, randn, torch_ops, triton_ops, values


@pytest.mark.parametrize("group", [4, 16, 64, 256])
def test_the_rotation_is_comfy_kitchens(group):
    assert torch.equal(rotate(torch.eye(group), group), _build_hadamard(group))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("codes", [torch.int8, E4M3])
def test_unrotated_codes_equal_the_twins_bit_for_bit(dtype, codes):
    x = with_outliers(5, 1100, dtype, DEVICE)
    for ours, twins in zip(triton_ops.quantize_rows(x, codes), torch_ops.quantize_rows(x, codes), strict=True):
        assert torch.equal(ours, twins)


@settings(max_examples=6)
@given(rows=st.integers(1, 5), width=st.integers(1, 700), margin=st.integers(0, 9))
def test_any_width_and_stride(rows, width, margin):
    x = randn(rows, width + margin)[:, margin:]
    assert torch.equal(triton_ops.quantize_rows(x, torch.int8)[0], torch_ops.quantize_rows(x, torch.int8)[0])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("group", "width"), [(256, 1280), (64, 320), (16, 48), (4, 12)])
def test_rotated_codes_are_as_close_as_the_twins(dtype, group, width):
    x = with_outliers(6, width, dtype, DEVICE)
    ours, twins = (ops.quantize_rows(x, torch.int8, group) for ops in (triton_ops, torch_ops))
    assert (ours[0].int() - twins[0].int()).abs().max() <= 1
    assert snr(values(*ours), rotate(x.double(), group)) > snr(values(*twins), rotate(x.double(), group)) - 0.01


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


def _prologues(x, other, gain, shift):
    wide, wide_other = x.double(), other.double()
    return {
        "modulated": (
            Prologue("layer", 1e-6, gain, 1.0, shift),
            F.layer_norm(wide, x.shape[1:], eps=1e-6) * (1 + gain.double()) + shift.double(),
        ),
        "rms": (Prologue("rms", 1e-6, gain), F.rms_norm(wide, x.shape[1:], gain.double(), 1e-6)),
        "gated": (Prologue(act="silu", up=other), F.silu(wide) * wide_other),
        "joined": (
            Prologue(act="gelu_tanh", head=other[:, :256]),
            torch.cat((wide_other[:, :256], F.gelu(wide, approximate="tanh")), 1),
        ),
        "joined unevenly": (Prologue(head=other[:, :64]), torch.cat((wide_other[:, :64], wide), 1)),
    }


@both_ops
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("name", ["modulated", "rms", "gated", "joined", "joined unevenly"])
def test_prologues_with_smoothing_and_rotation(ops, dtype, name):
    x, other = (with_outliers(4, 1664, dtype, DEVICE) + 3).chunk(2, dim=1)
    prologue, truth = _prologues(x, other, randn(832, dtype=dtype), randn(832, dtype=dtype))[name]
    smooth = (randn(truth.shape[1]) / 2).exp().bfloat16()
    result = values(*ops.quantize_rows(x, torch.float16, 64, smooth, prologue))
    assert snr(result, rotate(truth * smooth, 64)) > 65


@pytest.mark.gpu
@pytest.mark.parametrize("width", [3072, 15360, 24576])
def test_model_widths(width):
    x = with_outliers(333, width, torch.bfloat16, DEVICE)
    ours, twins = (values(*ops.quantize_rows(x, torch.int8, 256)) for ops in (triton_ops, torch_ops))
    assert snr(ours, rotate(x.double(), 256)) > snr(twins, rotate(x.double(), 256)) - 0.01
