"""Compile every kernel for GPUs that are not here.

Run as `python -m support.compile_all`, without Triton's interpreter. For each architecture that it reads from a line
of its input, such as sm_90, it prints a line of JSON that describes the compiled kernels.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from comfyui_octavo.kernels import launch
from comfyui_octavo.kernels import triton_ops as ops
from comfyui_octavo.kernels.attention.hopper import attend_hopper
from comfyui_octavo.kernels.conv import tiles as conv_tiles
from comfyui_octavo.kernels.conv.operands import (
    Border,
    Int8Filter,
    PixelOps,
    empty_int8_pixels,
    empty_pixels,
    passed_shape,
)
from comfyui_octavo.kernels.gemm import tiles
from comfyui_octavo.kernels.gemm.indexed_dot import octavo_indexed_dot
from comfyui_octavo.kernels.gemm.pad import pad_columns
from comfyui_octavo.kernels.gguf_types import BLOCK_TYPES
from comfyui_octavo.kernels.operands import (
    E4M3,
    NVFP4_HEADER,
    Epilogue,
    HeadOps,
    KeyValueCache,
    Prologue,
    RowOp,
    StoredWeight,
    WeightScale,
)

from .offline import GPUS, compiling_for

MATRIX_INSTRUCTION = re.compile(r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync|v_wmma)[\w.:]*")
M, N, K = 4096, 3072, 3072


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def activations(rows, dtype):
    return empty(rows, K, dtype=dtype), empty(rows, dtype=torch.float32)


INT8_WEIGHT = empty(N, K, dtype=torch.int8), WeightScale(empty(N, dtype=torch.float32), "row")
MX_WEIGHT = empty(N, K, dtype=E4M3), WeightScale(empty(N, K // 32, dtype=E4M3), "mx")
OUT = empty(M, N)
EPILOGUES = {
    "bare": Epilogue(),
    "gated residual": Epilogue(empty(N), gate=empty(N), out=OUT, residual=OUT),
    "LoRA": Epilogue(empty(N), empty(M, 32), empty(N, 32)),
    "LoRA and gated residual": Epilogue(empty(N), empty(M, 32), empty(N, 32), empty(N), OUT, empty(M, N)),
}
EPILOGUES["int8 LoRA"] = EPILOGUES["LoRA and gated residual"]._replace(
    low=empty(M, 128, dtype=torch.int8),
    up=empty(N, 128, dtype=torch.int8),
    low_scale=empty(M, 1, dtype=torch.float32),
    up_scale=empty(N, dtype=torch.float32),
)
NVFP4_WEIGHT = empty(N, K // 2, dtype=E4M3), WeightScale(empty(NVFP4_HEADER + N * K // 16, dtype=E4M3), "nvfp4")


def gemm_call(kind, tile, epilogue):
    dtype, weight = (torch.int8, INT8_WEIGHT) if kind == "int8" else (E4M3, MX_WEIGHT)
    name = f"{kind} {tile.kernel} {tile.m}x{tile.n}x{tile.k}{' split' if tile.split > 1 else ''}, {epilogue}"
    call = partial(ops.gemm, *activations(M, dtype), *weight, torch.bfloat16, EPILOGUES[epilogue], tile=tile)
    return kind, name, call


def gemm_calls(gpu, device):
    """Each tile of each GEMM kernel that the GPU runs, as (kind of matrix instruction, name, call)."""
    has_mma = gpu.sm in (86, 89, 120)  # sm_80 runs it too, but is left to compile the pointer kernel's tiles
    kernels = ["hopper"] * (gpu.sm == 90) + ["tma"] * gpu.has_tma + ["mma"] * has_mma + ["pointer"]
    for kernel in kernels:
        best, *others = tiles.candidates(gpu, kernel)
        yield gemm_call("int8", best, "LoRA and gated residual")
        if kernel == kernels[0]:
            yield gemm_call("int8", best, "gated residual")
        if kernel in (kernels[0], "mma"):
            yield gemm_call("int8", best, "int8 LoRA")
        if kernel == "hopper":
            yield gemm_call("int8", best, "LoRA")
        if kernel == kernels[0] or kernel == "tma":  # a later kernel takes only odd shapes, or has been compiled before
            for tile in others:  # the TMA kernel's epilogue takes shared memory of its own
                yield gemm_call("int8", tile, "LoRA and gated residual" if kernel == "tma" else "bare")
        if gpu.has_e4m3:
            yield gemm_call("fp8", best, "bare")
    (split_k,) = tiles.choose_tiles(device, "pointer", 64, 256, 8192, 2)
    yield gemm_call("int8", split_k.tile, "bare")


def other_calls(gpu):
    """The remaining launchers, in the same form as `gemm_calls`."""

    def weight_only(rows, dtype, weight):
        return partial(ops.weight_only_gemm, *activations(rows, dtype), *weight, torch.bfloat16)

    x, vector = empty(M, K), empty(K)
    yield None, "pad_columns", partial(pad_columns, empty(M, 2520, dtype=torch.int8))
    yield "float", "weight-only", weight_only(M, torch.float16, INT8_WEIGHT)
    yield "float", "weight-only, few rows", weight_only(8, torch.bfloat16, MX_WEIGHT)
    yield "float", "weight-only, a prompt", weight_only(96, torch.bfloat16, MX_WEIGHT)
    yield "float", "weight-only, a prompt, NVFP4", weight_only(96, torch.float16, NVFP4_WEIGHT)
    yield "float", "dequantize_rows", partial(ops.dequantize_rows, *INT8_WEIGHT, torch.bfloat16, 256)
    sums = empty(M, N, dtype=torch.int32), empty(M, dtype=torch.float32), INT8_WEIGHT[1]
    yield "float", "finish", partial(ops.finish_product, *sums, torch.bfloat16, EPILOGUES["LoRA and gated residual"])
    yield "float", "project_down", partial(ops.project_down, *activations(M, torch.int8), empty(32, K))
    int8_down = empty(384, K, dtype=torch.int8)
    yield "int8", "project_down, int8", partial(ops.project_down, *activations(M, torch.int8), int8_down)
    one_scale = WeightScale(empty(1, dtype=torch.float32), "tensor")
    floats = {"fp8": (MX_WEIGHT[0], one_scale), "NVFP4": NVFP4_WEIGHT}
    if gpu.sm == 86:  # which converts no float8 in hardware
        floats |= {"MXFP8": MX_WEIGHT, "e5m2": (empty(N, K, dtype=torch.float8_e5m2), one_scale)}
    for name, weight in floats.items():
        yield "float", f"unpack {name}", partial(ops.unpack_floats, *weight, 256)

    scale = RowOp("mul", operand=empty(2, K), period=M // 2, through=(RowOp("add", 1.0),))
    modulation = Prologue((RowOp("layer_norm", 1e-6), scale, RowOp("add", operand=vector[None]), RowOp("gelu_tanh")))
    yield "float", "quantize_rows", partial(ops.quantize_rows, x, torch.int8, 256, vector, modulation)
    head_gates = RowOp("mul", operand=empty(M, 24), through=(RowOp("sigmoid"),))
    remaining_ops = Prologue((RowOp("finite", 9.0), RowOp("rms_norm"), RowOp("gelu"), head_gates))
    yield None, "transform_rows", partial(ops.transform_rows, x, remaining_ops, x)
    yield None, "MXFP8", lambda: ops.dequantize_mx(*ops.quantize_mx(x), torch.float32)
    if gpu.sm == 80:  # it is slow to compile, and has nothing that depends on the GPU
        yield None, "quantize_tensor", partial(ops.quantize_tensor, x, True)

    # Between them these take every branch of the kernel.
    for name in ("Q4_K", "Q5_1", "Q2_K", "IQ4_XS") if gpu.sm == 89 else ("Q4_K",):
        packed = empty(N, K // BLOCK_TYPES[name].values * BLOCK_TYPES[name].nbytes, dtype=torch.int8)
        yield "float", f"unpack {name}", partial(ops.unpack_gguf, packed, name, K, 256)
    yield None, "decode, reshaped", partial(ops.decode_gguf, empty(1, 50 * 210, dtype=torch.int8), "Q6_K", 640, x.dtype)

    nibbles, six_bits = (empty(N, K * bits // 8, dtype=torch.int8) for bits in (4, 6))
    e4m3_scales, float_scales = empty(N, K // 16, dtype=E4M3), empty(N, K // 32, dtype=torch.float32)
    yield None, "unpack w4a8", partial(ops.unpack_narrow, nibbles, e4m3_scales, empty(16, dtype=torch.float32))
    yield None, "unpack w6a8", partial(ops.unpack_narrow, six_bits, float_scales, None)

    one_table = HeadOps(128, 128, 1e-6, empty(128), 1.0, empty(M, 1, 64, 2, 2, dtype=torch.float32))
    many_tables = HeadOps(128, K, 1e-6, vector, 0.0, empty(M, 24, 48, 2, 2), split_half=True)
    yield None, "norm_rope, one table", partial(ops.norm_rope, x, one_table, x)
    yield None, "norm_rope, a table for each head", partial(ops.norm_rope, x, many_tables, x)
    yield None, "norm_rope, neither", partial(ops.norm_rope, x, HeadOps(128), x)


def gemv_calls(gpu):
    """The GEMV, in the same form. Each layout's PTX is compiled for one GPU at least."""
    x, plain = empty(1, K), StoredWeight.of(*INT8_WEIGHT)
    norm = Prologue((RowOp("rms_norm", 1e-6), RowOp("mul", operand=x)))
    whole = Epilogue(empty(N), empty(1, 32, dtype=torch.float32), empty(N, 32), empty(N), OUT[:1], OUT[:1])
    yield "float", "GEMV, int8", partial(ops.gemv, x, plain._replace(rotation=256), x.dtype, x[0], norm, whole)
    weights = [StoredWeight.of(*NVFP4_WEIGHT), StoredWeight.of(*MX_WEIGHT)]
    if gpu.arch in ("sm_80", "sm_86", "sm_120", "gfx1100"):
        groups = empty(N, K // 16, dtype=E4M3)
        for bits, codebook in ((4, empty(16, dtype=torch.float32)), (6, None)):
            codes = empty(N, K * bits // 8, dtype=torch.int8)
            weights.append(StoredWeight(f"w{bits}a8", codes, (N, K), plain.scale, groups, codebook))
    for name in {"sm_86": BLOCK_TYPES, "gfx1100": ("Q6_K", "IQ4_XS")}.get(gpu.arch, ()):
        codes = empty(N, K // BLOCK_TYPES[name].values * BLOCK_TYPES[name].nbytes, dtype=torch.int8)
        weights.append(StoredWeight(name, codes, (N, K)))
    for weight in weights:
        yield None, f"GEMV, {weight.layout}", partial(ops.gemv, x, weight, x.dtype)


def token_attention_calls(gpu):
    """Gemma's heads take the most registers and shared memory. On AMD they spill."""
    for dim in (256,) if gpu.sm else (128,):
        q, k, keys = empty(1, 16 * dim), empty(1, 8 * dim), empty(8, M, dim)
        head_ops = HeadOps(dim, dim, 1e-6, empty(dim), 1.0, empty(M, 1, dim // 2, 2, 2, dtype=torch.float32), True)
        cache = KeyValueCache(keys, keys, empty(2, dtype=torch.int32), 1024)
        yield "float", f"a token's attention, {dim}", partial(ops.attend_token, q, k, k, cache, head_ops, head_ops)


def attention_calls(gpu):
    """8-bit attention's launchers, in the same form. The quantizers have nothing that depends on an NVIDIA GPU."""
    x, statistics = empty(1, 4, M, 128), empty(1, 4, 4, 128, dtype=torch.float32)
    quantizers = {
        "attention's statistics": partial(ops.sample_statistics, x, x, x),
        "quantize_queries": partial(ops.quantize_queries, x, statistics, 0.1),
        "quantize_keys": partial(ops.quantize_keys, x, x, statistics, empty(1, M, dtype=torch.float32), gpu.sm == 90),
    }
    yield from token_attention_calls(gpu)
    if gpu.arch in ("sm_90", "gfx1100"):
        yield from ((None, name, call) for name, call in quantizers.items())
    with mock.patch.object(launch, "_start"):
        operands = quantizers["quantize_queries"](), quantizers["quantize_keys"](), x
    if gpu.sm == 90:
        yield "int8", "attention, hopper", partial(attend_hopper, *operands)
    else:
        yield "int8", "attention", partial(ops.attend_portable, *operands)


def conv_calls(gpu):
    """The launchers around convolutions, in the same form."""

    def picture(channels):
        return empty_pixels((1, channels, 2, 66, 66), torch.bfloat16, "meta")

    for channels in {89: (96, 128, 320), 90: (96, 128, 192, 320)}.get(gpu.sm, (128,)):
        x, out = empty_int8_pixels((1, channels, 4, 68, 68), "meta"), picture(channels)
        weight = Int8Filter(empty(3, 3, 3, channels, channels, dtype=torch.int8), empty(channels, dtype=torch.float32))
        for tile in conv_tiles.candidates(gpu, "hopper" if gpu.sm == 90 else "portable", channels)[
            : 3 if gpu.sm == 89 else 1
        ]:
            yield (
                "int8",
                f"convolution, {tile.name}",
                partial(ops.conv_int8, x, weight, empty(channels), out, tile),
            )

    x, vector, border = picture(96), empty(96), Border(1, 1, 1, 1, "reflect")
    work = PixelOps(vector, x, "layer", 1e-6, 32, 2.0, vector, vector, vector, vector, True)
    codes = empty_int8_pixels(passed_shape(x.shape, work, border), "meta")
    yield "float", "pixel pass to int8", partial(ops.pixel_pass, x, work, codes, border)
    if gpu.arch in ("sm_90", "gfx1100"):
        yield "float", "quantize_filter", partial(ops.quantize_filter, empty(96, 96, 3, 3, 3))
        yield None, "group norm", partial(ops.pixel_pass, x, work._replace(norm="group"), x, Border())


def compile_indexed_dot(gpu):
    """It does not go through `launch`. Its optional arguments are absent for NVIDIA and given for AMD."""
    signature = dict.fromkeys(octavo_indexed_dot.arg_names, "i32")
    signature |= {"a": "*fp32", "b": "*bf16", "index": "*i64", "valid": "*i32", "out": "*fp32", "softcap": "fp32"}
    constants = {"NEGATE": True, "BLOCK_ROWS": 8, "BLOCK_K": 256}
    if gpu.sm:
        constants |= {"valid": None, "softcap": None}
    signature |= dict.fromkeys(constants, "constexpr")
    target = GPUTarget("cuda", gpu.sm, 32) if gpu.sm else GPUTarget("hip", gpu.arch, 32)
    return triton.compile(ASTSource(octavo_indexed_dot, signature, constants), target)


def spilled_bytes(kernel):
    """The bytes of each thread's stack that hold registers which did not fit."""
    if "amdgcn" in kernel.asm:
        return int(re.search(r"\.private_segment_fixed_size:\s*(\d+)", kernel.asm["amdgcn"])[1])
    if sys.platform == "win32":  # triton-windows has no cuobjdump, so NVIDIA's spills are checked only on Linux
        return 0
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])

        def dump(option):
            return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, cubin], text=True)

        stack = int(re.search(r"STACK:(\d+)", dump("--dump-resource-usage"))[1])
        # A spill is loaded again. Around each TMA copy on sm_120, ptxas may write 8 bytes that no instruction loads.
        return stack if stack and re.search(r"\bLDL\b", dump("--dump-sass")) else 0


def describe(kind, kernels):
    """`kind` names the matrix instruction that the kernels should have: "int8", "fp8", "float" or None."""
    assembly = "".join(kernel.asm.get("ptx") or kernel.asm["amdgcn"] for kernel in kernels)
    return {
        "kind": kind,
        "matrix_instructions": sorted(set(MATRIX_INSTRUCTION.findall(assembly))),
        "uses_tma": "cp.async.bulk" in assembly,
        "shared_bytes": max(kernel.metadata.shared for kernel in kernels),
        "spilled_bytes": max(map(spilled_bytes, kernels)),
    }


def compile_for(arch):
    gpu, found = GPUS[arch], {}
    with compiling_for(arch) as (device, compiled):
        for kind, name, call in (
            *gemm_calls(gpu, device),
            *other_calls(gpu),
            *gemv_calls(gpu),
            *attention_calls(gpu),
            *conv_calls(gpu),
        ):
            compiled.clear()
            call()
            found[name] = describe(kind, compiled)
    if arch in ("sm_90", "gfx1100"):
        found["indexed_dot"] = describe(None, [compile_indexed_dot(gpu)])
    return found


if __name__ == "__main__":
    for line in sys.stdin:
        with contextlib.redirect_stdout(sys.stderr):  # Triton prints its compilers' errors
            description = compile_for(line.strip())
        print(json.dumps(description), flush=True)
