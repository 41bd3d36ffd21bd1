"""Loading a file as a quantized model, one layer at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import comfy.model_management
import comfy.quant_ops
import comfy.sd
import folder_paths
import torch
from torch import Tensor, nn

from ...checkpoint.layer_metadata import HEADER_METADATA, METADATA_PART, metadata_tensor
from ...checkpoint.model import ModelFile
from ...errors import collect_warnings, quoted, warn_once
from ...quant.plan import Options
from ...quant.recipe import Recipe
from .. import compat
from ..protocols import Patcher
from ..targets import DIFFUSION
from ..ui.progress import tracked
from .checkpoint_gaps import close_encoder_gaps, close_vae_gaps
from .file_plan import FileLayers, FilePlan
from .mapping import mapping
from .model_gaps import close_model_gaps
from .outline import naming_the_file, outline


def _restore_float32(network: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """In a quantized model ComfyUI casts every float Linear to the compute dtype, even MiniMax H3's heads."""
    for key, tensor in tensors.items():
        name, _, part = key.rpartition(".")
        module = network.get_submodule(name)
        setattr(module, part, nn.Parameter(tensor.to(getattr(module, part).device, torch.float32), False))
        compat.declare_dtype(module, part, torch.float32)


def _build_alone(model: ModelFile, state: dict[str, Tensor], **arguments: Any) -> tuple[Patcher, Any, Any]:
    state = {f"model.{DIFFUSION.prefix}{name}": state.pop(name) for name in list(state)}
    return comfy.sd.load_diffusion_model_state_dict(state, **arguments), None, None


def _build_checkpoint(model: ModelFile, state: dict[str, Tensor], **arguments: Any) -> tuple[Patcher, Any, Any]:
    if not model.others:  # as stock: a VAE that says so if it is used
        return _build_alone(model, state, **arguments)[0], None, comfy.sd.VAE(sd={})
    whole = {key: model.file.share(key) for key in tracked(model.others)}
    outside = {key: torch.empty(tensor.shape, device="meta") for key, tensor in whole.items()}
    whole |= {f"{name}.{METADATA_PART}": metadata_tensor(each) for name, each in model.other_layer_metadata.items()}
    whole |= {model.host_prefix + name: state.pop(name) for name in list(state)}
    embeddings = folder_paths.get_folder_paths("embeddings")
    parent, clip, vae, _ = comfy.sd.load_state_dict_guess_config(whole, embedding_directory=embeddings, **arguments)
    if clip is not None:
        close_encoder_gaps(clip, parent.model.model_config, outside, model.file)
    if getattr(vae, "first_stage_model", None) is not None:
        close_vae_gaps(vae, parent.model.model_config, outside, model.file)
    for part, reload in ((clip, "load_checkpoint_clip_patcher"), (vae, "load_checkpoint_vae_patcher")):
        if getattr(part, "patcher", None) is not None and hasattr(comfy.sd, reload):  # for their deep clones
            part.patcher.cached_patcher_init = (getattr(comfy.sd, reload), (str(model.file.path), embeddings))
    return parent, clip, vae


@collect_warnings()
def _load(path: str, options: Options, recipe: Recipe | None, build: Callable[..., Any]) -> tuple[Patcher, Any, Any]:
    """`build` empties the state dict that it is given, so that ComfyUI can free what it copies."""
    model = ModelFile(path, comfy.quant_ops.QUANT_ALGOS.keys())
    found = outline(model)
    model.say_repairs()
    if found.gaps:
        warn_once(
            f"{quoted(model.file.path.name)} lacks {len(found.gaps)} of the model's tensors, such as "
            f"{quoted(min(found.gaps))}. A run that uses that part will stop with an error."
        )
    plan = FilePlan(DIFFUSION, [FileLayers(model.file, found.layers, found.modules, found.linears)], options, recipe)
    metadata = {key: value for key, value in model.file.metadata.items() if key != HEADER_METADATA}
    with mapping(model.file, plan.jobs.values()):
        device = comfy.model_management.get_torch_device()
        state = found.tensors | plan.state_dict(model.file, lambda _: found.compute_dtype, device)
        is_quantized = any(key.endswith(f".{METADATA_PART}") for key in state)
        in_float32 = {
            f"{module}.{part}": state[f"{plan.names[module]}.{part}"]
            for module in found.in_float32
            for part in ("weight", "bias")
            if f"{plan.names[module]}.{part}" in state and f"{plan.names[module]}.{METADATA_PART}" not in state
        }
        host_options = {"dtype": found.weight_dtype, "custom_operations": found.operations} if is_quantized else {}
        with naming_the_file(model.file.path):
            parent, clip, vae = build(model, state, model_options=host_options, metadata=dict(metadata))
        if is_quantized:
            parent.model.manual_cast_dtype = parent.model.model_config.manual_cast_dtype = found.compute_dtype
            _restore_float32(DIFFUSION.network(parent.model), in_float32)
        patcher = plan.install(parent, sum(model.file.entries[key].nbytes for key in model.others), metadata)
    close_model_gaps(DIFFUSION.network(patcher.model), found.gaps, model.file)
    return patcher, clip, vae


def load_diffusion_model(path: str, options: Options, recipe: Recipe | None = None) -> Patcher:
    """The diffusion model of any safetensors or GGUF file."""
    return _load(path, options, recipe, _build_alone)[0]


def load_checkpoint(path: str, options: Options, recipe: Recipe | None = None) -> tuple[Patcher, Any, Any]:
    """The model, text encoder and VAE of an all-in-one file. Only the model is quantized."""
    return _load(path, options, recipe, _build_checkpoint)
