"""ComfyUI's official templates as prompts, with their settings. Nodes that only pass a value on are left out."""

from collections.abc import Callable
from typing import Any, NamedTuple

from comfyui_octavo.cli.support.server import Prompt

Link = list[Any]

_SIDE = 1024
_VIDEO = {"width": 640, "height": 640, "length": 81}
_ENHANCER_INSTRUCTIONS = "Rewrite the request below as one detailed paragraph for a picture model. " * 38
"""As long as the template's, which has 2,772 letters."""
_ENHANCER_SAMPLING = {"temperature": 0.7, "top_k": 64, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.05}


class Run(NamedTuple):
    """What changes from one run to the next."""

    text: str
    seed: int
    is_short: bool = False
    """Fewer steps and tokens, which is enough to load every model."""


class _Builder:
    def __init__(self) -> None:
        self.prompt: Prompt = {}

    def __call__(self, kind: str, **inputs: Any) -> Link:
        key = str(len(self.prompt) + 1)
        self.prompt[key] = {"class_type": kind, "inputs": inputs}
        return [key, 0]

    def model(self, name: str) -> Link:
        return self("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default")

    def clip(self, kind: str) -> Link:
        return self("CLIPLoader", clip_name="encoder.safetensors", type=kind, device="default")

    def decoded(self, samples: Link) -> Link:
        return self("VAEDecode", samples=samples, vae=self("VAELoader", vae_name="vae.safetensors"))

    def picture(self, model: Link, positive: Link, latent: Link, sampler: str, run: Run) -> Prompt:
        inputs = {"positive": positive, "negative": self("ConditioningZeroOut", conditioning=positive)}
        schedule = {"steps": 3 if run.is_short else 8, "cfg": 1, "sampler_name": sampler, "scheduler": "simple"}
        samples = self("KSampler", model=model, latent_image=latent, seed=run.seed, denoise=1, **inputs, **schedule)
        self("SaveImage", images=self.decoded(samples), filename_prefix="picture")
        return self.prompt


def z_image(run: Run) -> Prompt:
    node = _Builder()
    model = node("ModelSamplingAuraFlow", model=node.model("model"), shift=3)
    positive = node("CLIPTextEncode", clip=node.clip("lumina2"), text=run.text)
    latent = node("EmptySD3LatentImage", width=_SIDE, height=_SIDE, batch_size=1)
    return node.picture(model, positive, latent, "res_multistep", run)


def krea2(run: Run) -> Prompt:
    node = _Builder()
    clip = node.clip("krea2")
    sampling = {f"sampling_mode.{name}": value for name, value in (_ENHANCER_SAMPLING | {"seed": 0}).items()}
    request = {"prompt": _ENHANCER_INSTRUCTIONS + run.text, "max_length": 32 if run.is_short else 512}
    enhanced = node("TextGenerate", clip=clip, sampling_mode="on", **request, **sampling)
    positive = node("CLIPTextEncode", clip=clip, text=enhanced)
    latent = node("EmptyLatentImage", width=_SIDE, height=_SIDE, batch_size=1)
    return node.picture(node.model("model"), positive, latent, "euler", run)


def wan22(run: Run) -> Prompt:
    """With the template's switch for the four-step LoRAs on."""
    node = _Builder()
    clip, half = node.clip("wan"), 1 if run.is_short else 2
    texts = {"positive": run.text, "negative": "blurred, static, overexposed"}
    inputs = {name: node("CLIPTextEncode", clip=clip, text=text) for name, text in texts.items()}
    schedule = {"steps": 2 * half, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "noise_seed": run.seed}
    latent = node("EmptyHunyuanLatentVideo", batch_size=1, **_VIDEO)
    for name, start, noise in (("model", 0, "enable"), ("second_model", half, "disable")):
        lora = {"lora_name": f"{name}_lora.safetensors", "strength_model": 1}
        model = node("ModelSamplingSD3", model=node("LoraLoaderModelOnly", model=node.model(name), **lora), shift=5)
        span = dict(start_at_step=start, end_at_step=start + half, add_noise=noise, return_with_leftover_noise=noise)
        latent = node("KSamplerAdvanced", model=model, latent_image=latent, **inputs, **schedule, **span)
    video = node("CreateVideo", images=node.decoded(latent), fps=16)
    node("SaveVideo", video=video, filename_prefix="video", format="auto", codec="auto")
    return node.prompt


class Template(NamedTuple):
    title: str
    files: str  # as the README's table has them
    prompt: Callable[[Run], Prompt]


TEMPLATES = {
    "z_image": Template("Z-Image Turbo, 8 steps", "bf16", z_image),
    "krea2": Template("Krea 2 with its prompt enhancer, 8 steps", "fp8", krea2),
    "wan22": Template("Wan 2.2, 81 frames, 4 steps", "fp8, with LoRAs", wan22),
}
