"""ComfyUI's convolutional VAEs with few channels and random weights, as bare models."""

import functools

import torch

from . import DEVICE, comfy  # noqa: F401  (starts ComfyUI)

# isort: split
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.wan import vae, vae2_2

_SD = dict(ch=32, ch_mult=[1, 2], num_res_blocks=1, attn_resolutions=[], resolution=16, double_z=True, z_channels=4)
_SD |= dict(in_channels=3, out_ch=3)


def _ltx(norm):
    blocks = ["res_x", {"num_layers": 2}]
    config = dict(dims=3, latent_channels=128, norm_layer=norm, patch_size=2, latent_log_var="uniform")
    config |= dict(encoder_base_channels=32, decoder_base_channels=32, timestep_conditioning=True)
    config["encoder_blocks"] = [blocks, ["compress_all_res", {"multiplier": 2}], blocks]
    config["decoder_blocks"] = [blocks, ["compress_all", {"residual": True, "multiplier": 2}], blocks]
    return VideoVAE(config=config)


_WAN = dict(z_dim=4, dim_mult=[1, 2, 2], num_res_blocks=1, temperal_downsample=[True, True])

# A builder, and the shapes of a latent and of pixels.
VAES = {
    "sd": (lambda: AutoencoderKL(embed_dim=4, ddconfig=_SD), (2, 4, 5, 6), (2, 3, 10, 12)),
    "hunyuan": (
        lambda: AutoencoderKL(embed_dim=4, ddconfig=_SD | dict(conv3d=True, time_compress=2)),
        (1, 4, 3, 3, 4),
        (1, 3, 5, 6, 8),
    ),
    "wan": (lambda: vae.WanVAE(dim=32, **_WAN), (1, 4, 4, 2, 3), (1, 3, 9, 8, 12)),
    "wan_image": (lambda: vae.WanVAE(dim=32, **_WAN), (2, 4, 1, 2, 3), (2, 3, 1, 8, 12)),
    "wan22": (lambda: vae2_2.WanVAE(dim=32, dec_dim=32, **_WAN), (1, 4, 3, 2, 3), (1, 3, 9, 16, 8)),
    "ltx": (lambda: _ltx("pixel_norm"), (1, 128, 7, 2, 3), (1, 3, 9, 8, 12)),
    "ltx_group_norm": (lambda: _ltx("group_norm"), (1, 128, 3, 2, 3), (1, 3, 9, 8, 12)),
}


@functools.cache
def model(name, dtype=torch.float32):
    """It is shared between tests."""
    built, generator = VAES[name][0]().eval().requires_grad_(False), torch.Generator().manual_seed(0)
    for key, tensor in built.state_dict().items():
        values = torch.randn(tensor.shape, generator=generator)
        if key.endswith(".weight") and tensor.dim() > 1:
            tensor.copy_(values * tensor[0].numel() ** -0.5)
        else:
            tensor.copy_(values * 0.2 + key.endswith((".weight", "gamma", "std-of-means")))
    return built.to(DEVICE, dtype)


def given(name, method, dtype=torch.float32):
    """An input for `decode` or `encode`."""
    shape = VAES[name][1 if method == "decode" else 2]
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(DEVICE, dtype)
