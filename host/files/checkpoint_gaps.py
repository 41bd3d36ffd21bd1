"""What the text encoders and the VAE of an all-in-one file lack. A workflow may use neither, so it still loads."""

from collections.abc import Mapping
from typing import Any

import comfy.utils
from torch import Tensor

from ...checkpoint.reader import TensorFile
from ...errors import quoted, warn_once
from ..model.refusals import refuse_to_run
from .encoder_gaps import close_gaps
from .encoder_outline import parameter_names

_OF_TRAINING = ("loss.", "model_ema.")
_VAE_REMEDY = "Load a VAE from its own file, or get a complete checkpoint."


def close_encoder_gaps(clip: Any, config: Any, outside: Mapping[str, Tensor], file: TensorFile) -> None:
    """`outside` stands in for all that the file holds beside the diffusion model."""
    names, offered = parameter_names(clip.cond_stage_model), config.process_clip_state_dict(dict(outside)).keys()
    if offered:  # SAM 3 keeps its encoder inside the model, and hands it over only once
        close_gaps(clip.cond_stage_model, names & offered, names - offered, file)


def close_vae_gaps(vae: Any, config: Any, outside: Mapping[str, Tensor], file: TensorFile) -> None:
    """Nothing can be said of a VAE whose tensors ComfyUI renames as it loads them."""
    own = comfy.utils.state_dict_prefix_replace(dict(outside), dict.fromkeys(config.vae_key_prefix, ""), True)
    offered = {name for name in config.process_vae_state_dict(own) if not name.startswith(_OF_TRAINING)}
    model = vae.first_stage_model
    if not offered <= model.state_dict().keys():
        return
    missing = {name for name in parameter_names(model) - offered if name.endswith((".weight", ".bias"))}
    for name in missing:
        error = file.error_for(name, "is missing from the VAE", _VAE_REMEDY)
        refuse_to_run(model.get_submodule(name.rpartition(".")[0]), error)
    if missing:
        warn_once(
            f"{quoted(file.path.name)} lacks {len(missing)} of the VAE's tensors, such as {quoted(min(missing))}."
        )
