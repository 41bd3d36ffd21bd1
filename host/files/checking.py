"""The loaders' checks of a file against the model that ComfyUI builds for it, for the command line."""

import re
import traceback

from ...checkpoint.kinds import is_large_text_encoder
from ...checkpoint.model import ModelFile
from ...errors import OctavoError, first_line, quoted, warn_once
from .encoder_gaps import holes
from .encoder_loading import building, stock_reads
from .encoder_outline import EncoderFile, EncoderOutline, outline_encoder
from .outline import OctavoHostError, OctavoUnknownModelError, outline

_TYPES = ("stable_diffusion", "wan", "hidream")  # the others build no other shapes from a single file
_OTHER_VOCABULARY = re.compile(r"size mismatch for \S*(shared|embed_tokens)\.weight")
_NEVER_RUN = {"norm_final.weight"}  # Z-Image's, which some releases of ComfyUI build


def _outline_as_any_type(model: ModelFile) -> EncoderOutline:
    """A file does not say which type of Load CLIP it is for, and some types build different encoders from it."""
    tensors = {name: model.read_tensor(name) for name in model.tensors}
    refusals = []
    for clip_type in _TYPES:
        try:
            with building([model.file.path], clip_type):
                return outline_encoder([EncoderFile(model, tensors)], clip_type)[0]
        except OctavoUnknownModelError:
            raise
        except OctavoError as error:
            refusals.append(error.with_traceback(None))
    for refusal in refusals:
        if not _OTHER_VOCABULARY.search(str(refusal.__cause__)):  # so this is the file's type
            raise refusal
    if "embed_tokens" in str(refusals[0].__cause__):  # as of ACE-Step's planner, which is loaded beside a second file
        raise OctavoUnknownModelError(
            f"ComfyUI knows no encoder with the vocabulary of {quoted(model.file.path)} by itself."
        )
    raise refusals[0]


def _is_in_the_tokenizer(error: BaseException) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any("Tokenizer" in type(frame.f_locals.get("self")).__name__ for frame in frames)


def _check_encoder(model: ModelFile) -> None:
    whole = ModelFile(model.file, whole=True)
    try:
        found = _outline_as_any_type(whole)
    except OctavoHostError as error:
        cause = error.__cause__ or error
        if _is_in_the_tokenizer(cause) and not isinstance(cause, OSError):  # that would be of ComfyUI's own files
            raise OctavoError(
                f"{quoted(model.file.path)} lacks the tokenizer that ComfyUI reads from it, such as 'spiece_model', "
                f"or has a damaged one ({quoted(first_line(cause))}). Get a file that was packaged for ComfyUI."
            ) from cause
        if "size mismatch" in str(cause) or not stock_reads(whole):
            raise
        warn_once(  # Load CLIP leaves such a file to ComfyUI's own loader
            f"nothing checked that {quoted(model.file.path.name)} is complete, "
            f"because ComfyUI cannot build it without its weights ({quoted(first_line(cause))})."
        )
        return
    if missing := holes(found.filled, found.missing):
        raise model.file.error_for(min(missing), "is missing", "Get a complete file of the text encoder.")


def _check_diffusion_model(model: ModelFile) -> None:
    """Our loaders stop a run that uses a missing parameter. ComfyUI's, which a converted file is for, does not."""
    if gaps := outline(model).gaps - _NEVER_RUN:
        remedy = "Get a complete file of the model. If the model never uses it, pass --no-model-check."
        raise model.file.error_for(min(gaps), "is missing, and ComfyUI's own loader would run without it", remedy)


def check_model(model: ModelFile) -> None:
    """Refuse what the loaders would, and give a GGUF's tensors the shapes that the model has for them."""
    try:
        if is_large_text_encoder(model.file.entries):
            _check_encoder(model)
        else:
            _check_diffusion_model(model)
    except OctavoUnknownModelError as error:  # it may be meant for a later ComfyUI
        warn_once(f"{error} So nothing checked that the file is complete.")
