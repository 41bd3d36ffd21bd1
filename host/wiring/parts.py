"""The three things that Octavo accelerates, and how the node for each is set."""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

import folder_paths

from ...checkpoint.reader import TensorFile
from ...errors import OctavoError
from ...quant.formats import AS_SAVED
from ..files.recipes import NO_RECIPE
from ..files.stock_loaders import is_gguf_name
from .flow import Flow
from .graph import Node, Outlet
from .roles import Role, encoder_role, generates_text, model_role, vae_role

_MODEL_LOADERS = {"OctavoLoadDiffusionModel": "diffusion_models", "OctavoLoadCheckpoint": "checkpoints"}
_SET_PRECISION = (*_MODEL_LOADERS, "OctavoQuantizeModel", "OctavoCalibrate")
_ALREADY = "already accelerated"


class Choice(NamedTuple):
    values: dict[str, object]  # for every input of the node, so that a picture's metadata names them all
    words: str = ""


class Part(NamedTuple):
    type: str
    kind: str  # of the node that accelerates it
    name: str  # of that node, for the user
    input: str  # of that node
    role: Callable[[Node, str], Role]
    choose: Callable[[Flow, Outlet, Node], Choice | None]
    """How to set the node at an outlet, for what starts at a loader. None if it would gain nothing."""
    judge: Callable[[Flow, Node], str] = lambda *_: _ALREADY
    """Words on such a node that the workflow has, and that runs."""


@functools.lru_cache(maxsize=64)
def _has_quantized_weights(path: str, _modified: int) -> bool:
    if is_gguf_name(path):
        return True
    try:
        entries = TensorFile(path).entries
    except (OctavoError, OSError):  # as for a pickle. The loader has more to say of a damaged file.
        return False
    return any(key.endswith("weight") and entry.dtype.itemsize == 1 for key, entry in entries.items())


def _reads_quantized_file(loader: Node, folder: str) -> bool:
    paths = filter(None, (folder_paths.get_full_path(folder, name) for name in loader.files))
    return any(_has_quantized_weights(path, os.stat(path).st_mtime_ns) for path in paths)


def _choosers(flow: Flow, node: Node) -> list[Node]:
    """Our nodes before this one that quantize the model. The user has chosen a precision on them."""

    def leaves_float(each: Node) -> bool:
        is_as_saved = each.inputs.get("precision") == AS_SAVED and each.inputs.get("recipe", NO_RECIPE) == NO_RECIPE
        return is_as_saved and not _reads_quantized_file(each, _MODEL_LOADERS.get(each.kind, ""))

    return [each for each in flow.before(node, _SET_PRECISION) if not leaves_float(each)]


def _choose_for_model(flow: Flow, outlet: Outlet, _: Node) -> Choice:
    choosers = _choosers(flow, flow.node(outlet))
    precision, words = "int8", "at int8"
    if choosers:
        titles = ", ".join(dict.fromkeys(node.title for node in choosers))
        precision, words = AS_SAVED, f"at as_saved, which keeps the precision set on {titles}"
    attention, more = "8-bit", "8-bit attention for long sequences"
    if any(node.inputs.get("activations") == "float" for node in choosers):
        attention, more = "fastest", "exact attention, as its activations are float"
    return Choice({"fuse_blocks": True, "attention": attention, "precision": precision}, f"{words}, with {more}")


def _judge_model(flow: Flow, node: Node) -> str:
    if node.inputs.get("precision", AS_SAVED) == AS_SAVED and not _choosers(flow, node):
        return "its Accelerate is at as_saved; set its precision to int8 for full speed"
    if node.inputs.get("fuse_blocks") is False:
        return "its Accelerate has fuse_blocks off; turn that on for full speed"
    return _ALREADY


def _choose_for_vae(_flow: Flow, _outlet: Outlet, loader: Node) -> Choice | None:
    return None if loader.inputs.get("vae_name") == "pixel_space" else Choice({"precision": AS_SAVED})


def _choose_for_encoder(flow: Flow, outlet: Outlet, _: Node) -> Choice | None:
    """Encoding a prompt takes too little time to repay the compiling."""
    generates = any(generates_text(flow.node(use)) for use in flow.follow(flow.graph.uses_of(outlet)))
    return Choice({"activations": "float"}, "to generate text") if generates else None


MODEL = Part("MODEL", "OctavoAccelerate", "Accelerate", "model", model_role, _choose_for_model, _judge_model)
PARTS = (
    MODEL,
    Part("CLIP", "OctavoAccelerateCLIP", "Accelerate Text Encoder", "clip", encoder_role, _choose_for_encoder),
    Part("VAE", "OctavoAccelerateVAE", "Accelerate VAE", "vae", vae_role, _choose_for_vae),
)
