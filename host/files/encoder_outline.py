"""What ComfyUI will make of a text encoder's files, found before their weights are read.

ComfyUI builds the encoder on the meta device, from tensors without data. Which of them each module then takes says
where the file's layers go, however ComfyUI renames them.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import comfy.sd
import folder_paths
import torch
from torch import Tensor, nn

from ...checkpoint.model import ModelFile
from ...checkpoint.reader import CPU
from ...checkpoint.stored import Stored
from ...errors import OctavoError, quoted
from ..model.linear import COMPUTE_DTYPES, is_stock_linear
from ..targets import DIFFUSION
from .fit import modules_around, say_unused
from .markers import other_readings, surroundings
from .outline import OctavoUnknownModelError, check_fit

META = torch.device("meta")
_TRAINED_BUFFERS = {"layer_scalar"}  # Gemma 4's. Encoders compute their other buffers.
_OF_ANOTHER_TASK = ("decoder.", "lm_head.", "model.lm_head.", f"model.{DIFFUSION.prefix}")  # in many published files


class EncoderFile(NamedTuple):
    """An open file."""

    model: ModelFile
    tensors: dict[str, Any]  # all that it holds beside its layers: biases, a tokenizer and the like


@dataclass
class EncoderOutline:
    """Of one file. Modules and parameters go by their path under the patcher's model, and layers as in the file."""

    modules: dict[str, str] = field(default_factory=dict)  # for each layer that is one module's weight, that module
    linears: dict[str, tuple[int, int]] = field(default_factory=dict)  # those that the file has a weight for
    embeddings: set[str] = field(default_factory=set)
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # by module, if its weight is 16 or 32 bits
    unused: set[str] = field(default_factory=set)  # layers that nothing takes, such as a decoder's
    filled: set[str] = field(default_factory=set)  # the parameters that the file has
    missing: set[str] = field(default_factory=set)  # and those that it lacks


def type_arguments(clip_type: str) -> dict[str, Any]:
    """The arguments that ComfyUI's Load CLIP passes on for a type."""
    return {
        "embedding_directory": folder_paths.get_folder_paths("embeddings"),
        "clip_type": getattr(comfy.sd.CLIPType, clip_type.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION),
    }


def build_encoder(states: list[dict[str, Any]], clip_type: str, options: Mapping[str, Any], **arguments: Any) -> Any:
    """ComfyUI's CLIP, with Linears that allocate nothing and heed quantization metadata, whatever the family."""
    options = {**options, "quantization_metadata": {"mixed_ops": True}}
    return comfy.sd.load_text_encoder_state_dicts(
        states, model_options=options, **type_arguments(clip_type), **arguments
    )


def stand_in(layer: Stored) -> Tensor:
    """A float weight without the file's data. ComfyUI picks the encoder's dtype from a norm's."""
    dtype = layer.file.entries[f"{layer.key}.weight"].dtype if layer.plain else torch.bfloat16
    if len(layer.shape) < 2:  # ComfyUI builds a norm of Gemma 3's vision tower on the CPU, whatever it is told
        return torch.zeros(layer.shape, dtype=dtype)
    return torch.empty(layer.shape, dtype=dtype, device=META)


def _parts(module: nn.Module) -> set[str]:
    """The names of a module's own parameters. A mixed-precision Linear has no weight until it is given one."""
    parts = {name for name, _ in module.named_parameters(recurse=False)}
    parts |= {name for name, _ in module.named_buffers(recurse=False)} & _TRAINED_BUFFERS
    return parts | {"weight"} if is_stock_linear(module) else parts


def parameter_names(model: nn.Module) -> set[str]:
    """All that a model has to be given."""
    return {f"{name}.{part}".lstrip(".") for name, module in model.named_modules() for part in _parts(module)}


class _Children(dict[str, Any]):
    """A module's children, which tell of each new one. LTX-2's encoder makes its connectors as it loads them."""

    def __init__(self, module: nn.Module, on_new: Callable[[str, nn.Module], None]) -> None:
        super().__init__(module._modules)
        self._on_new = on_new

    def __setitem__(self, name: str, child: Any) -> None:
        if child is not None:
            self._on_new(name, child)
        super().__setitem__(name, child)


def _tensors_taken(skeleton: Any, states: list[dict[str, Any]]) -> list[dict[str, Tensor]]:
    """Load each state dict into an encoder that will be thrown away, and note what it offers each parameter."""
    taken: list[dict[str, Tensor]] = []

    def noting(name: str, module: nn.Module) -> Callable[..., None]:
        load = module._load_from_state_dict

        def note_and_load(offered: dict[str, Any], prefix: str, *args: Any) -> None:
            for part in _parts(module):
                if prefix + part in offered:
                    taken[-1][f"{name}.{part}".lstrip(".")] = offered[prefix + part]
            load(offered, prefix, *args)

        return note_and_load

    def watch(path: str, root: Any) -> None:
        for name, module in root.named_modules(prefix=path):
            module._load_from_state_dict = noting(name, module)

    encoder = skeleton.cond_stage_model
    watch("", encoder)
    encoder._modules = _Children(encoder, watch)
    for state in states:
        taken.append({})
        skeleton.load_sd(state)
    return taken


def _skeleton(states: list[dict[str, Any]], clip_type: str) -> tuple[nn.Module, list[dict[str, Tensor]]]:
    """The encoder without data and, for each state dict, the tensor that each parameter takes from it."""
    renamed = [dict(state) for state in states]
    devices = {"initial_device": META, "load_device": CPU, "offload_device": CPU}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*to a meta parameter")
        skeleton = build_encoder(renamed, clip_type, devices, disable_dynamic=True)
        # ComfyUI leaves the renamed keys in the list, without any that an encoder removed as it loaded them.
        whole = [state | left for state, left in zip(states, renamed, strict=True)]
        return skeleton.cond_stage_model, _tensors_taken(skeleton, whole)


def _note_modules(outline: EncoderOutline, skeleton: nn.Module) -> None:
    for name, module in skeleton.named_modules():
        if f"{name}.weight" not in outline.filled:
            continue
        if is_stock_linear(module):
            outline.linears[name] = (module.out_features, module.in_features)
        elif isinstance(module, nn.Embedding):
            outline.embeddings.add(name)
        # A Linear loses its weight when ComfyUI loads a second file into the same encoder.
        if module.weight is not None and module.weight.dtype in COMPUTE_DTYPES:
            outline.dtypes[name] = module.weight.dtype


def _check_unused(model: ModelFile, state: dict[str, Any], outline: EncoderOutline) -> None:
    """Refuse a file in which a part goes unused for want of the tensor that ComfyUI knows it by. Warn of others."""
    unused, used = outline.unused, model.layers.keys() - outline.unused
    for marker, _ in other_readings(state, comfy.sd.detect_te_model):
        around, own = surroundings(marker), marker.removesuffix("weight")
        is_left_out = any(name.startswith(around) for name in unused) or f"{own}bias" in state
        if is_left_out and not any(name.startswith(around) for name in used):
            cause = "is missing, so ComfyUI would take the file for another text encoder, and ignore parts of it"
            raise model.file.error_for(marker, cause, "Get a complete file of the text encoder.")
    modules = modules_around(f"{name}.weight" for name in used)
    tables = {model.layers[name].shape for name, module in outline.modules.items() if module in outline.embeddings}
    lost = [name for name in unused if model.layers[name].shape not in tables]  # a tied table may be saved twice
    weights = [f"{name}.weight" for name in lost if not f"{name}.".startswith(_OF_ANOTHER_TASK)]
    say_unused(model.file, "a text encoder", weights, modules)


def _check_each_has_a_place(files: Sequence[EncoderFile], outlines: list[EncoderOutline], clip_type: str) -> None:
    """ComfyUI passes over a file that it has no place for, and leaves an encoder that it has no file for unset."""
    owners: dict[str, str] = {}
    for (model, _), outline in zip(files, outlines, strict=True):
        path = quoted(model.file.path)
        if not outline.linears:
            use = f" for type {quoted(clip_type)}" if len(files) > 1 else ""
            raise OctavoUnknownModelError(
                f"ComfyUI finds no text encoder that it knows{use} in {path}. "
                "Check the file and the type, and that ComfyUI is up to date."
            )
        if twice := owners.keys() & outline.linears.keys():
            raise OctavoError(
                f"ComfyUI takes both {owners[min(twice)]} and {path} for the encoder {quoted(_top(min(twice)))}. "
                f"Pick one file for each encoder of type {quoted(clip_type)}."
            )
        owners |= dict.fromkeys(outline.linears, path)


def _top(name: str) -> str:
    """Which of a CLIP's encoders a module or a parameter is in, such as clip_l."""
    return name.partition(".")[0]


def _note_missing(outlines: list[EncoderOutline], skeleton: nn.Module) -> None:
    """A parameter that no file has counts against the file of its encoder, or else the last."""
    owners = {_top(name): outline for outline in outlines for name in outline.filled}
    for name in parameter_names(skeleton).difference(*(outline.filled for outline in outlines)):
        owners.get(_top(name), outlines[-1]).missing.add(name)


def _note_layers(outline: EncoderOutline, model: ModelFile, state: dict[str, Any], taken: dict[str, Tensor]) -> None:
    """Find where the file's layers went, and which of them went nowhere."""
    layer_names = {id(state[f"{name}.weight"]): name for name in model.layers}
    uses = Counter(id(tensor) for tensor in taken.values())
    for parameter, tensor in taken.items():
        module, _, part = parameter.rpartition(".")
        if part == "weight" and not tensor.is_floating_point():
            raise model.file.error_for(module, "holds integer codes under a name that says nothing of their scales")
        if part == "weight" and id(tensor) in layer_names and uses[id(tensor)] == 1:
            outline.modules[layer_names[id(tensor)]] = module
    for name, module in outline.modules.items():
        if module in outline.linears:
            check_fit(model.layers[name], outline.linears[module])

    # A weight that ComfyUI computed may have been made from any layer.
    if not any(tensor.is_meta and id(tensor) not in layer_names for tensor in taken.values()):
        outline.unused = {name for weight, name in layer_names.items() if weight not in uses}
        _check_unused(model, state, outline)


def outline_encoder(files: Sequence[EncoderFile], clip_type: str) -> list[EncoderOutline]:
    """An outline for each of the files that ComfyUI makes one CLIP of."""
    states = [
        tensors | {f"{name}.weight": stand_in(layer) for name, layer in model.layers.items()}
        for model, tensors in files
    ]
    skeleton, all_taken = _skeleton(states, clip_type)
    outlines = [EncoderOutline(filled=set(taken)) for taken in all_taken]
    for outline in outlines:
        _note_modules(outline, skeleton)
    _check_each_has_a_place(files, outlines, clip_type)
    _note_missing(outlines, skeleton)
    for outline, (model, _), state, taken in zip(outlines, files, states, all_taken, strict=True):
        _note_layers(outline, model, state, taken)
    return outlines
