"""Running the demo workflow in one precision."""

import io
import re
from contextlib import redirect_stderr
from typing import NamedTuple

from PIL import Image

from ...checkpoint.convert import convert
from ...demo import MODEL, SUBJECTS
from ...quant.plan import Options
from .server import Prompt, Server, api_workflow


class Column(NamedTuple):
    """What one precision drew."""

    name: str
    size: int  # of the model's file, in bytes
    pictures: list[Image.Image]  # one for each subject
    notes: list[str]  # what Octavo logged meanwhile: the path taken, and any fallback


def node_id(prompt: Prompt, class_type: str) -> str:
    """The id of the workflow's only node of this class."""
    (key,) = (key for key, node in prompt.items() if node["class_type"] == class_type)
    return key


def demo_prompt(precision: str | None, subject: str) -> Prompt:
    """The shipped demo, neither enlarged nor accelerated. With no precision, it has none of our nodes."""
    prompt = api_workflow("octavo_demo")
    prompt[node_id(prompt, "ImageScaleBy")]["inputs"]["scale_by"] = 1
    prompt[node_id(prompt, "FluxGuidance")]["inputs"]["guidance"] = SUBJECTS.index(subject) + 1
    loader = node_id(prompt, "OctavoLoadDiffusionModel")
    del prompt[node_id(prompt, "OctavoAccelerate")]
    for reader in ("KSampler", "OctavoReport"):
        prompt[node_id(prompt, reader)]["inputs"]["model"] = [loader, 0]
    if precision:
        prompt[loader]["inputs"]["precision"] = precision
    else:
        prompt[loader] = {"class_type": "UNETLoader", "inputs": {"unet_name": MODEL.name, "weight_dtype": "default"}}
        del prompt[node_id(prompt, "OctavoReport")]
    return prompt


def draw_column(server: Server, precision: str | None) -> Column:
    """Draw every subject, then convert the model's file to learn its size."""
    pictures, logged = [], len(server.log())
    for subject in SUBJECTS:
        prompt = demo_prompt(precision, subject)
        pictures += server.pictures(server.run(prompt)[node_id(prompt, "SaveImage")])
    notes = re.findall(r"Octavo: (.*)", server.log()[logged:])
    if not precision:
        return Column("float", MODEL.stat().st_size, pictures, notes)
    with redirect_stderr(io.StringIO()):  # its progress bar
        converted = convert(MODEL, server.base / f"{precision}.safetensors", Options(precision))
    return Column(precision, converted.bytes_after, pictures, notes)
