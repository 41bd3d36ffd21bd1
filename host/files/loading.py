"""Loading a file as a quantized model, one layer at a time."""

from contextlib import closing
from functools import partial
from typing import Any

import comfy.model_management
import comfy.quant_ops
import comfy.sd
import comfy.utils
import folder_paths
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ...checkpoint.layer_metadata import E4M3_NAME, HEADER_METADATA, INT8_NAME, METADATA_PART, metadata_tensor
from ...checkpoint.model import ModelFile
from ...checkpoint.overlap import in_order
from ...checkpoint.pipeline import Action, LayerJob, plan_steps
from ...checkpoint.stored import read_again
from ...errors import collect_warnings, quoted, warn_once
from ...quant.formats import Weight
from ...quant.plan import Options
from ...quant.recipe import Recipe
from .. import compat
from ..model.linear import Layer
from ..model.quantize import make_room
from ..model.state import DIFFUSION_MODEL, ModelState
from ..model.swap import fill_placeholders
from ..ui.progress import tracked
from .checkpoint_gaps import close_encoder_gaps, close_vae_gaps
from .mapping import mapping
from .model_gaps import close_model_gaps
from .outline import Outline, naming_the_file, outline

_BYTES_AHEAD = 1 << 30  # of the source, in layers that are being read or quantized at once


def _placeholder(weight: Weight) -> dict[str, Tensor]:
    """Tensors for the Linear that ComfyUI builds, which holds the place until ours is swapped in. They take no memory.

    Model detection reads their shapes, so a packed weight is stood in for by one of the full width.
    """
    if weight.format.is_packed:
        tensors = {"weight": torch.zeros((), dtype=torch.int8).expand(weight.shape), "weight_scale": torch.ones(())}
        return {**tensors, METADATA_PART: metadata_tensor({"format": INT8_NAME})}
    metadata = weight.format.metadata()
    if metadata["format"] not in comfy.quant_ops.QUANT_ALGOS:
        metadata = {"format": INT8_NAME if weight.codes.dtype == torch.int8 else E4M3_NAME}
    return {**weight.format.tensors(weight), METADATA_PART: metadata_tensor(metadata)}


class _Load:
    """The quantized layers of a file, and a state dict from which ComfyUI builds the model around them."""

    def __init__(self, path: str, options: Options, recipe: Recipe | None, whole: bool = False) -> None:
        """With `whole`, what the file holds outside the diffusion model is read too."""
        self.model = ModelFile(path, comfy.quant_ops.QUANT_ALGOS.keys())
        self.outline: Outline = outline(self.model)
        self.model.say_repairs()
        if gaps := self.outline.gaps:
            warn_once(
                f"{quoted(self.model.file.path.name)} lacks {len(gaps)} of the model's tensors, such as "
                f"{quoted(min(gaps))}. A run that uses that part will stop with an error."
            )
        modules = self.outline.modules
        # Plans and recipes go by the modules' names. A layer that is no Linear gets a name that none can have.
        names = {modules.get(name, f"/{name}"): name for name in self.outline.layers}
        stored = {module: self.outline.layers[name] for module, name in names.items()}
        steps = plan_steps(stored, self.outline.linears, options, recipe)
        device = comfy.model_management.get_torch_device()
        ahead = _BYTES_AHEAD if device.type == "cuda" else 0  # elsewhere it would only cost RAM
        make_room(self.outline.linears.values(), device, ahead)
        self.layers: dict[str, Layer] = {}
        self.state = dict(self.outline.tensors)
        jobs = [(step.working_bytes, partial(self._run, step, device)) for step in steps.values()]
        with mapping(self.model.file, steps.values()), closing(in_order(jobs, ahead)) as results:
            for module, result in zip(tracked(steps), results, strict=True):
                if isinstance(result, Weight):
                    self.layers[DIFFUSION_MODEL + module] = Layer(result, steps[module].weight_only)
                    result = _placeholder(result)
                self.state.update({f"{names[module]}.{part}": tensor for part, tensor in result.items()})
            self.others = {key: self.model.file.share(key) for key in tracked(self.model.others if whole else [])}
        self.steps = {DIFFUSION_MODEL + module: steps[module] for module in self.outline.linears}
        self.in_float32 = {
            f"{DIFFUSION_MODEL}{module}.{part}": self.state[f"{names[module]}.{part}"]
            for module in self.outline.in_float32
            for part in ("weight", "bias")
            if f"{names[module]}.{part}" in self.state and f"{names[module]}.{METADATA_PART}" not in self.state
        }
        self.is_quantized = any(key.endswith(f".{METADATA_PART}") for key in self.state)

    def _run(self, step: LayerJob, device: torch.device) -> Weight | dict[str, Tensor]:
        result = step.run(device, self.outline.compute_dtype)
        if isinstance(result, Weight) and step.action is Action.KEEP:
            return step.stored.for_device(result, device)
        return result

    @property
    def host_arguments(self) -> dict[str, Any]:
        options = {"dtype": self.outline.weight_dtype, "custom_operations": self.outline.operations}
        metadata = {key: value for key, value in self.model.file.metadata.items() if key != HEADER_METADATA}
        return {"model_options": options if self.is_quantized else {}, "metadata": metadata}

    def _restore_float32(self, parent: ModelPatcher) -> None:
        """In a quantized model ComfyUI casts every float Linear to the compute dtype, even MiniMax H3's heads."""
        for key, tensor in self.in_float32.items():
            name, _, part = key.rpartition(".")
            module = parent.model.get_submodule(name)
            setattr(module, part, nn.Parameter(tensor.to(getattr(module, part).device, torch.float32), False))
            compat.declare_dtype(module, part, torch.float32)

    def _swap_into(self, parent: ModelPatcher) -> ModelPatcher:
        if self.is_quantized:
            parent.model.manual_cast_dtype = parent.model.model_config.manual_cast_dtype = self.outline.compute_dtype
            self._restore_float32(parent)
        others = set(self.model.others)
        originals = {name: step.stored for name, step in self.steps.items() if not step.stored.rounded}
        state = ModelState(
            source=lambda name: read_again(originals.get(name)),
            metadata=self.host_arguments["metadata"],
            reasons={name: step.reason for name, step in self.steps.items() if name not in self.layers},
            source_bytes=sum(entry.nbytes for key, entry in self.model.file.entries.items() if key not in others),
        )
        patcher = fill_placeholders(parent, self.layers, state)
        close_model_gaps(patcher.model.diffusion_model, self.outline.gaps, self.model.file)
        return patcher

    def diffusion_model(self) -> ModelPatcher:
        state = self._take_state(f"model.{DIFFUSION_MODEL}")
        with naming_the_file(self.model):
            parent = comfy.sd.load_diffusion_model_state_dict(state, **self.host_arguments)
        return self._swap_into(parent)

    def checkpoint(self) -> tuple[ModelPatcher, Any, Any]:
        if not self.model.others:
            return self.diffusion_model(), None, comfy.sd.VAE(sd={})  # as stock: a VAE that says so if it is used
        state, self.others = self.others, {}
        outside = {key: torch.empty(tensor.shape, device="meta") for key, tensor in state.items()}
        state |= {
            f"{name}.{METADATA_PART}": metadata_tensor(metadata)
            for name, metadata in self.model.other_layer_metadata.items()
        }
        state |= self._take_state(self.model.host_prefix)
        embeddings = folder_paths.get_folder_paths("embeddings")
        with naming_the_file(self.model):
            parent, clip, vae, _ = comfy.sd.load_state_dict_guess_config(
                state, embedding_directory=embeddings, **self.host_arguments
            )
            if clip is not None:
                close_encoder_gaps(clip, parent.model.model_config, outside, self.model.file)
            if getattr(vae, "first_stage_model", None) is not None:
                close_vae_gaps(vae, parent.model.model_config, outside, self.model.file)
        for part, reload in ((clip, "load_checkpoint_clip_patcher"), (vae, "load_checkpoint_vae_patcher")):
            if getattr(part, "patcher", None) is not None and hasattr(comfy.sd, reload):  # for their deep clones
                part.patcher.cached_patcher_init = (getattr(comfy.sd, reload), (str(self.model.file.path), embeddings))
        return self._swap_into(parent), clip, vae

    def _take_state(self, prefix: str) -> dict[str, Tensor]:
        """Handed over, so that ComfyUI can free what it copies."""
        return {prefix + name: self.state.pop(name) for name in list(self.state)}


@collect_warnings()
def load_diffusion_model(path: str, options: Options, recipe: Recipe | None = None) -> ModelPatcher:
    """The diffusion model of any safetensors or GGUF file."""
    return _Load(path, options, recipe).diffusion_model()


@collect_warnings()
def load_checkpoint(path: str, options: Options, recipe: Recipe | None = None) -> tuple[ModelPatcher, Any, Any]:
    """The model, text encoder and VAE of an all-in-one file. Only the model is quantized."""
    return _Load(path, options, recipe, whole=True).checkpoint()
