"""fp8, MXFP8 and NVFP4 weights: decoded, rounded to int8, and multiplied weight-only, against float64."""

import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor

from comfyui_octavo.kernels.encoding import rotate
from comfyui_octavo.quant.formats import Fp8, MxFp8
from comfyui_octavo.quant.formats.rerounded import Rerounded
from support import DEVICE, snr, with_outliers
from support.kernels import ON_GPU, both_ops, torch_ops, values

SOURCES = ("fp8", "fp8_per_row", "fp8_e5m2", "mxfp8", "nvfp4")
every_source = pytest.mark.parametrize("source", SOURCES)


def stored(source, matrix):
    """A weight, and in float64 what its bytes stand for. NVFP4's are made and read by comfy-kitchen."""
    if source == "nvfp4":
        theirs = QuantizedTensor.from_float(matrix, "TensorCoreNVFP4Layout")
        codes, scale, blocks = theirs.layout_cls.get_plain_tensors(theirs)
        weight, exact = Rerounded.of_nvfp4(codes, blocks, scale), theirs.dequantize().double()
    elif source == "fp8_e5m2":
        scale = matrix.abs().max() / torch.finfo(torch.float8_e5m2).max
        codes = (matrix / scale).to(torch.float8_e5m2)
        weight, exact = Rerounded.of(source, codes, scale), codes.double() * scale
    elif source == "mxfp8":
        codes, scale = torch_ops.quantize_mx(matrix)
        weight, exact = Rerounded.of(source, codes, scale), values(codes, scale)
    else:
        fp8 = Fp8(per_row=source == "fp8_per_row").quantize(matrix)
        weight, exact = Rerounded.of_weight(fp8), values(fp8.codes, fp8.scale)
    return weight.to(DEVICE), exact.to(DEVICE)


def matrix(rows, width):
    """With outlier channels, rows of different sizes, and a row of zeros."""
    result = with_outliers(rows, width) * 2 ** torch.empty(rows, 1).uniform_(-3, 3)
    result[3] = 0
    return result


@both_ops
@every_source
def test_decoding_is_exact(ops, source):
    weight, exact = stored(source, matrix(32, 608))
    decoded = weight.format.decode(weight.codes, weight.scale, torch.float32, ops)
    assert torch.allclose(decoded.double(), exact, rtol=3e-7, atol=0)


@both_ops
@every_source
@pytest.mark.parametrize("width", [768, 320, 96, *([3840, 5120, 13824, 16640] if ON_GPU else [])])
def test_each_code_is_the_rotated_value_to_little_more_than_half_a_step(ops, source, width):
    if not ON_GPU and ops is not torch_ops and source in ("fp8_e5m2", "mxfp8") and width != 768:
        pytest.skip("one width is enough in the interpreter, which truncates to bfloat16")
    weight, exact = stored(source, matrix(160 if ON_GPU else 32, width))
    unpacked = weight.format.unpack(weight, ops)
    rotated = rotate(exact, weight.format.rotation)
    steps = rotated.abs().amax(1, keepdim=True) / 127
    # The kernel rounds once between the rotation's two sides: to bfloat16 where it needs the range, else to float16.
    slack = 0.01 if ops is torch_ops else 0.1 if source not in ("fp8_e5m2", "mxfp8") else 0.6 if ON_GPU else 1.3
    assert weight.format.rotation == {768: 256, 320: 64, 96: 16}.get(width, 256)
    assert ((values(unpacked.codes, unpacked.scale) - rotated).abs() <= (0.5 + slack) * steps + 1e-30).all()
    ideal = (rotated / steps).nan_to_num().round() * steps
    if ON_GPU or slack < 1:
        assert snr(values(unpacked.codes, unpacked.scale), rotated) > snr(ideal, rotated) - (
            0.3 if slack < 0.5 else 0.5
        )


@both_ops
def test_a_width_that_cannot_be_rotated(ops):
    weight, exact = stored("fp8", matrix(8, 2520 if ON_GPU else 200))
    unpacked = weight.format.unpack(weight, ops)
    assert weight.format.rotation == 0
    assert ((values(unpacked.codes, unpacked.scale) - exact).abs() <= 0.501 * unpacked.scale).all()


@both_ops
@pytest.mark.parametrize("source", ["fp8", "fp8_e5m2"])
def test_the_largest_values_do_not_overflow_in_the_rotation(ops, source):
    signs = rotate(torch.eye(256)[:8], 256).sign()  # each row rotates into a single value
    weight, exact = stored(source, signs)
    unpacked = weight.format.unpack(weight, ops)
    assert snr(values(unpacked.codes, unpacked.scale), rotate(exact, 256)) > 40


@both_ops
@every_source
@pytest.mark.parametrize("rows", [1, 5, 70])
def test_weight_only_multiplies_the_stored_values(ops, source, rows):
    weight, exact = stored(source, matrix(96, 672))
    dtype = torch.bfloat16 if source == "mxfp8" else torch.float16
    a, a_scale = torch_ops.quantize_rows(with_outliers(rows, 672, device=DEVICE), dtype)
    result = ops.weight_only_gemm(a, a_scale, *weight.format.weight_only_operands(weight, ops), torch.float32)
    assert snr(result, values(a, a_scale) @ exact.T) > 100


@every_source
def test_an_example_has_the_format_and_about_the_size_of_its_model(source):
    format = Rerounded(source, 256)
    example = format.example(torch.randn(64, 256, device=DEVICE) * 0.1)
    assert (example.format, example.shape) == (format, (64, 256))
    assert 0.05 < example.dequantize().std() < 0.2


def test_padded_mxfp8_is_not_taken():
    assert Rerounded.of_weight(MxFp8().quantize(torch.randn(40, 64))) is None
