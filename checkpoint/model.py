"""The diffusion model inside a file: where it is, its layers, and what else the file holds."""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from .. import __version__
from ..errors import OctavoError, log, quoted, warn_once
from ..quant.formats import PRECISIONS
from ..quant.plan import Choice
from ..quant.recipe import FLOAT, Recipe
from ..quant.recipe import LayerRecipe as RecipeEntry
from ..units import counted
from .dialects import FOREIGN_FORMATS, SCALES, describe
from .gguf_file import GgufFile, GgufLayer, open_file
from .header import Entry, json_object
from .kinds import float_only_kind
from .layer_metadata import HEADER_METADATA, METADATA_PART, RawMetadata, match_name, metadata_in_header
from .mx import BlockScaled, settle
from .raw_layer import RawLayer
from .reader import DAMAGED, TensorFile
from .stored import Stored, is_finite

FORMAT_VERSION = 1
STAMP = "octavo"
"""The metadata key that holds our format version and recipe."""

_HOST_PREFIXES = ("model.diffusion_model.", "model.model.", "net.")
_OTHER_PREFIXES = ("diffusion_model.", "unet.", "transformer.")  # ComfyUI does not look under these
_OTHER_PARTS = ("vae.", "first_stage_model.", "text_encoders.", "cond_stage_model.", "conditioner.", "audio_vae.")
_PACKED_WEIGHTS = (".qweight", ".weight._data", ".weight_packed", ".weight.absmax")
_LEGACY_MARKER = "scaled_fp8"
_STALE_METADATA = (HEADER_METADATA, "modelspec.hash_sha256")

# Keys that together mark a model whose layers ComfyUI renames or fuses as it loads, leaving their scales behind.
_DIFFUSERS_MARKS = (
    ("x_embedder.weight", "transformer_blocks.0.attn.add_q_proj.weight"),
    ("x_embedder.weight", "single_transformer_blocks.0.attn.to_q.weight"),
    ("pos_embed.proj.weight", "transformer_blocks.0.attn.add_q_proj.weight"),
    ("pos_embed.proj.bias", "adaln_single.emb.timestep_embedder.linear_1.bias"),
    ("joint_transformer_blocks.0.attn.add_k_proj.weight",),
    ("noise_refiner.0.attention.norm_k.weight",),
    ("conv_in.weight", "down_blocks.0.resnets.0.conv1.weight"),
)


def stamped(metadata: Mapping[str, str], layers: Mapping[str, Choice]) -> dict[str, str]:
    """A source's metadata, for a file that we write from it. The recipe lists what a recipe can ask for."""
    precisions = {name: choice.format.precision if choice.format else FLOAT for name, choice in layers.items()}
    entries = {
        name: RecipeEntry(precision, layers[name].weight_only)
        for name, precision in precisions.items()
        if precision in (*PRECISIONS, FLOAT)
    }
    recipe = json.loads(Recipe(entries).dumps())
    stamp = {"format_version": FORMAT_VERSION, "octavo_version": __version__, "recipe": recipe}
    return {**{key: value for key, value in metadata.items() if key not in _STALE_METADATA}, STAMP: json.dumps(stamp)}


def is_parameter(name: str) -> bool:
    """Whether a tensor of this name has to be finite. Others, such as masks, may hold infinities."""
    return name.endswith(("bias", "scale", "weight", "modulation", "table"))


def _find_prefix(keys: Collection[str]) -> str:
    """By ComfyUI's rule; failing that, a prefix that the whole model shares."""
    counts = {prefix: sum(key.startswith(prefix) for key in keys) for prefix in _HOST_PREFIXES}
    top = max(counts, key=lambda prefix: counts[prefix])
    if counts[top] > 5:
        return top
    if any(key.startswith("model.") for key in keys):
        return "model."
    own = [key for key in keys if "." in key and not key.startswith(_OTHER_PARTS)]
    return next((prefix for prefix in _OTHER_PREFIXES if own and all(key.startswith(prefix) for key in own)), "")


class ModelFile:
    """Opening one checks all that can be checked without reading the weights.

    Names are inside the model, without its prefix; keys are as in the file. With `whole`, as for a text encoder,
    everything in the file is the model, and names are keys.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | TensorFile,
        foreign_formats: Collection[str] = FOREIGN_FORMATS,
        whole: bool = False,
    ) -> None:
        self.file = source if isinstance(source, TensorFile) else open_file(source)
        self.stamp = self._read_stamp()
        self.float_only = float_only_kind(self.file.entries)
        """Words for its kind, if that is one whose quantized layers ComfyUI misreads."""
        self.prefix = "" if self.float_only or whole else _find_prefix(self.file.entries)
        self._other_parts = () if whole else _OTHER_PARTS
        own = {
            key.removeprefix(self.prefix): entry
            for key, entry in self.file.entries.items()
            if key.startswith(self.prefix) and not key.startswith(self._other_parts)
        }
        self.others = [
            key for key in self.file.entries if not key.startswith(self.prefix) or key.startswith(self._other_parts)
        ]
        """The keys of the VAE, the text encoders and anything else outside the model."""
        self.diffusers_names = any(all(mark in own for mark in marks) for marks in _DIFFUSERS_MARKS)
        self.other_layer_metadata: dict[str, RawMetadata] = {}
        self.layers = self._describe(own, foreign_formats)
        """Whatever has a `weight`, by name."""
        used = {f"{name}.{part}" for name, layer in self.layers.items() for part in layer.parts} | {_LEGACY_MARKER}
        self.tensors = {name: self.prefix + name for name in own if name not in used}
        """The keys of the rest of the model, by name."""
        self.others = [key for key in self.others if key != _LEGACY_MARKER]

    @property
    def host_prefix(self) -> str:
        """The prefix under which ComfyUI will find the model."""
        unfit = self.prefix in _OTHER_PREFIXES or (not self.prefix and self.others)
        return _HOST_PREFIXES[0] if unfit and not self.float_only else self.prefix

    def other_header_metadata(self) -> dict[str, str]:
        """The header's quantization metadata for the layers outside the model."""
        all_metadata = {"format_version": "1.0", "layers": self.other_layer_metadata}
        return {HEADER_METADATA: json.dumps(all_metadata)} if self.other_layer_metadata else {}

    def read_tensor(self, name: str) -> Tensor:
        """One of `tensors`."""
        tensor = self.file.read(self.tensors[name])
        if is_parameter(name) and not is_finite(tensor):
            raise self.file.error_for(self.tensors[name], "has values that are not finite (NaN or infinity)", DAMAGED)
        return tensor

    def reshape(self, name: str, shape: tuple[int, ...]) -> None:
        """Read one of `tensors`, or the weight of a layer without scales, in another shape of the same size."""
        key, layer = self.prefix + name, name.removesuffix(".weight")
        self.file.entries[key] = self.file.entries[key]._replace(shape=shape)
        if name in self.tensors:
            return
        if isinstance(self.file, GgufFile) and self.file.entries[key].block_type:
            self.layers[layer] = GgufLayer.of(self.file, self.prefix + layer)
        else:
            self.layers[layer].shape = shape

    def problems(self) -> dict[str, list[str]]:
        """Why stock ComfyUI would not read the model correctly, and the layers that each reason applies to."""
        found = defaultdict(list)
        for name, layer in self.layers.items():
            for problem in layer.problems:
                found[problem].append(name)
            if self.float_only and not layer.plain:
                found[f"it is {self.float_only}, in which stock takes quantized codes for values"].append(name)
            if isinstance(self.file, GgufFile):
                found["it is a GGUF file, which stock does not open"].append(name)
            for quirk in self.file.quirks:
                found[f"the file has {quirk}, which the safetensors library refuses"].append(name)
            if self.prefix in _OTHER_PREFIXES:
                found[f"stock does not look under the prefix {quoted(self.prefix)}"].append(name)
            if self.diffusers_names and not layer.plain:
                found["it has a diffusers name, and stock drops the scales when it renames layers"].append(name)
            if layer.padded and not any(part.isdigit() for part in name.split(".")):
                found["its MXFP8 padding can mislead stock's model detection"].append(name)
        return dict(found)

    def say_repairs(self) -> None:
        """Log each way in which reading it departs from stock ComfyUI."""
        for quirk in self.file.quirks:
            warn_once(f"{quoted(self.file.path.name)} has {quirk}. It was read all the same.")
        for problem, names in ({} if isinstance(self.file, GgufFile) else self.problems()).items():
            where = f"{counted(len(names), 'layer')} of {quoted(self.file.path.name)}, such as {quoted(names[0])}"
            log.info("Octavo: repairing %s: %s.", where, problem)

    def _read_stamp(self) -> dict[str, Any]:
        if STAMP not in self.file.metadata:
            return {}
        try:
            stamp = json_object(self.file.metadata[STAMP])
            if type(stamp.get("format_version")) is not int:
                raise ValueError("it has no format_version")
        except ValueError as error:
            raise OctavoError(
                f"{quoted(self.file.path)} has bad JSON in its {STAMP} metadata: {error}. {DAMAGED}"
            ) from None
        if stamp["format_version"] > FORMAT_VERSION:
            version = quoted(stamp["format_version"])
            raise OctavoError(f"{quoted(self.file.path)} is in version {version} of Octavo's format. Update Octavo.")
        return stamp

    def _describe(self, own: dict[str, Entry], foreign_formats: Collection[str]) -> dict[str, Stored]:
        parts: dict[str, dict[str, Entry]] = defaultdict(dict)
        for name, entry in own.items():
            layer, _, part = name.rpartition(".")
            if name.endswith(_PACKED_WEIGHTS):
                raise self.file.error_for(
                    self.prefix + name,
                    "is in an unknown format, packed by a tool such as bitsandbytes, Quanto, GPTQ or Nunchaku",
                    "Use that tool's loader, or quantize the float original.",
                )
            if layer and part != "bias":
                parts[layer][part] = entry
        for layer, found in parts.items():
            if "weight" not in found and found.keys() & {METADATA_PART, *SCALES}:
                raise self.file.error_for(self.prefix + layer, "has metadata or a scale, but its weight is missing")
        names = {layer: found for layer, found in parts.items() if "weight" in found}
        listed, strays = self._match_header_metadata(names)
        legacy = own.get(_LEGACY_MARKER) or self.file.entries.get(_LEGACY_MARKER)
        layers = {}
        for name, found in names.items():
            key = self.prefix + name
            if isinstance(self.file, GgufFile) and found["weight"].block_type:
                layers[name] = self._gguf_layer(self.file, key, found)
                continue
            listed_as, metadata = listed.get(name, (key, None))
            layers[name] = describe(RawLayer(self.file, key, found, metadata, listed_as, legacy), foreign_formats)
            if strays and metadata is None and METADATA_PART not in found and not layers[name].plain:
                raise self.file.error_for(
                    key, f"has no metadata, while the header has some for {quoted(strays[0])}, which is no layer"
                )
        settle(layer for layer in layers.values() if isinstance(layer, BlockScaled))
        return layers

    @staticmethod
    def _gguf_layer(file: GgufFile, key: str, parts: Collection[str]) -> Stored:
        if scales := {METADATA_PART, *SCALES}.intersection(parts):
            cause = f"is in GGUF blocks and also has {quoted(min(scales))}, as when an fp8 file was taken for floats"
            raise file.error_for(key, cause, "Get a GGUF file that was made from the float model.")
        return GgufLayer.of(file, key)

    def _match_header_metadata(self, names: Collection[str]) -> tuple[dict[str, tuple[str, RawMetadata]], list[str]]:
        """Each layer's name and metadata in the header, and the names there that fit nothing."""
        listed: dict[str, tuple[str, RawMetadata]] = {}
        strays, others = [], set(self.others)
        for listed_as, metadata in metadata_in_header(self.file).items():
            if f"{listed_as}.weight" in others:
                self.other_layer_metadata[listed_as] = metadata
            elif listed_as.startswith(self._other_parts):
                continue
            elif (name := match_name(listed_as, names)) is None:
                strays.append(listed_as)
            elif listed.setdefault(name, (listed_as, metadata))[1] != metadata:
                raise self.file.error_for(self.prefix + name, "has two entries in the header's metadata that disagree")
        return listed, strays
