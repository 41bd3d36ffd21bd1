"""The part of a running workflow that makes a model, as it would be without Octavo's nodes."""

from typing import Any

import comfy.quant_ops
import folder_paths
import nodes as comfy_nodes
from comfy_execution.graph_utils import GraphBuilder, is_link

from ...checkpoint.gguf_file import GGUF_SUFFIX
from ...checkpoint.layer_metadata import metadata_in_header
from ...checkpoint.model import ModelFile
from ...checkpoint.stock import NO_INT8_METADATA, NO_METADATA, OTHER_PREFIX, REFUSED_FORMAT
from ...errors import OctavoError, quoted, warn_once

_GGUF_LOADER = "UnetLoaderGGUF"
_PASS_THROUGH = ("OctavoAccelerate", "OctavoQuantizeModel", "OctavoCalibrate")
_LOADERS: dict[str, tuple[str, str, dict[str, str]]] = {  # ComfyUI's own, the input to keep, and its other inputs
    "OctavoLoadDiffusionModel": ("UNETLoader", "unet_name", {"weight_dtype": "default"}),
    "OctavoLoadCheckpoint": ("CheckpointLoaderSimple", "ckpt_name", {}),
}
_FOLDERS = {"unet_name": "diffusion_models", "ckpt_name": "checkpoints"}


def _problems(model: ModelFile, folder: str) -> list[str]:
    """Why ComfyUI's loader for this folder may fail on a file, or misread it."""
    # Load Diffusion Model, unlike Load Checkpoint, finds metadata that the header lists without the model's prefix.
    found = metadata_in_header(model.file).keys() if folder == "diffusion_models" else ()
    return [
        problem
        for problem, layers in model.problems().items()
        if problem not in (OTHER_PREFIX, NO_METADATA) or any(layer not in found for layer in layers)
    ]


def _check_stock_reads(folder: str, name: str) -> None:
    """Refuse a file that ComfyUI's loader cannot read, and warn of one that it reads only with some flags or values."""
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
    problems, shards = _problems(model, folder), {entry.path for entry in model.file.entries.values()}
    certain = [problem for problem in problems if problem.startswith((NO_INT8_METADATA, REFUSED_FORMAT))]
    if len(shards) > 1:
        certain.append(f"it is one of {len(shards)} shards, and ComfyUI's loader reads a single file")
    if certain:
        raise OctavoError(
            f"Only Octavo reads {quoted(name)}, so there is nothing to compare with: {certain[0]}. {remedy}"
        )
    if problems:
        warn_once(
            f"ComfyUI alone may fail on {quoted(name)} or misread it: {problems[0]}. "
            "If Benchmark fails or shows a great loss, connect another model to stock_model."
        )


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
