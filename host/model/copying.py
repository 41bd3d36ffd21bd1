"""A second model over the same weights: a copy of the module tree without its load state, and a patcher for it."""

import copy
import uuid
from collections.abc import Callable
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
from .parent_guard import guard_against
from .rebinding import Rebinder

_PATCHES = (
    *("model_options", "object_patches", "weight_wrapper_patches"),
    *("wrappers", "callbacks", "injections", "attachments"),
)
"""The attributes of a patcher in which other nodes' code can be."""


def unload(patcher: Patcher) -> None:
    """Bring a model's weights back to their unpatched, offloaded state."""
    compat.restore_buffers(patcher)
    comfy.model_management.unload_model_and_clones(patcher, unload_additional_models=False, all_devices=True)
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


def _hooks_of(old: nn.Module, new: nn.Module) -> dict[str, Any]:
    """What the layer that replaces a Linear must take from it, if another node has hooked it or replaced a method.

    That includes any attribute that the new layer lacks, since the other node may keep its settings there.
    """
    replaced = {name: vars(old)[name] for name in compat.FORWARDS if not is_own_method(old, name)}
    if not (replaced or old._forward_hooks or old._forward_pre_hooks):
        return {}
    state = {key: value for key, value in vars(old).items() if not compat.is_load_state(old, key)}
    hooks = {key: value for key, value in state.items() if key.startswith(("_forward_hooks", "_forward_pre_hooks"))}
    settings = {key: state[key] for key in state if not (hasattr(new, key) or key.endswith(compat.DECLARED_DTYPE))}
    return replaced | hooks | settings


def _copy_tree(root: nn.Module, replacements: dict[str, nn.Module]) -> dict[int, Any]:
    """The copy of each module, by the id of the original."""
    modules: dict[int, Any] = {}
    parameters: dict[int, Any] = {}
    attributes: dict[int, dict[str, Any]] = {}  # that each copy takes from its original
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
            kept = {key: value for key, value in vars(module).items() if not compat.is_load_state(module, key)}
            kept.pop("octavo_adapters", None)  # they hold the original's layers
            attributes[id(module)] = kept
            continue
        attributes[id(module)] = _hooks_of(module, modules[id(module)])
        if (dtype := compat.declared_dtype(module, "bias")) in COMPUTE_DTYPES:
            compat.declare_dtype(modules[id(module)], "bias", dtype)
    groups = compat.unjoined_groups(root.modules(), Rebinder(modules))
    rebind = Rebinder(modules | parameters | groups)
    for original, kept in attributes.items():
        vars(modules[original]).update(_own_containers(kept, rebind))
    return modules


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
    if rebind.met_other_code:
        guard_against(parent.model, child)
    return child
