"""The parts of ComfyUI's objects that Octavo uses. ComfyUI has no type stubs, so these stand in for its classes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias
from uuid import UUID

import torch
from torch import Tensor

Conditioning: TypeAlias = list[list[Any]]
"""A prompt: pairs of an embedding and a dict of what goes with it."""

WeightPatch: TypeAlias = tuple[Any, ...]
"""One change to one weight: strength, adapter or difference, the weight's own strength, slice, and function."""


class Patcher(Protocol):
    """`comfy.model_patcher.ModelPatcher`, a node's MODEL: a torch module, and the changes to make when it loads."""

    model: Any  # a torch module, on which ComfyUI and Octavo keep attributes of their own
    load_device: torch.device
    offload_device: torch.device
    size: int  # in bytes; 0 until it is measured
    parent: Patcher | None
    clone_base_uuid: UUID  # shared by all clones of one model
    cached_patcher_init: tuple[Any, ...] | None  # a function and its arguments, which make the model afresh
    model_options: dict[str, Any]

    patches: dict[str, list[WeightPatch]]  # by the weight's name
    patches_uuid: UUID
    backup: dict[str, Any]  # the weights that patches have replaced
    weight_wrapper_patches: dict[str, Any]
    object_patches: dict[str, Any]
    hook_patches: dict[Any, Any]
    hook_backup: dict[str, Any]
    cached_hook_patches: dict[Any, Any]
    injections: dict[str, list[Any]]
    is_injected: bool
    is_clip: bool
    wrappers: dict[str, dict[str, list[Any]]]

    def clone(self, disable_dynamic: bool = False, model_override: Any = None) -> Patcher: ...
    def get_clone_model_override(self) -> Any: ...
    def detach(self) -> object: ...
    def is_dynamic(self) -> bool: ...
    def model_size(self) -> int: ...
    def model_patches_models(self) -> list[Patcher]: ...
    def get_model_object(self, name: str) -> Any: ...
    def patch_weight_to_device(self, key: str, device_to: torch.device, *, return_weight: bool) -> Tensor: ...

    def add_wrapper_with_key(self, wrapper_type: str, key: str, wrapper: Callable[..., Any]) -> None: ...
    def remove_wrappers_with_key(self, wrapper_type: str, key: str) -> None: ...
    def get_wrappers(self, wrapper_type: str, key: str) -> list[Any]: ...
    def add_callback_with_key(self, call_type: str, key: str, callback: Callable[..., None]) -> None: ...
    def remove_callbacks_with_key(self, call_type: str, key: str) -> None: ...
    def set_injections(self, key: str, injections: list[Any]) -> None: ...
    def remove_injections(self, key: str) -> None: ...
    def get_additional_models_with_key(self, key: str) -> list[Patcher]: ...
    def remove_additional_models(self, key: str) -> None: ...


class Clip(Protocol):
    """`comfy.sd.CLIP`, a node's CLIP: a text encoder with its tokenizer."""

    patcher: Patcher
    cond_stage_model: torch.nn.Module  # the same object as `patcher.model`

    def clone(self) -> Clip: ...


class Vae(Protocol):
    """`comfy.sd.VAE`, a node's VAE. Its methods load the model, and call its `decode` and `encode`."""

    patcher: Patcher
    first_stage_model: Any  # the same object as `patcher.model`; None if the file held no VAE
    device: torch.device
    vae_dtype: torch.dtype
    latent_dim: int  # 1 for sound and shapes, 2 for pictures, 3 for video
    process_output: Callable[[Tensor], Tensor]  # from the model's range to 0 to 1, in place

    def get_sd(self) -> dict[str, Tensor]: ...


class Executor(Protocol):
    """`comfy.patcher_extension.WrapperExecutor`, a wrapper's first argument. Calling it runs what is wrapped."""

    class_obj: Any  # whose method is wrapped

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
