"""Saving a diffusion model a layer at a time, with its LoRAs baked in."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import comfy.model_base
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ...checkpoint.model import is_parameter, stamped
from ...checkpoint.writer import write_file
from ...errors import OctavoError, collect_warnings, log, quoted, warn_once
from ...quant.formats import Int8
from ...quant.plan import Choice
from ...quant.recipe import CALIBRATED
from ...units import byte_size, counted
from .. import compat
from ..lora.merging import check_finite
from ..model.copying import foreign_weights, unload
from ..model.folded import warn_if_folded
from ..model.patcher import baked_layer
from ..model.state import ModelState, layers_of, source_metadata, state_of
from ..protocols import Patcher
from ..targets import DIFFUSION, short_name
from ..ui.progress import tracked
from .file_names import next_free_path
from .stock_form import stock_form_of, stock_layer


def _markers(model: Any) -> dict[str, Tensor]:
    """The keys from which ComfyUI learns what an SDXL model predicts."""
    kinds, sampling = comfy.model_base.ModelType, model.model_config.sampling_settings
    if not isinstance(model, comfy.model_base.SDXL):
        return {}
    if model.model_type is kinds.V_PREDICTION:
        return {key: torch.tensor([]) for key in ("v_pred", *(["ztsnr"] if sampling.get("zsnr") else []))}
    if model.model_type is kinds.V_PREDICTION_EDM:
        return {
            f"edm_vpred.{key}": torch.tensor(sampling[key]) for key in ("sigma_max", "sigma_min") if key in sampling
        }
    if model.model_type is kinds.EDM:
        return {"edm_mean": model.latent_format.latents_mean, "edm_std": model.latent_format.latents_std}
    return {}


def _patched(patcher: Patcher, key: str) -> dict[str, Tensor]:
    """The tensors of a weight that is not ours, with its patches on."""
    weight = patcher.patch_weight_to_device(key, patcher.load_device, return_weight=True)
    return weight.state_dict(key) if isinstance(weight, QuantizedTensor) else {key: weight}


def _applied_patches(patcher: Patcher) -> set[str]:
    """The keys whose patches ComfyUI applies when it samples.

    It passes over buffers, and the parameters of a module that has child layers, such as Wan's `modulation`.
    """
    return compat.loaded_keys(patcher) & patcher.patches.keys()


def _tensors(patcher: Patcher, state: dict[str, Tensor], stock: bool) -> Iterator[tuple[str, Tensor]]:
    ours, patched = layers_of(patcher), _applied_patches(patcher)
    form = stock_form_of(patcher) if stock else None
    modules: dict[str, dict[str, Tensor]] = {}
    for key, tensor in state.items():
        modules.setdefault(key.rpartition(".")[0], {})[key] = tensor
    for name in tracked(modules):
        tensors = modules[name]
        if name in ours:
            tensors = {key: tensor for key, tensor in tensors.items() if key == f"{name}.bias"}
        for key in tensors.keys() & patched:
            tensors |= _patched(patcher, key)
        if name in ours:
            layer = stock_layer(patcher, name, form) if form else baked_layer(patcher, name, stock)
            tensors |= {f"{name}.{part}": tensor for part, tensor in layer.tensors().items()}
        for key, tensor in tensors.items():
            if is_parameter(key) or key in patched:
                check_finite(name, tensor)
            unreadable = tensor.dtype == getattr(torch, "float8_e8m0fnu", None)  # by stock's dynamic VRAM reader
            yield key, tensor.view(torch.uint8) if unreadable else tensor


def _replaced_modules(patcher: Patcher) -> dict[str, nn.Module]:
    """The modules that object patches put into the network, without torch.compile's wrapping."""
    objects = ((key, getattr(value, "_orig_mod", value)) for key, value in patcher.object_patches.items())
    return {key: value for key, value in objects if key.startswith(DIFFUSION.prefix) and isinstance(value, nn.Module)}


def _settings(patcher: Patcher) -> dict[str, nn.Module]:
    return {key: module for key, module in _replaced_modules(patcher).items() if compat.is_setting(module)}


def _check_saveable(patcher: Patcher) -> None:
    """Refuse a model that a file of its diffusion model's tensors would not bring back."""
    if why := foreign_weights(patcher):
        raise OctavoError(f"The model cannot be saved, because {why}. Open its file with Octavo's loader instead.")
    own = {*patcher.model.modules(), *_settings(patcher).values()}
    modules = [key for key, module in _replaced_modules(patcher).items() if module not in own]
    if unsaved := [*patcher.injections, *patcher.weight_wrapper_patches, *modules]:
        raise OctavoError(
            f"The model has a patch that a file cannot hold ({quoted(unsaved[0])}). "
            "Load LoRAs with the ordinary LoRA loader, or save the model from before that node."
        )
    if outside := [name for name, _ in patcher.model.named_parameters() if not name.startswith(DIFFUSION.prefix)]:
        raise OctavoError(
            f"The model has weights outside its diffusion model ({quoted(outside[0])}), which only a whole checkpoint "
            "holds. Use ComfyUI's Save Checkpoint node."
        )


@collect_warnings()
def save_model(patcher: Patcher, filename_prefix: str, stock: bool = True) -> Path:
    """Write a new file. Unless `stock`, it may hold layers that only Octavo reads, and that stock ComfyUI refuses."""
    _check_saveable(patcher)
    path = next_free_path(filename_prefix)
    if patcher.patches:
        warn_if_folded(patcher)
    unload(patcher)
    state, markers = DIFFUSION.network(patcher.model).state_dict(prefix=DIFFUSION.prefix), _markers(patcher.model)
    for name, setting in _settings(patcher).items():
        state |= setting.state_dict(prefix=f"{name}.")
    # ComfyUI's Load Diffusion Model drops whatever is outside the prefix, so a model with markers goes without one.
    prefix = "" if markers else next(iter(patcher.model.model_config.process_unet_state_dict_for_saving({"": None})))
    layers = {short_name(name): module.layer() for name, module in layers_of(patcher).items()}
    widened = {name for name, layer in layers.items() if layer.weight.format.is_read_only}
    made = {
        name: Choice(Int8.rotated(weight.shape[1]) if name in widened else weight.format, weight_only)
        for name, (weight, weight_only) in layers.items()
    }

    def tensors() -> Iterator[tuple[str, Tensor]]:
        yield from markers.items()
        yield from ((prefix + short_name(key), t) for key, t in _tensors(patcher, state, stock))

    parts = (f"{name}.{part}" for name, layer in layers.items() for part in layer.tensors())
    names = [*markers, *(prefix + key for key in (*state, *parts))]
    marks = {CALIBRATED: "true"} if (state_of(patcher) or ModelState()).is_calibrated else {}
    write_file(path, names, tensors(), stamped(source_metadata(patcher) | marks, made))
    if widened:
        formats = " and ".join(sorted({layers[name].weight.format.precision for name in widened}))
        warn_once(f"{counted(len(widened), 'layer')} of {formats} went into the file as the int8 that they run in.")
    changed = sum(not layer.weight.stock for name, layer in layers.items() if name not in widened)
    if stock and changed and not stock_form_of(patcher):
        warn_once(f"{counted(changed, 'layer')} got rounded again for stock ComfyUI. readable_by=octavo keeps them.")
    log.info("Octavo: saved %s, %s.", quoted(path), byte_size(path.stat().st_size))
    return path
