"""The model families that people run most, with random weights: at the published width, or small enough for tests.

Start ComfyUI first.
"""

import importlib.util
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.nested_tensor
import comfy.ops
import comfy.supported_models
import comfy.utils
import random_models
import torch
from torch import Tensor, nn

Settings = dict[str, Any]


@dataclass(frozen=True)
class Size:
    """One size of a family, and the inputs that it is sampled with."""

    settings: Settings  # for the architecture, over the family's own
    blocks: int
    latents: list[tuple[int, ...]]  # without the batch; the second is audio
    text: tuple[int, int]  # tokens and width


@dataclass(frozen=True)
class Family:
    title: str
    architecture: str  # the import path of its class
    settings: Settings
    depth: Callable[[int], Settings]  # the settings for so many blocks
    published: Size
    small: Size
    cfg: float = 1.0
    template_file: str = "fp8"  # the kind of file that ComfyUI's own template loads: see published_files.py
    pooled_width: int = 0
    # ComfyUI detects some families only at the published width. The small one is then built from this entry of
    # `comfy.supported_models`, with these settings besides.
    undetected: tuple[str, Settings] | None = None
    unused: tuple[str, ...] = ()  # large parts that the small one never runs, and goes without

    @property
    def is_in_comfyui(self) -> bool:
        """Whether the ComfyUI in use is new enough to have the architecture's folder."""
        return importlib.util.find_spec(self.architecture.rpartition(".")[0]) is not None

    def config(self, size: Size, blocks: int | None = None) -> Settings:
        return self.settings | size.settings | self.depth(blocks or size.blocks)

    def outline(self, size: Size, blocks: int | None = None) -> nn.Module:
        """The architecture, without memory for its weights."""
        on_meta = {"operations": comfy.ops.disable_weight_init, "device": "meta", "dtype": torch.float32}
        model = pkgutil.resolve_name(self.architecture)(**self.config(size, blocks), **on_meta)
        for name in self.unused if size is self.small else ():
            delattr(model, name)
        return model

    def load(self, size: Size, weights: dict[str, Tensor], dtype: torch.dtype) -> Any:
        """A model patcher: from the stock loader, unless that cannot detect this size."""
        if size is not self.small or self.undetected is None:
            return random_models.load(weights, dtype)
        name, identity = self.undetected
        config = getattr(comfy.supported_models, name)(self.config(size) | identity)
        config.quant_config = comfy.utils.detect_layer_quantization(weights, "")
        config.set_inference_dtype(dtype, dtype if config.quant_config else None)
        model = config.get_model(weights, "")
        for part in self.unused:
            delattr(model.diffusion_model, part)
        devices = comfy.model_management.get_torch_device(), comfy.model_management.unet_offload_device()
        patcher = comfy.model_patcher.CoreModelPatcher(model, *devices)  # the dynamic one, under dynamic VRAM
        model.load_model_weights(dict(weights), "", assign=patcher.is_dynamic())
        return patcher

    def latent(self, size: Size, batch: int = 1) -> Any:
        latents = [torch.zeros(batch, *shape) for shape in size.latents]
        return latents[0] if len(latents) == 1 else comfy.nested_tensor.NestedTensor(latents)

    def conditioning(self, size: Size, tokens: int | None = None) -> list[Any]:
        generator = torch.Generator().manual_seed(0)
        text = torch.randn(1, tokens or size.text[0], size.text[1], generator=generator)
        pooled = torch.randn(1, self.pooled_width, generator=generator) if self.pooled_width else None
        return [[text, {"pooled_output": pooled, "guidance": 1.0}]]  # a guidance that bfloat16 holds exactly


def _count(name: str) -> Callable[[int], Settings]:
    return lambda blocks: {name: blocks}


def _flux_depth(double_share: int) -> Callable[[int], Settings]:
    def depth(blocks: int) -> Settings:
        double = max(1, blocks // double_share)
        return {"depth": double, "depth_single_blocks": blocks - double}

    return depth


_FLUX: Settings = dict(
    in_channels=16, out_channels=16, vec_in_dim=768, mlp_ratio=4.0, axes_dim=[16, 56, 56], theta=10000
)
_FLUX |= dict(patch_size=2, qkv_bias=True, guidance_embed=True, txt_ids_dims=[])

_KLEIN: Settings = dict(
    in_channels=128, out_channels=128, vec_in_dim=None, mlp_ratio=3.0, axes_dim=[32] * 4, theta=2000
)
_KLEIN |= dict(patch_size=1, qkv_bias=False, guidance_embed=False, txt_ids_dims=[3])
_KLEIN |= dict(global_modulation=True, mlp_silu_act=True, ops_bias=False)

_Z_IMAGE: Settings = dict(
    patch_size=2, in_channels=16, qk_norm=True, axes_dims=[32, 48, 48], axes_lens=[1536, 512, 512]
)
_Z_IMAGE |= dict(rope_theta=256.0, ffn_dim_multiplier=8 / 3, z_image_modulation=True, time_scale=1000.0)
_Z_IMAGE |= dict(pad_tokens_multiple=32)

_ANIMA: Settings = dict(max_img_h=240, max_img_w=240, max_frames=128, in_channels=16, out_channels=16, patch_spatial=2)
_ANIMA |= dict(patch_temporal=1, concat_padding_mask=True, crossattn_emb_channels=1024, pos_emb_cls="rope3d")
_ANIMA |= dict(pos_emb_learnable=True, pos_emb_interpolation="crop", min_fps=1, max_fps=30, use_adaln_lora=True)
_ANIMA |= dict(adaln_lora_dim=256, extra_per_block_abs_pos_emb=False)

_SDXL: Settings = dict(image_size=32, in_channels=4, out_channels=4, use_spatial_transformer=True, legacy=False)
_SDXL |= dict(num_classes="sequential", adm_in_channels=2816, use_linear_in_transformer=True, context_dim=2048)
_SDXL |= dict(num_head_channels=64)
_SDXL_PUBLISHED: Settings = dict(model_channels=320, num_res_blocks=[2, 2, 2], channel_mult=[1, 2, 4])
_SDXL_PUBLISHED |= dict(transformer_depth=[0, 0, 2, 2, 10, 10], transformer_depth_middle=10)
_SDXL_PUBLISHED |= dict(transformer_depth_output=[0, 0, 0, 2, 2, 2, 10, 10, 10])
_SDXL_SMALL: Settings = dict(model_channels=128, num_res_blocks=[1, 1], channel_mult=[1, 2])
_SDXL_SMALL |= dict(transformer_depth=[0, 2], transformer_depth_middle=-1, transformer_depth_output=[0, 0, 0, 1])

# The small LTX has LTX-2.3's head gates and modulated cross-attention.
_LTX_SMALL: Settings = dict(num_attention_heads=2, cross_attention_dim=256, audio_cross_attention_dim=128)
_LTX_SMALL |= dict(audio_num_attention_heads=2, caption_channels=128, apply_gated_attention=True)
_LTX_SMALL |= dict(cross_attention_adaln=True, connector_num_attention_heads=1, connector_num_layers=0)

_H3_SMALL: Settings = dict(hidden_size=256, num_attention_heads=3, ffn_hidden_size=512, text_dim=256)
_H3_SMALL |= dict(token_refiner_num_layers=1, time_embed_hidden_size=256, time_embed_dim=128)

_KNOWN = {
    "flux": Family(
        "Flux.1",
        "comfy.ldm.flux.model:Flux",
        _FLUX,
        _flux_depth(3),
        Size(dict(hidden_size=3072, num_heads=24, context_in_dim=4096), 57, [(16, 128, 128)], (512, 4096)),
        Size(dict(hidden_size=256, num_heads=2, context_in_dim=256), 3, [(16, 16, 16)], (24, 256)),
        pooled_width=768,
    ),
    "klein": Family(
        "Flux.2 Klein 9B",
        "comfy.ldm.flux.model:Flux",
        _KLEIN,
        _flux_depth(4),
        Size(dict(hidden_size=4096, num_heads=32, context_in_dim=12288), 32, [(128, 64, 64)], (512, 12288)),
        Size(dict(hidden_size=256, num_heads=2, context_in_dim=256), 3, [(128, 8, 8)], (24, 256)),
    ),
    "krea2": Family(
        "Krea 2",
        "comfy.ldm.krea2.model:SingleStreamDiT",
        {},
        _count("layers"),
        Size({}, 28, [(16, 1, 128, 128)], (96, 12 * 2560)),
        Size(dict(features=512, heads=4, kvheads=2, txtdim=80, txtlayers=2), 2, [(16, 1, 16, 16)], (24, 160)),
        template_file="part-marked fp8",
    ),
    "z_image": Family(
        "Z-Image",
        "comfy.ldm.lumina.model:NextDiT",
        _Z_IMAGE,
        _count("n_layers"),
        Size(dict(dim=3840, n_heads=30, n_kv_heads=30, cap_feat_dim=2560), 30, [(16, 128, 128)], (96, 2560)),
        Size(dict(dim=256, n_heads=2, n_kv_heads=2, cap_feat_dim=256), 2, [(16, 16, 16)], (24, 256)),
        undetected=("ZImage", {"image_model": "lumina2"}),
        template_file="bf16",
    ),
    "qwen": Family(
        "Qwen-Image",
        "comfy.ldm.qwen_image.model:QwenImageTransformer2DModel",
        {},
        _count("num_layers"),
        Size({}, 20, [(16, 1, 128, 128)], (96, 3584)),
        Size(dict(num_attention_heads=2, joint_attention_dim=256), 2, [(16, 1, 16, 16)], (24, 256)),
        undetected=("QwenImage", {"image_model": "qwen_image"}),
        template_file="plain fp8",
    ),
    "anima": Family(
        "Anima",
        "comfy.ldm.anima.model:Anima",
        _ANIMA,
        _count("num_blocks"),
        Size(dict(model_channels=2048, num_heads=16), 28, [(16, 1, 128, 128)], (512, 1024)),
        Size(dict(model_channels=256, num_heads=2), 2, [(16, 1, 16, 16)], (24, 1024)),
        cfg=4.0,
        undetected=("Anima", {"image_model": "anima"}),
        unused=("llm_adapter",),
        template_file="bf16",
    ),
    "sdxl": Family(
        "SDXL",
        "comfy.ldm.modules.diffusionmodules.openaimodel:UNetModel",
        _SDXL,
        lambda blocks: {},  # ComfyUI knows SDXL by its depth
        Size(_SDXL_PUBLISHED, 70, [(4, 128, 128)], (77, 2048)),
        Size(_SDXL_SMALL, 3, [(4, 16, 16)], (24, 2048)),
        cfg=5.0,
        pooled_width=1280,
        undetected=("SDXL", {}),
        template_file="bf16",
    ),
    "ltx2": Family(
        "LTX-2",
        "comfy.ldm.lightricks.av_model:LTXAVModel",
        {},
        _count("num_layers"),
        Size({}, 12, [(128, 16, 22, 40), (8, 126, 16)], (1024, 7680)),
        Size(_LTX_SMALL, 2, [(128, 3, 4, 5), (8, 20, 16)], (24, 256)),
        undetected=("LTXAV", {"image_model": "ltxav"}),
    ),
    "wan": Family(
        "Wan 14B",
        "comfy.ldm.wan.model:WanModel",
        {},
        _count("num_layers"),
        Size(dict(dim=5120, ffn_dim=13824, num_heads=40), 3, [(16, 21, 60, 104)], (512, 4096)),
        Size(dict(dim=256, ffn_dim=512, num_heads=2), 2, [(16, 3, 10, 10)], (24, 4096)),
    ),
    "h3": Family(
        "MiniMax H3",
        "comfy.ldm.minimax.model:MiniMaxH3Model",
        {},
        _count("num_layers"),
        Size({}, 3, [(24, 37, 48, 84), (32, 2, 207)], (256, 5120)),
        Size(_H3_SMALL, 2, [(24, 2, 10, 10), (32, 2, 12)], (24, 256)),
        template_file="int8",
    ),
    "qwen21": Family(
        "Qwen-Image 2.1",
        "comfy.ldm.qwen_image21.model:QwenImage21Transformer2DModel",
        {},
        _count("num_layers"),
        Size({}, 32, [(64, 64, 64)], (96, 4096)),
        Size(dict(num_attention_heads=2, context_in_dim=256), 2, [(64, 8, 8)], (24, 256)),
        template_file="int8",
    ),
    "flux3": Family(
        "Flux 3 Klein",
        "comfy.ldm.flux3.model:Flux3",
        dict(fused_qkv=True),
        _flux_depth(6),  # text and reference pictures have as many early blocks again, which run once for each prompt
        Size({}, 33, [(128, 64, 64)], (96, 20480)),
        Size(dict(hidden_size=256, num_heads=2), 3, [(128, 8, 8)], (24, 20480)),
        template_file="int8",
    ),
}
FAMILIES = {name: family for name, family in _KNOWN.items() if family.is_in_comfyui}
