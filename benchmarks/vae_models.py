"""ComfyUI's VAEs with random weights, at their published sizes, for benchmarks and tests. Start ComfyUI first."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import comfy.sd
import torch
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
from comfy.ldm.minimax.vae import MiniMaxH3VideoVAE
from comfy.ldm.modules.diffusionmodules.model import Decoder, Encoder
from comfy.ldm.wan.vae import WanVAE
from comfy_kitchen.tensor import QuantizedTensor
from random_models import random_tensors
from torch import Tensor, nn

_GAINS = ("gamma", "std", "std-of-means")  # near 1 in a trained model, as a norm's weight is
_LAST_LAYERS = ("decoder.conv_out.weight", "decoder.conv_out.conv.weight", "decoder.head.2.weight")
_PICTURE_SPREAD = 0.5  # without it, a third of the pixels would be clipped
_INT8 = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}


def flux() -> nn.Module:
    settings = dict(ch=128, ch_mult=[1, 2, 4, 4], num_res_blocks=2, attn_resolutions=[], resolution=256)
    settings |= dict(in_channels=3, out_ch=3, z_channels=16)
    return nn.ModuleDict({"encoder": Encoder(**settings), "decoder": Decoder(**settings)})


def wan(width: int = 96) -> nn.Module:
    return WanVAE(dim=width, z_dim=16, temperal_downsample=[False, True, True])


def weights_of(build: Callable[[], nn.Module], dtype: torch.dtype, device: Any) -> dict[str, Tensor]:
    with torch.device("meta"):
        model = build()
    weights = dict(random_tensors(model, dtype, device))
    for name, values in weights.items():
        if name.endswith(_GAINS):
            values.add_(1)
        elif name in _LAST_LAYERS:
            values.mul_(_PICTURE_SPREAD)
    return weights


def in_int8(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the blocks' Linears as ComfyUI's int8 file of H3's VAE has them."""
    result = dict(weights)
    for key, values in weights.items():
        if ".transformer_blocks." in key and values.dim() == 2:
            options = dict(per_channel=True, convrot=True, convrot_groupsize=_INT8["convrot_groupsize"])
            result |= QuantizedTensor.from_float(values, "TensorWiseINT8Layout", **options).state_dict(key)
            tag = bytearray(json.dumps(_INT8).encode())
            result[key.removesuffix("weight") + "comfy_quant"] = torch.frombuffer(tag, dtype=torch.uint8)
    return result


class Case(NamedTuple):
    title: str
    build: Callable[[], nn.Module]
    latent: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    is_int8_file: bool = False

    def load(self, device: Any, dtype: torch.dtype | None = None) -> Any:
        """Through the stock loader. With a `dtype`, from the float file and computing in that."""
        weights = weights_of(self.build, self.dtype, device)
        return comfy.sd.VAE(sd=in_int8(weights) if self.is_int8_file and not dtype else weights, dtype=dtype)


_H3_LATENT = (1, 24, 37, 30, 54)

CASES = {
    "flux_image": Case("Flux, 1024 x 1024", flux, (1, 16, 128, 128)),
    "wan_image": Case("Wan, 1024 x 1024", wan, (1, 16, 1, 128, 128)),
    "wan_video": Case("Wan, 81 x 640 x 640", wan, (1, 16, 21, 80, 80)),
    "ltx_video": Case("LTX, 121 x 1280 x 704", lambda: VideoVAE(version=2), (1, 128, 16, 22, 40)),
    "h3_video": Case("H3, 124 x 864 x 480", MiniMaxH3VideoVAE, _H3_LATENT, torch.float16),
    "h3_video_int8": Case("H3's int8 file, 124 x 864 x 480", MiniMaxH3VideoVAE, _H3_LATENT, torch.float16, True),
}
