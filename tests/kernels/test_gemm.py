"""The int8, fp8 and weight-only GEMMs against float64 on the same codes, element by element."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_octavo.kernels.encoding import decode, rotate
from comfyui_octavo.kernels.gemm.tiles import Tile, candidates
from comfyui_octavo.kernels.hardware import Gpu, gpu_of
from comfyui_octavo.kernels.operands import E4M3, Epilogue, WeightScale
from comfyui_octavo.quant.formats import Fp8, Int8, MxFp8
from support import DEVICE, snr, with_outliers
from support.kernels import (
    EPS,
    ON_GPU,
    assert_as_accurate_as_torch,
    both_ops,
    matmul_error,
    randn,
    rounding_error,
    small_integer_codes,
    torch_ops,
    triton_ops,
    values,
)

GPU = gpu_of(DEVICE) if ON_GPU else Gpu("sm_120")
SPLIT_K = Tile("pointer", 64, 64, 128, 4, 3, split=4)
KERNELS = ("hopper", "tma", "mma", "pointer") if ON_GPU else ("tma", "pointer")  # Gluon has no interpreter
TILES = [*{tile: None for kernel in KERNELS for tile in candidates(GPU, kernel)}, SPLIT_K]
every_tile = pytest.mark.parametrize("tile", TILES, ids=lambda tile: f"{tile.name} / {tile.split}")
FORMATS = {"int8": Int8(), "int8 tensor": Int8(per_tensor=True), "fp8": Fp8(), "mxfp8": MxFp8()}
every_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
RAGGED = (1333, 4112, 1040) if ON_GPU else (133, 272, 144)  # M, N and K, none a multiple of a tile's


def operands(m, n, k, format, dtype=None):
    """A GEMM's first four arguments. The weight's rows differ in size, so that a misplaced scale shows."""
    a, a_scale = torch_ops.quantize_rows(with_outliers(m, k, device=DEVICE), dtype or format.code_dtype)
    row_sizes = 2 ** torch.empty(n, 1).uniform_(-2, 1)
    weight = format.quantize(torch.randn(n, k) * row_sizes / k**0.5).to(DEVICE)
    return a, a_scale, weight.codes[:n, :k], WeightScale(weight.scale, format.scale_kind)


def exactly_summed_operands(m, n, k, format):
    """As `operands`, with e4m3 codes that an fp8 accumulator adds exactly, so that they are held as tightly as int8."""
    a, a_scale, b, b_scale = operands(m, n, k, format)
    if format.code_dtype != E4M3:
        return a, a_scale, b, b_scale
    return small_integer_codes(m, k), a_scale * 512, small_integer_codes(n, k), b_scale


def product(args, dtype):
    a, a_scale, b, b_scale = args
    return values(a, a_scale).to(dtype) @ values(b, b_scale).to(dtype).T


def assert_product(result, args):
    assert_as_accurate_as_torch(result, lambda dtype: product(args, dtype), matmul_error(*args))


def check_whole_epilogue(gemm, args, *, rank=96, in_place=True, rounds_twice=False, **options):
    """Run `gemm` with every part of the epilogue, into the middle of a wider matrix whose margins must not change.

    `rounds_twice` is for the TMA kernel, which may round to the output's dtype before it adds the residual.
    """
    m, n = len(args[0]), len(args[2])
    projected, up = randn(m, rank, dtype=torch.bfloat16), randn(n, rank, dtype=torch.bfloat16) / 8
    bias, gate = randn(n, dtype=torch.float16), randn(n)
    whole = randn(m + 2, n + 32, dtype=torch.float16)
    middle = slice(1, -1), slice(16, -16)
    out = whole[middle]
    residual = out if in_place else randn(m, n + 16, dtype=torch.float16)[:, 16:]
    whole_before, residual_before = whole.clone(), residual.clone()

    def gated(dtype):
        return (product(args, dtype) + bias + projected.to(dtype) @ up.to(dtype).T) * gate

    # The LoRA's terms are accumulated onto the product; the bias, gate and residual take a few operations more.
    magnitude = product(args, torch.float64).abs() + bias.abs() + projected.double().abs() @ up.double().abs().T
    bound = (matmul_error(*args) + (rank * 9 / 8 + 6) * EPS * magnitude) * gate.abs() + EPS * residual_before.abs()
    if rounds_twice:
        bound += rounding_error(gated(torch.float64).abs() + bound, out.dtype)

    lora = (projected, up) if rank else (None, None)
    gemm(*args, torch.float16, Epilogue(bias, *lora, gate, out, residual), **options)
    assert_as_accurate_as_torch(out, lambda dtype: gated(dtype) + residual_before, bound)
    whole_before[middle] = out
    assert torch.equal(whole, whole_before), "it wrote outside its output"


@every_tile
@pytest.mark.parametrize("format", [Int8(), MxFp8()], ids=["int8", "mxfp8"])
def test_each_tile_on_ragged_edges(tile, format):
    args = exactly_summed_operands(*RAGGED, format)
    assert_product(triton_ops.gemm(*args, torch.float16, tile=tile), args)


@pytest.mark.parametrize("tile", TILES if ON_GPU else [SPLIT_K], ids=lambda tile: f"{tile.name} / {tile.split}")
def test_fp8_codes_of_every_size(tile):
    """The worst case of a 13-bit accumulator is far above its usual error, so the SNR is held too."""
    args = operands(*RAGGED, MxFp8())
    result = triton_ops.gemm(*args, torch.float16, tile=tile)
    assert_product(result, args)
    assert snr(result, product(args, torch.float64)) > 48


@every_tile
@pytest.mark.parametrize("rank", [0, 96])
@pytest.mark.parametrize("in_place", [True, False], ids=["in place", "residual apart"])
def test_each_tile_with_the_whole_epilogue(tile, rank, in_place):
    if tile.kernel == "tma" and in_place and not ON_GPU:
        pytest.skip("the interpreter has no TMA add")
    args = operands(1333, 4112, 400, Int8()) if ON_GPU else operands(70, 144, 144, Int8())
    rounds_twice = ON_GPU and tile.kernel == "tma"
    check_whole_epilogue(triton_ops.gemm, args, rank=rank, in_place=in_place, rounds_twice=rounds_twice, tile=tile)


@pytest.mark.parametrize("kernel", KERNELS[:-1])
@pytest.mark.parametrize("format", [Int8(), MxFp8()], ids=["int8", "mxfp8"])
def test_widths_that_are_no_multiple_of_16_keep_the_fast_kernels(kernel, format, monkeypatch):
    if ON_GPU:
        skip_unless_the_gpu_runs(kernel)
    monkeypatch.setattr("comfyui_octavo.kernels.gemm.product.gemm_pointer", None)
    monkeypatch.setattr("comfyui_octavo.kernels.hardware.gpu_of", lambda device: GPU)
    args = exactly_summed_operands(*((1333, 840, 2520) if ON_GPU else (70, 136, 152)), format)
    check_whole_epilogue(triton_ops.gemm, args, in_place=False, rounds_twice=kernel == "tma", kernel=kernel)


@both_ops
@every_format
def test_each_kind_of_scale(ops, format):
    args = exactly_summed_operands(37, 48, 160, format)
    check_whole_epilogue(ops.gemm, args, rounds_twice=ops is triton_ops and gpu_of(DEVICE).has_tma)


@settings(max_examples=8)
@given(m=st.integers(1, 150), n=st.integers(1, 150), k=st.integers(1, 300))
def test_any_shape(m, n, k):
    args = operands(m, n, k, Int8())
    assert_product(triton_ops.gemm(*args, torch.float32), args)


@both_ops
def test_the_largest_sums_do_not_overflow_float16(ops):
    codes = torch.full((24, 3072), 127, dtype=torch.int8, device=DEVICE)
    scale = torch.full((24,), 1 / 127, device=DEVICE)
    assert (ops.gemm(codes, scale, codes, WeightScale(scale, "row"), torch.float16) == 3072).all()


def test_split_k_is_deterministic_and_equals_the_unsplit_product():
    args = operands(20, 64, 4100, Int8())
    unsplit = triton_ops.gemm(*args, torch.float32, tile=SPLIT_K._replace(split=1))
    for _ in range(2):
        assert torch.equal(triton_ops.gemm(*args, torch.float32, tile=SPLIT_K), unsplit)


def test_operands_that_do_not_match_raise():
    a, a_scale, b, b_scale = operands(20, 32, 64, Int8())
    with pytest.raises(ValueError, match=r"\(20, 48\)"):
        triton_ops.gemm(a[:, :48], a_scale, b, b_scale, torch.float16)


@both_ops
@every_format
@pytest.mark.parametrize(("m", "rank"), [(1, 0), (3, 32), (130, 64)])
def test_weight_only(ops, format, m, rank):
    args = operands(m, 80, 200, format, torch.bfloat16 if format.scale_kind == "mx" else torch.float16)
    check_whole_epilogue(ops.weight_only_gemm, args, rank=rank)


@pytest.mark.parametrize("m", [1, 40])
def test_weight_only_takes_mxfp8_that_is_not_folded(m):
    spread = torch.logspace(-6, 6, 320, device=DEVICE)
    a, a_scale = torch_ops.quantize_rows(randn(m, 320) / spread, torch.bfloat16)
    b, b_scale = torch_ops.quantize_mx(randn(160, 320) * spread)
    args = a, a_scale, b, WeightScale(b_scale, "mx")
    assert_product(triton_ops.weight_only_gemm(*args, torch.float32), args)


@both_ops
@pytest.mark.parametrize("dtype", [torch.int8, E4M3, torch.float16])
@pytest.mark.parametrize(("rank", "k"), [(64, 300), (256, 320)])
def test_project_down(ops, dtype, rank, k):
    a, a_scale = torch_ops.quantize_rows(with_outliers(77, k, device=DEVICE), dtype)
    down = randn(rank, k, dtype=torch.float16)
    # The codes are decoded to float16 first, so even e4m3 has a float32 accumulator here.
    args = decode(a).half(), a_scale, down, torch.ones(rank, device=DEVICE)
    bound = matmul_error(*args)
    if ops is triton_ops and not ON_GPU:  # the interpreter truncates to bfloat16
        bound += rounding_error(product(args, torch.float64), torch.bfloat16)
    low, no_scale = ops.project_down(a, a_scale, down)
    assert_as_accurate_as_torch(low, lambda dtype: product(args, dtype), bound)
    assert no_scale is None


@both_ops
@pytest.mark.parametrize("format", [Int8(), Int8(per_tensor=True)], ids=str)
@pytest.mark.parametrize(("rank", "in_place"), [(0, True), (64, False)])
def test_the_epilogue_after_a_librarys_product(ops, format, rank, in_place):
    def gemm(a, a_scale, b, b_scale, dtype, epilogue):
        return ops.finish_product((a.double() @ b.double().T).int(), a_scale, b_scale, dtype, epilogue)

    check_whole_epilogue(gemm, operands(37, 144, 160, format), rank=rank, in_place=in_place)


@both_ops
@pytest.mark.parametrize("format", [Int8(256), Int8(16), Int8(per_tensor=True), Fp8(), Fp8(per_row=True)], ids=str)
def test_dequantize_rows(ops, format):
    weight = format.quantize(with_outliers(5, 2304 if format.rotation == 256 else 2320, device=DEVICE))
    scale = WeightScale(weight.scale, format.scale_kind)
    rotated = values(weight.codes, scale)
    bound = (
        2.0**-15 * rotated.abs().amax(1, keepdim=True) * max(1, format.rotation) ** 0.5
    )  # the rotation keeps 16 bits
    result = ops.dequantize_rows(weight.codes, scale, torch.float16, format.rotation)
    assert_as_accurate_as_torch(
        result,
        lambda dtype: rotate(rotated.to(dtype), format.rotation),
        bound * bool(format.rotation) + EPS * rotated.abs(),
    )


def skip_unless_the_gpu_runs(kernel):
    if next(iter(candidates(GPU, kernel))).kernel != kernel:
        pytest.skip(f"{GPU.arch} cannot run the {kernel} kernel")


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["hopper", "tma", "mma", "pointer", "weight_only"])
def test_an_output_of_more_than_two_billion_values(kernel):
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GiB of free VRAM")
    x = randn(74_901, 256)
    b, b_scale = torch_ops.quantize_rows(randn(28_672, 256), torch.int8)
    b_scale = WeightScale(b_scale, "row")
    if kernel == "weight_only":
        a, a_scale = triton_ops.quantize_rows(x, torch.float16)
        out = triton_ops.weight_only_gemm(a, a_scale, b, b_scale, torch.float16)
    else:
        skip_unless_the_gpu_runs(kernel)
        a, a_scale = triton_ops.quantize_rows(x, torch.int8)
        out = triton_ops.gemm(a, a_scale, b, b_scale, torch.float16, kernel=kernel)
    rows = [*range(0, 74_880, 997), *range(74_880, 74_901)]
    assert out.numel() > 2**31 + 28_672
    assert_product(out[rows], (a[rows], a_scale[rows], b, b_scale))


@pytest.mark.gpu
@every_tile
def test_many_waves_give_the_same_result_every_time(tile):
    args = operands(4608, 3072, 3072, Int8())
    first = triton_ops.gemm(*args, torch.bfloat16, tile=tile)
    assert_product(first, args)
    for _ in range(20):
        assert torch.equal(triton_ops.gemm(*args, torch.bfloat16, tile=tile), first)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [4300, 4608])
def test_rows_that_two_launches_share(m):
    skip_unless_the_gpu_runs("hopper")
    check_whole_epilogue(triton_ops.gemm, operands(m, 3072, 4096, Int8()), kernel="hopper")


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [tile for tile in TILES if tile.kernel == "mma"], ids=lambda tile: tile.name)
def test_the_mma_kernel_at_every_place_that_k_can_end_in_its_ring_of_stages(tile):
    for k in range(16, (2 * tile.stages + 1) * tile.k, 48):
        args = operands(130, 48, k, Int8())
        assert_product(triton_ops.gemm(*args, torch.float16, tile=tile), args)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [Int8(per_tensor=True), Fp8()], ids=str)
def test_the_mma_kernel_with_one_scale(format):
    skip_unless_the_gpu_runs("mma")
    check_whole_epilogue(triton_ops.gemm, exactly_summed_operands(37, 48, 160, format), kernel="mma")


@pytest.mark.gpu
def test_the_tiles_that_race_give_the_same_bits_in_int8():
    args, epilogue = operands(*RAGGED, Int8()), Epilogue(randn(RAGGED[1]), gate=randn(RAGGED[1]))
    raced = [tile for tile in TILES if tile.kernel != "hopper" and tile.split == 1]
    first, *others = (triton_ops.gemm(*args, torch.bfloat16, epilogue, tile=tile) for tile in raced)
    assert others and all(torch.equal(first, other) for other in others)
