"""Compile every kernel for the GPUs that are named, and print what came out as JSON. Not under the interpreter."""

import json
import re
import sys

import torch
from offline import GPUS, compiling_for

from comfyui_octavo.kernels import triton_ops as ops
from comfyui_octavo.kernels.gemm import tiles
from comfyui_octavo.kernels.operands import E4M3, Epilogue, HeadOps, Prologue, RowOp, WeightScale

INSTRUCTION = re.compile(r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync|v_wmma)[\w.:]*")
M, N, K = 4096, 3072, 3072


def calls(gpu, device):
    """By name, whose first word is the kind of product that the kernel must have."""

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device=device)

    def codes(rows, dtype):
        return empty(rows, K, dtype=dtype), empty(rows, dtype=torch.float32)

    def gemm(dtype, tile, whole, in_place=False):
        out = empty(M, N)
        parts = (empty(N), empty(M, 32), empty(N, 32), empty(N), out, out if in_place else empty(M, N))
        epilogue = Epilogue(*parts) if whole else Epilogue()
        b = int8 if dtype == torch.int8 else mx
        return lambda: ops.gemm(*codes(M, dtype), *b, torch.bfloat16, epilogue, tile=tile)

    def weight_only(rows, dtype, b):
        return lambda: ops.weight_only_gemm(*codes(rows, dtype), *b, torch.bfloat16)

    int8 = empty(N, K, dtype=torch.int8), WeightScale(empty(N, dtype=torch.float32), "row")
    mx = empty(N, K, dtype=E4M3), WeightScale(empty(N, K // 32, dtype=E4M3), "mx")
    x, vector = empty(M, K), empty(K)
    for kernel in ("hopper", "tma", "pointer")[0 if gpu.sm == 90 else 1 if gpu.has_tma else 2 :]:
        table = list(tiles.candidates(gpu, kernel))
        for tile in table[:1] if gpu.has_tma and kernel == "pointer" else table:
            yield f"int8 {tile.name}", gemm(torch.int8, tile, tile == table[0] or kernel == "tma")
        if kernel == "tma":
            yield "int8 tma in place", gemm(torch.int8, table[0], True, in_place=True)
        if gpu.has_e4m3:
            yield f"fp8 {kernel}", gemm(E4M3, table[0], False)
    yield "int8 split", gemm(torch.int8, tiles.choose_tiles(device, "pointer", 64, 256, 8192, 2)[0].tile, False)
    yield "float weight-only", weight_only(M, torch.float16, int8)
    yield "float weight-only, few rows", weight_only(8, torch.bfloat16, mx)
    yield "no product: GEMV", weight_only(1, torch.bfloat16, mx)
    yield "float branch", lambda: ops.project_down(*codes(M, torch.int8), empty(32, K))
    scale = RowOp("mul", operand=empty(2, K), period=M // 2, through=(RowOp("add", 1.0),))
    prologue = Prologue((RowOp("layer_norm", 1e-6), scale, RowOp("add", operand=vector[None]), RowOp("gelu_tanh")))
    yield "float rotation", lambda: ops.quantize_rows(x, torch.int8, 256, vector, prologue)
    yield "no product: MXFP8", lambda: ops.dequantize_mx(*ops.quantize_mx(x), torch.float32)
    others = (
        RowOp("finite", 9.0),
        RowOp("rms_norm"),
        RowOp("gelu"),
        RowOp("mul", 0.0, empty(M, 24), 1, (RowOp("sigmoid"),)),
    )
    yield "no product: rows", lambda: ops.transform_rows(x, Prologue(others), x)
    shared = HeadOps(128, 128, 1e-6, empty(128), 1.0, empty(M, 1, 64, 2, 2, dtype=torch.float32))
    each_head = HeadOps(128, K, 1e-6, vector, 0.0, empty(M, 24, 48, 2, 2), split_half=True)
    yield "no product: rope", lambda: [ops.norm_rope(x, each, x) for each in (shared, each_head, HeadOps(128))]
    if gpu.sm == 80:  # it is slow to compile, and has nothing that depends on the GPU
        yield "no product: tensor", lambda: ops.quantize_tensor(x, True)


def compile_for(arch):
    found = {}
    with compiling_for(arch) as (device, compiled):
        for name, call in calls(GPUS[arch], device):
            compiled.clear()
            call()
            text = "".join(kernel.asm.get("ptx") or kernel.asm["amdgcn"] for kernel in compiled)
            shared = max(kernel.metadata.shared for kernel in compiled)
            found[name] = {
                "shared": shared,
                "products": sorted(set(INSTRUCTION.findall(text))),
                "tma": "cp.async.bulk" in text,
            }
    return found


if __name__ == "__main__":
    print(json.dumps(compile_for(sys.argv[1])))
