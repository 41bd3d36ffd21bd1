"""ComfyUI's families with their real tensor names and shapes, in files that take no room on a disk."""

import json
import math

import torch

from . import comfy as _started  # noqa: F401  (starts ComfyUI)
from .holes import append_hole

import comfy.model_detection  # isort: skip
import comfy.ops  # isort: skip
import comfy.supported_models  # isort: skip


def wan(kind, **more):
    small = dict(image_model="wan2.1", dim=256, ffn_dim=512, num_heads=2, num_layers=3, in_dim=16, out_dim=16)
    return small | {"model_type": kind} | more


_FLUX = dict(image_model="flux", in_channels=16, out_channels=16, vec_in_dim=768, mlp_ratio=4.0, axes_dim=[16, 56, 56])
_FLUX |= dict(theta=10000, patch_size=2, qkv_bias=True, guidance_embed=True, txt_ids_dims=[], context_in_dim=4096)
_FLUX |= dict(hidden_size=256, num_heads=2, depth=2, depth_single_blocks=3)
_HUNYUAN = dict(image_model="hunyuan_video", in_channels=16, out_channels=16, patch_size=[1, 2, 2], vec_in_dim=768)
_HUNYUAN |= dict(axes_dim=[16, 56, 56], meanflow=False, context_in_dim=4096, hidden_size=256, mlp_ratio=4.0)
_HUNYUAN |= dict(num_heads=2, depth=2, depth_single_blocks=2, theta=256, qkv_bias=True, byt5=False, guidance_embed=True)
_HUNYUAN |= dict(use_cond_type_embedding=False, vision_in_dim=None, meanflow_sum=False)

SETTINGS = {
    "WAN21_T2V": wan("t2v"),
    "WAN21_I2V": wan("i2v", in_dim=36, flf_pos_embed_token_number=514),
    "WAN21_Vace": wan("vace", vace_in_dim=96, vace_layers=3),
    "WAN21_Camera": wan("camera", in_dim=32),
    "WAN22_S2V": wan("s2v"),
    "WAN22_Animate": wan("animate", in_dim=36, num_layers=5),
    "WAN21_SCAIL": wan("scail", in_dim=20),
    "Flux": _FLUX,
    "HunyuanVideo": _HUNYUAN,
    "QwenImage": dict(image_model="qwen_image", in_channels=64, num_layers=2),
    "PixArtSigma": dict(image_model="pixart_sigma", depth=2, micro_condition=False),
    "RT_DETR_v4": dict(image_model="RT_DETR_v4", enc_h=256),
    "SAM3": dict(image_model="SAM3"),
}


def shapes_of_model(model):
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def shapes(family, settings=None):
    """Of the tensors in a complete file."""
    config = getattr(comfy.supported_models, family)(settings or SETTINGS[family])
    config.set_inference_dtype(torch.float32, None)
    config.custom_operations = comfy.ops.disable_weight_init
    return shapes_of_model(config.get_model({}, "", device=torch.device("meta")).diffusion_model)


def write_zeros(path, tensor_shapes):
    """A float16 safetensors file whose data is a hole."""
    header, end = {}, 0
    for name, shape in tensor_shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "F16", "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        append_hole(file, end)
    return path
