"""What int8 convolutions cost two trained VAEs, and a trained diffusion model.

    python benchmarks/accuracy/convolutions.py vae
    python benchmarks/accuracy/convolutions.py vae-bf16
    python benchmarks/accuracy/convolutions.py ddpm --sheet docs/images/ddpm-int8.png

They run on a CPU, through the kernels' torch reference, and need `pip install scikit-image diffusers`. The models are
downloaded from Hugging Face: about 800 MB in all.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from comfyui_octavo.host.locate import start_comfyui
from comfyui_octavo.quant.formats import format_for
from comfyui_octavo.runtime.linear import linear
from comfyui_octavo.units import decibels

VAES = ("stabilityai/sd-vae-ft-mse", "stabilityai/sdxl-vae")
PHOTOS = ("astronaut.png", "camera.png", "ihc.png")  # scikit-image's samples, each 512 x 512
DDPM = "google/ddpm-cifar10-32"
STEPS, PICTURES, COLUMNS, ZOOM = 50, 16, 8, 3
_PRODUCTS = ("conv2d", "convolution", "bmm", "matmul", "einsum", "scaled_dot_product_attention")


class ProductsInFloat32(TorchDispatchMode):
    """bf16 products as a GPU does them: summed in float32, and rounded once. Most processors take hours otherwise."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = next((x for x in args if isinstance(x, Tensor)), None)
        if func.overloadpacket.__name__ in _PRODUCTS and first is not None and first.is_cpu:
            return func(*tree_map_only(Tensor, Tensor.float, args), **kwargs or {}).to(first.dtype)
        return func(*args, **kwargs or {})


def psnr(picture: Tensor, truth: Tensor) -> float:
    """For values from 0 to 1."""
    return decibels(float((picture - truth).square().mean()))


def photograph(name: str) -> Tensor:
    return torch.tensor(np.array(Image.open(str(files("skimage") / "data" / name)).convert("RGB")))[None] / 255


def bf16_table() -> None:
    """The VAEs in the dtype that a GPU runs them in, on the first photograph."""
    import comfy.sd
    import comfy.utils

    from comfyui_octavo.host.vae.accelerated import accelerate_vae

    print("| PSNR from float32, dB | ComfyUI | `as_saved` | `int8` |\n| --- | ---: | ---: | ---: |")
    for repository in VAES:
        weights = comfy.utils.load_torch_file(hf_hub_download(repository, "diffusion_pytorch_model.safetensors"))
        exact, stock = (comfy.sd.VAE(weights, torch.device("cpu"), dtype=d) for d in (torch.float32, torch.bfloat16))
        torch.manual_seed(0)
        latent = exact.encode(photograph(PHOTOS[0]))
        truth = exact.decode(latent)
        vaes: list[Any] = [stock, accelerate_vae(stock), accelerate_vae(stock, "int8")]
        with ProductsInFloat32():
            figures = [f"{psnr(vae.decode(latent), truth):.1f}" for vae in vaes]
        print(f"| {repository} | {' | '.join(figures)} |", flush=True)


def vae_table() -> None:
    """Accelerate VAE's `int8`, with its trial, against ComfyUI's float32 decode of the same latent."""
    import comfy.sd
    import comfy.utils

    from comfyui_octavo.host.vae.accelerated import accelerate_vae, status

    print("| VAE | Photograph | PSNR from float32, dB | From the photograph: float32 | int8 | The trial |")
    print("| --- | --- | ---: | ---: | ---: | --- |")
    for repository in VAES:
        weights = comfy.utils.load_torch_file(hf_hub_download(repository, "diffusion_pytorch_model.safetensors"))
        stock = comfy.sd.VAE(weights, device=torch.device("cpu"), dtype=torch.float32)
        ours: Any = accelerate_vae(stock, "int8")
        for name in PHOTOS:
            photo = photograph(name)
            torch.manual_seed(0)
            latent = stock.encode(photo)
            truth, result = stock.decode(latent), ours.decode(latent)
            figures = (psnr(result, truth), psnr(truth, photo), psnr(result, photo))
            trial = next(line for line in status(ours) if line.startswith("int8"))
            print(f"| {repository} | {name} | {' | '.join(f'{x:.2f}' for x in figures)} | {trial} |", flush=True)


def in_int8(unet: nn.Module) -> Callable[[Tensor, Tensor], tuple[Tensor]]:
    """Change the model's Linears, and give its forward with the convolutions that Accelerate would put in int8."""
    from comfyui_octavo.fusion.pixels.fuser import ConvFuser
    from comfyui_octavo.host.accelerate.filters import Filters, int8_convolutions

    linears = [module for module in unet.modules() if isinstance(module, nn.Linear)]
    for module in linears:
        weight = format_for("int8", module.in_features).quantize(module.weight)
        vars(module)["forward"] = partial(linear, weight=weight, bias=module.bias)
    fuser, filters = ConvFuser(), Filters(int8_convolutions(unet).values(), room=math.inf)
    convolutions = sum(isinstance(module, nn.Conv2d) for module in unet.modules())
    print(f"In int8: {len(linears)} Linears, and {len(filters.chosen)} of {convolutions} convolutions", flush=True)

    def forward(x: Tensor, timestep: Tensor) -> tuple[Tensor]:
        result = fuser.call(unet, unet, (x, timestep), {"return_dict": False}, filters)
        if filters.used != filters.chosen:
            raise RuntimeError(f"some convolutions did not run in int8 ({fuser.latest})")
        return result

    return forward


def save_sheet(path: Path, truth: Tensor, result: Tensor) -> None:
    """Each row of float pictures has its int8 pictures under it."""
    pictures = torch.stack([each.unflatten(0, (-1, COLUMNS)) for each in (truth, result)], 1)
    pictures = pictures.repeat_interleave(ZOOM, -1).repeat_interleave(ZOOM, -2)
    rows = nn.functional.pad(pictures, (1, 1, 1, 1), value=1).permute(0, 1, 4, 2, 5, 3).flatten(3, 4).flatten(1, 2)
    sheet = nn.functional.pad(rows, (0, 0, 0, 0, 4, 4), value=1).flatten(0, 1)
    Image.fromarray(sheet.mul(255).round().byte().numpy()).save(path, optimize=True)


def ddpm_table(sheet: Path | None) -> None:
    """With DDIM, which adds no noise of its own. The noise floor is float32 from a start that is rounded to bf16."""
    from diffusers import DDIMScheduler, UNet2DModel

    unet, scheduler = UNet2DModel.from_pretrained(DDPM).eval(), DDIMScheduler.from_pretrained(DDPM)
    scheduler.set_timesteps(STEPS)

    def sampled(forward: Callable[[Tensor, Tensor], tuple[Tensor]], x: Tensor) -> Tensor:
        for timestep in scheduler.timesteps:
            x = scheduler.step(forward(x, timestep)[0], timestep, x).prev_sample
        return (x / 2 + 0.5).clamp(0, 1)

    noise = torch.randn(PICTURES, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    truth, floor = (sampled(partial(unet, return_dict=False), x) for x in (noise, noise.bfloat16().float()))
    result = sampled(in_int8(unet), noise)
    print("| PSNR from float32, dB | Mean | Median | Worst |\n| --- | ---: | ---: | ---: |")
    for label, pictures in (("int8", result), ("float32, from noise rounded to bf16", floor)):
        each = list(map(psnr, pictures, truth))
        print(f"| {label} | {fmean(each):.1f} | {median(each):.1f} | {min(each):.1f} |")
    if sheet:
        save_sheet(sheet, truth, result)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=("vae", "vae-bf16", "ddpm"))
    parser.add_argument("--sheet", type=Path, help="ddpm: a PNG file for the pictures")
    args = parser.parse_args()
    start_comfyui()
    if args.table == "vae":
        vae_table()
    elif args.table == "vae-bf16":
        bf16_table()
    else:
        ddpm_table(args.sheet)


if __name__ == "__main__":
    main()
