import pytest
import torch
from torch import nn

from support import models  # isort: skip  (starts ComfyUI)

import comfy.ops
from comfy.ldm.hidream.model import HiDreamImageTransformer2DModel
from comfy.ldm.hunyuan3dv2_1.hunyuandit import HunYuanDiTPlain

from comfyui_octavo.quant.blocks import find_blocks, position

BUILD = {"operations": comfy.ops.disable_weight_init, "device": "meta", "dtype": torch.float32}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("double_blocks.12.img_mlp.0", ("double_blocks", 12)),
        ("input_blocks.4.1.transformer_blocks.0.attn1.to_q", ("input_blocks", 4)),
        ("blocks.3.moe.experts.7.net.2", ("blocks", 3)),
        ("time_embed.0", None),
        ("head", None),
    ],
)
def test_a_name_gives_the_outermost_block(name, expected):
    assert position(name) == expected


def test_a_unets_blocks_are_its_transformer_blocks():
    found = find_blocks(models.load("sd15").model.diffusion_model, "")
    assert found and all(".transformer_blocks." in path for path in found)


def test_an_expert_is_a_part_of_its_block():
    sizes = {"patch_size": 2, "num_layers": 1, "num_single_layers": 2, "caption_channels": [8, 8]}
    hidream = HiDreamImageTransformer2DModel(**sizes, **BUILD)
    assert find_blocks(hidream, "m") == [
        "m.double_stream_blocks.0",
        "m.single_stream_blocks.0",
        "m.single_stream_blocks.1",
    ]
    hunyuan = HunYuanDiTPlain(depth=3, num_moe_layers=2, **BUILD)
    assert isinstance(hunyuan.blocks[2].moe.experts, nn.ModuleList)
    assert find_blocks(hunyuan, "m") == ["m.blocks.0", "m.blocks.1", "m.blocks.2"]
