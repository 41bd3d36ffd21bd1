"""The text encoder's loader, which quantizes while it reads."""

from pathlib import Path
from typing import Any

import folder_paths
import nodes as comfy_nodes
from comfy_api.latest import io

from ..checkpoint.gguf_file import is_gguf, towers_beside
from ..errors import OctavoError, quoted
from ..host.files.encoder_loading import load_clip
from ..host.files.listing import model_names
from ..quant.plan import Options
from ..units import counted
from .inputs import CATEGORY, encoder_inputs
from .load import fingerprint

NO_FILE = "none"

_DEVICES = ["default", "cpu"]
_MORE_FILES = {
    "clip_name2": "A second file, for a model with two text encoders. For Flux.1: CLIP-L and T5, with type flux.",
    "clip_name3": "A third file. For SD3: CLIP-L, CLIP-G and T5, with type sd3.",
    "clip_name4": "A fourth file. For HiDream: CLIP-L, CLIP-G, T5 and Llama, with type hidream.",
}


def _types_of(loader: Any) -> list[str]:
    """A V3 node would list them among its input's settings."""
    kind, *settings = loader.INPUT_TYPES()["required"]["type"]
    return list(settings[0]["options"] if isinstance(kind, str) else kind)


def _types_by_file_count() -> dict[int, list[str]]:
    """What this ComfyUI's loaders offer. Those of three and four files have no type, and build one model each."""
    return {1: _types_of(comfy_nodes.CLIPLoader), 2: _types_of(comfy_nodes.DualCLIPLoader), 3: ["sd3"], 4: ["hidream"]}


def clip_types() -> list[str]:
    return list(dict.fromkeys(name for types in _types_by_file_count().values() for name in types))


def _check_file_count(clip_type: str, count: int) -> None:
    """With any other number of files, ComfyUI builds another model's encoder, and says nothing."""
    types = _types_by_file_count()
    if clip_type not in types[count]:
        counts = [str(number) for number in types if clip_type in types[number]]
        raise OctavoError(
            f"Type {quoted(clip_type)} takes {' or '.join(counts)} {'file' if counts == ['1'] else 'files'}, "
            f"not {count}. Change the files, or choose a type for {counted(count, 'file')}: {', '.join(types[count])}."
        )


def _fingerprint(name: str | None) -> str:
    path = name and folder_paths.get_full_path("text_encoders", name)
    towers = towers_beside(Path(path)) if path and is_gguf(path) else []
    return fingerprint("text_encoders", name) + str([(tower, tower.stat().st_mtime_ns) for tower in towers])


def _check_choice(name: str, value: str, choices: list[str]) -> None:
    """ComfyUI checks a widget's value, but not one that comes over a link."""
    if value not in choices:
        raise OctavoError(f"Unknown {name} {quoted(value)}. Choose one of: {', '.join(choices)}.")


class OctavoLoadCLIP(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        names = model_names("text_encoders")
        return io.Schema(
            node_id="OctavoLoadCLIP",
            display_name="Load CLIP (Octavo)",
            category=CATEGORY,
            description="Loads a text encoder of up to four files in eight bits, without ever holding it in float.",
            inputs=[
                io.Combo.Input(
                    "clip_name",
                    options=names,
                    tooltip="A text encoder, float or quantized, also in GGUF.",
                ),
                io.Combo.Input(
                    "type", options=clip_types(), tooltip="The model that it is for, as in ComfyUI's CLIP loaders."
                ),
                *encoder_inputs(loader=True),
                io.Combo.Input(
                    "device",
                    options=_DEVICES,
                    default="default",
                    optional=True,
                    advanced=True,
                    tooltip="cpu keeps the text encoder off the GPU, which saves VRAM and is slower.",
                ),
                *(
                    io.Combo.Input(name, options=[NO_FILE, *names], default=NO_FILE, optional=True, tooltip=tooltip)
                    for name, tooltip in _MORE_FILES.items()
                ),
            ],
            outputs=[io.Clip.Output(tooltip="The quantized text encoder.")],
        )

    @classmethod
    def fingerprint_inputs(cls, clip_name: str | None = None, **inputs: Any) -> str:
        return "".join(map(_fingerprint, (clip_name, *map(inputs.get, _MORE_FILES))))

    @classmethod
    def execute(
        cls,
        clip_name: str,
        type: str,
        precision: str,
        activations: str = "float",
        keep_float: str = "",
        device: str = "default",
        clip_name2: str = NO_FILE,
        clip_name3: str = NO_FILE,
        clip_name4: str = NO_FILE,
    ) -> io.NodeOutput:
        _check_choice("type", type, clip_types())
        _check_choice("device", device, _DEVICES)
        names = [clip_name, *(name for name in (clip_name2, clip_name3, clip_name4) if name != NO_FILE)]
        _check_file_count(type, len(names))
        paths = [folder_paths.get_full_path_or_raise("text_encoders", name) for name in names]
        return io.NodeOutput(load_clip(paths, type, Options(precision, activations, keep_float), device == "cpu"))


NODES = [OctavoLoadCLIP]
