"""A LoRA's factors on the int8 cores: both products against float64, and what rounding the factors loses."""

import pytest
import torch

from comfyui_octavo.kernels.gemm.tiles import Tile, candidates
from comfyui_octavo.kernels.hardware import Gpu, gpu_of
from comfyui_octavo.kernels.operands import Epilogue, WeightScale
from comfyui_octavo.quant.formats import Fp8, Int8
from comfyui_octavo.runtime.linear import linear
from comfyui_octavo.runtime.lora import Lora
from support import DEVICE, snr, with_outliers
from support.kernels import ON_GPU, both_ops, randn, torch_ops, triton_ops, values

GPU = gpu_of(DEVICE) if ON_GPU else Gpu("sm_120")
KERNELS = ("hopper", "tma", "mma", "pointer") if ON_GPU else ("pointer",)
TILES = [*{tile: None for kernel in KERNELS for tile in list(candidates(GPU, kernel))[: None if ON_GPU else 1]}]
TILES.append(Tile("pointer", 64, 64, 128, 4, 3, split=4))
M, N, K = (1333, 4112, 400) if ON_GPU else (70, 144, 144)


def codes(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8).to(DEVICE)


def sizes(*shape, around):
    return (around * 2 ** torch.empty(shape).uniform_(-2, 2)).to(DEVICE)


def check(gemm, rank, is_whole, m=M, dtype=torch.int8):
    """The LoRA's term is about as large as the product, and every scale differs from its neighbours."""
    a, a_scale = torch_ops.quantize_rows(with_outliers(m, K, device=DEVICE), dtype)
    b, b_scale = torch_ops.quantize_rows(randn(N, K) / K**0.5, torch.int8)
    b[5], b_scale[5] = 0, 1e-32  # only the LoRA reaches this output
    low, low_scale = codes(m, rank), sizes(m, rank // 128, around=0.03)
    up, up_scale = codes(N, rank), sizes(N, around=0.001)
    up[7], up_scale[7] = 0, 1e-20  # and it does not reach this one
    epilogue = Epilogue(low=low, up=up, low_scale=low_scale, up_scale=up_scale)
    truth = values(a, a_scale) @ values(b, b_scale).T
    truth += (low.double() * low_scale.repeat_interleave(128, 1)) @ values(up, up_scale).T
    if is_whole:
        epilogue = epilogue._replace(bias=randn(N), gate=randn(N), residual=randn(m, N, dtype=torch.float16))
        truth = (truth + epilogue.bias) * epilogue.gate + epilogue.residual
    result = gemm(a, a_scale, b, WeightScale(b_scale, "row"), torch.float16, epilogue)
    assert ((result - truth).abs() <= 2**-9 * truth.abs() + 2**-8 * is_whole + 1e-4).all()


@pytest.mark.parametrize("tile", TILES, ids=lambda tile: f"{tile.name} / {tile.split}")
@pytest.mark.parametrize(("rank", "is_whole"), [(128, False), (384, True)])
def test_each_tile(tile, rank, is_whole):
    check(lambda *args: triton_ops.gemm(*args, tile=tile), rank, is_whole)


def test_the_reference():
    check(torch_ops.gemm, 256, True)


@both_ops
def test_a_few_rows_weight_only(ops):
    check(ops.weight_only_gemm, 256, True, m=3, dtype=torch.float16)


@both_ops
def test_after_a_librarys_product(ops):
    def gemm(a, a_scale, b, b_scale, dtype, epilogue):
        return ops.finish_product((a.double() @ b.double().T).int(), a_scale, b_scale, dtype, epilogue)

    check(gemm, 256, True)


@both_ops
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16])
@pytest.mark.parametrize(("rank", "k"), [(128, 300), (384, 512)])
def test_the_projection_is_rounded_to_half_a_step(ops, dtype, rank, k):
    x = with_outliers(77, k, device=DEVICE)
    x[9] = 0
    (a, a_scale), down = torch_ops.quantize_rows(x, dtype), codes(rank, k)
    low, low_scale = ops.project_down(a, a_scale, down)
    exact = (values(a, a_scale) @ down.double().T).view(77, -1, 128)
    steps = exact.abs().amax(2, keepdim=True) / 127
    assert low.dtype == torch.int8 and low_scale.shape == (77, rank // 128)
    assert ((low.view(77, -1, 128) * low_scale[..., None].double() - exact).abs() <= 0.501 * steps + 1e-25).all()


def trained_like(rank):
    """Factors whose ranks fall off steeply in size, with the size split unevenly between the two."""
    strengths, split = torch.arange(1.0, rank + 1) ** -1.5, 10 ** torch.empty(rank).uniform_(-2, 2)
    return randn(320, rank) * (strengths * split).to(DEVICE), randn(rank, 512) / split[:, None].to(DEVICE)


@pytest.mark.parametrize("rank", [33, 128, 200])
@pytest.mark.parametrize("strength", [1e-6, 1.0])
def test_rounding_costs_a_share_of_the_loras_own_effect(rank, strength):
    weight, x = Int8.rotated(512).quantize(torch.zeros(320, 512, device=DEVICE)), with_outliers(64, 512, device=DEVICE)
    up, down = trained_like(rank)
    lora = Lora.beside(weight, up * strength, down)
    assert lora.down.dtype == lora.up.dtype == torch.int8 and len(lora.down) % 128 == 0
    assert snr(torch.mm(*lora.plain(weight)), up * strength @ down) > 38
    assert snr(linear(x, weight, lora=lora), x @ (up * strength @ down).T) > 35


def test_a_weak_lora_survives_in_a_stack_with_a_strong_one():
    """The weak one has a tenth of the size, and alone reaches the lower half of the outputs."""
    weight, up, down = Int8.rotated(512).quantize(randn(320, 512)), randn(320, 256), randn(256, 512)
    up[160:, :128], up[:160, 128:] = 0, 0
    up[:, 128:] *= 0.1
    assert snr(torch.mm(*Lora.beside(weight, up, down).plain(weight))[160:], (up @ down)[160:]) > 30


def test_small_ranks_and_other_layers_keep_float_factors():
    int8, fp8 = (format.quantize(randn(320, 512)) for format in (Int8.rotated(512), Fp8()))
    for weight, rank, weight_only in ((int8, 32, False), (int8, 64, True), (fp8, 64, False)):
        lora = Lora.beside(weight, *trained_like(rank), weight_only)
        assert lora.down.is_floating_point() and lora.up_scale is None
