"""The Triton kernels: on the GPU if there is one, else in Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from comfyui_octavo.kernels import triton_ops
from comfyui_octavo.kernels.encoding import decode, e8m0_value, unswizzle
from comfyui_octavo.kernels.reference import torch_ops

from . import DEVICE

ON_GPU = DEVICE.type == "cuda"
gpu = pytest.mark.gpu

# The interpreter truncates to bfloat16, so that dtype is tested on GPUs only.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=gpu)]
both_ops = pytest.mark.parametrize("ops", [triton_ops, torch_ops], ids=["triton", "torch"])


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def values(codes, scale):
    """In float64, what codes stand for under any kind of scale."""
    scale = scale.values if isinstance(scale, tuple) else scale
    if scale.dtype == torch.uint8:
        scale = e8m0_value(unswizzle(scale)).repeat_interleave(32, 1)[: codes.shape[0], : codes.shape[1]]
        return decode(codes).double() * scale
    return (decode(codes) if codes.element_size() == 1 else codes).double() * scale.reshape(-1, 1)
