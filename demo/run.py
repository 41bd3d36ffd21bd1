"""Running the demo workflow in one precision."""

from typing import NamedTuple

from PIL import Image

from ..host.server import Prompt, Server, api_workflow
from . import MODEL, SUBJECTS


class Column(NamedTuple):
    """What one precision drew."""

    name: str
    size: int  # of the model's file, in bytes
    pictures: list[Image.Image]  # one for each subject


def node_id(prompt: Prompt, class_type: str) -> str:
    """The id of the workflow's only node of this class."""
    (key,) = (key for key, node in prompt.items() if node["class_type"] == class_type)
    return key


def demo_prompt(precision: str | None, subject: str) -> Prompt:
    """The shipped demo, not enlarged. With no precision, it has ComfyUI's own loader and none of our nodes."""
    prompt = api_workflow("octavo_demo")
    prompt[node_id(prompt, "ImageScaleBy")]["inputs"]["scale_by"] = 1
    prompt[node_id(prompt, "FluxGuidance")]["inputs"]["guidance"] = SUBJECTS.index(subject) + 1
    loader = node_id(prompt, "OctavoLoadDiffusionModel")
    if precision:
        prompt[loader]["inputs"]["precision"] = precision
    else:
        prompt[loader] = {"class_type": "UNETLoader", "inputs": {"unet_name": MODEL.name, "weight_dtype": "default"}}
        del prompt[node_id(prompt, "OctavoReport")]
    return prompt


def draw_column(server: Server, precision: str | None) -> Column:
    """Draw every subject, then save the model to learn its size."""
    pictures = []
    for subject in SUBJECTS:
        prompt = demo_prompt(precision, subject)
        pictures += server.pictures(server.run(prompt)[node_id(prompt, "SaveImage")])
    if not precision:
        return Column("float", MODEL.stat().st_size, pictures)
    loader = node_id(prompt, "OctavoLoadDiffusionModel")
    save = {"class_type": "OctavoSaveModel", "inputs": {"model": [loader, 0], "filename_prefix": precision}}
    server.run({loader: prompt[loader], "save": save})
    (saved,) = (server.base / "output").rglob("*.safetensors")
    size = saved.stat().st_size
    saved.unlink()
    return Column(precision, size, pictures)
