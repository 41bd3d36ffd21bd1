"""The text encoder's loader, which quantizes while it reads."""

from pathlib import Path

import folder_paths
import nodes as comfy_nodes
from comfy_api.latest import io

from ..checkpoint.gguf_file import is_gguf, towers_beside
from ..errors import OctavoError, quoted
from ..host.files.encoder_loading import load_clip
from ..host.files.listing import model_names
from ..quant.plan import Options
from .inputs import CATEGORY, encoder_inputs
from .load import fingerprint

_DEVICES = ["default", "cpu"]


def clip_types() -> list[str]:
    """The types that this ComfyUI's Load CLIP offers. A V3 node would list them among its input's settings."""
    kind, *settings = comfy_nodes.CLIPLoader.INPUT_TYPES()["required"]["type"]
    return list(settings[0]["options"] if isinstance(kind, str) else kind)


def _check_choice(name: str, value: str, choices: list[str]) -> None:
    """ComfyUI checks a widget's value, but not one that comes over a link."""
    if value not in choices:
        raise OctavoError(f"Unknown {name} {quoted(value)}. Choose one of: {', '.join(choices)}.")


class OctavoLoadCLIP(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="OctavoLoadCLIP",
            display_name="Load CLIP (Octavo)",
            category=CATEGORY,
            description="Loads a text encoder in eight bits, without ever holding it in float.",
            inputs=[
                io.Combo.Input(
                    "clip_name",
                    options=model_names("text_encoders"),
                    tooltip="A text encoder, float or quantized, also in GGUF.",
                ),
                io.Combo.Input(
                    "type", options=clip_types(), tooltip="The model that it is for, as in ComfyUI's Load CLIP."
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
            ],
            outputs=[io.Clip.Output(tooltip="The quantized text encoder.")],
        )

    @classmethod
    def fingerprint_inputs(cls, clip_name: str | None = None, **_: object) -> str:
        path = clip_name and folder_paths.get_full_path("text_encoders", clip_name)
        towers = towers_beside(Path(path)) if path and is_gguf(path) else []
        return fingerprint("text_encoders", clip_name) + str([(tower, tower.stat().st_mtime_ns) for tower in towers])

    @classmethod
    def execute(
        cls,
        clip_name: str,
        type: str,
        precision: str,
        activations: str = "float",
        keep_float: str = "",
        device: str = "default",
    ) -> io.NodeOutput:
        _check_choice("type", type, clip_types())
        _check_choice("device", device, _DEVICES)
        path = folder_paths.get_full_path_or_raise("text_encoders", clip_name)
        return io.NodeOutput(load_clip(path, type, Options(precision, activations, keep_float), device == "cpu"))


NODES = [OctavoLoadCLIP]
