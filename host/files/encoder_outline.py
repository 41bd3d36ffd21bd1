"""What ComfyUI will make of a text encoder's file, found before its weights are read.

ComfyUI builds the encoder on the meta device, from tensors without data. Which of them each module then takes says
where the file's layers go, however ComfyUI renames them.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import comfy.sd
import folder_paths
import torch
from torch import Tensor, nn

from ...checkpoint.model import ModelFile
from ...checkpoint.reader import CPU
from ...checkpoint.stored import Stored
from ...errors import quoted
from ..model.linear import COMPUTE_DTYPES, is_stock_linear
from .fit import modules_around, say_unused
from .markers import other_readings, surroundings
from .outline import OctavoUnknownModelError, check_fit

META = torch.device("meta")
_TRAINED_BUFFERS = {"layer_scalar"}  # Gemma 4's. Encoders compute their other buffers.
_OF_ANOTHER_TASK = ("decoder.", "lm_head.", "model.lm_head.")  # in the published files of many encoders


@dataclass
class EncoderOutline:
    """Modules and parameters go by their path under the patcher's model, and layers by their name in the file."""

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
    """A float weight without data. ComfyUI picks the encoder's dtype from a norm's."""
    dtype = layer.file.entries[f"{layer.key}.weight"].dtype if layer.plain else torch.bfloat16
    return torch.empty(layer.shape, dtype=dtype, device=META)


def _parts(module: nn.Module) -> set[str]:
    """The names of a module's own parameters. A mixed-precision Linear has no weight until it is given one."""
    parts = {name for name, _ in module.named_parameters(recurse=False)}
    parts |= {name for name, _ in module.named_buffers(recurse=False)} & _TRAINED_BUFFERS
    return parts | {"weight"} if is_stock_linear(module) else parts


def parameter_names(model: nn.Module) -> set[str]:
    """All that a model has to be given."""
    return {f"{name}.{part}".lstrip(".") for name, module in model.named_modules() for part in _parts(module)}


def _tensors_taken(skeleton: Any, state: dict[str, Any]) -> dict[str, Tensor]:
    """Load the state dict into an encoder that will be thrown away, and note what each parameter is offered."""
    taken = {}

    def noting(name: str, module: nn.Module) -> Callable[..., None]:
        load = module._load_from_state_dict

        def note_and_load(offered: dict[str, Any], prefix: str, *args: Any) -> None:
            for part in _parts(module):
                if prefix + part in offered:
                    taken[f"{name}.{part}".lstrip(".")] = offered[prefix + part]
            load(offered, prefix, *args)

        return note_and_load

    for name, module in skeleton.cond_stage_model.named_modules():
        module._load_from_state_dict = noting(name, module)
    skeleton.load_sd(state)
    return taken


def _skeleton(state: dict[str, Any], clip_type: str) -> tuple[nn.Module, dict[str, Tensor]]:
    """The encoder without data, and the tensor that each of its parameters takes."""
    states = [dict(state)]
    devices = {"initial_device": META, "load_device": CPU, "offload_device": CPU}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*to a meta parameter")
        skeleton = build_encoder(states, clip_type, devices, disable_dynamic=True)
        # ComfyUI leaves the renamed keys in the list, without any that an encoder removed as it loaded them.
        return skeleton.cond_stage_model, _tensors_taken(skeleton, state | states[0])


def _note_modules(outline: EncoderOutline, skeleton: nn.Module) -> None:
    outline.missing = parameter_names(skeleton) - outline.filled
    for name, module in skeleton.named_modules():
        if f"{name}.weight" not in outline.filled:
            continue
        if is_stock_linear(module):
            outline.linears[name] = (module.out_features, module.in_features)
        elif isinstance(module, nn.Embedding):
            outline.embeddings.add(name)
        if module.weight.dtype in COMPUTE_DTYPES:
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


def outline_encoder(model: ModelFile, tensors: Mapping[str, Any], clip_type: str) -> EncoderOutline:
    """`tensors` is all that the file holds beside its layers: biases, a tokenizer and the like."""
    weights = {name: stand_in(layer) for name, layer in model.layers.items()}
    state = {**tensors, **{f"{name}.weight": weight for name, weight in weights.items()}}
    skeleton, taken = _skeleton(state, clip_type)
    outline = EncoderOutline(filled=set(taken))
    _note_modules(outline, skeleton)
    if not outline.linears:
        raise OctavoUnknownModelError(
            f"ComfyUI finds no text encoder that it knows in {quoted(model.file.path)}. "
            "Check the file and the type, and that ComfyUI is up to date."
        )

    layer_names = {id(weight): name for name, weight in weights.items()}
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
        outline.unused = {name for name, weight in weights.items() if id(weight) not in uses}
        _check_unused(model, state, outline)
    return outline
