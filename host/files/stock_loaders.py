"""ComfyUI's own loader for each of Octavo's, and whether it reads a file."""

from typing import Any, NamedTuple

import comfy.quant_ops
import folder_paths

from ...checkpoint.gguf_file import GGUF_SUFFIX
from ...checkpoint.layer_metadata import metadata_in_header
from ...checkpoint.model import ModelFile
from ...checkpoint.stock import NO_INT8_METADATA, NO_METADATA, OTHER_PREFIX, REFUSED_FORMAT

LOADERS = ("OctavoLoadDiffusionModel", "OctavoLoadCheckpoint", "OctavoLoadCLIP")

_ENCODER_FILES = ("clip_name", "clip_name2", "clip_name3", "clip_name4")
_ENCODER_LOADERS = ("CLIPLoader", "DualCLIPLoader", "TripleCLIPLoader", "QuadrupleCLIPLoader")


class StockLoader(NamedTuple):
    kind: str  # for a GGUF file, a node of the ComfyUI-GGUF extension
    folder: str
    files: dict[str, str]  # its inputs that name files, and what ours calls each
    others: tuple[str, ...] = ()  # inputs that both have
    values: dict[str, str] | None = None  # for the inputs that ours lacks

    @property
    def renames(self) -> dict[str, str]:
        """What our loader calls each of its inputs."""
        return self.files | {name: name for name in self.others}

    def inputs(self, ours: dict[str, Any]) -> dict[str, Any]:
        """Its inputs, from those of our loader."""
        return {name: ours[old] for name, old in self.renames.items() if old in ours} | (self.values or {})


def is_gguf_name(name: object) -> bool:
    return str(name).lower().endswith(GGUF_SUFFIX)


def _encoder_loader(inputs: dict[str, Any]) -> StockLoader:
    used = [name for name in _ENCODER_FILES if name == "clip_name" or inputs.get(name, "none") != "none"]
    files = {f"clip_name{number if len(used) > 1 else ''}": name for number, name in enumerate(used, 1)}
    kind, has_type = _ENCODER_LOADERS[len(used) - 1], len(used) < 3
    if any(is_gguf_name(inputs.get(name)) for name in used):
        return StockLoader(kind + "GGUF", "text_encoders", files, ("type",) if has_type else ())
    return StockLoader(kind, "text_encoders", files, ("type", "device") if has_type else ())


def stock_loader(kind: str, inputs: dict[str, Any]) -> StockLoader:
    """For one of `LOADERS` with these inputs."""
    if kind == "OctavoLoadCLIP":
        return _encoder_loader(inputs)
    if kind == "OctavoLoadCheckpoint":
        return StockLoader("CheckpointLoaderSimple", "checkpoints", {"ckpt_name": "ckpt_name"})
    files = {"unet_name": "unet_name"}
    if is_gguf_name(inputs.get("unet_name")):
        return StockLoader("UnetLoaderGGUF", "diffusion_models", files)
    return StockLoader("UNETLoader", "diffusion_models", files, values={"weight_dtype": "default"})


class Obstacles(NamedTuple):
    """Why ComfyUI's loader may fail on a file, or misread it."""

    unknown_layers: str | None = None  # the label of a format that only a later ComfyUI has
    certain: str | None = None
    possible: str | None = None  # it reads the file only with some flags or values


def _problems(model: ModelFile, folder: str) -> list[str]:
    # Load Diffusion Model, unlike Load Checkpoint, finds metadata that the header lists without the model's prefix.
    found = metadata_in_header(model.file).keys() if folder == "diffusion_models" else ()
    return [
        problem
        for problem, layers in model.problems().items()
        if problem not in (OTHER_PREFIX, NO_METADATA) or any(layer not in found for layer in layers)
    ]


def obstacles(folder: str, name: str) -> Obstacles:
    """A file that is missing has none."""
    path, known = folder_paths.get_full_path(folder, name), comfy.quant_ops.QUANT_ALGOS.keys()
    if not path:
        return Obstacles()
    model = ModelFile(path, known, whole=folder == "text_encoders")
    for layer in model.layers.values():
        if layer.format and layer.format.stock_support and layer.format.disk_name not in known:
            return Obstacles(unknown_layers=layer.label)
    problems, shards = _problems(model, folder), {entry.path for entry in model.file.entries.values()}
    certain = [problem for problem in problems if problem.startswith((NO_INT8_METADATA, REFUSED_FORMAT))]
    if len(shards) > 1:
        certain.append(f"it is one of {len(shards)} shards, and ComfyUI's loader reads a single file")
    return Obstacles(None, next(iter(certain), None), next(iter(problems), None))
