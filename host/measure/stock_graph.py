"""The part of a running workflow that makes a model, as it would be without Octavo's nodes."""

from typing import Any

import comfy.quant_ops
import folder_paths
import nodes as comfy_nodes
from comfy_execution.graph_utils import GraphBuilder, is_link

from ...checkpoint.gguf_file import GGUF_SUFFIX
from ...checkpoint.model import ModelFile
from ...errors import OctavoError, quoted

_GGUF_LOADER = "UnetLoaderGGUF"
_PASS_THROUGH = ("OctavoAccelerate", "OctavoQuantizeModel", "OctavoCalibrate")
_LOADERS: dict[str, tuple[str, str, dict[str, str]]] = {  # ComfyUI's own, the input to keep, and its other inputs
    "OctavoLoadDiffusionModel": ("UNETLoader", "unet_name", {"weight_dtype": "default"}),
    "OctavoLoadCheckpoint": ("CheckpointLoaderSimple", "ckpt_name", {}),
}
_FOLDERS = {"unet_name": "diffusion_models", "ckpt_name": "checkpoints"}


def _check_formats_are_known(folder: str, name: str) -> None:
    """ComfyUI's loader meets a format that it lacks with a bare KeyError."""
    path, known = folder_paths.get_full_path(folder, name), comfy.quant_ops.QUANT_ALGOS.keys()
    for layer in ModelFile(path, known).layers.values() if path else ():
        if layer.format and layer.format.stock_support and layer.format.disk_name not in known:
            raise OctavoError(
                f"This ComfyUI cannot open the {layer.label} layers of {quoted(name)} by itself, so there is nothing "
                "to compare with. Connect another model to stock_model."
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
            _check_formats_are_known(_FOLDERS[name], str(inputs[name]))
            return graph.node(loader, node_id, **{name: inputs[name]}, **others).out(0)
        changed = {name: stock(value) for name, value in inputs.items()}
        if changed == inputs:
            return [node_id, output]
        copy = graph.node(kind, node_id)
        copy.inputs.update(changed)
        return copy.out(output)

    return stock(link)
