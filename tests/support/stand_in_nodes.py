"""What the test server adds to ComfyUI: stand-ins for what comes in no small size, and validation without a run."""

import gc
import sys
from pathlib import Path

import comfy.model_management
import comfy.utils
import execution
import folder_paths
import torch
from aiohttp import web
from server import PromptServer

sys.path.append(str(Path(__file__).with_name("comfyui-octavo").resolve() / "benchmarks"))

from families import FAMILIES

gc.freeze()  # ComfyUI collects garbage between prompts, and need not go through all that it has imported


@PromptServer.instance.routes.post("/stand_in/validate")
async def validate(request):
    valid, _, _, errors = await execution.validate_prompt("validation", await request.json(), None)
    return web.json_response({"valid": valid, "errors": errors})


class StandInText:
    FUNCTION, RETURN_TYPES = "encode", ("CONDITIONING",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"text": ("STRING", {}), "family": ("STRING", {})}}

    def encode(self, text, family):
        ((tokens, extras),) = FAMILIES[family].conditioning(FAMILIES[family].small)
        return ([[tokens.roll(len(text), -1), extras]],)


class StandInLoader:
    """ComfyUI detects some families only at their published width."""

    FUNCTION, RETURN_TYPES = "load", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"path": ("STRING", {}), "family": ("STRING", {})}}

    def load(self, path, family):
        # As the stock loader chooses. On a GPU, ComfyUI's own fp8 layers with a bias do not run in float32.
        dtype = comfy.model_management.unet_dtype(supported_dtypes=[torch.bfloat16, torch.float32])
        return (FAMILIES[family].load(FAMILIES[family].small, comfy.utils.load_torch_file(path), dtype),)


class StandInAudioLatent:
    FUNCTION, RETURN_TYPES = "make", ("LATENT",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"family": ("STRING", {})}}

    def make(self, family):
        return ({"samples": torch.zeros(1, *FAMILIES[family].small.latents[1]), "type": "audio"},)


class StandInDecoder:
    """Saves the latent's values, and shows where."""

    FUNCTION, RETURN_TYPES, OUTPUT_NODE = "save", (), True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"samples": ("LATENT", {})}}

    def save(self, samples):
        latent = samples["samples"]
        folder, name, counter, *_ = folder_paths.get_save_image_path("latent", folder_paths.get_output_directory())
        path = f"{folder}/{name}_{counter:05}_.pt"
        torch.save(torch.cat([part.flatten() for part in latent.unbind()]).cpu(), path)
        return {"ui": {"text": [path]}}


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (StandInText, StandInLoader, StandInAudioLatent, StandInDecoder)}
