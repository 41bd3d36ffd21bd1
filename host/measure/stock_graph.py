"""The part of a running workflow that makes a model, as it would be without Octavo's nodes."""

from typing import Any

import comfy.quant_ops
import folder_paths
import nodes as comfy_nodes
from comfy_execution.graph_utils import GraphBuilder, is_link

from ...checkpoint.gguf_file import GGUF_SUFFIX
from ...checkpoint.layer_metadata import metadata_in_header
from ...checkpoint.model import ModelFile
from ...checkpoint.stock import NO_METADATA, OTHER_PREFIX
from ...errors import OctavoError, quoted

_GGUF_LOADER = "UnetLoaderGGUF"
_PASS_THROUGH = ("OctavoAccelerate", "OctavoQuantizeModel", "OctavoCalibrate")
_LOADERS: dict[str, tuple[str, str, dict[str, str]]] = {  # ComfyUI's own, the input to keep, and its other inputs
    "OctavoLoadDiffusionModel": ("UNETLoader", "unet_name", {"weight_dtype": "default"}),
    "OctavoLoadCheckpoint": ("CheckpointLoaderSimple", "ckpt_name", {}),
}
_FOLDERS = {"unet_name": "diffusion_models", "ckpt_name": "checkpoints"}


def _why_unreadable(model: ModelFile, folder: str) -> str | None:
    """Why ComfyUI's loader for this folder would fail on a file, or read it as noise."""
    if len(model.file.paths) > 1:
        return f"it is one of {len(model.file.paths)} shards, and ComfyUI's loader reads a single file"
    if model.file.quirks:
        return f"it has {model.file.quirks[0]}"
    # Load Diffusion Model, unlike Load Checkpoint, finds metadata that the header lists without the model's prefix.
    found = metadata_in_header(model.file) if folder == "diffusion_models" else {}
    for problem, layers in model.problems().items():
        if left := [layer for layer in layers if problem not in (OTHER_PREFIX, NO_METADATA) or layer not in found]:
            return f"in layer {quoted(left[0])}, {problem}"
    return None


def _check_stock_reads(folder: str, name: str) -> None:
    """Refuse a file that only Octavo reads. ComfyUI's loader would end in a bare error, or give noise."""
    path, known = folder_paths.get_full_path(folder, name), comfy.quant_ops.QUANT_ALGOS.keys()
    if not path:
        return
    model, remedy = ModelFile(path, known), "Connect another model to stock_model."
    for layer in model.layers.values():
        if layer.format and layer.format.stock_support and layer.format.disk_name not in known:
            raise OctavoError(
                f"This ComfyUI cannot open the {layer.label} layers of {quoted(name)} by itself, so there is nothing "
                f"to compare with. {remedy}"
            )
    if why := _why_unreadable(model, folder):
        raise OctavoError(f"Only Octavo reads {quoted(name)}, so there is nothing to compare with: {why}. {remedy}")


def _gguf_loader(graph: GraphBuilder, node_id: str, name: str) -> list[Any]:
    """ComfyUI opens a GGUF file only through the ComfyUI-GGUF extension."""
    if _GGUF_LOADER not in comfy_nodes.NODE_CLASS_MAPPINGS:
        raise OctavoError(
            f"ComfyUI cannot open {quoted(name)} by itself, so there is nothing to compare with. "
            "Connect another model to stock_model, or install ComfyUI-GGUF."
        )
    return graph.node(_GGUF_LOADER, node_id, unet_name=name).out(0)


def without_octavo(prompt: Any, link: list[Any], graph: GraphBuilder) -> list[Any]:
    """A link to the same model without Octavo. Nodes after ours, such as LoRA loaders, are copied into `graph`."""
    made: dict[tuple[str, int], list[Any]] = {}

    def stock(value: Any) -> Any:
        if not is_link(value):
            return value
        if tuple(value) not in made:
            made[value[0], value[1]] = rebuilt(*value)
        return made[value[0], value[1]]

    def rebuilt(node_id: str, output: int) -> list[Any]:
        node = prompt.get_node(node_id)
        kind, inputs = node["class_type"], node["inputs"]
        if kind in _PASS_THROUGH:
            return stock(inputs["model"])
        if kind in _LOADERS and output == 0:
            loader, name, others = _LOADERS[kind]
            if str(inputs[name]).lower().endswith(GGUF_SUFFIX):
                return _gguf_loader(graph, node_id, inputs[name])
            _check_stock_reads(_FOLDERS[name], str(inputs[name]))
            return graph.node(loader, node_id, **{name: inputs[name]}, **others).out(0)
        changed = {name: stock(value) for name, value in inputs.items()}
        if changed == inputs:
            return [node_id, output]
        copy = graph.node(kind, node_id)
        copy.inputs.update(changed)
        return copy.out(output)

    return stock(link)
