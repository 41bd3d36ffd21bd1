"""The GEMV against float64, for every layout."""

import pytest
import torch

from comfyui_octavo.kernels.gemv.tiles import Tile, choose_tile
from comfyui_octavo.kernels.gguf_types import BLOCK_TYPES
from comfyui_octavo.kernels.hardware import Gpu
from comfyui_octavo.kernels.operands import E4M3, Epilogue, Prologue, RowOp, StoredWeight
from comfyui_octavo.quant.formats import W4A8, W6A8, Fp8, Int8, MxFp8
from comfyui_octavo.quant.formats.gguf import Gguf
from comfyui_octavo.quant.formats.rerounded import Rerounded
from support import DEVICE, snr, with_outliers
from support.kernels import DTYPES, ON_GPU, both_ops, gpu, randn, torch_ops, triton_ops

FORMATS = {
    "int8": Int8.rotated,
    "int8_per_tensor": lambda _: Int8(per_tensor=True),
    "fp8_per_row": lambda _: Fp8(per_row=True),
    "mxfp8": lambda _: MxFp8(),
    "e5m2": lambda _: Rerounded("fp8_e5m2", 16),
    "nvfp4": lambda _: Rerounded("nvfp4", 16),
    "w4a8": W4A8.for_width,
    "w6a8": W6A8.for_width,
    **{name: lambda width, name=name: Gguf(name, width) for name in BLOCK_TYPES},
}
CLOSE = 70  # dB. 16-bit mantissas beside the outliers leave about 85. Rounding to float16 would leave 74.


def example(name, n, k):
    """A weight, and its values in float64. Rows and blocks differ in size, so that a wrong scale shows."""
    sizes = (2 ** torch.empty(n, k // 16, 1).uniform_(-2, 2)).expand(-1, -1, 16).flatten(1)
    weight = FORMATS[name](k).example((torch.randn(n, k) * sizes * (torch.rand(n, 1) + 0.5)).to(DEVICE))
    if name == "nvfp4":
        weight.scale[16:].random_(0, 0x7F)
    return weight.format.stored(weight), weight.to("cpu").dequantize().double().to(DEVICE)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format(name):
    """The last step overlaps the one before, and the last chunk is partly past the row's end."""
    weight, exact = example(name, 7, 768)
    x = with_outliers(1, 768, device=DEVICE)
    for ops in (triton_ops, torch_ops):
        assert snr(ops.gemv(x, weight, torch.float32), x.double() @ exact.T) > CLOSE


@gpu
@pytest.mark.parametrize(("n", "k"), [(1001, 3840), (515, 15360)])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_at_a_real_size(name, n, k):
    weight, exact = example(name, n, k)
    x = with_outliers(3, k, device=DEVICE)
    result = triton_ops.gemv(x, weight, torch.float32)
    assert snr(result, x.double() @ exact.T) > CLOSE
    assert torch.equal(result, triton_ops.gemv(x, weight, torch.float32))


@pytest.mark.parametrize(
    ("name", "n", "k"),
    [("int8", 1, 16), ("mxfp8", 5, 48), ("nvfp4", 3, 80), ("w4a8", 2, 48), ("w6a8", 5, 96), ("Q5_0", 5, 96)],
)
def test_narrow_weights_whose_rows_are_hardly_aligned(name, n, k):
    weight, exact = example(name, n, k)
    x = randn(2, k)
    assert weight.fits_gemv and snr(triton_ops.gemv(x, weight, torch.float32), x.double() @ exact.T) > CLOSE


def test_more_rows_than_the_resident_programs_can_keep():
    weight, exact = example("int8_per_tensor", 150_001 if ON_GPU else 67, 32)
    x = randn(1, 32)
    result = triton_ops.gemv(x, weight, torch.float32, tile=Tile(rows=2, run=16, warps=1, resident=1))
    assert snr(result, x.double() @ exact.T) > CLOSE


@pytest.mark.parametrize("float_scales", [False, True])
@pytest.mark.parametrize(("bits", "group"), [(4, 16), (4, 24), (6, 16), (6, 8), (6, 96)])
def test_any_bytes_give_the_int8_values_that_unpacking_does(bits, group, float_scales):
    """The e4m3 scales include zero, subnormal, negative and clamping ones. Inputs of +-1 make the sums exact."""
    n, k = 512 if ON_GPU else 4, 288
    codes = torch.randint(-128, 128, (n, k * bits // 8), dtype=torch.int8, device=DEVICE)
    scales = torch.randint(0, 256, (n, k // group), dtype=E4M3, device=DEVICE)
    scales[scales & 0x7F == 0x7F] = 0
    scales = torch.rand(scales.shape, device=DEVICE) * (150 if bits == 4 else 5) if float_scales else scales
    codebook, x = randn(16) if bits == 4 else None, randn(1, k).sign()
    result = triton_ops.gemv(x, StoredWeight(f"w{bits}a8", codes, (n, k), None, scales, codebook), torch.float32)
    assert torch.equal(result.round(), x @ torch_ops.unpack_narrow(codes, scales, codebook).float().T)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_float_weight(dtype):
    x, values = with_outliers(2, 80, device=DEVICE), randn(6, 96, dtype=dtype)[:, :80]
    result = triton_ops.gemv(x, StoredWeight("plain", values, (6, 80)), torch.float32)
    assert snr(result, x.double() @ values.double().T) > 120


def _prologue(kind, x):
    """A prologue, and its result in float64."""
    gain, up, exact = randn(1, x.shape[1], dtype=x.dtype), torch.randn_like(x), x.double()
    one_plus_gain = RowOp("mul", operand=gain, through=(RowOp("add", 1.0),))
    normed = exact * (exact.square().mean(1, keepdim=True) + 0.01).rsqrt()
    if kind == "rms_norm":
        return (RowOp("rms_norm", 0.01), one_plus_gain), normed * (1 + gain.double())
    if kind == "layer_norm":
        normed = torch.nn.functional.layer_norm(exact + 2, x.shape[1:], eps=0.01)
        return (RowOp("add", 2.0), RowOp("layer_norm", 0.01), RowOp("add", operand=gain)), normed + gain
    return (RowOp("silu"), RowOp("mul", operand=up)), torch.nn.functional.silu(exact) * up


@both_ops
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("name", "kind", "int8_lora"),
    [("int8", "rms_norm", False), ("fp8_per_row", "layer_norm", True), ("nvfp4", "swiglu", False)],
)
def test_the_whole_call(ops, dtype, name, kind, int8_lora):
    m, n, k, rank = 2, 6, 320, 96
    weight, exact = example(name, n, k)
    exact, weight = exact / exact.norm(), weight._replace(scale=weight.scale / exact.norm().float())
    x, smooth, bias, gate = randn(m, 2 * k, dtype=dtype)[:, k:] * 3, randn(k).exp(), randn(n, dtype=dtype), randn(n)
    row_ops, y = _prologue(kind, x)
    low, up, up_scale = randn(m, rank), (randn(n, rank) / 10).bfloat16(), None
    if int8_lora:
        up, up_scale = torch.randint(-127, 128, (n, rank), dtype=torch.int8, device=DEVICE), randn(n) / 700
    lora = low.double() @ up.double().T * (1 if up_scale is None else up_scale)
    whole = randn(m, n + 3, dtype=dtype)
    before, out = whole.clone(), whole[:, 1:-2]
    truth = ((y * smooth) @ exact.T + bias + lora) * gate + out
    epilogue = Epilogue(bias, low, up, gate, out, out, up_scale=up_scale)
    assert ops.gemv(x, weight, dtype, smooth, Prologue(row_ops), epilogue) is out
    assert snr(out, truth) > min(CLOSE, snr(truth.to(dtype), truth) - 8)  # bfloat16 is rounded before a rotation too
    assert torch.equal(whole[:, [0, -2, -1]], before[:, [0, -2, -1]])


@pytest.mark.parametrize("name", ["int8_per_tensor", "fp8_per_row"])
def test_rows_of_any_size_and_a_nan_keep_to_themselves(name):
    weight, exact = example(name, 4, 64)
    x = randn(4, 64) * torch.tensor([[1e25], [1e-20], [0], [1]], device=DEVICE)
    x[3, 5] = torch.nan
    result, truth = triton_ops.gemv(x, weight, torch.float32), x.double() @ exact.T
    assert min(snr(result[row], truth[row]) for row in (0, 1)) > CLOSE
    assert not result[2].any() and result[3].isnan().all()


def test_a_massive_activation_costs_its_neighbours_less_than_bfloat16_would():
    """Even if the weight ignores it, so that it cannot hide the error behind its own share of the result."""
    codes, x = torch.randint(-127, 128, (8, 2048), dtype=torch.int8, device=DEVICE), randn(1, 2048)
    codes[:, 7], x[0, 7] = 0, 1000
    truth = x.double() @ codes.double().T
    assert snr(triton_ops.gemv(x, StoredWeight("plain", codes, (8, 2048)), torch.float32), truth) > 55


@pytest.mark.parametrize("name", ["int8", "fp8_per_row", "nvfp4", "Q6_K"])
def test_the_tile_of_a_language_models_layer_wastes_little(name):
    """On an RTX card as on Hopper. A weight of fewer rows than a step would be read past its end."""
    weight, _ = example(name, 4, 256)
    for card in (Gpu("sm_86", sms=28), Gpu("sm_90", sms=132)):
        for k in (2560, 3840, 4096, 9728, 12288, 15360):
            tile = choose_tile(card, weight._replace(shape=(4096, k)), 0)
            assert tile.spans(k) * tile.threads * tile.run <= 1.6 * k
            assert 8 <= tile.warps * tile.resident <= 16
        assert all(choose_tile(card, weight._replace(shape=(n, 256)), 0).rows <= n for n in (1, 2, 3))


def test_an_input_of_another_width_is_refused():
    weight, _ = example("int8", 4, 64)
    with pytest.raises(ValueError, match="Cannot multiply"):
        triton_ops.gemv(randn(1, 48), weight, torch.float32)
