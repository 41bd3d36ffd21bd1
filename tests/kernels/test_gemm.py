"""The int8, fp8 and weight-only products against float64 on the same codes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_octavo.kernels.gemm.tiles import Tile, candidates
from comfyui_octavo.kernels.hardware import Gpu, gpu_of
from comfyui_octavo.kernels.operands import E4M3, Epilogue, WeightScale
from comfyui_octavo.quant.formats import Fp8, Int8, MxFp8
from support import DEVICE, snr, with_outliers
from support.kernels import ON_GPU, both_ops, randn, torch_ops, triton_ops, values

GPU = gpu_of(DEVICE) if ON_GPU else Gpu("sm_120")
TILES = list({tile: None for kernel in ("hopper", "tma", "pointer") for tile in candidates(GPU, kernel)})
TILES.append(Tile("pointer", 64, 64, 128, 4, 3, split=4))
every_tile = pytest.mark.parametrize("tile", TILES, ids=lambda tile: f"{tile.name} / {tile.split}")
FORMATS = {"int8": Int8(), "int8 tensor": Int8(per_tensor=True), "fp8": Fp8(), "mxfp8": MxFp8()}
every_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


def floor(dtype):
    """Decibels: float16's rounding, or Hopper's short fp8 accumulator."""
    return 48 if dtype == E4M3 and ON_GPU else 70


def operands(m, n, k, format, dtype=None):
    a = torch_ops.quantize_rows(with_outliers(m, k, device=DEVICE), dtype or format.code_dtype)
    weight = format.quantize(torch.randn(n, k) / k**0.5).to(DEVICE)
    b = weight.codes[:n, :k], WeightScale(weight.scale, format.scale_kind)
    return (*a, *b), values(*a) @ values(*b).T


def whole_epilogue(product, in_place=True, rank=96):
    """Every part at once, into the middle of a wider matrix. Also that matrix, and what it should become."""
    m, n = product.shape
    low, up = randn(m, rank, dtype=torch.bfloat16), randn(n, rank, dtype=torch.bfloat16) / 8
    bias, gate, whole = randn(n, dtype=torch.float16), randn(n), randn(m + 2, n + 32, dtype=torch.float16)
    truth = whole.double()
    out = whole[1:-1, 16:-16]
    residual = out if in_place else randn(m, n + 16, dtype=torch.float16)[:, 16:]
    truth[1:-1, 16:-16] = (product + bias + low.double() @ up.double().T) * gate + residual
    return Epilogue(bias, *((low, up) if rank else (None, None)), gate, out, residual), whole, truth


@every_tile
@pytest.mark.parametrize("format", [Int8(), MxFp8()], ids=["int8", "mxfp8"])
def test_each_tile_on_ragged_edges(tile, format):
    args, truth = operands(1333, 4112, 1040, format) if ON_GPU else operands(133, 272, 144, format)
    assert snr(triton_ops.gemm(*args, torch.float16, tile=tile), truth) > floor(format.code_dtype)


@every_tile
@pytest.mark.parametrize("rank", [0, 96])
@pytest.mark.parametrize("in_place", [True, False], ids=["in place", "residual apart"])
def test_each_tile_with_the_whole_epilogue(tile, rank, in_place):
    if tile.kernel == "tma" and not ON_GPU and (in_place or tile.shared_bytes(2) > 80 << 10):
        pytest.skip("the interpreter has no TMA add")
    args, product = operands(1333, 4112, 400, Int8()) if ON_GPU else operands(70, 144, 144, Int8())
    epilogue, whole, truth = whole_epilogue(product, in_place, rank)
    triton_ops.gemm(*args, torch.float16, epilogue, tile=tile)
    assert snr(whole, truth) > 66


@both_ops
@every_format
def test_each_kind_of_scale(ops, format):
    args, product = operands(37, 48, 160, format)
    epilogue, whole, truth = whole_epilogue(product)
    ops.gemm(*args, torch.float16, epilogue)
    assert snr(whole, truth) > floor(format.code_dtype) - 4


@settings(max_examples=8)
@given(m=st.integers(1, 150), n=st.integers(1, 150), k=st.integers(1, 300))
def test_any_shape(m, n, k):
    args, truth = operands(m, n, k, Int8())
    assert snr(triton_ops.gemm(*args, torch.float32), truth) > 120


@both_ops
def test_the_largest_sums_do_not_overflow_float16(ops):
    codes = torch.full((24, 3072), 127, dtype=torch.int8, device=DEVICE)
    scale = torch.full((24,), 1 / 127, device=DEVICE)
    assert (ops.gemm(codes, scale, codes, WeightScale(scale, "row"), torch.float16) == 3072).all()


def test_split_k_repeats_and_equals_the_whole():
    args, _ = operands(20, 64, 4100, Int8())
    whole = triton_ops.gemm(*args, torch.float32, tile=TILES[-1]._replace(split=1))
    assert all(torch.equal(triton_ops.gemm(*args, torch.float32, tile=TILES[-1]), whole) for _ in range(2))


def test_operands_that_do_not_match_are_refused():
    (a, a_scale, b, b_scale), _ = operands(20, 32, 64, Int8())
    with pytest.raises(ValueError, match=r"\(20, 48\)"):
        triton_ops.gemm(a[:, :48], a_scale, b, b_scale, torch.float16)


@both_ops
@every_format
@pytest.mark.parametrize(("m", "rank"), [(1, 0), (3, 32), (130, 64)])
def test_weight_only(ops, format, m, rank):
    args, product = operands(m, 80, 200, format, torch.bfloat16 if isinstance(format, MxFp8) else torch.float16)
    epilogue, whole, truth = whole_epilogue(product, rank=rank)
    ops.weight_only_gemm(*args, torch.float16, epilogue)
    assert snr(whole, truth) > 66


@pytest.mark.parametrize("m", [1, 40])
def test_weight_only_takes_mxfp8_that_is_not_folded(m):
    spread = torch.logspace(-6, 6, 320, device=DEVICE)
    a, b = (
        torch_ops.quantize_rows(randn(m, 320) / spread, torch.bfloat16),
        torch_ops.quantize_mx(randn(160, 320) * spread),
    )
    b = b[0], WeightScale(b[1], "mx")
    assert snr(triton_ops.weight_only_gemm(*a, *b, torch.float32), values(*a) @ values(*b).T) > 100


@both_ops
@pytest.mark.parametrize("dtype", [torch.int8, E4M3, torch.float16])
def test_project_down(ops, dtype):
    a, down = torch_ops.quantize_rows(with_outliers(45, 300, device=DEVICE), dtype), randn(64, 300, dtype=torch.float16)
    assert snr(ops.project_down(*a, down), values(*a) @ down.double().T) > 44


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["hopper", "tma", "pointer", "weight_only"])
def test_an_output_of_more_than_two_billion_values(kernel):
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GiB of free VRAM")
    x, b = randn(74_901, 256), torch_ops.quantize_rows(randn(28_672, 256), torch.int8)
    b = b[0], WeightScale(b[1], "row")
    a = triton_ops.quantize_rows(x, torch.float16 if kernel == "weight_only" else torch.int8)
    if kernel == "weight_only":
        out = triton_ops.weight_only_gemm(*a, *b, torch.float16)
    else:
        out = triton_ops.gemm(*a, *b, torch.float16, kernel=kernel)
    rows = [*range(0, 74_880, 997), *range(74_880, 74_901)]
    assert out.numel() > 2**31 + 28_672
    assert snr(out[rows], values(a[0][rows], a[1][rows]) @ values(*b).T) > 70


@pytest.mark.gpu
@every_tile
def test_no_race_over_many_rounds(tile):
    args, product = operands(4608, 3072, 3072, Int8())
    first = triton_ops.gemm(*args, torch.bfloat16, tile=tile)
    assert snr(first[::50], product[::50]) > 54
    assert all(torch.equal(triton_ops.gemm(*args, torch.bfloat16, tile=tile), first) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [4300, 4608])
def test_rows_that_two_launches_share(m):
    args, product = operands(m, 3072, 4096, Int8())
    epilogue, whole, truth = whole_epilogue(product)
    triton_ops.gemm(*args, torch.float16, epilogue, "hopper")
    assert snr(whole, truth) > 66
