"""A recipe: a calibrated plan as JSON, which the loaders and `octavo convert` repeat one layer at a time.

It holds each layer's precision and smoothing. It cannot hold the compensated rounding, which is the weights themselves.
"""

from __future__ import annotations

import base64
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import OctavoError, quoted, warn_once
from ..units import counted
from .formats import AS_SAVED, PRECISIONS, format_for
from .plan import ACTIVATIONS, KEEP_FLOAT, Choice, Options, layer_format, plan_layers

VERSION = 1
FLOAT = "float"
CALIBRATED = "octavo_calibrated"
"""The metadata key of a file that was saved from a calibration."""
FOLDED = "octavo_folded"
"""The key that an earlier Octavo wrote if it folded a calibration's smoothing into the weights."""
_LARGEST_FILE = 1 << 27  # a 12B model's recipe is 5 MB; anything this large is a checkpoint given by mistake
_MOST_VALUES = 500_000  # a layer takes up to seven, and the largest models have 2,000 layers


def is_calibrated_file(metadata: Mapping[str, str]) -> bool:
    return CALIBRATED in metadata or FOLDED in metadata


class LayerRecipe(NamedTuple):
    """What a recipe says of one layer."""

    precision: str  # one of PRECISIONS, or FLOAT
    weight_only: bool = False
    shape: tuple[int, int] | None = None  # (out_features, in_features), to catch a recipe for another model


@dataclass(frozen=True)
class Recipe:
    """Layers go by their names inside the model, as in `plan_layers`."""

    layers: dict[str, LayerRecipe]
    smoothing: dict[str, Tensor] = field(default_factory=dict)  # bfloat16 [K], for `quantize_smoothed`
    name: str = "recipe"  # for messages

    def plan(self, shapes: Mapping[str, tuple[int, int]], options: Options) -> dict[str, Choice]:
        """As `plan_layers`. The recipe decides the layers that it lists, unless `keep_float` names them."""
        plan = plan_layers(shapes, options)
        for layer, entry in self.layers.items():
            if problem := self._misfit(layer, shapes.get(layer)):
                raise OctavoError(
                    f"Recipe {quoted(self.name)} does not fit this model: layer {quoted(layer)} {problem}. "
                    "Correct that entry, or calibrate this model for a recipe of its own."
                )
            if entry.precision == FLOAT:
                plan[layer] = Choice(None, reason="kept in float by the recipe")
            elif plan[layer].reason != KEEP_FLOAT:
                format = layer_format(layer, shapes[layer][1], entry.precision)
                plan[layer] = Choice(format, entry.weight_only or options.weight_only)
        self._say_overrides(plan, options)
        return plan

    def _say_overrides(self, plan: Mapping[str, Choice], options: Options) -> None:
        followed = [entry.precision for layer, entry in self.layers.items() if plan[layer].format]
        others = Counter(precision for precision in followed if precision != options.precision)
        if others and options.precision != AS_SAVED:
            layers = " and ".join(f"{counted(count, 'layer')} {precision}" for precision, count in others.items())
            warn_once(f"recipe {quoted(self.name)} makes {layers}, although precision is {options.precision}.")
        if kept := sum(plan[layer].reason == KEEP_FLOAT for layer in self.layers):
            layers = counted(kept, "layer")
            warn_once(f"keep_float leaves {layers} in float that recipe {quoted(self.name)} would quantize.")

    def _misfit(self, layer: str, shape: tuple[int, int] | None) -> str | None:
        entry = self.layers[layer]
        if shape is None:
            return "is not among its Linears"
        if entry.shape not in (None, tuple(shape)):
            return f"is {tuple(shape)}, not {entry.shape}"
        if layer in self.smoothing and len(self.smoothing[layer]) != shape[1]:
            return f"has {shape[1]} inputs, but {len(self.smoothing[layer])} smoothing factors"
        if entry.precision in PRECISIONS and not (format := format_for(entry.precision, shape[1])).fits(shape):
            return f"is {tuple(shape)}, and {entry.precision} needs multiples of {format.side_multiple}"
        return None

    def dumps(self) -> str:
        """JSON with one layer a line, and the smoothing factors out of the way at the end."""

        def section(items: Mapping[str, Any]) -> str:
            return "{\n" + ",\n".join(f"    {json.dumps(k)}: {json.dumps(v)}" for k, v in items.items()) + "\n  }"

        layers = section({layer: _entry_json(entry) for layer, entry in self.layers.items()})
        smoothing = section({layer: _encode(factors) for layer, factors in self.smoothing.items()})
        return f'{{\n  "octavo_recipe": {VERSION},\n  "layers": {layers},\n  "smoothing": {smoothing}\n}}\n'

    @classmethod
    def loads(cls, text: str | bytes, name: str = "recipe") -> Recipe:
        try:
            data = text.encode() if isinstance(text, str) else text
            if sum(map(data.count, (b"{", b"[", b","))) > _MOST_VALUES:
                raise ValueError(f"it has more than {_MOST_VALUES:,} values, which is the limit")
            return cls(*_parse(json.loads(text, object_pairs_hook=_without_repeats)), name)
        except (ValueError, RecursionError) as error:
            raise OctavoError(f"Cannot use recipe {quoted(name)}: {error}. Correct it, or calibrate again.") from None

    @classmethod
    def read(cls, path: str | Path) -> Recipe:
        try:
            if Path(path).stat().st_size > _LARGEST_FILE:
                raise OctavoError(f"{quoted(path)} is too large for a recipe. Give a JSON file from OctavoCalibrate.")
            return cls.loads(Path(path).read_bytes(), str(path))
        except OSError as error:
            raise OctavoError(f"Cannot read recipe {quoted(path)}: {error.strerror}. Check the path.") from None


def _entry_json(entry: LayerRecipe) -> dict[str, Any]:
    activations = {"activations": "float"} if entry.weight_only else {}
    return {"precision": entry.precision, **activations, **({"shape": entry.shape} if entry.shape else {})}


def _encode(factors: Tensor) -> str:
    bits = factors.to("cpu", torch.bfloat16).view(torch.int16)
    return base64.b64encode(bits.numpy().astype("<i2").tobytes()).decode()


def _decode(layer: str, text: Any) -> Tensor:
    try:
        bits = np.frombuffer(base64.b64decode(text, validate=True), "<i2").astype(np.int16)
    except (ValueError, TypeError):
        raise ValueError(f"the smoothing of {quoted(layer)} is not base64 of bfloat16 values") from None
    factors = torch.from_numpy(bits).view(torch.bfloat16)
    if not bool(((factors.abs() > 2**-30) & (factors.abs() < 2**30)).all()):
        raise ValueError(f"the smoothing of {quoted(layer)} holds a factor that is zero, huge or not a number")
    return factors


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{quoted(key)} appears twice")
        found[key] = value
    return found


def _object(value: Any, what: str, keys: tuple[str, ...] = ()) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a JSON object, not {quoted(value)}")
    for key in value if keys else ():
        if key not in keys:
            raise ValueError(f"{what} has the key {quoted(key)}; its keys can be {', '.join(keys)}")
    return value


def _parse_entry(layer: str, value: Any) -> LayerRecipe:
    what = f"layer {quoted(layer)}"
    entry = {"activations": ACTIVATIONS[0], **_object(value, what, ("precision", "activations", "shape"))}
    for key, allowed in (("precision", (*PRECISIONS, FLOAT)), ("activations", ACTIVATIONS)):
        if entry.get(key) not in allowed:
            raise ValueError(f"{what} has {key} {quoted(entry.get(key))}, not one of {', '.join(allowed)}")
    shape = entry.get("shape")
    if shape is not None and not (isinstance(shape, list) and [type(side) for side in shape] == [int, int]):
        raise ValueError(f"{what} has shape {quoted(shape)}, not two whole numbers")
    return LayerRecipe(
        entry["precision"], entry["activations"] == "float", None if shape is None else (shape[0], shape[1])
    )


def _parse(document: Any) -> tuple[dict[str, LayerRecipe], dict[str, Tensor]]:
    version = document.get("octavo_recipe") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError('it has no "octavo_recipe" version number')
    if version > VERSION:
        raise ValueError(f"it is version {version}, which needs a newer Octavo")
    _object(document, "the file", ("octavo_recipe", "layers", "smoothing"))
    layers = {k: _parse_entry(k, v) for k, v in _object(document.get("layers"), '"layers"').items()}
    smoothing = {k: _decode(k, v) for k, v in _object(document.get("smoothing", {}), '"smoothing"').items()}
    return layers, {layer: factors for layer, factors in smoothing.items() if layer in layers}
