"""The shipped workflows, as graphs. build_workflows.py turns them into the files in workflows/."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from comfyui_octavo.demo import MODEL, SUBJECTS

Link = list[Any]  # [node id, output index], as in ComfyUI's API format

PROMPT = "A lighthouse on a rocky shore at dusk, warm light in its windows, calm sea, detailed photograph"
NEGATIVE = "blurry, low quality"
TOY = (
    f"`{MODEL.name}` comes with Octavo. It is a toy that draws 64x64 pictures. **Subject** picks one: "
    + ", ".join(f"{number} {name}" for number, name in enumerate(SUBJECTS, 1))
    + ". Keep the size at 2048, which this model's family divides by 32."
)


@dataclass
class Graph:
    title: str
    note: str = ""
    nodes: dict[str, dict[str, Any]] = field(default_factory=dict)

    def add(self, class_type: str, title: str = "", /, **inputs: object) -> Link:
        """Add a node and return its first output. Inputs that are left out take their defaults."""
        key = str(len(self.nodes) + 1)
        self.nodes[key] = {"class_type": class_type, "inputs": inputs, **({"_meta": {"title": title}} if title else {})}
        return [key, 0]

    def load(self, name: str, title: str = "") -> Link:
        return self.add("OctavoLoadDiffusionModel", title, unet_name=name, precision="int8")

    def encoder(self, name: str, kind: str) -> Link:
        clip = self.add("CLIPLoader", clip_name=name, type=kind)
        return self.add("OctavoQuantizeCLIP", clip=clip, precision="int8")

    def prompts(self, clip: Link, negative: bool) -> dict[str, Link]:
        positive = self.add("CLIPTextEncode", "Prompt", clip=clip, text=PROMPT)
        if negative:
            return {"positive": positive, "negative": self.add("CLIPTextEncode", "Negative", clip=clip, text=NEGATIVE)}
        return {"positive": positive, "negative": self.add("ConditioningZeroOut", conditioning=positive)}

    def sample(self, model: Link, title: str = "", /, **settings: object) -> Link:
        usual = {"seed": 1, "steps": 20, "cfg": 1, "sampler_name": "euler", "scheduler": "simple"}
        return self.add("KSampler", title, model=model, **(usual | settings))

    def save(self, latent: Link, vae: Link) -> None:
        self.add("SaveImage", images=self.add("VAEDecode", samples=latent, vae=vae), filename_prefix="octavo")

    def needs(self, summary: str) -> None:
        """Write the note: the summary, and where each model file of the graph goes."""
        folders = {"unet": "diffusion_models", "ckpt": "checkpoints", "clip": "text_encoders", "vae": "vae"}
        files = [
            f"- `{folders.get(key[:4].rstrip('_'), 'loras')}/{value}`"
            for node in self.nodes.values()
            for key, value in node["inputs"].items()
            if str(value).endswith(".safetensors")
        ]
        self.note = "\n".join([summary, "", "It needs these under `models/`, or pick your own:", "", *files])


class Toy(Graph):
    """A graph around the demo model."""

    def __init__(self, title: str, summary: str) -> None:
        super().__init__(title, f"{summary}\n\n{TOY}")
        blank = self.add("LotusConditioning", "Empty prompt")
        self.scene = {
            "positive": self.add("FluxGuidance", "Subject", conditioning=blank, guidance=4),
            "negative": blank,
            "latent_image": self.add("EmptyHunyuanImageLatent", "Empty 64x64 picture", width=2048, height=2048),
        }
        self.vae = self.add("VAELoader", vae_name="pixel_space")

    def draw(self, model: Link, name: str) -> Link:
        latent = self.sample(model, f"Sample {name}", steps=16, scheduler="beta", **self.scene)
        return self.add("SplitImageWithAlpha", "Keep RGB", image=self.add("VAEDecode", samples=latent, vae=self.vae))

    def enlarged(self, picture: Link) -> Link:
        return self.add("ImageScaleBy", "Enlarge", image=picture, upscale_method="lanczos", scale_by=6)


def demo() -> Graph:
    g = Toy("Demo", "Press **Run**: nothing needs downloading. Then try another `precision`.")
    model = g.load(MODEL.name)
    g.add("SaveImage", images=g.enlarged(g.draw(model, "a picture")), filename_prefix="octavo")
    g.add("OctavoReport", model=model)
    return g


def compare() -> Graph:
    g = Toy("Float beside quantized", "One seed through the float model and its quantized copy, with the difference.")
    model = g.add("UNETLoader", unet_name=MODEL.name)
    quantized = g.add("OctavoQuantizeModel", model=model, precision="int8")
    g.add("OctavoCompare", reference=g.draw(model, "float"), image=g.draw(quantized, "quantized"))
    return g


def calibrate() -> Graph:
    g = Toy(
        "Calibrate, report, save",
        "Measures each layer while sampling, quantizes to suit, reports the loss, and saves a file that the loaders "
        "list. For your own model, connect its loader, prompts and latent instead.",
    )
    model = g.add("OctavoCalibrate", model=g.add("UNETLoader", unet_name=MODEL.name), precision="int8", **g.scene)
    g.add("PreviewImage", images=g.enlarged(g.draw(model, "a picture")))
    g.add("PreviewAny", "Every layer", source=g.add("OctavoReport", model=model))
    g.add("OctavoSaveModel", model=model)
    return g


def _flux1(g: Graph, model: Link) -> None:
    names = {"clip_name1": "clip_l.safetensors", "clip_name2": "t5xxl_fp16.safetensors"}
    clip = g.add("OctavoQuantizeCLIP", clip=g.add("DualCLIPLoader", type="flux", **names), precision="int8")
    latent = g.add("EmptySD3LatentImage", width=1024, height=1024)
    samples = g.sample(model, latent_image=latent, **g.prompts(clip, negative=False))
    g.save(samples, g.add("VAELoader", vae_name="ae.safetensors"))


def flux1() -> Graph:
    g = Graph("Flux.1")
    _flux1(g, g.add("OctavoAccelerate", model=g.load("flux1-dev.safetensors")))
    g.needs("Flux.1 dev and its text encoders in int8, with Accelerate's fused blocks.")
    return g


def lora() -> Graph:
    g = Graph("LoRA")
    model = g.load("flux1-dev.safetensors")
    _flux1(g, g.add("LoraLoaderModelOnly", model=model, lora_name="your_flux_lora.safetensors"))
    g.needs("Put the stock LoRA loader **after** Octavo's: the LoRA then runs beside the int8 weights, unrounded.")
    return g


def flux2_klein() -> Graph:
    g = Graph("Flux.2 Klein")
    model = g.load("flux-2-klein-4b.safetensors")
    prompts = g.prompts(g.encoder("qwen_3_4b.safetensors", "flux2"), negative=False)
    latent = g.add("EmptyFlux2LatentImage", width=1024, height=1024)
    samples = g.sample(model, latent_image=latent, steps=4, **prompts)
    g.save(samples, g.add("VAELoader", vae_name="flux2-vae.safetensors"))
    g.needs("The distilled Flux.2 Klein 4B and its text encoder in int8.")
    return g


def z_image() -> Graph:
    g = Graph("Z-Image")
    model = g.add("ModelSamplingAuraFlow", model=g.load("z_image_turbo_bf16.safetensors"), shift=3)
    prompts = g.prompts(g.encoder("qwen_3_4b.safetensors", "lumina2"), negative=False)
    latent = g.add("EmptySD3LatentImage", width=1024, height=1024)
    samples = g.sample(model, latent_image=latent, steps=8, sampler_name="res_multistep", **prompts)
    g.save(samples, g.add("VAELoader", vae_name="ae.safetensors"))
    g.needs("Z-Image Turbo and its text encoder in int8.")
    return g


def qwen_image() -> Graph:
    g = Graph("Qwen-Image")
    model = g.add("ModelSamplingAuraFlow", model=g.load("qwen_image_bf16.safetensors"), shift=3.1)
    clip = g.add("CLIPLoader", clip_name="qwen_2.5_vl_7b_fp8_scaled.safetensors", type="qwen_image")
    latent = g.add("EmptySD3LatentImage", width=1328, height=1328)
    samples = g.sample(model, latent_image=latent, cfg=4, **g.prompts(clip, negative=True))
    g.save(samples, g.add("VAELoader", vae_name="qwen_image_vae.safetensors"))
    g.needs("Qwen-Image in int8. An fp8 file loads too, but what its rounding lost stays lost.")
    return g


def wan22() -> Graph:
    g = Graph("Wan 2.2")
    clip = g.add("CLIPLoader", clip_name="umt5_xxl_fp8_e4m3fn_scaled.safetensors", type="wan")
    shared = {"steps": 20, "cfg": 3.5, "sampler_name": "euler", "scheduler": "simple", **g.prompts(clip, negative=True)}
    latent = g.add("EmptyHunyuanLatentVideo", width=640, height=640, length=81)
    for noise, first, start in (("high", "enable", 0), ("low", "disable", 10)):
        model = g.load(f"wan2.2_t2v_{noise}_noise_14B_fp16.safetensors", f"Load the {noise}-noise model (Octavo)")
        half = {"add_noise": first, "return_with_leftover_noise": first, "start_at_step": start}
        half |= {"end_at_step": start + 10, "model": g.add("ModelSamplingSD3", model=model, shift=8)}
        latent = g.add("KSamplerAdvanced", f"Sample {noise} noise", latent_image=latent, noise_seed=1, **half, **shared)
    frames = g.add("VAEDecode", samples=latent, vae=g.add("VAELoader", vae_name="wan_2.1_vae.safetensors"))
    g.add("SaveVideo", video=g.add("CreateVideo", images=frames, fps=16), filename_prefix="video/octavo")
    g.needs("Wan 2.2 14B, text to video, with both of its models in int8.")
    return g


def sdxl() -> Graph:
    g = Graph("SDXL")
    model = g.add("OctavoLoadCheckpoint", ckpt_name="sd_xl_base_1.0.safetensors", precision="int8")
    clip, vae = [model[0], 1], [model[0], 2]
    latent = g.add("EmptyLatentImage", width=1024, height=1024)
    settings = {"steps": 25, "cfg": 7, "sampler_name": "dpmpp_2m", "scheduler": "karras"}
    g.save(g.sample(model, latent_image=latent, **settings, **g.prompts(clip, negative=True)), vae)
    g.needs("An all-in-one checkpoint. The UNet's Linear layers become int8; its convolutions stay as they are.")
    return g


GRAPHS: tuple[Callable[[], Graph], ...] = (
    demo,
    compare,
    calibrate,
    flux1,
    lora,
    flux2_klein,
    z_image,
    qwen_image,
    wan22,
    sdxl,
)
