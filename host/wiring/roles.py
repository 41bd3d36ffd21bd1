"""What a node does with the model, VAE or text encoder that it takes.

This goes by the types of its inputs and outputs, so other packs' nodes count too.
"""

import re
from enum import Enum, auto

from .graph import Node

QUANTIZERS = ("OctavoQuantizeModel", "OctavoCalibrate", "OctavoQuantizeCLIP")

_WILDCARD = re.compile(r"^\*$|MATCHTYPE")  # what a switch gives
_BUNDLE = re.compile(r"PIPE|CONTEXT$|TUPLE|BUS$")  # in which other packs pass all three at once
_MODEL_HOLDER = re.compile(r"GUIDER|^UPSCALER$|KSAMPLER")
_READS_WEIGHTS = re.compile(r"merge|save|train|^Select\w+Device$", re.IGNORECASE)
_SAMPLING_INPUTS = {"sampler", "sampler_name", "steps", "denoise"}
_SETTINGS = {"SIGMAS", "SAMPLER", "FLOAT", "INT", "CONDITIONING", "IC_LORA_PARAMETERS"}  # made without running a model
_ONLY_LOOK = ("OctavoReport", "AddNoise")


class Role(Enum):
    RUNS = auto()  # it gains from our node
    KEEPS = auto()  # it must get what the loader gave
    INDIFFERENT = auto()


def is_wildcard(type: str) -> bool:
    return bool(_WILDCARD.search(type))


def may_hold(type: str, part: str) -> bool:
    """Whether an output of this type may pass on a `part`: "MODEL", "VAE" or "CLIP"."""
    is_holder = _BUNDLE.search(type) or (part == "MODEL" and _MODEL_HOLDER.search(type))
    return part in type.split(",") or is_wildcard(type) or bool(is_holder)


def is_broadcaster(node: Node) -> bool:
    """The nodes of Use Everywhere, which hand what they take to the inputs that have no link."""
    return node.kind.startswith("Anything Everywhere")


def samples(node: Node) -> bool:
    """Of a node that takes a model: whether it makes a latent, or has sampling settings and makes a result."""
    has_settings = _SAMPLING_INPUTS & node.schema.inputs.keys() or "SAMPLER" in node.schema.inputs.values()
    makes_a_latent = node.gives("LATENT") and not node.gives("MODEL")
    return makes_a_latent or (bool(has_settings) and node.gives("LATENT", "IMAGE", "VIDEO", "AUDIO", "SEGS"))


def generates_text(node: Node) -> bool:
    return node.takes("CLIP") and node.gives("STRING") and not node.gives("CONDITIONING", "CLIP")


def _needs_the_original(node: Node, input: str, part: str) -> bool:
    is_direct = node.schema.inputs.get(input, part) == part  # an input that grew on the node is not declared
    is_unknown = node.schema.definition is None and not is_broadcaster(node)
    return is_unknown or node.kind in QUANTIZERS or (is_direct and bool(_READS_WEIGHTS.search(node.kind)))


def _otherwise(node: Node, input: str, part: str) -> Role:
    """A node that passes it on does not mind. What any other does with it is unknown."""
    passes_on = any(may_hold(output, part) for output in node.schema.outputs)
    return Role.KEEPS if node.schema.inputs.get(input) == part and not passes_on else Role.INDIFFERENT


def model_role(node: Node, input: str) -> Role:
    if node.kind == "OctavoBenchmark":
        return Role.KEEPS if input == "stock_model" else Role.RUNS
    if node.kind in _ONLY_LOOK:
        return Role.INDIFFERENT
    if _needs_the_original(node, input, "MODEL"):
        return Role.KEEPS
    if samples(node):
        return Role.RUNS
    makes_settings = node.schema.outputs and _SETTINGS.issuperset(node.schema.outputs)
    return Role.INDIFFERENT if makes_settings else _otherwise(node, input, "MODEL")


def vae_role(node: Node, input: str) -> Role:
    if _needs_the_original(node, input, "VAE"):
        return Role.KEEPS
    if "audio" in input or "Audio" in node.kind:
        return Role.INDIFFERENT
    if node.gives("IMAGE", "LATENT", "CONDITIONING"):
        return Role.RUNS
    return Role.INDIFFERENT if node.gives("MODEL") else _otherwise(node, input, "VAE")


def encoder_role(node: Node, input: str) -> Role:
    if _needs_the_original(node, input, "CLIP"):
        return Role.KEEPS
    if node.gives("CONDITIONING") or generates_text(node):
        return Role.RUNS
    return _otherwise(node, input, "CLIP")
