"""The loaders' checks of a file against the model that ComfyUI builds for it, for the command line."""

from ...checkpoint.kinds import is_large_text_encoder
from ...checkpoint.model import ModelFile
from ...errors import OctavoError, quoted, warn_once
from .encoder_gaps import holes
from .encoder_loading import building
from .encoder_outline import EncoderOutline, outline_encoder
from .outline import UnknownModelError, outline

_TYPES = ("stable_diffusion", "wan", "hidream")  # the others build no other shapes from a single file


def _outline_as_any_type(model: ModelFile) -> EncoderOutline:
    """A file does not say which type of Load CLIP it is for, and some types build different encoders from it."""
    tensors = {name: model.read_tensor(name) for name in model.tensors}
    refusals = []
    for clip_type in _TYPES:
        try:
            with building(model.file.path, clip_type):
                return outline_encoder(model, tensors, clip_type)
        except UnknownModelError:
            raise
        except OctavoError as error:
            refusals.append(error.with_traceback(None))
    if "embed_tokens" in str(refusals[0].__cause__):  # as of ACE-Step's planner, which is loaded beside a second file
        raise UnknownModelError(f"ComfyUI knows no encoder with the vocabulary of {quoted(model.file.path)} by itself.")
    raise refusals[0]


def _check_encoder(model: ModelFile) -> None:
    found = _outline_as_any_type(ModelFile(model.file, whole=True))
    if missing := holes(found.filled, found.missing):
        raise model.file.error_for(min(missing), "is missing", "Get a complete file of the text encoder.")


def check_model(model: ModelFile) -> None:
    """Refuse what the loaders would, and give a GGUF's tensors the shapes that the model has for them."""
    try:
        if is_large_text_encoder(model.file.entries):
            _check_encoder(model)
        else:
            outline(model)
    except UnknownModelError as error:  # it may be meant for a later ComfyUI
        warn_once(f"{error} So nothing checked that the file is complete.")
