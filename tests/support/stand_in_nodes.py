"""What the test server adds to ComfyUI: a stand-in for text encoders, and validation without a run."""

import execution
import torch
from aiohttp import web
from server import PromptServer


@PromptServer.instance.routes.post("/stand_in/validate")
async def validate(request):
    valid, _, _, errors = await execution.validate_prompt("validation", await request.json(), None)
    return web.json_response({"valid": valid, "errors": errors})


class StandInText:
    """Text encoders come in no small size."""

    FUNCTION, RETURN_TYPES = "encode", ("CONDITIONING",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"text": ("STRING", {}), "width": ("INT", {})}}

    def encode(self, text, width):
        generator = torch.Generator().manual_seed(len(text))
        tokens, pooled = torch.randn(1, 24, width, generator=generator), torch.randn(1, 768, generator=generator)
        return ([[tokens, {"pooled_output": pooled}]],)


NODE_CLASS_MAPPINGS = {"StandInText": StandInText}
