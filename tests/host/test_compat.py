"""What Octavo assumes of ComfyUI's objects, and the state that a copied model must leave behind."""

import ast
import inspect
import itertools
import re
import typing
from pathlib import Path

import pytest
import torch

from support import models  # isort: skip  (starts ComfyUI)

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.sd
from comfy.patcher_extension import WrapperExecutor

from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host import compat, protocols
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.quant.plan import Options

COMFY = Path(comfy.ops.__file__).parent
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


def nodes_in(paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]


def is_on_self(attribute):
    return getattr(attribute.value, "id", None) in ("self", "cls")


def assigned(pattern):
    """The attributes that these files of ComfyUI's set on other objects, and those that they set on `self`."""
    nodes = nodes_in(COMFY.glob(pattern))
    stores = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    on_self = {node.attr for node in stores if is_on_self(node)}
    return {node.attr for node in stores} - on_self, on_self


def test_all_that_comfyui_hangs_on_a_module_is_known():
    """A new name belongs in `compat`'s load state if a copy of the module must not have it, and else here."""
    settings = {"comfy_cast_weights", "comfy_force_cast_weights", "current_patcher", "device", "seed_key"}
    of_other_objects = {"TOTAL_PINNED_MEMORY", "container_function", "data"}
    of_other_objects |= {"__module__", "_comfy_hostbuf", "_i", "_model_dtype", "_params"}
    names = assigned("model_patcher.py")[0] | {name for name in assigned("*.py")[0] if name.startswith("_")}
    layer = comfy.ops.disable_weight_init.Linear(1, 1)
    vars(layer).update(dict.fromkeys(names, (print,)))
    assert "_v_signature" in names
    assert {name for name in names if not compat.is_load_state(layer, name)} <= settings | of_other_objects


def test_only_compat_touches_comfyuis_private_attributes():
    """Octavo's own weights are comfy-kitchen's tensors too, and the files that run them read their fields directly."""
    known = {*itertools.chain(*assigned("*.py")), *vars(comfy.model_patcher.ModelPatcher), "_qdata", "_layout_cls"}
    private = {name for name in known if re.match("_[a-z]|comfy_", name)} - set(dir(torch.nn.Module()))
    fields = {"_qdata", "_params", "_layout_cls"}
    root = Path(protocols.__file__).parents[1]
    for path in (path for folder in ("host", "report", "cli", "nodes") for path in (root / folder).rglob("*.py")):
        nodes = nodes_in([path])
        used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and not is_on_self(node)}
        used |= {node.value for node in nodes if isinstance(node, ast.Constant)}
        allowed = fields if path.name in ("layouts.py", "linear.py", "comfy_host.py") else set()
        assert "compat" in path.relative_to(root).parts or used & private <= allowed, path


def test_a_copy_leaves_load_state_behind():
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
