"""What ComfyUI will make of a file, found before its weights are read: the model, its Linears and their names."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import comfy.model_detection
import comfy.model_management
import comfy.ops
import comfy.utils
import torch
from torch import Tensor, nn

from ...checkpoint.gguf_file import FROM_GGUF, GgufFile
from ...checkpoint.joined import join_rows
from ...checkpoint.model import ModelFile
from ...checkpoint.mx import BlockScaled
from ...checkpoint.reader import CPU, TensorFile
from ...checkpoint.stored import Foreign, Stored
from ...errors import OctavoError, is_out_of_memory, quoted
from ...kernels.encoding import MX_BLOCK, round_up
from ..targets import DIFFUSION
from .completeness import check_complete, refuse_if_nearly_known
from .fit import Place, modules_around, places_in, say_unused

_ROW_BITS = 32
_FOREIGN_PADDING = 16
_REMEDY = "A tensor may be missing or mis-shaped: update ComfyUI, or get another file of the model."


class OctavoHostError(OctavoError):
    """An error inside ComfyUI, with the file's name added."""


class OctavoUnknownModelError(OctavoError):
    """ComfyUI takes the file for none of its models."""


@dataclass
class Outline:
    """Layers and tensors go by the names that ComfyUI's loader expects, which it may rename again for its modules."""

    layers: dict[str, Stored]
    tensors: dict[str, Tensor]  # everything else in the model
    modules: dict[str, str]  # for each layer that is one of `linears`, its module's name
    linears: dict[str, tuple[int, int]]  # by module: the Linears that can hold a quantized weight
    in_float32: set[str]  # those of them that the model asks to have in float32, whatever the others are in
    weight_dtype: torch.dtype
    compute_dtype: torch.dtype
    operations: Any  # ComfyUI's mixed-precision classes
    gaps: set[str]  # parameters outside the blocks that the file lacks, and the model may never use


@contextmanager
def naming_the_file(path: str | Path, doing: str = "build the model in", remedy: str = _REMEDY) -> Iterator[None]:
    """ComfyUI meets a damaged file, or a missing tensor or tokenizer, with whatever error comes first."""
    try:
        yield
    except (OctavoError, comfy.model_management.InterruptProcessingException):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {quoted(' '.join(str(error).split()))}"
        raise OctavoHostError(f"ComfyUI cannot {doing} {quoted(path)} ({cause}). {remedy}") from error


def _stand_ins(layers: Mapping[str, Stored], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A state dict whose matrices take no memory. Detection reads the values of some vectors."""
    weights = {
        f"{name}.weight": layer.values(CPU) if len(layer.shape) < 2 else torch.zeros(()).expand(layer.shape)
        for name, layer in layers.items()
    }
    return {**tensors, **weights}


def _outside(model: ModelFile) -> dict[str, Tensor]:
    """Stand-ins for the rest of the file, from which some families take markers or small modules."""
    entries = {key: model.file.entries[key] for key in model.others}
    return {
        key: model.file.read(key) if e.numel <= 1 else torch.zeros(()).expand(e.shape) for key, e in entries.items()
    }


def _runs(ids: Tensor, keys: list[str]) -> list[tuple[str, slice]] | None:
    """The runs of source rows that a vector of row ids stands for; None if some were never filled in."""
    breaks = [0, *((ids[1:] != ids[:-1] + 1).nonzero().flatten() + 1).tolist(), len(ids)]
    runs = []
    for start, stop in pairwise(breaks):
        index, row = divmod(int(ids[start]), 1 << _ROW_BITS)
        if not 0 < index <= len(keys):
            return None
        runs.append((keys[index - 1], slice(row, row + stop - start)))
    return runs


def _diffusers_sources(model: ModelFile, state: dict[str, Tensor]) -> dict[str, list[tuple[str, slice]]]:
    """For each native key, the rows that make it: ComfyUI's own conversion, run on row numbers."""
    keys = [key for key, tensor in state.items() if tensor.ndim and len(tensor)]
    ids = {key: torch.arange(len(state[key])) + (index << _ROW_BITS) for index, key in enumerate(keys, 1)}
    native = comfy.model_detection.convert_diffusers_mmdit(dict(ids), "")
    if native is None and (config := comfy.model_detection.model_config_from_diffusers_unet(state)):
        native = {new: ids[old] for old, new in comfy.utils.unet_to_diffusers(config.unet_config).items() if old in ids}
    sources, rows_used = {}, Counter[str]()
    for key, vector in (native or {}).items():
        sources[key] = _runs(vector, keys) or []
        for source, rows in sources[key]:
            rows_used[source] += rows.stop - rows.start
    for key, runs in sources.items():
        if not runs or any(rows_used[source] != len(state[source]) for source, _ in runs):
            raise model.file.error_for(key, "cannot be put together from the diffusers layers: a part is missing")
    return sources


def _with_native_names(model: ModelFile, tensors: dict[str, Tensor]) -> tuple[dict[str, Stored], dict[str, Tensor]]:
    native_layers, native_tensors = {}, {}
    state = _stand_ins(model.layers, tensors)
    sources = _diffusers_sources(model, state)
    if used := {source for runs in sources.values() for source, _ in runs}:
        say_unused(model.file, "a diffusers model", state.keys() - used, modules_around(used))
    for key, runs in sources.items():
        if runs[0][0] in tensors:
            native_tensors[key] = torch.cat([tensors[source][rows] for source, rows in runs])
            continue
        layer = join_rows([(model.layers[source.removesuffix(".weight")], rows) for source, rows in runs])
        if key.endswith(".weight"):
            native_layers[key.removesuffix(".weight")] = layer
        else:
            native_tensors[key] = layer.values(CPU)
    return native_layers, native_tensors


def _dtypes(
    config: Any, file: TensorFile, layers: Mapping[str, Stored], parameters: int
) -> tuple[torch.dtype, torch.dtype]:
    """As the stock loader picks them for a float file. For a quantized one it would ignore --fp16-unet and its like."""
    sizes = Counter[torch.dtype]()
    for layer in layers.values():
        if not layer.rounded:
            sizes[layer.file.entries[f"{layer.key}.weight"].dtype] += layer.nbytes
    supported = list(config.supported_inference_dtypes)
    saved = max(sizes, key=lambda dtype: sizes[dtype], default=None)
    if FROM_GGUF in file.metadata:
        saved = None  # GGUF's converters write F16 also for models that were not, and may overflow in it
    dtype = comfy.model_management.unet_dtype(model_params=parameters, supported_dtypes=supported, weight_dtype=saved)
    cast = comfy.model_management.unet_manual_cast(dtype, comfy.model_management.get_torch_device(), supported)
    return dtype, cast or dtype


def check_fit(layer: Stored, shape: tuple[int, int]) -> None:
    """ComfyUI's quantized Linear takes a weight of any shape, and fails only when it samples."""
    if isinstance(layer, BlockScaled) and layer.stored_shape == tuple(round_up(side, MX_BLOCK) for side in shape):
        layer.shape = shape
    found, fitting = layer.shape, [shape]
    if isinstance(layer, Foreign):
        found = layer.unpacked or shape
        fitting.append((round_up(shape[0], _FOREIGN_PADDING), round_up(shape[1], _FOREIGN_PADDING)))
    if found not in fitting:
        raise _misshapen(layer.file, layer.key, found, shape)


def _misshapen(file: TensorFile, name: str, found: tuple[int, ...], shape: tuple[int, ...]) -> OctavoError:
    return file.error_for(name, f"has the shape {list(found)}, where the model needs {list(shape)}")


def _detect(model: ModelFile) -> tuple[Any, dict[str, Stored], dict[str, Tensor]]:
    layers, tensors = model.layers, {name: model.read_tensor(name) for name in model.tensors}
    state = _stand_ins(layers, tensors)
    config = comfy.model_detection.model_config_from_unet(state, "", metadata=model.file.metadata)
    if config is None:
        layers, tensors = _with_native_names(model, tensors)
        config = comfy.model_detection.model_config_from_unet(_stand_ins(layers, tensors), "")
    if config is None:
        refuse_if_nearly_known(model, state)
        raise OctavoUnknownModelError(
            f"ComfyUI finds no diffusion model that it knows in {quoted(model.file.path)}. "
            "Check that it is not a LoRA, a VAE or a text encoder, and that ComfyUI is up to date."
        )
    return config, layers, tensors


def _noting_dtypes(operations: Any) -> Any:
    """ComfyUI's mixed-precision classes, with a Linear that notes the dtype that it was asked for and ignores."""

    class Linear(operations.Linear):
        def __init__(self, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.asked_dtype = dtype

    return type(operations.__name__, (operations,), {"Linear": Linear})


def _skeleton(config: Any, model: ModelFile, state: dict[str, Tensor]) -> nn.Module:
    return DIFFUSION.network(config.get_model(_outside(model) | state, "", device=CPU))


def _is_reshaped(found: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether a tool has dropped dimensions of size 1, as of Z-Image's pad tokens, or joined those past the fourth."""
    is_joined = len(shape) > 4 and found == (math.prod(shape[:-3]), *shape[-3:])
    return is_joined or [side for side in found if side != 1] == [side for side in shape if side != 1]


def _fit_shapes(
    model: ModelFile, layers: dict[str, Stored], tensors: dict[str, Tensor], places: Mapping[str, Place]
) -> None:
    """Give each tensor the shape of its place, or refuse it. `places` go by the names in the file."""
    is_native, is_gguf = layers is model.layers, isinstance(model.file, GgufFile)
    for name, (shape, _) in places.items():
        layer = None if name in tensors else layers[name.removesuffix(".weight")]
        found = tuple(tensors[name].shape) if layer is None else layer.shape
        if found == shape:
            continue
        if _is_reshaped(found, shape) and (layer is None or (is_native and is_gguf)):
            if is_native:
                model.reshape(name, shape)
            if layer is None:
                tensors[name] = tensors[name].reshape(shape)
        elif layer is not None and len(shape) == 2:
            check_fit(layer, (shape[0], shape[1]))
        else:
            raise _misshapen(model.file, name, found, shape)


def _outline(model: ModelFile) -> Outline:
    config, layers, tensors = _detect(model)
    state = _stand_ins(layers, tensors)
    weight_dtype, compute_dtype = _dtypes(config, model.file, layers, comfy.utils.calculate_parameters(state))
    config.quant_config = {"mixed_ops": True}
    config.set_inference_dtype(weight_dtype, compute_dtype)
    device = comfy.model_management.get_torch_device()
    operations = comfy.ops.pick_operations(weight_dtype, compute_dtype, device, model_config=config)
    config.custom_operations = _noting_dtypes(operations)
    skeleton: Any = _skeleton(config, model, state)
    gaps = check_complete(model, config, state, skeleton, partial(_skeleton, config, model, state))

    by_id = {id(tensor): key for key, tensor in config.process_unet_state_dict(dict(state)).items()}
    renamed = {name: by_id[id(tensor)] for name, tensor in state.items() if id(tensor) in by_id}
    places = places_in(skeleton)
    _fit_shapes(model, layers, tensors, {name: places[key] for name, key in renamed.items() if key in places})
    linears = {
        name: (module.out_features, module.in_features)
        for name, module in skeleton.named_modules()
        if type(module) is config.custom_operations.Linear  # a subclass has a `forward` to keep
    }
    modules = {name: renamed.get(f"{name}.weight", "").removesuffix(".weight") for name in layers}
    modules = {name: module for name, module in modules.items() if module in linears}
    whole = {module: linears[module] for module in modules.values()}
    in_float32 = {name for name in whole if skeleton.get_submodule(name).asked_dtype == torch.float32 != compute_dtype}
    return Outline(layers, tensors, modules, whole, in_float32, weight_dtype, compute_dtype, operations, gaps)


def outline(model: ModelFile) -> Outline:
    """Build the model without its weights, and refuse a file that would not fill it."""
    with naming_the_file(model.file.path):
        return _outline(model)
