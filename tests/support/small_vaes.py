"""Narrow VAEs of real families with random weights, through ComfyUI's own loader."""

import functools
import inspect
import json
from unittest import mock

import torch

from . import models  # noqa: F401  # isort: skip  (starts ComfyUI, and finds the benchmarks)

import comfy.ldm.minimax.vae as h3
import comfy.sd
import vae_models
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
from comfy.ldm.models.autoencoder import AutoencoderKL

HAS_H3_IN_INT8 = "operations" in inspect.signature(h3.MiniMaxH3VideoVAE).parameters

_SD = dict(double_z=True, z_channels=4, resolution=256, in_channels=3, out_ch=3, ch=32, ch_mult=[1, 1, 2, 2])
_SD |= dict(num_res_blocks=1, attn_resolutions=[], dropout=0.0)
_LTX = dict(dims=3, latent_channels=128, patch_size=4, norm_layer="pixel_norm", latent_log_var="uniform")
_LTX |= dict(encoder_base_channels=32, decoder_base_channels=32, timestep_conditioning=True)
_LTX |= dict(blocks=[["res_x", 1], *[["compress_all", 1]] * 3, ["res_x", 1]])

LATENTS = {"sd": (2, 4, 6, 5), "wan": (1, 16, 3, 3, 4), "ltx": (1, 128, 2, 2, 3), "h3": (1, 24, 7, 2, 3)}


def _weights(build):
    return vae_models.weights_of(build, torch.float32, "cpu")


def _h3(dtype, in_int8):
    decoder = functools.partial(h3.ViT3DDecoder, num_layers=2, heads=4)
    whole = functools.partial(h3.MiniMaxH3VideoVAE, ch=32, ch_mult=(1,) * 6, tile_size=32, tile_overlap_min=16)
    with mock.patch.multiple(h3, ViT3DDecoder=decoder, MiniMaxH3VideoVAE=whole):  # the loader has only one size
        weights = _weights(whole)
        return comfy.sd.VAE(vae_models.in_int8(weights) if in_int8 else weights, dtype=dtype)


def load(family, dtype=torch.float32, in_int8=False):
    if family == "sd":
        params = {"embed_dim": 4, "ddconfig": _SD}
        return comfy.sd.VAE(_weights(lambda: AutoencoderKL(**params)), config={"params": params}, dtype=dtype)
    if family == "wan":
        return comfy.sd.VAE(_weights(lambda: vae_models.wan(32)), dtype=dtype)
    if family == "ltx":
        metadata = {"config": json.dumps({"vae": _LTX})}
        return comfy.sd.VAE(_weights(lambda: VideoVAE(config=_LTX)), dtype=dtype, metadata=metadata)
    return _h3(dtype, in_int8)


def latent(family, seed=0):
    return torch.randn(LATENTS[family], generator=torch.Generator().manual_seed(seed))
