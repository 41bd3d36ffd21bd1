"""The shipped workflows, as graphs. build_workflows.py turns them into the files in workflows/."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from model_links import link_to

from comfyui_octavo.demo import MODEL, SUBJECTS
from comfyui_octavo.quant.formats import AS_SAVED

Link = list[Any]  # [node id, output index], as in ComfyUI's API format

PROMPT = "A lighthouse on a rocky shore at dusk, warm light in its windows, calm sea, detailed photograph"
VIDEO_PROMPT = "Waves roll onto a rocky shore at dusk as a lighthouse beam sweeps past. Surf and distant gulls."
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
    repository: str = ""  # where to download a file that several repositories offer

    def add(self, class_type: str, title: str = "", /, **inputs: object) -> Link:
        """Add a node and return its first output. Inputs that are left out take their defaults."""
        key = str(len(self.nodes) + 1)
        self.nodes[key] = {"class_type": class_type, "inputs": inputs, **({"_meta": {"title": title}} if title else {})}
        return [key, 0]

    def load(self, name: str, title: str = "") -> Link:
        """ComfyUI's loader, and Accelerate."""
        return self.accelerate(self.add("UNETLoader", title, unet_name=name))

    def accelerate(self, model: Link) -> Link:
        """As "Accelerate this workflow" sets it: a precision that was chosen on an Octavo node stays."""
        is_chosen = self.nodes[model[0]]["class_type"].startswith("Octavo")
        return self.add("OctavoAccelerate", model=model, attention="8-bit", precision=AS_SAVED if is_chosen else "int8")

    def encoder(self, name: str, kind: str, quantize: bool = False) -> Link:
        if quantize:
            return self.add("OctavoLoadCLIP", clip_name=name, type=kind, precision="int8")
        return self.add("CLIPLoader", clip_name=name, type=kind)

    def vae(self, name: str, title: str = "") -> Link:
        """ComfyUI's loader, and Accelerate VAE."""
        return self.accelerate_vae(self.add("VAELoader", title, vae_name=name))

    def accelerate_vae(self, vae: Link) -> Link:
        return self.add("OctavoAccelerateVAE", vae=vae)

    def prompts(self, clip: Link, negative: bool) -> dict[str, Link]:
        positive = self.add("CLIPTextEncode", "Prompt", clip=clip, text=PROMPT)
        if negative:
            return {"positive": positive, "negative": self.add("CLIPTextEncode", "Negative", clip=clip, text=NEGATIVE)}
        return {"positive": positive, "negative": self.add("ConditioningZeroOut", conditioning=positive)}

    def sample(self, model: Link, title: str = "", /, **settings: object) -> Link:
        usual = {"seed": 1, "steps": 20, "cfg": 1, "sampler_name": "euler", "scheduler": "simple"}
        return self.add("KSampler", title, model=model, **(usual | settings))

    def save(self, latent: Link, vae: Link, decoder: str = "VAEDecode") -> None:
        self.add("SaveImage", images=self.add(decoder, samples=latent, vae=vae), filename_prefix="octavo")

    def save_video(self, frames: Link, fps: int, **audio: Link) -> None:
        video = self.add("CreateVideo", images=frames, fps=fps, **audio)
        self.add("SaveVideo", video=video, filename_prefix="video/octavo")

    def downloads(self, key: str) -> list[dict[str, str]]:
        """One node's `properties.models`, from which ComfyUI offers the files that are missing."""
        names = [value for value in self.nodes[key]["inputs"].values() if str(value).endswith(".safetensors")]
        return [link_to(name, self.repository) for name in names if name != MODEL.name]

    def describe(self, summary: str) -> None:
        """Write the note: the summary, and where each model file of the graph goes."""
        files = {file["name"]: file for key in self.nodes for file in self.downloads(key)}
        lines = [f"- {file['directory']}/[{name}]({file['url']})" for name, file in files.items()]
        self.note = "\n".join([summary, "", "Files, under **models/**:", "", *lines])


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

    @cached_property
    def pixel_space(self) -> Link:
        return self.add("VAELoader", vae_name="pixel_space")

    def draw(self, model: Link, name: str) -> Link:
        latent = self.sample(model, f"Sample {name}", steps=16, scheduler="beta", **self.scene)
        picture = self.add("VAEDecode", samples=latent, vae=self.pixel_space)
        return self.add("SplitImageWithAlpha", "Keep RGB", image=picture)

    def enlarged(self, picture: Link) -> Link:
        return self.add("ImageScaleBy", "Enlarge", image=picture, upscale_method="lanczos", scale_by=6)


def demo() -> Graph:
    g = Toy("Demo", "Press **Run**: nothing needs downloading. Then try another `precision` on the loader.")
    model = g.accelerate(g.add("OctavoLoadDiffusionModel", unet_name=MODEL.name, precision="int8"))
    g.add("SaveImage", images=g.enlarged(g.draw(model, "a picture")), filename_prefix="octavo")
    g.add("OctavoReport", model=model)
    return g


def compare() -> Graph:
    g = Toy("Float beside quantized", "One seed through the float model and its quantized copy, with the difference.")
    model = g.add("UNETLoader", unet_name=MODEL.name)
    quantized = g.accelerate(g.add("OctavoQuantizeModel", model=model, precision="int8"))
    g.add("OctavoCompare", reference=g.draw(model, "float"), image=g.draw(quantized, "quantized"))
    return g


def benchmark() -> Graph:
    g = Toy(
        "Benchmark",
        "Times a few steps with and without Octavo. The toy is too small to gain: add **Benchmark (Octavo)** to your "
        "own workflow, and give it what your sampler gets.",
    )
    g.add("OctavoBenchmark", model=g.load(MODEL.name), **g.scene)
    return g


def calibrate() -> Graph:
    g = Toy(
        "Calibrate, report, save",
        "Quantizes to suit this prompt, reports the loss, and saves a file that ComfyUI's own loader opens. With "
        "`smooth` off, the file holds exactly the model that drew the picture. For your own model, connect its "
        "loader, prompts and latent instead.",
    )
    model = g.add("UNETLoader", unet_name=MODEL.name)
    model = g.add("OctavoCalibrate", model=model, precision="int8", smooth=False, **g.scene)
    g.add("OctavoSaveModel", model=model)
    g.add("PreviewImage", images=g.enlarged(g.draw(model, "a picture")))
    g.add("OctavoReport", model=model)
    return g


def minimax_h3() -> Graph:
    g = Graph("MiniMax H3")
    model = g.load("minimax_h3_fl2va_pruned_int8_convrot.safetensors")
    clip = g.encoder("qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors", "minimax")
    vae = g.vae("minimax_h3_video_vae_int8_convrot.safetensors", "Load the video VAE")
    audio_vae = g.add("VAELoader", "Load the audio VAE", vae_name="minimax_h3_audio_vae_fp32.safetensors")
    prompt = g.add("MiniMaxH3ImageToVideo", clip=clip, vae=vae, prompt=VIDEO_PROMPT, width=864, height=480, length=124)
    scene = {"positive": prompt, "negative": g.add("ConditioningZeroOut", conditioning=prompt)}
    samples = g.sample(model, latent_image=[prompt[0], 1], sampler_name="res_multistep", **scene)
    audio = g.add("VAEDecodeAudio", samples=samples, vae=audio_vae)
    g.save_video(g.add("VAEDecode", samples=samples, vae=vae), 24, audio=audio)
    g.describe("MiniMax H3, text to video with sound. Accelerate runs the int8 file, with 8-bit attention.")
    return g


def ltx2() -> Graph:
    g, file = Graph("LTX-2"), "ltx-2.3-22b-dev-fp8.safetensors"
    checkpoint = g.add("CheckpointLoaderSimple", ckpt_name=file)
    distilled = "ltx_2.3_22b_distilled_1.1_lora_dynamic_fro09_avg_rank_111_bf16.safetensors"
    model = g.add("LoraLoaderModelOnly", model=g.accelerate(checkpoint), lora_name=distilled, strength_model=0.5)
    clip = g.add("LTXAVTextEncoderLoader", text_encoder="gemma_3_12B_it_fp4_mixed.safetensors", ckpt_name=file)
    text = g.add("CLIPTextEncode", "Prompt", clip=clip, text=VIDEO_PROMPT)
    prompts = g.add("LTXVConditioning", positive=text, negative=text, frame_rate=25)
    audio_vae = g.add("LTXVAudioVAELoader", ckpt_name=file)
    video = g.add("EmptyLTXVLatentVideo", width=768, height=512, length=97)
    audio = g.add("LTXVEmptyLatentAudio", audio_vae=audio_vae, frames_number=97, frame_rate=25)
    scene = {"positive": prompts, "negative": [prompts[0], 1]}
    scene["latent_image"] = g.add("LTXVConcatAVLatent", video_latent=video, audio_latent=audio)
    scene["sampler"] = g.add("KSamplerSelect", sampler_name="euler")
    scene["sigmas"] = g.add("ManualSigmas", sigmas="1, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875, 0")
    samples = g.add("LTXVSeparateAVLatent", av_latent=g.add("SamplerCustom", model=model, noise_seed=1, cfg=1, **scene))
    audio = g.add("LTXVAudioVAEDecode", samples=[samples[0], 1], audio_vae=audio_vae)
    g.save_video(g.add("VAEDecode", samples=samples, vae=g.accelerate_vae([checkpoint[0], 2])), 25, audio=audio)
    g.describe("LTX-2.3, text to video with sound, in 8 steps. Accelerate runs the fp8 file in int8, with its LoRA.")
    return g


def wan22() -> Graph:
    g = Graph("Wan 2.2")
    files = {noise: f"wan2.2_t2v_{noise}_noise_14B_fp8_scaled.safetensors" for noise in ("high", "low")}
    models = [
        g.add("ModelSamplingSD3", model=g.load(file, f"Load the {noise}-noise model"), shift=5)
        for noise, file in files.items()
    ]
    prompts = g.prompts(g.encoder("umt5_xxl_fp8_e4m3fn_scaled.safetensors", "wan"), negative=True)
    shared = {"noise_seed": 1, "steps": 20, "cfg": 3.5, "sampler_name": "euler", "scheduler": "simple", **prompts}
    latent, vae = g.add("EmptyHunyuanLatentVideo", width=640, height=640, length=81), g.vae("wan_2.1_vae.safetensors")
    for noise, model, first, start in zip(files, models, ("enable", "disable"), (0, 10), strict=True):
        half = {"add_noise": first, "return_with_leftover_noise": first, "start_at_step": start}
        half |= {"end_at_step": start + 10, "model": model}
        latent = g.add("KSamplerAdvanced", f"Sample {noise} noise", latent_image=latent, **half, **shared)
    g.save_video(g.add("VAEDecode", samples=latent, vae=vae), 16)
    g.describe("Wan 2.2 14B, text to video. Each of its two fp8 models has its own Accelerate, at int8.")
    return g


def _z_image(g: Graph, model: Link, encoder: str, decoder: str = "VAEDecode", quantize: bool = False) -> None:
    model = g.add("ModelSamplingAuraFlow", model=model, shift=3)
    prompts = g.prompts(g.encoder(encoder, "lumina2", quantize), negative=False)
    latent = g.add("EmptySD3LatentImage", width=1024, height=1024)
    samples = g.sample(model, latent_image=latent, steps=8, sampler_name="res_multistep", **prompts)
    g.save(samples, g.vae("ae.safetensors"), decoder)


def z_image() -> Graph:
    g = Graph("Z-Image")
    _z_image(g, g.load("z_image_turbo_bf16.safetensors"), "qwen_3_4b.safetensors", quantize=True)
    g.describe("Z-Image Turbo. Accelerate rounds the bf16 file to int8, and Load CLIP (Octavo) its text encoder.")
    return g


def small_gpu() -> Graph:
    g = Graph("Small GPU")
    model = g.load("z_image_turbo_int8_convrot.safetensors")
    _z_image(g, model, "qwen_3_4b_fp8_mixed.safetensors", "VAEDecodeTiled")
    g.describe("For 8 GB of VRAM: Z-Image Turbo's int8 file, an 8-bit text encoder, and decoding in tiles.")
    return g


def _krea2(g: Graph, model: Link) -> None:
    prompts = g.prompts(g.encoder("qwen3vl_4b_fp8_scaled.safetensors", "krea2"), negative=False)
    latent = g.add("EmptyLatentImage", width=1024, height=1024)
    g.save(g.sample(model, latent_image=latent, steps=8, **prompts), g.vae("qwen_image_vae.safetensors"))


def krea2() -> Graph:
    g = Graph("Krea 2")
    _krea2(g, g.load("krea2_turbo_fp8_scaled.safetensors"))
    g.describe("Krea 2 Turbo. Accelerate runs the fp8 file on int8 tensor cores.")
    return g


def lora() -> Graph:
    g = Graph("LoRA")
    model = g.load("krea2_turbo_fp8_scaled.safetensors")
    _krea2(g, g.add("LoraLoaderModelOnly", model=model, lora_name="krea2_darkbrush.safetensors", strength_model=0.8))
    g.describe("ComfyUI's LoRA loader goes before or after Accelerate. Either way, the LoRA runs beside the weights.")
    return g


def qwen_image() -> Graph:
    g = Graph("Qwen-Image")
    model = g.add("ModelSamplingAuraFlow", model=g.load("qwen_image_2512_fp8_e4m3fn.safetensors"), shift=3.1)
    prompts = g.prompts(g.encoder("qwen_2.5_vl_7b_fp8_scaled.safetensors", "qwen_image"), negative=True)
    latent = g.add("EmptySD3LatentImage", width=1328, height=1328)
    g.save(g.sample(model, latent_image=latent, steps=50, cfg=4, **prompts), g.vae("qwen_image_vae.safetensors"))
    g.describe("Qwen-Image 2512. Accelerate runs the fp8 file on int8 tensor cores.")
    return g


def qwen_image21() -> Graph:
    g = Graph("Qwen-Image 2.1")
    model = g.load("qwen_image_2.1_int8_convrot.safetensors")
    clip = g.encoder("qwen3vl_8b_int8_convrot.safetensors", "qwen_image")
    text = g.add("TextEncodeQwenImage21", "Prompt", clip=clip, prompt=PROMPT)
    latent = g.add("EmptyLatentImage", width=1024, height=1024)
    samples = g.sample(model, latent_image=latent, steps=25, positive=text, negative=[text[0], 1])
    g.save(samples, g.vae("qwen_image_2.1_vae_bf16.safetensors"))
    g.describe("Qwen-Image 2.1, which needs ComfyUI 0.37.2 or later. Accelerate runs the int8 file.")
    return g


def flux1() -> Graph:
    g = Graph("Flux.1")
    model = g.load("flux1-dev.safetensors")
    names = {"clip_name1": "clip_l.safetensors", "clip_name2": "t5xxl_fp16.safetensors"}
    clip = g.add("OctavoQuantizeCLIP", clip=g.add("DualCLIPLoader", type="flux", **names), precision="int8")
    prompts, latent = g.prompts(clip, negative=False), g.add("EmptySD3LatentImage", width=1024, height=1024)
    g.save(g.sample(model, latent_image=latent, **prompts), g.vae("ae.safetensors"))
    g.describe("Flux.1 dev. Accelerate rounds the bf16 file to int8, and Quantize Text Encoder its text encoders.")
    return g


def flux2_klein() -> Graph:
    g = Graph("Flux.2 Klein")
    model = g.load("flux-2-klein-4b.safetensors")
    prompts = g.prompts(g.encoder("qwen_3_4b.safetensors", "flux2"), negative=False)
    latent = g.add("EmptyFlux2LatentImage", width=1024, height=1024)
    g.save(g.sample(model, latent_image=latent, steps=4, **prompts), g.vae("flux2-vae.safetensors"))
    g.describe("The distilled Flux.2 Klein 4B. Accelerate rounds the bf16 file to int8.")
    return g


def flux3() -> Graph:
    g = Graph("Flux 3 Klein", repository="black-forest-labs/flux-3-image-klein-comfy")
    model = g.load("flux3-image-klein-int8-convrot.safetensors")
    prompts = g.prompts(g.encoder("qwen3vl_4b_int8_convrot.safetensors", "flux3"), negative=False)
    latent = g.add("EmptyFlux2LatentImage", width=1024, height=1024)
    g.save(g.sample(model, latent_image=latent, steps=16, **prompts), g.vae("flux2-vae.safetensors"))
    g.describe("The distilled Flux 3 Klein, which needs ComfyUI 0.41 or later. Accelerate runs the int8 file.")
    return g


def sdxl() -> Graph:
    g = Graph("SDXL")
    checkpoint = g.add("OctavoLoadCheckpoint", ckpt_name="sd_xl_base_1.0.safetensors", precision="int8")
    model, prompts = g.accelerate(checkpoint), g.prompts([checkpoint[0], 1], negative=True)
    latent = g.add("EmptyLatentImage", width=1024, height=1024)
    settings = {"steps": 25, "cfg": 7, "sampler_name": "dpmpp_2m", "scheduler": "karras"}
    g.save(g.sample(model, latent_image=latent, **settings, **prompts), g.accelerate_vae([checkpoint[0], 2]))
    g.describe(
        "**Load Checkpoint (Octavo)** rounds the UNet's Linear layers to int8 as it reads them. That saves memory, "
        "but on an H200 steps take about as long. **Benchmark (Octavo)** times your GPU."
    )
    return g


GRAPHS: tuple[Callable[[], Graph], ...] = (
    *(demo, compare, benchmark, calibrate),
    *(minimax_h3, ltx2, wan22, z_image, krea2, qwen_image, qwen_image21, flux1, flux2_klein, flux3, sdxl),
    *(small_gpu, lora),
)
