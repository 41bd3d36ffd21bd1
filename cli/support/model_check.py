"""Checking a file against the model that ComfyUI builds for it, where a ComfyUI can be found."""

import logging

from ...checkpoint.kinds import is_recognized
from ...checkpoint.model import ModelFile
from ...errors import OctavoError, first_line, quoted, warn_once
from ...host.locate import start_comfyui


def check_with_comfyui(model: ModelFile) -> None:
    """Refuse a diffusion model or a large text encoder that the loaders would refuse."""
    if model.float_only or not is_recognized(model.file.entries):
        return
    root = logging.getLogger()
    level = root.level
    root.setLevel(logging.CRITICAL)  # ComfyUI's own remarks, on starting and on each model that is tried
    try:
        _check(model)
    finally:
        root.setLevel(level)


def _check(model: ModelFile) -> None:
    try:
        start_comfyui()
        from ...host.files.checking import check_model
    except Exception as error:  # this Python need not be ComfyUI's own
        why = str(error) if isinstance(error, OctavoError) else f"ComfyUI does not start here ({first_line(error)})."
        warn_once(f"nothing checked that {quoted(model.file.path.name)} has all of its model's tensors. {why}")
        return
    check_model(model)
