"""What Octavo assumes of ComfyUI's objects, and the state that a copied model must leave behind."""

import inspect
import typing

import pytest
import torch

from support import models  # isort: skip  (starts ComfyUI)

import comfy.model_management
import comfy.sd
from comfy.patcher_extension import WrapperExecutor

from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host import compat, protocols
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.quant.plan import Options

NORM = "diffusion_model.double_blocks.0.img_attn.norm.key_norm"


def methods_of(protocol):
    return {name: value for name, value in vars(protocol).items() if inspect.isfunction(value) and name[0] != "_"}


def test_a_real_patcher_has_every_member_of_the_protocol():
    patcher = models.load()
    assert not [name for name in typing.get_type_hints(protocols.Patcher) if not hasattr(patcher, name)]
    for name, declared in methods_of(protocols.Patcher).items():
        parameters = list(inspect.signature(declared).parameters)[1:]
        inspect.signature(getattr(patcher, name)).bind(**dict.fromkeys(parameters))


def test_a_real_text_encoder_and_executor_have_every_member_of_theirs():
    assert methods_of(protocols.Clip).keys() <= vars(comfy.sd.CLIP).keys()
    assert typing.get_type_hints(protocols.Clip).keys() <= set(comfy.sd.CLIP.clone.__code__.co_names)
    executor = WrapperExecutor.new_class_executor(print, "owner", [])
    assert callable(executor) and executor.class_obj == "owner"


def test_a_comfyui_that_lacks_something_is_told_which_version_is_wanted(monkeypatch):
    compat.check_comfyui()
    monkeypatch.delattr(comfy.model_management, "unload_model_and_clones")
    with pytest.raises(OctavoError, match=r"0\.30 or later.*unload_model_and_clones"):
        compat.check_comfyui()


def test_a_copy_leaves_behind_load_state_whose_name_we_do_not_know(monkeypatch):
    """These are ComfyUI's real names, and the list of known ones is emptied."""
    monkeypatch.setattr(compat, "_LOAD_STATE_PREFIXES", ())
    parent = models.load()
    norm, streamed = parent.model.get_submodule(NORM), torch.ones(3)
    norm._v_weight, norm._prefetch = streamed, {"signature": None, "xfer_dest": streamed}
    parent.model.dynamic_vbars = {parent.load_device: object()}
    copy = quantize_model(parent, Options()).model
    assert not {"_v_weight", "_prefetch"} & vars(copy.get_submodule(NORM)).keys()
    assert not getattr(copy, "dynamic_vbars", None)
    assert norm._v_weight is streamed


def test_a_copy_keeps_the_attributes_of_the_model_and_of_other_extensions():
    parent = models.load()
    models.sample(parent)
    norm, table = parent.model.get_submodule(NORM), torch.ones(3)
    norm._another_packs_table, norm.patches = table, {"table": table}
    copy = quantize_model(parent, Options()).model
    assert copy.get_submodule(NORM)._another_packs_table is table
    assert copy.get_submodule(NORM).patches["table"] is table
    assert copy.model_config is parent.model.model_config and copy.latent_format is parent.model.latent_format
