"""`octavo convert` refuses what ComfyUI's ControlNet, model-patch and style-model loaders read only in float."""

import pytest
import torch
from safetensors.torch import save_file

from support import models  # isort: skip  (starts ComfyUI)

import comfy.ops
from comfy.ldm.anima.lllite import AnimaLLLiteConditioning, AnimaLLLiteModule
from comfy.ldm.cascade.controlnet import ControlNet as CascadeControlNet
from comfy.ldm.flux.redux import ReduxImageEncoder
from comfy.ldm.hydit.controlnet import HunYuanControlNet
from comfy.ldm.lumina.controlnet import ZImage_Control
from comfy.ldm.supir.supir_modules import SUPIR
from comfy.ldm.wan.uni3c import WanUni3CControlnet
from comfy.t2i_adapter.adapter import Adapter, Adapter_light, StyleAdapter
from comfy_extras.nodes_model_patch import MultiTalkModelPatch, QwenImageBlockWiseControlNet, SigLIPMultiFeatProjModel

from comfyui_octavo.checkpoint.convert import convert
from comfyui_octavo.errors import OctavoError
from comfyui_octavo.quant.plan import Options

OPS = {"operations": comfy.ops.manual_cast, "dtype": torch.bfloat16}


def lllite():
    conditioning = AnimaLLLiteConditioning(3, 64, 32, 1, (), **OPS).state_dict(prefix="lllite_conditioning1.")
    return conditioning | AnimaLLLiteModule(256, 32, 256, **OPS).state_dict(prefix="lllite_dit_blocks_0_mlp_layer1.")


def supir_as_published():
    state = SUPIR(**OPS).state_dict(prefix="model.")
    return {key.replace("model.project", "model.diffusion_model.project"): value for key, value in state.items()}


def duration_head(prefix):
    return pytest.importorskip("comfy.ldm.lightricks.duration_head").DurationHead().state_dict(prefix=prefix)


KINDS = {
    "hunyuan": (lambda: HunYuanControlNet(**OPS).state_dict(), "a ControlNet"),
    "lllite": (lllite, "a ControlNet"),
    "qwen": (lambda: QwenImageBlockWiseControlNet(**OPS).state_dict(), "a ControlNet"),
    "z_image": (lambda: ZImage_Control(**OPS).state_dict(), "a ControlNet"),
    "uni3c": (lambda: WanUni3CControlnet(**OPS).state_dict(), "a ControlNet"),
    "supir": (lambda: SUPIR(**OPS).state_dict(), "a ControlNet"),
    "supir as published": (supir_as_published, "a ControlNet"),
    "uso": (lambda: SigLIPMultiFeatProjModel(**OPS).state_dict(prefix="feature_embedder."), "a model patch"),
    "infinitetalk": (lambda: MultiTalkModelPatch(**OPS).state_dict(), "a model patch"),
    "duration head": (lambda: duration_head(""), "a model patch"),
    "prefixed duration head": (lambda: duration_head("model.diffusion_model.duration_head."), "a model patch"),
    "redux": (lambda: ReduxImageEncoder().state_dict(), "a style model"),
    "t2i style": (lambda: StyleAdapter().state_dict(), "a style model"),
    "t2i": (lambda: Adapter().state_dict(), "no layer to quantize"),
    "t2i light": (lambda: Adapter_light().state_dict(), "no layer to quantize"),
    "cascade": (lambda: CascadeControlNet(bottleneck_mode="large", proj_blocks=[0]).state_dict(), "no layer to"),
}


def small(kind):
    """Tensors with the names that ComfyUI's own class has."""
    with torch.device("meta"):
        state = KINDS[kind][0]()
    most = {key: 256 if value.ndim == 2 else 4 for key, value in state.items()}
    return {key: torch.ones([min(n, most[key]) for n in state[key].shape], dtype=torch.bfloat16) for key in state}


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_refused(tmp_path, kind):
    save_file(small(kind), tmp_path / "float.safetensors")
    with pytest.raises(OctavoError, match=KINDS[kind][1]):
        convert(tmp_path / "float.safetensors", tmp_path / "int8.safetensors", Options())


@pytest.mark.parametrize("kind", ["infinitetalk", "duration head"])
def test_a_diffusion_model_that_holds_a_patch_is_converted(tmp_path, kind):
    save_file(small(kind) | models.state_dict("wan"), tmp_path / "float.safetensors")
    assert convert(tmp_path / "float.safetensors", tmp_path / "int8.safetensors", Options()).layers["int8"]
