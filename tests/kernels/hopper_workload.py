"""Small calls that take every path through the Hopper kernels. test_sanitizer.py runs this under compute-sanitizer."""

import dataclasses
import sys
from unittest import mock

import torch

from comfyui_octavo.kernels import hardware, launch, triton_ops
from comfyui_octavo.kernels.gemm.tiles import candidates
from comfyui_octavo.kernels.operands import E4M3, Epilogue, WeightScale
from comfyui_octavo.kernels.reference import torch_ops
from comfyui_octavo.runtime.attention import backends
from support import snr

RAGGED = (300, 528, 1040)  # M, N and K: every edge cuts a tile, and K is more steps than there are stages
TWO_LAUNCHES = (600, 512, 3072)  # on four SMs: two waves of wide tiles, then one of narrow ones


def run_gemm(device, sizes, dtype, tile, whole_epilogue, int8_lora=False):
    """Run one GEMM, and check it against the reference on the CPU."""
    m, n, k = sizes
    a, a_scale = torch_ops.quantize_rows(torch.randn(m, k), dtype)
    b, b_scale = torch_ops.quantize_rows(torch.randn(n, k) / k**0.5, dtype)
    epilogue = Epilogue()
    if whole_epilogue:
        lora = torch.randn(m, 96).bfloat16(), torch.randn(n, 96).bfloat16() / 8
        epilogue = Epilogue(torch.randn(n), *lora, gate=torch.randn(n), residual=torch.randn(m, n).half())
    if int8_lora:
        low, up = (torch.randint(-127, 128, (rows, 256), dtype=torch.int8) for rows in (m, n))
        epilogue = epilogue._replace(low=low, up=up, low_scale=torch.rand(m, 2) / 200, up_scale=torch.rand(n) / 200)
    expected = torch_ops.gemm(a, a_scale, b, WeightScale(b_scale, "row"), torch.float32, epilogue)

    a, a_scale, b, b_scale = (tensor.to(device) for tensor in (a, a_scale, b, b_scale))
    epilogue = Epilogue(*(None if tensor is None else tensor.to(device) for tensor in epilogue))
    epilogue = epilogue._replace(out=epilogue.residual)
    result = triton_ops.gemm(a, a_scale, b, WeightScale(b_scale, "row"), torch.float16, epilogue, "hopper", tile)
    assert snr(result, expected) > 40, (sizes, dtype, tile, whole_epilogue)


def run_attention(device):
    """Two heads of three tiles: on one SM they take the ring round, and use the queries' barriers twice."""
    qkv = [torch.randn(1, 2, tokens, 128).half() for tokens in (100, 300, 300)]
    result = backends.HOPPER.attend([x.to(device) for x in qkv], 0.1, None)
    assert snr(result, backends.exact([x.float() for x in qkv], 0.1, None)) > 33


def least_sizes(tile):
    """Two ragged tiles with rows for both consumers. Their codes alone take the ring once round, and a little more."""
    steps = tile.stages // 2 + 1
    return 72, tile.n + 16, (steps - 1) * tile.k + 16


def main(device, least):
    """With `least`, only what shared memory needs: that is all that racecheck looks at."""
    # With so few SMs, each program takes several tiles even of a small product, and so uses its barriers again.
    gpu = dataclasses.replace(hardware.gpu_of(device), name="untuned", sms=1 if least else 4)
    torch.manual_seed(0)
    with (
        mock.patch.object(hardware, "gpu_of", return_value=gpu),
        mock.patch.object(launch, "_start", wraps=launch._start) as start,
    ):
        for tile in candidates(gpu, "hopper"):
            sizes = least_sizes(tile) if least else RAGGED
            run_gemm(device, sizes, torch.int8, tile, whole_epilogue=False)
            run_gemm(device, sizes, torch.int8, tile, whole_epilogue=True)
            run_gemm(device, sizes, torch.int8, tile, whole_epilogue=True, int8_lora=True)
            run_gemm(device, sizes, E4M3, tile, whole_epilogue=True)
        if not least:
            run_gemm(device, TWO_LAUNCHES, torch.int8, None, whole_epilogue=True)
        run_attention(device)
    for call in start.call_args_list:
        print("launched", call.args[0].__name__)


if __name__ == "__main__":
    main(torch.device("cuda", 0), least=sys.argv[1] == "least")
