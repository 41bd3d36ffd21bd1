"""A second model over the same weights: a copy of the module tree without its load state, and a patcher for it."""

import copy
import uuid
from collections.abc import Callable, Collection
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.ops
from comfy.patcher_extension import WrappersMP
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ...errors import quoted, warn_once
from ...fusion.trace.shadow import is_own_method
from .. import compat
from ..protocols import Patcher
from . import gguf_extension
from .linear import COMPUTE_DTYPES, OctavoLinear, compute_dtype, is_quantized, is_stock_linear
from .parent_guard import guard_against, hooks_on
from .rebinding import Rebinder
from .refusals import keep_refusals

_PATCHES = (
    *("model_options", "object_patches", "weight_wrapper_patches"),
    *("wrappers", "callbacks", "injections", "attachments"),
)
"""The attributes of a patcher in which other nodes' code can be."""


def unload(patcher: Patcher) -> None:
    """Bring a model's weights back to their unpatched, offloaded state."""
    compat.restore_buffers(patcher)
    comfy.model_management.unload_model_and_clones(patcher, unload_additional_models=False, all_devices=True)
    if patcher.load_device.type == "cpu":  # beside a GPU, it is not among "all devices"
        loaded, ours = comfy.model_management.current_loaded_models, patcher.clone_base_uuid
        others = [each for each in loaded if each.model is None or each.model.clone_base_uuid != ours]
        comfy.model_management.free_memory(1e30, patcher.load_device, others)
    patcher.detach()


def foreign_weights(patcher: Patcher, is_readable: Callable[[Tensor], bool] = lambda tensor: False) -> str | None:
    """Words for a model's weights if they are of another extension's tensor class, as ComfyUI-GGUF's are.

    Such a tensor holds packed bytes and its own patches, so it cannot be shared with a second model. Those that the
    caller can read do not count.
    """
    for name, parameter in patcher.model.named_parameters():
        if type(parameter) not in (nn.Parameter, Tensor, QuantizedTensor) and not is_readable(parameter):
            kind = " of ".join(filter(None, (type(parameter).__name__, gguf_extension.type_name(parameter))))
            return f"another extension's loader holds its weights ({quoted(name)} is a {kind})"
    return None


def _own_containers(value: Any, rebind: Callable[[Any], Any]) -> Any:
    """A module's attribute for its copy, which must share no list or dict with it."""
    if type(value) in (list, set, tuple):
        return type(value)(_own_containers(item, rebind) for item in value)
    if isinstance(value, dict):
        duplicate = copy.copy(value)
        duplicate.update({key: _own_containers(item, rebind) for key, item in value.items()})
        return duplicate
    return rebind(value)


def _class_of_copy(module: nn.Module) -> type:
    """ComfyUI builds a quantized file's float layers from its mixed-precision Linear, which cannot take a hook."""
    mixed_float = is_stock_linear(module) and compat.is_mixed_precision(module) and not is_quantized(module)
    return comfy.ops.manual_cast.Linear if mixed_float else gguf_extension.stock_class(module) or type(module)


def hooks_in_the_way(parent: Patcher, replaced: Collection[str]) -> str | None:
    """Why an unloaded parent cannot have these layers replaced, if a node has hooked the model and not its patcher.

    A hook on a Linear may rely on that layer's class and tensors. `parent_guard` does not watch a text encoder, so
    there a hook on any module counts.
    """
    for name in sorted({name for name, _ in hooks_on(parent.model)}):
        module = parent.model.get_submodule(name)
        is_remade = name in replaced or isinstance(module, OctavoLinear) or _class_of_copy(module) is not type(module)
        if is_remade or parent.is_clip:
            return f"another node has hooked {quoted(name)} in the loaded model. Put Octavo's node before that one"
    return None


def _state_of_copy(module: nn.Module) -> dict[str, Any]:
    """The attributes that a module's copy takes. An object patch that was taken off leaves the class's own method."""
    left = {name for name in compat.FORWARDS if is_own_method(module, name)}
    left.add("octavo_adapters")  # they hold the original's layers
    kept = (name for name in vars(module) if name not in left and not compat.is_load_state(module, name))
    return {name: vars(module)[name] for name in kept}


def _copy_tree(root: nn.Module, replacements: dict[str, nn.Module]) -> dict[int, Any]:
    """The copy of each module, by the id of the original.

    The copies of any hooks' objects are there too, because their nodes' other patches may share those.
    """
    modules: dict[int, Any] = {}
    parameters: dict[int, Any] = {}
    plain = []
    for name, module in root.named_modules():
        if name in replacements:
            modules[id(module)] = replacements[name]
        elif isinstance(module, OctavoLinear):
            modules[id(module)] = OctavoLinear(module.layer(), module.bias, module.weight.dtype)
        else:
            modules[id(module)] = object.__new__(_class_of_copy(module))
            for part in module.parameters(recurse=False):
                values = gguf_extension.readable(part, compute_dtype(root, module))
                parameters[id(part)] = nn.Parameter(values, False)
            plain.append(module)
            continue
        keep_refusals(module, modules[id(module)])
        if (dtype := compat.declared_dtype(module, "bias")) in COMPUTE_DTYPES:
            compat.declare_dtype(modules[id(module)], "bias", dtype)
    groups = compat.unjoined_groups(root.modules(), Rebinder(modules))
    rebind = Rebinder(modules | parameters | groups)
    for module in plain:
        vars(modules[id(module)]).update(_own_containers(_state_of_copy(module), rebind))
    return rebind.copies() if hooks_on(root) else modules


def _make_writable(model: nn.Module) -> None:
    """Without dynamic VRAM, ComfyUI's hooks write to float weights in place."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not isinstance(parameter, QuantizedTensor) and compat.is_read_only(parameter):
                setattr(module, name, nn.Parameter(parameter.clone(), False))


def _cast_file_dtypes(model: nn.Module) -> None:
    """Dynamic VRAM leaves weights in the file's dtype, and casts them as it streams them. Without it, nothing would."""
    for module in filter(compat.is_managed, model.modules()):
        parameters = module.named_parameters(recurse=False)
        if any(compat.declared_dtype(module, name) not in (None, part.dtype) for name, part in parameters):
            compat.cast_at_each_call(module)


def _carry_compilation(child: Patcher) -> None:
    """TorchCompileModel's wrapper holds the parent's modules, compiled, and would run those."""
    if child.get_wrappers(WrappersMP.APPLY_MODEL, "torch.compile"):
        from comfy_api.torch_helpers.torch_compile import TORCH_COMPILE_KWARGS, set_torch_compile_wrapper

        set_torch_compile_wrapper(child, **child.model_options[TORCH_COMPILE_KWARGS])


def _clone_onto(parent: Patcher, override: Any, disable_dynamic: bool = False) -> Patcher:
    """ComfyUI-GGUF's patcher serves only its own tensors, and its `clone` takes no other model."""
    if not gguf_extension.is_its_patcher(parent):
        return parent.clone(disable_dynamic=disable_dynamic, model_override=override)
    theirs = comfy.model_patcher.ModelPatcher.clone(parent, model_override=override)
    stock = comfy.model_patcher.CoreModelPatcher(override[0], parent.load_device, parent.offload_device)
    vars(stock).update(vars(theirs))
    return stock


def copy_model(
    parent: Patcher, replacements: dict[str, nn.Module], disable_dynamic: bool = False
) -> tuple[Patcher, dict[int, Any]]:
    """A patcher without patches, for a copy of the parent's model with some modules replaced, and each module's copy
    by the id of the original. The parent must be unloaded.
    """
    copies = _copy_tree(parent.model, replacements)
    no_backups: tuple = ({}, {}, {}, set())  # of weights, buffers and objects; and no pinned weights
    bare = _clone_onto(parent, (copies[id(parent.model)], no_backups), disable_dynamic)
    if not bare.is_dynamic():
        _make_writable(bare.model)
        _cast_file_dtypes(bare.model)
    for name in (*_PATCHES, "patches", "additional_models", "hook_patches", "hook_backup", "cached_hook_patches"):
        setattr(bare, name, {})
    bare.model_options["transformer_options"] = {}
    vars(bare).update(hook_patches_backup=None, current_hooks=None, forced_hooks=None)
    bare.size, bare.parent, bare.is_injected = 0, None, False
    bare.patches_uuid, bare.clone_base_uuid = uuid.uuid4(), uuid.uuid4()
    return bare, copies


def with_patches_of(parent: Patcher, bare: Patcher, copies: dict[int, Any]) -> Patcher:
    """A clone of what `copy_model` returned, with all that other nodes have done to the parent."""

    def onto_the_copy(patcher: Patcher) -> Patcher:
        clone = _clone_onto(patcher, bare.get_clone_model_override())
        clone.size, clone.parent, clone.is_injected = bare.size, bare, False
        clone.hook_backup, clone.cached_hook_patches = bare.hook_backup, {}
        clone.clone_base_uuid = bare.clone_base_uuid
        return clone

    child, rebind = onto_the_copy(parent), Rebinder(copies, onto_the_copy)
    if child.get_additional_models_with_key("multigpu"):
        child.remove_additional_models("multigpu")
        warn_once("the model's copies on other GPUs were dropped. Put the multi-GPU node after ours.")
    _carry_compilation(child)
    for name in _PATCHES:
        setattr(child, name, rebind(getattr(child, name)))
    if rebind.met_other_code or hooks_on(parent.model):
        guard_against(parent.model, child)
    return child
